"""Choosing a decoder's layout: how it is split over the chips, and where its KV cache lies."""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain
from math import ceil, inf

from bitline.compiler.llm import shards
from bitline.compiler.llm.config import MATRICES, Config
from bitline.compiler.llm.layout import DecoderLayout, KvShard, Split, WeightShard, length
from bitline.compiler.llm.shards import WeightShards
from bitline.compiler.mappers.common.split import cut
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_MAX_TOKENS = 32  # in a launch
# Shares of a core's `shared`: for a home's tensors; for a cache beside little else, or beside those
# or a systolic array's weights; and for the scores, or a copy of a shard that lies in `global`.
_HOME, _CACHE, _CROWDED_CACHE, _SCORES = 0.55, 0.5, 0.125, 0.125
_ATTENTION_CYCLES = 200  # of one KV shard, however short; a tuned guess
_DOUBT = 0.03  # in an estimate: more chips are taken only for a greater gain


def most_tokens(config: Config, chip: Chip, context: int) -> int:
    """Return how many tokens one launch can take, given the room in a core's memories."""
    inner = max(config.hidden, config.heads * config.head_width)
    # A token takes a float and a byte for each inner value, and two floats for each of `width`.
    home = _HOME * chip.memory.shared.size / (5 * inner + 8 * config.width)
    sums = shards.SUMS_SHARE * chip.memory["register"].size / (4 * chip.matrix.weights_per_row)
    return max(int(min(home, sums, context, _MAX_TOKENS)), 1)


def cache_bytes(config: Config, positions: int) -> int:
    """Return the size of one head's cache.

    A key or a value has a byte for each number, and a float32 scale.
    """
    return positions * 2 * (config.head_width + 4)


