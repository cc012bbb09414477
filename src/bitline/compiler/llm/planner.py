"""The layouts of a decoder that are worth comparing, and a rough estimate that ranks them."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from math import ceil

from bitline.compiler.llm import shards
from bitline.compiler.llm.caches import Caches, cache_bytes
from bitline.compiler.llm.config import MatrixShape
from bitline.compiler.llm.layout import DecoderLayout, Job, Split, WeightShard, length
from bitline.compiler.llm.shards import WeightShards
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_MAX_TOKENS, _MAX_SOURCE_TOKENS = 32, 64  # in a launch; an encoder has many more to get through
_HOME = 0.55  # of a core's `shared`, for the tensors of a home
_ATTENTION_CYCLES = 200  # of one KV shard, however short; a tuned guess
_STREAMING_CHAINS = 8  # shorter than it could use, that a chain with too few arrays tries


def most_tokens(job: Job) -> int:
    """Return how many tokens one launch can take, given the room in a core's memories."""
    config, chip, forms = job.config, job.chip, job.forms
    # An input takes a float and a byte, and a second float while it is rotated or split.
    inner = max(
        x.inputs * (5 + 4 * (forms[x.name].rotates or forms[x.name].passes > 1))
        for x in config.matrices.values()
    )
    streams = 5 if any(layer.experts for layer in config.layers) else 2
    home = _HOME * chip.memory.shared.size / (inner + 4 * streams * config.width)
    sums = shards.SUMS_SHARE * chip.memory["register"].size / (4 * chip.matrix.weights_per_row)
    most = _MAX_SOURCE_TOKENS if config.mel_bins else min(_MAX_TOKENS, job.context * job.batch)
    return max(int(min(home, sums, most)), 1)


