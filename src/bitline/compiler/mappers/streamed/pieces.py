"""A layer cut among cores and into steps, with what one core's share roughly needs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product
from math import ceil, prod
from typing import NamedTuple

from bitline._base.types import Shape
from bitline.compiler.estimate.units import UnitWork, unit_work
from bitline.compiler.graph.nest import Box, Index, Nest, box_shape
from bitline.compiler.graph.nodes import Node
from bitline.compiler.mappers.common.tiles import Pinned
from bitline.compiler.plan import work
from bitline.compiler.plan.plan import Stage
from bitline.hardware.chip.schema import Chip

Ranges = tuple[tuple[int, int], ...]
Cuts = tuple[tuple[int, Ranges], ...]  # axes of a nest; neighbouring cores differ in the last
Layout = tuple[tuple[int, int], ...]  # the axes of a tensor that are cut, with their parts
_SHARERS = 3  # a tuned guess: a layer that runs beside others gets so small a part of `register`


class Read(NamedTuple):
    """This is what one core reads of an operand."""

    input: int
    cores: int  # that read such a part
    size_bytes: int
    layout: Layout
    step_bytes: int  # in one step
    passes: float  # over those bytes, if they must be loaded again for each step
    by_outer_steps: (
        bool  # a step's part serves a whole round of the inner loop, as a head's keys do
    )


@dataclass(frozen=True)
class Needs:
    """These figures are for the core with the largest share."""

    cores: int
    steps: int
    units: UnitWork
    busy_cycles: float  # if it had the core to itself
    reads: tuple[Read, ...]
    layout: Layout
    result_bytes: int
    step_bytes: int  # of its result
    register_bytes: int  # for its smallest tiles that keep the matrix unit busy


class Piece(NamedTuple):
    node: Node
    cuts: Cuts
    pinned: Pinned
    needs: Needs

    def stages(self) -> Iterator[Stage]:
        """Yield a stage for each core. Those that share a sum pass it on to the next."""
        nest = self.node.nests[0]
        for core, box in enumerate(_boxes(nest, self.cuts)):
            is_last = all(box[axis][1] == nest.shape[axis] for axis in nest.axes("depth"))
            yield Stage(self.node.name, 0, core, box, next=None if is_last else core + 1)


def _boxes(nest: Nest, cuts: Cuts) -> Iterator[Box]:
    for ranges in product(*(ranges for _, ranges in cuts)):
        chosen = {axis: ends for (axis, _), ends in zip(cuts, ranges)}
        yield tuple(chosen.get(axis, whole) for axis, whole in enumerate(nest.box))


def _likely_tile(nest: Nest, step: Shape, pinned: Pinned, sums: float, chip: Chip) -> Shape:
    """Return a tile of about so many sums. The real one is chosen later."""
    tile, fixed = list(step), dict(pinned)
    across = [axis for axis in nest.axes("group", "column") if step[axis] > 1]
    width = chip.matrix.weights_per_row
    for axis in (axis for axis in reversed(across) if axis not in fixed):
        tile[axis] = min(step[axis], width)
        width = max(width // tile[axis], 1)
    for axis in (axis for axis in nest.axes("row") if axis not in fixed):
        parts = ceil(prod(tile[a] for a in nest.axes("row", "group", "column")) / sums)
        tile[axis] = ceil(tile[axis] / parts)
    return tuple(tile)


def _layout(indices: Sequence[Index], cuts: Cuts) -> Layout:
    parts = {axis: len(ranges) for axis, ranges in cuts if len(ranges) > 1}
    return tuple(
        (place, parts[axis])
        for place, index in enumerate(indices)
        for axis, _ in index.terms
        if axis in parts
    )


def _bytes(indices: Sequence[Index], sizes: Shape, tensor: Node) -> int:
    lengths = (min(int(index.extent(sizes)), n) for index, n in zip(indices, tensor.shape))
    return prod(lengths) * tensor.itemsize if indices else tensor.size * tensor.itemsize


def _needs(node: Node, cuts: Cuts, pinned: Pinned, chip: Chip) -> Needs:
    nest, unit = node.nests[0], work.unit_of(node, chip)
    box = next(_boxes(nest, cuts))
    sizes, fixed = box_shape(box), dict(pinned)
    step = tuple(min(fixed.get(axis, size), size) for axis, size in enumerate(sizes))
    counts = {axis: ceil(sizes[axis] / step[axis]) for axis in fixed}
    sums = chip.memory.register_.size / (2 * work.SUM_BYTES) / (_SHARERS if pinned else 1)
    tile = _likely_tile(nest, step, pinned, sums, chip)
    senders = sum(len(ranges) > 1 for axis, ranges in cuts if nest.roles[axis] == "depth")
    units = unit_work(node, Stage(node.name, 0, 0, box, tile=tile), senders, chip)
    result_bytes = _bytes(nest.output, sizes, node)
    if unit == "dma":
        units = UnitWork(shared=chip.memory.shared.cost.cycles(2 * result_bytes))
    outputs = nest.axes("row", "group", "column")
    tiles = prod(ceil(sizes[axis] / tile[axis]) for axis in outputs)
    in_turn = units.matrix + tiles * units.delay + units.vector
    busy_cycles = max(units.matrix, units.vector, units.shared, in_turn / 2, in_turn / tiles)

    def read(operand: int) -> Read:
        access = nest.operands[operand]
        x = node.inputs[access.input]
        moving = {axis for index in access.indices for axis, _ in index.terms}
        passes = prod(count for axis, count in counts.items() if axis not in moving)
        size_bytes, step_bytes = (_bytes(access.indices, shape, x) for shape in (sizes, step))
        # Of the cores that share a sum, only the last applies the formula.
        cores = prod(len(ranges) for a, ranges in cuts if operand < 2 or nest.roles[a] != "depth")
        layout = _layout(access.indices, cuts)
        looping = [axis for axis, count in counts.items() if count > 1]
        by_outer_steps = passes > 1 and looping[0] in moving
        return Read(access.input, cores, size_bytes, layout, step_bytes, passes, by_outer_steps)

    least = _likely_tile(nest, step, pinned, chip.matrix.rows * chip.matrix.weights_per_row, chip)
    register_bytes = 2 * work.SUM_BYTES * prod(least[axis] for axis in outputs)
    if unit != "matrix":
        register_bytes = work.SUM_BYTES * max(prod(step[a] for a in fixed), chip.vector.lanes)
    return Needs(
        cores=prod(len(ranges) for _, ranges in cuts),
        steps=prod(counts.values()),
        units=units,
        busy_cycles=busy_cycles,
        reads=tuple(map(read, range(len(nest.operands)))),
        layout=_layout(nest.output, cuts),
        result_bytes=result_bytes,
        step_bytes=_bytes(nest.output, step, node),
        register_bytes=register_bytes,
    )


class Pieces:
    """This makes pieces. Deep models repeat their layers, so equal ones are worked out once."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self._kinds: dict[object, int] = {}
        self._kind_of: dict[Node, int] = {}
        self._known: dict[tuple[int, Cuts, Pinned], Needs] = {}

    def of(self, node: Node, cuts: Cuts = (), pinned: Pinned = ()) -> Piece:
        if node not in self._kind_of:
            inputs = tuple((x.shape, x.dtype) for x in node.inputs)
            kind = type(node.op), node.nests[0], node.epilogue, node.dtype, inputs
            self._kind_of[node] = self._kinds.setdefault(kind, len(self._kinds))
        if (key := (self._kind_of[node], cuts, pinned)) not in self._known:
            self._known[key] = _needs(node, cuts, pinned, self.chip)
        return Piece(node, cuts, pinned, self._known[key])
