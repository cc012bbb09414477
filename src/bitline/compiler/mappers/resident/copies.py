"""How many copies of its weights each layer gets. Each copy takes a strip of the layer's points."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from bitline.compiler.graph.nest import Box, Nest
from bitline.compiler.mappers.common.split import cut

_LAG_ROWS = 1.5  # by which a layer of a pipeline typically trails the one before


def strip_axis(nest: Nest) -> int | None:
    """The innermost axis of points, so that all copies work on the same row at once."""
    return next((axis for axis in reversed(nest.axes("row")) if nest.shape[axis] > 1), None)


def strips(nest: Nest, box: Box, parts: int) -> list[Box]:
    if (axis := strip_axis(nest)) is None:
        return [box]
    return [(*box[:axis], own, *box[axis + 1 :]) for own in cut(nest.shape[axis], parts)]


@dataclass(frozen=True)
class Demand:
    """One copy of a layer's weights."""

    arrays: int
    blocks: int
    cycles: float  # for all the layer's points
    width: int  # the most strips that it can be cut into
    rows: int

    @staticmethod
    def of(nest: Nest, arrays: int, blocks: int, vector_cycles: float, shared: bool) -> "Demand":
        lengths = [nest.shape[axis] for axis in nest.axes("row") if nest.shape[axis] > 1] or [1]
        width = 1 if shared else lengths[-1]
        return Demand(arrays, blocks, prod(lengths) * vector_cycles, width, lengths[0])

    def time(self, copies: int) -> float:
        return self.cycles * -(-self.width // copies) / self.width

    def more(self, copies: int) -> int:
        """The next number of copies that makes the widest strip narrower."""
        return -(-self.width // (-(-self.width // copies) - 1))


def interval(demands: Mapping[str, Demand], copies: Mapping[str, int]) -> float:
    return max((each.time(copies[name]) for name, each in demands.items()), default=0)


def latency(demands: Mapping[str, Demand], copies: Mapping[str, int]) -> float:
    """The slowest layer, and the rows that each layer waits for."""
    lags = (
        each.time(copies[name]) * min(1, _LAG_ROWS / each.rows) for name, each in demands.items()
    )
    return interval(demands, copies) + sum(lags)


def grow(
    demands: Mapping[str, Demand],
    arrays: int,
    blocks: int,
    floor_cycles: float,
    latency_weight: float,
) -> Iterator[dict[str, int]]:
    """From one copy of each layer, ever more: each time for the layer that is furthest behind.

    With a `latency_weight` of 0 that is the slowest, which balances a pipeline. With 1, layers that
    are cheap to copy or have few rows get ahead, which makes the sum of their lags least.
    """
    copies = dict.fromkeys(demands, 1)
    arrays -= sum(each.arrays for each in demands.values())
    blocks -= sum(each.blocks for each in demands.values())

    def entry(name: str) -> tuple[float, str]:
        each = demands[name]
        return -each.time(copies[name]) / (each.arrays * each.cycles * each.rows) ** (
            latency_weight / 2
        ), name

    heap = sorted(map(entry, demands))
    yield dict(copies)
    while heap:
        name = heapq.heappop(heap)[1]
        each = demands[name]
        can_gain = copies[name] < each.width and each.time(copies[name]) > floor_cycles
        added = each.more(copies[name]) - copies[name] if can_gain else 0
        if added and added * each.arrays <= arrays and added * each.blocks <= blocks:
            copies[name] += added
            arrays, blocks = arrays - added * each.arrays, blocks - added * each.blocks
            heapq.heappush(heap, entry(name))
            yield dict(copies)
        elif not latency_weight:
            return
