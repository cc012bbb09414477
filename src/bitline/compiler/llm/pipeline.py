"""From a language model and a chip to the bytes of a program."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from itertools import chain
from math import ceil, inf, prod

from bitline._base.progress import report
from bitline._base.units import show_bytes, show_shortage
from bitline.compiler.debug import DebugInfo, identity, info_text
from bitline.compiler.llm import shards
from bitline.compiler.llm.caches import cache_bytes, positions_of, ring_length, texts_of
from bitline.compiler.llm.choosing import batch_for_throughput, candidates
from bitline.compiler.llm.copies import usual_copies
from bitline.compiler.llm.decoder import Decoder
from bitline.compiler.llm.forms import Form, Forms, with_switches
from bitline.compiler.llm.layout import DecoderLayout, Job, length
from bitline.compiler.llm.lower import lower
from bitline.compiler.llm.numbers import Numbers
from bitline.compiler.llm.planner import layouts
from bitline.compiler.llm.precision import stored_bits
from bitline.compiler.plan.options import CompileOptions
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import MAX_CORES, Chip
from bitline.hardware.isa.binary import Binary

_MAX_BLOCKS = 1 << 17  # of weights and of cache: each takes some ten instructions
_GOALS = "latency", "throughput", "accuracy"


def check_decoder_options(chip: Chip, options: CompileOptions) -> None:
    """Refuse a chip that cannot run language models, and options that do not apply to them."""
    if not chip.vector.floats or chip.memory.global_.read_only or chip.single_issue:
        raise BitlineError(
            f"a language model needs vector.floats, a writable `global` and no single_issue, and "
            f"{chip.name} lacks one of them"
        )
    if options.goal not in _GOALS:
        raise BitlineError(
            f"a language model's --goal is {' or '.join(_GOALS)}, and not {options.goal}"
        )
    if options.plan or options.strategy != CompileOptions().strategy:
        raise BitlineError(
            "a language model has a layout of its own, and takes no --strategy or --plan"
        )
    if "multi-point" in options.switches.enabled:
        raise BitlineError("multi-point is for convolutions, and not for a language model")


def _weights_note(job: Job, layout: DecoderLayout) -> str:
    config, chip, forms = job.config, job.chip, job.forms
    blocks = [
        block for shard in chain.from_iterable(layout.slabs.values()) for block in shard.blocks
    ]
    chips = len({block.core // chip.cores_per_chip for block in blocks})
    split = f"on {chips} of {chip.chips} chips, split {layout.split}; " if chip.chips > 1 else ""
    share = layout.streamed_weights / config.weights
    how = f"{share:.0%} stream from global for each launch" if share else "all stay in arrays"
    bits = "8 bits"
    if min(form.bits for form in forms.values()) < 8:
        bits = f"{stored_bits(config, forms):.2f} bits with their scales"
    return f"{config.weights:,} weights of {bits}: {split}{how}"


def _notes(job: Job, layout: DecoderLayout) -> Iterator[str]:
    """Yield the lines that tell the user where the weights and the KV cache lie."""
    yield _weights_note(job, layout)
    sizes = Counter[str]()
    for attention, heads in zip(job.config.attentions, layout.caches):
        for kv_shard in chain.from_iterable(heads):
            size = cache_bytes(attention.layer, length(kv_shard.positions))
            sizes[kv_shard.scope] += size * texts_of(job, attention)
    where = " and ".join(f"{show_bytes(size)} of {scope}" for scope, size in sizes.items())
    texts = f"{job.batch} texts of " if job.batch > 1 else ""
    yield f"the KV cache of {texts}{layout.context:,} tokens takes {where}"
    yield f"a prompt goes through {layout.tokens} tokens a launch"
    if layout.in_flight > 1:
        yield f"the batch's next tokens take {layout.in_flight} launches, which overlap"


def _form_text(form: Form) -> str:
    parts = {
        f"{form.bits} bits": True,
        "rotated": form.rotates,
        "int16 inputs": form.passes > 1,
        f"{form.copies} copies": form.copies > 1,
        "pn": form.signs > 1,
        "high-bit": form.treatment.high_bit,
        "digital": form.is_digital,
    }
    return ", ".join(part for part, is_so in parts.items() if is_so)


def _description(job: Job, numbers: Numbers | None) -> str:
    config, layer = job.config, job.config.layers[0]
    lines = [
        f"family {config.family}, vocabulary {config.vocabulary}, positions {config.positions}, "
        f"width {config.width}, layers {len(config.layers)}, heads {layer.heads}, "
        f"kv_heads {layer.kv_heads}, head_width {layer.head_width}, activation {config.activation}"
    ]
    for name, shape in config.matrices.items():
        smoothing = f", smoothing {numbers.matrices[name].strength}" if numbers else ""
        how = _form_text(job.forms[name])
        lines.append(f"{name!r}: {[shape.outputs, shape.inputs]}  # {how}{smoothing}")
    return "\n".join(lines) + "\n"


def _check_size(job: Job) -> None:
    """Refuse a model that is far too large, before any time goes into laying it out."""
    config, chip, matrix = job.config, job.chip, job.chip.matrix
    shared, bits = chip.memory.shared.size, min(form.bits for form in job.forms.values())
    in_a_core = prod((matrix.arrays, matrix.rows, matrix.for_weight_bits(bits).weights_per_row))
    least = config.vocabulary * config.width
    if matrix.can_rewrite or not matrix.holds_weights:
        held = chip.cores * in_a_core if matrix.holds_weights else 0
        least += max(config.weights - held, 0) * bits // 8
    if least > (size := chip.memory.global_.size):
        needed, present = show_shortage(least, size)
        raise DoesNotFit(
            f"the model needs {needed} of global memory or more, for its embeddings and "
            f"any weights that stream, and the chip has {present} (memory.global.size)"
        )
    ring, block = (
        ring_length(job, 1),
        in_a_core if matrix.holds_weights else shared * shards.TILE_SHARE,
    )
    sizes = (
        x.layer.kv_heads * cache_bytes(x.layer, positions_of(job, x, ring))
        for x in config.attentions
    )
    if (blocks := ceil(config.weights / block + 2 * job.batch * sum(sizes) / shared)) > _MAX_BLOCKS:
        raise BitlineError(
            f"on {chip.name}'s cores, the weights and the cache would make {blocks:,} blocks, "
            f"and the limit is {_MAX_BLOCKS:,}: describe larger cores, or take a shorter context"
        )


def _check_arrays(job: Job, copies: int) -> None:
    """Refuse a model that the arrays cannot hold, and advise chips with room for copies too."""
    try:
        next(layouts(job))
    except DoesNotFit as error:
        chips = copies * error.wanted.get("chips", 0)
        if copies == 1 or not 0 < chips * job.chip.cores_per_chip <= MAX_CORES:
            raise
        text = f"{error}, or {chips} with the copies that such noisy cells usually need"
        raise DoesNotFit(text, {"chips": chips}) from None


def job_for(decoder: Decoder, chip: Chip, options: CompileOptions) -> Job:
    """Return what is to be laid out. What cannot fit is refused before weights are fetched."""

    def job_with(forms: Forms) -> Job:
        switched = with_switches(decoder.config, forms, options.switches, chip.matrix)
        return Job(decoder.config, chip, switched, decoder.context, options.batch or 1)

    job = job_with(decoder.blind_forms)
    if decoder.wishes.bits != "auto":
        _check_size(job)
        report("Planning")
        if chip.matrix.holds_weights and not chip.matrix.can_rewrite:
            _check_arrays(job, 1 if decoder.wishes.max_error == inf else usual_copies(chip.matrix))
    job = job_with(decoder.contents.forms) if decoder.contents else job
    _check_size(job)
    return job


def compile_decoder(
    decoder: Decoder, job: Job, options: CompileOptions
) -> tuple[Binary, list[bytes]]:
    """Return the binary and the debug section of the fastest layout that fits the chip."""
    language, contents = decoder.language, decoder.contents
    if options.goal == "throughput" and options.batch is None:
        job = replace(job, batch=batch_for_throughput(job, language))
    if contents:
        language = replace(language, tokenizer=contents.tokenizer, chat=contents.chat)
    numbers, choices = contents.numbers if contents else None, candidates(job, language)
    layout = next(choices).layout
    while True:
        try:
            binary, names = lower(job, layout, language, numbers)
            break
        except DoesNotFit as error:
            lacks_global = "memory.global.size" in error.wanted  # which smaller tiles do not mend
            if lacks_global or not (smaller := next(choices, None)):
                raise
            layout = smaller.layout
    binary = replace(binary, synthetic=decoder.calib is None and not decoder.timing_only)
    notes = *_notes(job, layout), *(contents.notes if contents else ())
    info = DebugInfo(names, (), (), notes, version("bitline"), {}, None, describes=identity(binary))
    return binary, [
        text.encode() for text in (info_text(info), str(layout), _description(job, numbers))
    ]