def _chips_of(parts: Sequence[WeightShard], chip: Chip) -> set[int]:
    return {block.core // chip.cores_per_chip for shard in parts for block in shard.blocks}


def _by_part(job: Job) -> dict[str, list[MatrixShape]]:
    """Return each part's matrices. Those on vector units count only if there are no others."""
    by_part = defaultdict(list)
    for shape in job.config.matrices.values():
        by_part[shape.part].append(shape)
    return {
        part: [x for x in shapes if not job.forms[x.name].is_digital] or shapes
        for part, shapes in by_part.items()
    }


def _laid_out(
    job: Job, tokens: int, split: Split, placed: WeightShards, kept: bool
) -> DecoderLayout:
    """Complete a placement of the weights with homes and KV shards.

    A home lies amid its part's weights. If those are on all chips, it is on the middle one.
    """
    homes, chips = {}, {}
    for part, shapes in _by_part(job).items():
        own = placed[shapes[len(shapes) // 2].name]
        middle = len(own) // 2 if split == "within layers" or part == "head" else 0
        homes[part] = own[middle].blocks[0].core
        chips[part] = _chips_of([shard for x in shapes for shard in placed[x.name]], job.chip)
    caches = Caches(job, tokens, homes.values(), kept)
    by_attention = [
        caches.of(x, chips[x.layer.name], homes[x.layer.name]) for x in job.config.attentions
    ]
    rest = by_attention, caches.ring, job.batch, ceil(job.batch / tokens)
    return DecoderLayout(split, job.context, tokens, placed, [*homes.values()], *rest)


def _crossing_cycles(chip: Chip, home: int, sizes: Sequence[tuple[int, int]]) -> float:
    """Return the cycles to move so many bytes to or from each core.

    Cores on one side of the home share a link.
    """
    link, per_chip = chip.chip_link.cost, chip.cores_per_chip
    offsets = [(core // per_chip - home // per_chip, size) for core, size in sizes]
    sides = (sum(size for hops, size in offsets if hops * side > 0) for side in (-1, 1))
    farthest = max(abs(hops) for hops, _ in offsets)
    return link.cycles(max(sides)) + link.delay_cycles(farthest)


def estimated_cycles(job: Job, layout: DecoderLayout) -> float:
    """Estimate the cycles of streaming, links and attention for the last token of the context.

    Those are what differs between layouts.
    """
    config, chip, total = job.config, job.chip, 0.0
    homes = dict(zip(config.parts, layout.homes))
    decoding = [*(layer.name for layer in config.layers), "head"]
    for name, shape in config.matrices.items():
        is_idle = (
            shape.layer
            and shape.layer.experts
            and (shape.expert or 0) >= shape.layer.experts.chosen
        )
        if shape.part not in decoding or is_idle:
            continue
        home, parts = homes[shape.part], layout.slabs[name]
        inputs = [(n * chip.cores_per_chip, shape.inputs) for n in _chips_of(parts, chip)]
        outputs = [
            (s.blocks[-1].core, 8 if name == "head" else 4 * length(s.outputs)) for s in parts
        ]
        total += job.batch * (
            _crossing_cycles(chip, home, inputs) + _crossing_cycles(chip, home, outputs)
        )
        streamed = sum(length(s.outputs) for s in parts if s.blocks[0].streamed) * shape.inputs
        total += chip.memory.global_.cost.cycles(streamed * job.forms[name].bits / 8)
    for attention, heads in zip(config.attentions, layout.caches):
        if attention.kind == "encoder":
            continue
        layer, busy, far = attention.layer, Counter[int](), 0
        for kv_shard in chain.from_iterable(heads):
            size = cache_bytes(layer, length(kv_shard.positions))
            computing = chip.vector.cost.least_cycles(size * layer.group)
            reading = chip.memory.shared.cost.cycles(size)
            busy[kv_shard.core] += _ATTENTION_CYCLES + ceil(max(computing, reading))
            if kv_shard.scope == "global":
                far += size
        queries = [(x.core, 8 * layer.group * layer.head_width) for x in chain.from_iterable(heads)]
        of_a_text = max(busy.values()) + chip.memory.global_.cost.cycles(far)
        total += job.batch * (of_a_text + _crossing_cycles(chip, homes[layer.name], queries))
    for part, after in pairwise(decoding):
        total += job.batch * _crossing_cycles(chip, homes[part], [(homes[after], 4 * config.width)])
    return total


def _lengths(first: int, last: int) -> Iterator[int]:
    """Yield lengths of a chain. A longer chain tries all that a shorter one does."""
    while first <= last:
        yield first
        first += ceil(first / 8)


def _placements(job: Job, tokens: int) -> Iterator[tuple[Split, WeightShards]]:
    """Yield the ways to place the weights that are worth comparing."""
    chip = job.chip
    if not chip.matrix.holds_weights:
        yield "within layers", shards.all_streamed(job, tokens)
        return
    least = shards.least_chips(job, tokens)
    fits = least is not None and least <= chip.chips
    if not fits and not chip.matrix.can_rewrite:
        advice = f", and {least} such chips would hold them" if least else ""
        raise DoesNotFit(
            f"the model's {job.config.weights:,} weights do not fit in the chip's "
            f"{chip.cores * chip.matrix.arrays:,} arrays, which cannot be rewritten{advice}",
            {"chips": least} if least else None,
        )
    for chips in _lengths(least, chip.chips) if least else ():
        if placed := shards.by_layer(job, tokens, chips):
            yield "by layer", placed
        if chips > 1 and (placed := shards.within_layers(job, tokens, chips)):
            yield "within layers", placed
    if chip.matrix.can_rewrite:  # on small chips, links may cost more than streaming does
        longest = min(least - 1, chip.chips) if least else chip.chips
        for chips in sorted({*range(1, min(longest, _STREAMING_CHAINS) + 1), longest} - {0}):
            yield "by layer", shards.partly_streamed(job, tokens, chips)


def layouts(job: Job) -> Iterator[list[DecoderLayout]]:
    """Yield lists of rival layouts. Each list takes less of `shared` than the one before."""
    tokens = most_tokens(job)
    tries = [(tokens >> power, True) for power in range(tokens.bit_length())] + [(1, False)]
    for tokens, kept in tries:
        yield [
            _laid_out(job, tokens, split, placed, kept)
            for split, placed in _placements(job, tokens)
        ]
