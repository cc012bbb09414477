"""How many copies of its weights each layer gets. Each copy takes a strip of the layer's points."""

import heapq
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from math import prod

from bitline.compiler.graph.nest import Box, Nest
from bitline.compiler.mappers.common.split import cut


def strip_axis(nest: Nest) -> int | None:
    """Return the innermost axis of points, so that all copies work on the same row at once."""
    return next((axis for axis in reversed(nest.axes("row")) if nest.shape[axis] > 1), None)


def strips(nest: Nest, box: Box, parts: int) -> list[Box]:
    """Cut a box into at most so many strips of points, one for each copy of the weights."""
    if (axis := strip_axis(nest)) is None:
        return [box]
    return [(*box[:axis], span, *box[axis + 1 :]) for span in cut(nest.shape[axis], parts)]


@dataclass(frozen=True)
class Demand:
    """A demand says what one copy of a layer's weights takes, and how fast it is."""

    arrays: int
    blocks: int
    cycles: float  # for all the layer's points
    width: int  # the most strips that it can be cut into

    @staticmethod
    def of(nest: Nest, arrays: int, blocks: int, vector_cycles: float, shared: bool) -> "Demand":
        lengths = [nest.shape[axis] for axis in nest.axes("row") if nest.shape[axis] > 1] or [1]
        width = 1 if shared else lengths[-1]
        return Demand(arrays, blocks, prod(lengths) * vector_cycles, width)

    def time(self, copies: int) -> float:
        """Return the cycles of the widest strip, with so many copies."""
        return self.cycles * -(-self.width // copies) / self.width

    def more(self, copies: int) -> int:
        """Return the next number of copies that makes the widest strip narrower."""
        return -(-self.width // (-(-self.width // copies) - 1))


def interval(demands: Mapping[str, Demand], copies: Mapping[str, int]) -> float:
    """Return the cycles of the slowest layer, which sets the pace of the pipeline."""
    return max((demand.time(copies[name]) for name, demand in demands.items()), default=0)


def grow(
    demands: Mapping[str, Demand], arrays: int, blocks: int, floor_cycles: float
) -> Iterator[dict[str, int]]:
    """Yield ever more copies, each time adding some to the slowest layer, while it can have any."""
    copies = dict.fromkeys(demands, 1)
    arrays -= sum(demand.arrays for demand in demands.values())
    blocks -= sum(demand.blocks for demand in demands.values())
    heap = sorted((-demand.time(1), name) for name, demand in demands.items())
    yield dict(copies)
    while heap:
        name = heapq.heappop(heap)[1]
        demand = demands[name]
        can_gain = copies[name] < demand.width and demand.time(copies[name]) > floor_cycles
        added = demand.more(copies[name]) - copies[name] if can_gain else 0
        if not added or added * demand.arrays > arrays or added * demand.blocks > blocks:
            return
        copies[name] += added
        arrays, blocks = arrays - added * demand.arrays, blocks - added * demand.blocks
        heapq.heappush(heap, (-demand.time(copies[name]), name))
        yield dict(copies)
