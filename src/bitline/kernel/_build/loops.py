"""Finding the loops in a queue: runs of equal forms whose numbers move in equal steps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from operator import mul, sub
from random import Random

import numpy as np

from bitline._base.types import Array
from bitline.kernel._build.trace import Form, Operation

_LONGEST_BODY = 512
_LEAST_ROUNDS = 3  # any two operations of one form would pass for a loop


@dataclass(frozen=True, eq=False)
class Repeat:
    """A repeat is a loop. Its numbers are those of its body's first round, end to end."""

    count: int
    body: tuple[tuple[Form | Repeat, int], ...]  # each with how many numbers it has
    steps: tuple[int, ...]


Item = tuple[Form | Repeat, tuple[int, ...]]


@cache
def _weights(count: int) -> list[int]:
    random = Random(0)
    return [random.getrandbits(64) for _ in range(count)]


def _digest(numbers: tuple[int, ...]) -> int:
    """Hash numbers linearly, so that numbers in equal steps have digests in equal steps."""
    weights = _weights(1 << len(numbers).bit_length())
    return int(sum(map(mul, numbers, weights))) % (1 << 64)


def _runs(kinds: Array, digests: Array, period: int) -> Iterator[tuple[int, int]]:
    """Yield the start and the rounds of each loop whose body has `period` items."""
    same = kinds[period:] == kinds[:-period]
    step = digests[period:] - digests[:-period]
    even = same[period:] & same[:-period] & (step[period:] == step[:-period])
    edges = np.flatnonzero(np.diff(even, prepend=False, append=False)).reshape(-1, 2)
    taken = 0
    for first, stop in edges[edges[:, 1] - edges[:, 0] >= period].tolist():
        first = max(first, taken)
        if (count := (stop - first) // period + 2) >= _LEAST_ROUNDS:
            yield first, count
            taken = first + count * period


def with_loops(queue: Sequence[Operation]) -> list[Item]:
    """Fold a queue's operations into loops.

    The shortest bodies are folded first, and then count as one item of longer ones.
    """
    items: list[Item] = list(queue)
    repeats: dict[object, Repeat] = {}
    kinds = np.array([id(form) for form, _ in items], np.uint64)  # equal forms are one object
    digests = np.array([_digest(numbers) for _, numbers in items], np.uint64)
    period = 1
    while period <= min(_LONGEST_BODY, len(items) // _LEAST_ROUNDS):
        kept = np.ones(len(items), bool)
        for first, count in list(_runs(kinds, digests, period)):
            start, after = (
                tuple(n for _, values in items[at : at + period] for n in values)
                for at in (first, first + period)
            )
            body = tuple((kind, len(values)) for kind, values in items[first : first + period])
            key = count, body, tuple(map(sub, after, start))
            items[first] = repeats.setdefault(key, Repeat(*key)), start
            kinds[first], digests[first] = id(repeats[key]), _digest(start)
            kept[first + 1 : first + count * period] = False
        if kept.all():
            period += 1
        else:
            items = [items[place] for place in np.flatnonzero(kept).tolist()]
            kinds = kinds[kept]
            digests = digests[kept]
            period = 1
    return items
