"""Choosing a decoder's layout: how it is split over the chips, and where its KV cache lies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from math import ceil, inf

from bitline.compiler.llm import slabs
from bitline.compiler.llm.config import MATRICES, Config
from bitline.compiler.llm.layout import Layout, Slab, Split, Stretch, length
from bitline.compiler.llm.slabs import Slabs
from bitline.compiler.mappers.common.split import cut
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_MAX_TOKENS = 32  # in a launch
# Shares of a core's `shared`: for a home's tensors; for a cache beside little else, or beside those
# or a systolic array's weights; and for the scores, or a copy of a stretch that lies in `global`.
_HOME, _CACHE, _CROWDED_CACHE, _SCORES = 0.55, 0.5, 0.125, 0.125
_ATTENTION_CYCLES = 200  # of one stretch, however short
_DOUBT = 0.03  # in an estimate: more chips are taken only for a greater gain


def most_tokens(config: Config, chip: Chip, context: int) -> int:
    inner = max(config.hidden, config.heads * config.head_width)
    home = _HOME * chip.memory.shared.size / (5 * inner + 8 * config.width)
    sums = slabs.SUMS_SHARE * chip.memory["register"].size / (4 * chip.matrix.weights_per_row)
    return max(int(min(home, sums, context, _MAX_TOKENS)), 1)


def cache_bytes(config: Config, positions: int) -> int:
    """Of one head: a byte for each number of a key and a value, and a scale for each."""
    return positions * 2 * (config.head_width + 4)


def _chips_of(own: Sequence[Slab], chip: Chip) -> set[int]:
    return {block.core // chip.cores_per_chip for slab in own for block in slab.blocks}


def _homes(config: Config, chip: Chip, placed: Slabs, split: Split) -> list[int]:
    """Amid a layer's weights. Those that are spread over all chips have it on the middle one."""
    homes = []
    for name in (name for name in config.matrices if name.endswith((".up", "head"))):
        own = placed[name]
        middle = len(own) // 2 if split == "within layers" or name == "head" else 0
        homes.append(own[middle].blocks[0].core)
    return homes


