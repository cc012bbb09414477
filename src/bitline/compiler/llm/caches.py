"""Where each head's keys and values lie: in the cores that attend to them, or in `global`."""

from collections import Counter
from collections.abc import Collection
from itertools import chain
from math import ceil

from bitline.compiler.llm.config import Attention, Layer
from bitline.compiler.llm.layout import Job, KvShard, Range, length
from bitline.compiler.llm.shards import SUMS_SHARE
from bitline.compiler.mappers.common.split import cut

# Shares of a core's `shared`: for a cache beside little else, or beside a home's tensors or a
# systolic array's weights; and for the scores, or a copy of a shard that lies in `global`.
_CACHE, _CROWDED_CACHE, _SCORES = 0.5, 0.125, 0.125


def cache_bytes(layer: Layer, positions: int) -> int:
    """Return the size of one head's cache for one text.

    A key or a value has a byte for each number, and a float32 scale.
    """
    return positions * 2 * (layer.head_width + 4)


def ring_length(job: Job, tokens: int) -> int:
    """Return the positions that a window's cache keeps, or 0 if that would be the whole context.

    The last token of a launch must not overwrite what its first one sees.
    """
    window = max(layer.window or 0 for layer in job.config.layers)
    return window + tokens - 1 if 0 < window < job.context - tokens + 1 else 0


def positions_of(job: Job, attention: Attention, ring: int) -> int:
    if attention.kind != "causal":
        return job.config.source_length(job.context)
    return ring if attention.layer.window and ring else job.context


def texts_of(job: Job, attention: Attention) -> int:
    """Return how many texts have a cache. The encoder is done with one before the next."""
    return 1 if attention.kind == "encoder" else job.batch


def attends_on_matrix(job: Job, attention: Attention, tokens: int) -> bool:
    """Tell whether a systolic array multiplies by the keys and values, as pays for a long sound."""
    room = SUMS_SHARE * job.chip.memory["register"].size
    suits = (
        attention.kind == "encoder" and job.config.mel_bins and not job.chip.matrix.holds_weights
    )
    return bool(suits) and 2 * 4 * tokens * attention.layer.head_width <= room


class Caches:
    """Cuts each head's positions into shards that a core can keep, or at least attend to.

    Unless `kept`, all of them go to `global`.
    """

    def __init__(self, job: Job, tokens: int, homes: Collection[int], kept: bool) -> None:
        self.job, self.tokens, self.homes, self.kept = job, tokens, set(homes), kept
        self.ring = ring_length(job, tokens)
        self.used: Counter[int] = Counter()

    def _room(self, core: int) -> float:
        chip = self.job.chip
        share = _CROWDED_CACHE if core in self.homes or not chip.matrix.holds_weights else _CACHE
        return (share * chip.memory.shared.size if self.kept else 0.0) - self.used[core]

    def _cut(self, attention: Attention, share: float) -> list[Range]:
        memory, layer = self.job.chip.memory, attention.layer
        score_bytes = 4 * self.tokens * layer.group
        most = memory.shared.size * min(share / cache_bytes(layer, 1), _SCORES / score_bytes)
        if attends_on_matrix(self.job, attention, self.tokens):
            most = min(most, SUMS_SHARE * memory["register"].size / score_bytes)
        positions = positions_of(self.job, attention, self.ring)
        return cut(positions, ceil(positions / max(int(most), 1)))

    def of(self, attention: Attention, chips: Collection[int], home: int) -> list[list[KvShard]]:
        """Place an attention's cache in cores on the chips of its weights, or else in `global`."""
        per_chip, heads = self.job.chip.cores_per_chip, attention.layer.kv_heads
        cores = [core for n in sorted(chips) for core in range(n * per_chip, (n + 1) * per_chip)]
        near = sorted(
            cores, key=lambda core: (abs(core // per_chip - home // per_chip), abs(core - home))
        )
        texts = texts_of(self.job, attention)
        for share in _CACHE, _CROWDED_CACHE:
            parts = self._cut(attention, share / texts)
            size = texts * cache_bytes(attention.layer, max(map(length, parts)))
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
        parts = self._cut(attention, _CROWDED_CACHE)
        count = len(parts)
        return [
            [KvShard((head * count + n) % per_chip, span, "global") for n, span in enumerate(parts)]
            for head in range(heads)
        ]
