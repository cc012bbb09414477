"""The rules that a decoder's layout must keep. They share no logic with what makes layouts."""

from collections.abc import Iterator, Sequence

from bitline.compiler.llm.config import Attention, MatrixShape
from bitline.compiler.llm.layout import DecoderLayout, Job, KvShard, Range, WeightShard
from bitline.errors import BitlineError


def _tile(spans: Sequence[Range], size: int) -> bool:
    """Tell whether ranges follow one another from 0 to `size`, with no gap and none empty."""
    ends = [0, *(stop for _, stop in spans)]
    return ends[-1] == size and all(at == first < stop for at, (first, stop) in zip(ends, spans))


def _of_matrix(
    job: Job, tokens: int, shape: MatrixShape, shards: list[WeightShard], owners: dict[Range, str]
) -> Iterator[str]:
    """Yield a matrix's faults. `owners` has who uses each core's arrays: a matrix, or streaming."""
    chip, form = job.chip, job.forms[shape.name]
    if not _tile([shard.outputs for shard in shards], shape.outputs):
        yield "its shards do not cover each output once"
    for shard in shards:
        columns = shard.outputs[1] - shard.outputs[0]
        if columns % shape.pair:
            yield "a shard parts a gate from its value"
        if columns > 2 and 4 * tokens * form.passes * columns > chip.memory["register"].size:
            yield "a shard's sums do not fit in `register`"
        if not _tile([block.inputs for block in shard.blocks], shape.inputs):
            yield "a shard's blocks do not cover each input once"
        for block in shard.blocks:
            if not 0 <= block.core < chip.cores:
                yield f"there is no core {block.core}"
            if form.is_digital or not chip.matrix.holds_weights:
                yield from [] if block.streamed else ["a block that is in no array must stream"]
                continue
            if block.streamed and not chip.matrix.can_rewrite:
                yield "a block streams, and the arrays cannot be rewritten"
            unit = chip.matrix.for_weight_bits(form.bits)
            tall = -((block.inputs[0] - block.inputs[1]) // (unit.rows // form.signs))
            wide = -(-columns // (unit.weights_per_row // form.copies))
            if not 0 <= block.array <= chip.matrix.arrays - tall * wide:
                yield f"a block reaches beyond the arrays of core {block.core}"
            for array in range(block.array, block.array + tall * wide):
                other = owners.get((block.core, array))
                if other and not (block.streamed and other == "streaming"):
                    yield f"array {array} of core {block.core} also serves {other}"
                owners[block.core, array] = "streaming" if block.streamed else f"'{shape.name}'"


def _of_cache(
    job: Job, layout: DecoderLayout, attention: Attention, heads: list[list[KvShard]]
) -> Iterator[str]:
    layer, positions = attention.layer, job.context
    if attention.kind != "causal":
        positions = job.config.source_positions or job.context
    elif layer.window and layout.ring:
        positions = layout.ring
        if layout.ring < layer.window + layout.tokens - 1:
            yield "a launch would overwrite keys that its window still sees"
    if len(heads) != layer.kv_heads:
        yield f"it has {len(heads)} caches for {layer.kv_heads} heads of keys"
    for kv_shards in heads:
        if not _tile([kv_shard.positions for kv_shard in kv_shards], positions):
            yield "a head's shards do not cover each position once"
        if not all(0 <= kv_shard.core < job.chip.cores for kv_shard in kv_shards):
            yield "a shard lies in a core that the chip lacks"


def _faults(job: Job, layout: DecoderLayout) -> Iterator[str]:
    config, owners = job.config, dict[Range, str]()
    if (layout.context, layout.batch) != (job.context, job.batch):
        yield "it is for another context or batch"
    if not 1 <= layout.in_flight <= layout.batch <= layout.in_flight * layout.tokens:
        yield "its launches cannot share the batch"
    if len(layout.homes) != len(config.parts) or not all(
        0 <= x < job.chip.cores for x in layout.homes
    ):
        yield "each part of the model needs one home, in a core of the chip"
    if layout.slabs.keys() != config.matrices.keys() or len(layout.caches) != len(
        config.attentions
    ):
        yield "its matrices or its caches are not the model's"
        return
    for name, shape in config.matrices.items():
        faults = _of_matrix(job, layout.tokens, shape, layout.slabs[name], owners)
        yield from (f"in '{name}', {fault}" for fault in faults)
    for attention, heads in zip(config.attentions, layout.caches):
        faults = _of_cache(job, layout, attention, heads)
        yield from (f"in '{attention.name}', {fault}" for fault in faults)


def check_layout(job: Job, layout: DecoderLayout) -> None:
    """Raise an error for the first rule that a layout breaks. Addresses are checked later."""
    if fault := next(_faults(job, layout), None):
        raise BitlineError(f"the layout is wrong: {fault}")