class _Caches:
    """Each head's positions are cut into stretches that a core can keep, or at least attend to."""

    def __init__(self, config: Config, chip: Chip, homes: list[int], kept: bool) -> None:
        self.config, self.chip, self.homes, self.kept = config, chip, set(homes), kept
        self.used: Counter[int] = Counter()

    def _room(self, core: int) -> float:
        crowded = core in self.homes or not self.chip.matrix.holds_weights
        size = self.chip.memory.shared.size
        return (_CROWDED_CACHE if crowded else _CACHE) * size * self.kept - self.used[core]

    def _cut(self, context: int, tokens: int, share: float) -> list[tuple[int, int]]:
        size, config = self.chip.memory.shared.size, self.config
        most = min(
            share * size / cache_bytes(config, 1), _SCORES * size / (4 * tokens * config.group)
        )
        return cut(context, ceil(context / max(int(most), 1)))

    def of_layer(
        self, chips: set[int], home: int, context: int, tokens: int
    ) -> list[list[Stretch]]:
        """On the chips of its weights, in as many cores as have room. Else in `global`."""
        each, heads = self.chip.cores_per_chip, self.config.kv_heads
        cores = [core for own in sorted(chips) for core in range(own * each, (own + 1) * each)]
        near = sorted(cores, key=lambda core: (abs(core // each - home // each), abs(core - home)))
        for share in _CACHE, _CROWDED_CACHE:
            parts = self._cut(context, tokens, share)
            size = cache_bytes(self.config, max(map(length, parts)))
            fitting = {core: int(self._room(core) // size) for core in near}
            turns = range(min(max(fitting.values()), heads * len(parts)))
            places = [core for turn in turns for core in near if fitting[core] > turn]
            if len(places) >= heads * len(parts):
                taken = iter(places)
                found = [
                    [Stretch(next(taken), own, "shared") for own in parts] for _ in range(heads)
                ]
                for stretch in (stretch for own in found for stretch in own):
                    self.used[stretch.core] += size
                return found
        # Only the first chip has `global`, and a layer's queries are smaller than its cache.
        count = len(parts)
        return [
            [Stretch((head * count + n) % each, own, "global") for n, own in enumerate(parts)]
            for head in range(heads)
        ]


def _laid_out(
    config: Config, chip: Chip, context: int, tokens: int, split: Split, placed: Slabs, kept: bool
) -> Layout:
    homes = _homes(config, chip, placed, split)
    caches, found = _Caches(config, chip, homes, kept), []
    for layer, home in enumerate(homes[:-1]):
        own = [slab for name in MATRICES for slab in placed[f"layer{layer}.{name}"]]
        found.append(caches.of_layer(_chips_of(own, chip), home, context, tokens))
    return Layout(split, context, tokens, placed, homes, found)


def estimated_cycles(config: Config, chip: Chip, layout: Layout) -> float:
    """Of what differs between layouts, links and attention, for the last token of the context."""
    link, each, total = chip.chip_link.cost, chip.cores_per_chip, 0.0

    def crossing(home: int, sizes: Sequence[tuple[int, int]]) -> float:
        """So many bytes to or from each core. Those on one side of the home share a link."""
        offsets = [(core // each - home // each, size) for core, size in sizes]
        sides = (sum(size for hops, size in offsets if hops * side > 0) for side in (-1, 1))
        farthest = max(abs(hops) for hops, _ in offsets)
        return link.cycles(max(sides)) + link.delay_cycles(farthest)

    for number, name in enumerate(config.matrices):
        home, own = layout.homes[number // len(MATRICES)], layout.slabs[name]
        total += crossing(home, [(n * each, config.shape(name)[1]) for n in _chips_of(own, chip)])
        sizes = [(s.blocks[-1].core, 8 if name == "head" else 4 * length(s.outputs)) for s in own]
        total += crossing(home, sizes)
    for heads, home, after in zip(layout.caches, layout.homes, layout.homes[1:]):
        busy, far = Counter[int](), 0
        for stretch in (stretch for own in heads for stretch in own):
            size = cache_bytes(config, length(stretch.positions))
            computing = chip.vector.cost.least_cycles(size * config.group)
            reading = chip.memory.shared.cost.cycles(size)
            busy[stretch.core] += _ATTENTION_CYCLES + ceil(max(computing, reading))
            far += size * (stretch.scope == "global")
        queries = 8 * config.group * config.head_width
        total += max(busy.values()) + chip.memory.global_.cost.cycles(far)
        total += crossing(home, [(stretch.core, queries) for own in heads for stretch in own])
        total += crossing(home, [(after, 4 * config.width)])
    return total


def _placements(config: Config, chip: Chip, tokens: int) -> Iterator[tuple[Split, Slabs]]:
    if not chip.matrix.holds_weights:
        yield "within layers", slabs.all_streamed(config, chip, tokens)
        return
    least = slabs.least_chips(config, chip, tokens)
    if least is None or least > chip.chips:
        if chip.matrix.can_rewrite:
            yield "by layer", slabs.partly_streamed(config, chip, tokens)
            return
        advice = f", and {least} such chips would hold them" if least else ""
        raise DoesNotFit(
            f"the model's {config.weights:,} weights do not fit in the chip's "
            f"{chip.cores * chip.matrix.arrays:,} arrays, which cannot be rewritten{advice}",
            {"chips": least} if least else None,
        )
    chips = least
    while chips <= chip.chips:  # a longer chain tries all that a shorter one does
        if placed := slabs.by_layer(config, chip, tokens, chips):
            yield "by layer", placed
        if chips > 1 and (placed := slabs.within_layers(config, chip, tokens, chips)):
            yield "within layers", placed
        chips += ceil(chips / 8)


def layouts(config: Config, chip: Chip, context: int) -> Iterator[Layout]:
    """The fastest first, and then ones that take less of `shared`."""
    tokens = most_tokens(config, chip, context)
    tries = [(tokens >> power, True) for power in range(tokens.bit_length())] + [(1, False)]
    for tokens, kept in tries:
        found = (
            _laid_out(config, chip, context, tokens, split, placed, kept)
            for split, placed in _placements(config, chip, tokens)
        )
        best, least = None, inf
        for layout in found:
            if (cycles := estimated_cycles(config, chip, layout)) < least * (1 - _DOUBT):
                best, least = layout, cycles
        assert best
        yield best