def _chips_of(parts: Sequence[WeightShard], chip: Chip) -> set[int]:
    return {block.core // chip.cores_per_chip for shard in parts for block in shard.blocks}


def _homes(config: Config, chip: Chip, placed: WeightShards, split: Split) -> list[int]:
    """Return the core that keeps the residual stream in each layer, and for the head.

    It lies amid the layer's weights. If those are spread over all chips, it is on the middle one.
    """
    homes = []
    for name in (name for name in config.matrices if name.endswith((".up", "head"))):
        parts = placed[name]
        middle = len(parts) // 2 if split == "within layers" or name == "head" else 0
        homes.append(parts[middle].blocks[0].core)
    return homes


class _Caches:
    """Cuts each head's positions into shards that a core can keep, or at least attend to."""

    def __init__(self, config: Config, chip: Chip, homes: list[int], kept: bool) -> None:
        self.config, self.chip, self.homes, self.kept = config, chip, set(homes), kept
        self.used: Counter[int] = Counter()

    def _room(self, core: int) -> float:
        crowded = core in self.homes or not self.chip.matrix.holds_weights
        size = self.chip.memory.shared.size
        share = _CROWDED_CACHE if crowded else _CACHE
        return (share * size if self.kept else 0.0) - self.used[core]

    def _cut(self, context: int, tokens: int, share: float) -> list[tuple[int, int]]:
        size, config = self.chip.memory.shared.size, self.config
        most = min(
            share * size / cache_bytes(config, 1), _SCORES * size / (4 * tokens * config.group)
        )
        return cut(context, ceil(context / max(int(most), 1)))

    def of_layer(
        self, chips: set[int], home: int, context: int, tokens: int
    ) -> list[list[KvShard]]:
        """Place a layer's cache in cores on the chips of its weights, or else in `global`."""
        per_chip, heads = self.chip.cores_per_chip, self.config.kv_heads
        cores = [core for n in sorted(chips) for core in range(n * per_chip, (n + 1) * per_chip)]
        near = sorted(
            cores, key=lambda core: (abs(core // per_chip - home // per_chip), abs(core - home))
        )
        for share in _CACHE, _CROWDED_CACHE:
            parts = self._cut(context, tokens, share)
            size = cache_bytes(self.config, max(map(length, parts)))
            fitting = {core: int(self._room(core) // size) for core in near}
            turns = range(min(max(fitting.values()), heads * len(parts)))
            places = [core for turn in turns for core in near if fitting[core] > turn]
            if len(places) >= heads * len(parts):
                taken = iter(places)
                caches = [
                    [KvShard(next(taken), span, "shared") for span in parts] for _ in range(heads)
                ]
                for kv_shard in chain.from_iterable(caches):
                    self.used[kv_shard.core] += size
                return caches
        # Only the first chip has `global`, and a layer's queries are smaller than its cache.
        count = len(parts)
        return [
            [KvShard((head * count + n) % per_chip, span, "global") for n, span in enumerate(parts)]
            for head in range(heads)
        ]


def _laid_out(
    config: Config,
    chip: Chip,
    context: int,
    tokens: int,
    split: Split,
    placed: WeightShards,
    kept: bool,
) -> DecoderLayout:
    """Complete a placement of the weights with homes and KV shards.

    Unless `kept`, the whole cache goes to `global`.
    """
    homes = _homes(config, chip, placed, split)
    caches = _Caches(config, chip, homes, kept)
    by_layer = []
    for layer, home in enumerate(homes[:-1]):
        parts = [shard for name in MATRICES for shard in placed[f"layer{layer}.{name}"]]
        by_layer.append(caches.of_layer(_chips_of(parts, chip), home, context, tokens))
    return DecoderLayout(split, context, tokens, placed, homes, by_layer)


def estimated_cycles(config: Config, chip: Chip, layout: DecoderLayout) -> float:
    """Estimate the cycles of links and attention for the last token of the context.

    Those are what differs between layouts.
    """
    link, per_chip = chip.chip_link.cost, chip.cores_per_chip
    total = 0.0

    def crossing(home: int, sizes: Sequence[tuple[int, int]]) -> float:
        """Return the cycles to move so many bytes to or from each core.

        Cores on one side of the home share a link.
        """
        offsets = [(core // per_chip - home // per_chip, size) for core, size in sizes]
        sides = (sum(size for hops, size in offsets if hops * side > 0) for side in (-1, 1))
        farthest = max(abs(hops) for hops, _ in offsets)
        return link.cycles(max(sides)) + link.delay_cycles(farthest)

    for number, name in enumerate(config.matrices):
        home, parts = layout.homes[number // len(MATRICES)], layout.slabs[name]
        total += crossing(
            home, [(n * per_chip, config.shape(name)[1]) for n in _chips_of(parts, chip)]
        )
        sizes = [(s.blocks[-1].core, 8 if name == "head" else 4 * length(s.outputs)) for s in parts]
        total += crossing(home, sizes)
    for heads, home, after in zip(layout.caches, layout.homes, layout.homes[1:]):
        busy, far = Counter[int](), 0
        for kv_shard in chain.from_iterable(heads):
            size = cache_bytes(config, length(kv_shard.positions))
            computing = chip.vector.cost.least_cycles(size * config.group)
            reading = chip.memory.shared.cost.cycles(size)
            busy[kv_shard.core] += _ATTENTION_CYCLES + ceil(max(computing, reading))
            if kv_shard.scope == "global":
                far += size
        queries = 8 * config.group * config.head_width
        total += max(busy.values()) + chip.memory.global_.cost.cycles(far)
        total += crossing(
            home, [(kv_shard.core, queries) for kv_shard in chain.from_iterable(heads)]
        )
        total += crossing(home, [(after, 4 * config.width)])
    return total


def _placements(config: Config, chip: Chip, tokens: int) -> Iterator[tuple[Split, WeightShards]]:
    """Yield the ways to place the weights that are worth comparing."""
    if not chip.matrix.holds_weights:
        yield "within layers", shards.all_streamed(config, chip, tokens)
        return
    least = shards.least_chips(config, chip, tokens)
    if least is None or least > chip.chips:
        if chip.matrix.can_rewrite:
            yield "by layer", shards.partly_streamed(config, chip, tokens)
            return
        advice = f", and {least} such chips would hold them" if least else ""
        raise DoesNotFit(
            f"the model's {config.weights:,} weights do not fit in the chip's "
            f"{chip.cores * chip.matrix.arrays:,} arrays, which cannot be rewritten{advice}",
            {"chips": least} if least else None,
        )
    chips = least
    while chips <= chip.chips:  # a longer chain tries all that a shorter one does
        if placed := shards.by_layer(config, chip, tokens, chips):
            yield "by layer", placed
        if chips > 1 and (placed := shards.within_layers(config, chip, tokens, chips)):
            yield "within layers", placed
        chips += ceil(chips / 8)


def layouts(config: Config, chip: Chip, context: int) -> Iterator[DecoderLayout]:
    """Yield the fastest layout first, and then ones that take less of `shared`."""
    tokens = most_tokens(config, chip, context)
    tries = [(tokens >> power, True) for power in range(tokens.bit_length())] + [(1, False)]
    for tokens, kept in tries:
        candidates = (
            _laid_out(config, chip, context, tokens, split, placed, kept)
            for split, placed in _placements(config, chip, tokens)
        )
        best, least = None, inf
        for layout in candidates:
            if (cycles := estimated_cycles(config, chip, layout)) < least * (1 - _DOUBT):
                best, least = layout, cycles
        assert best
        yield best
