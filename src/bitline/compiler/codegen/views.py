"""A stage's loops, and the views of buffers and tile slots that move with them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import NamedTuple

from bitline._base.types import Shape
from bitline.compiler.codegen.pending import Allocation, MemoryAccess, Progress
from bitline.compiler.graph.nest import Box, Index, box_shape, intersect, region, whole_box
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import block_counts
from bitline.compiler.plan.plan import Buffer, Stage
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa.operands import Affine, Dim

Narrowed = Mapping[int, tuple[int, int]]  # for axes with no loop: points skipped, and points kept


class Held(NamedTuple):
    """A buffer of the Plan, and the memory that it got."""

    buffer: Buffer
    allocation: Allocation


def whole(allocation: Allocation, shape: Shape = ()) -> MemoryAccess:
    """Return all of an allocation, in order."""
    shape = shape if prod(shape) == prod(allocation.shape) and shape else allocation.shape
    dims = tuple(Dim(Affine(size), axis, 1) for axis, size in enumerate(shape))
    view = allocation.view((Affine(),) * len(shape), dims, shape=shape)
    return MemoryAccess(
        allocation, view, Progress(whole_box(allocation.shape), Affine(allocation.rows))
    )


class LoopFrame:
    """A loop frame gives coordinates in terms of a stage's loops."""

    def __init__(self, stage: Stage) -> None:
        self.stage = stage
        loops = work.loops(stage)
        self.axes = [axis for axis, _ in loops]
        self.counts = tuple(count for _, count in loops)
        self.lengths = box_shape(stage.box)

    def depth(self, indices: Sequence[Index]) -> int:
        """Return how many loops lie around a load of these coordinates."""
        moving = {axis for index in indices for axis, _ in index.terms}
        return max((loop + 1 for loop, axis in enumerate(self.axes) if axis in moving), default=0)

    def extent(self, index: Index) -> Affine:
        """Return a tile's extent, which shrinks in the last round of a loop that cuts unevenly."""
        tile = self.stage.tile
        full = int(index.extent(tile))
        for axis, coefficient in index.terms:
            if self.lengths[axis] % tile[axis]:
                steps = (0,) * self.axes.index(axis) + (-coefficient * tile[axis],)
                return Affine(full + coefficient * (self.lengths[axis] - tile[axis]), steps, full)
        return Affine(full)

    def dims(
        self, indices: Sequence[Index], axes: Sequence[int], narrowed: Narrowed, first: int = 0
    ) -> tuple[Dim, ...]:
        """Return a dim for each of the nest's `axes`. The indices are of the axes from `first`."""
        moves = {a: (i, c) for i, index in enumerate(indices, first) for a, c in index.terms}
        return tuple(
            Dim(
                Affine(narrowed[a][1]) if a in narrowed else self.extent(Index(((a, 1),))),
                *moves.get(a, (0, 0)),
            )
            for a in axes
        )

    def hull_dims(self, indices: Sequence[Index], first: int = 0) -> tuple[Dim, ...]:
        """Return a dim for each axis of the box around a tile's elements."""
        return tuple(Dim(self.extent(index), i, 1) for i, index in enumerate(indices, first))

    def _start(self, index: Index, origin: int, narrowed: Narrowed) -> Affine:
        corner, steps = index.offset - origin, [0] * len(self.axes)
        for axis, coefficient in index.terms:
            corner += coefficient * (self.stage.box[axis][0] + narrowed.get(axis, (0, 0))[0])
            if axis in self.axes:
                steps[self.axes.index(axis)] = coefficient * self.stage.tile[axis]
        return Affine(corner, tuple(steps))

    def in_buffer(
        self,
        held: Held,
        box: Box,
        indices: Sequence[Index],
        dims: tuple[Dim, ...],
        fill: float,
        touch: work.Touch,
        depth: int,
        narrowed: Narrowed,
    ) -> MemoryAccess:
        """Return a tile of a buffer, which holds `box` of the tensor that `indices` address."""
        buffer, allocation = held
        box, indices = box or ((0, 1),), indices or (Index(),)
        start = tuple(self._start(i, low, narrowed) for i, (low, _) in zip(indices, box))
        touched = region(indices, self.stage.box)
        outside = fill if intersect(touched, box) != touched else None
        if buffer.block:
            cut = block_counts(buffer)
            inside = [Affine() if axis in cut else corner for axis, corner in enumerate(start)]
            dims = tuple(replace(dim, axis=dim.axis + 1) for dim in dims)
            return self._in_tile(allocation, len(cut), inside, dims, depth, outside)
        view = allocation.view(start, dims, outside, box_shape(box))
        origin = [low for low, _ in buffer.box or box]
        return MemoryAccess(allocation, view, self._progress(allocation, origin, touch, depth))

    def _progress(
        self, allocation: Allocation, origin: list[int], touch: work.Touch, depth: int
    ) -> Progress:
        """Return how an access moves through an allocation's rows, inside `depth` loops."""
        box = tuple((a - low, b - low) for (a, b), low in zip(touch.box or ((0, 1),), origin))
        first, stop = origin[allocation.axis], min(box[allocation.axis][1], allocation.rows)
        for loop, axis in enumerate(self.axes[:depth]):
            low, high, step = touch.sweep(self.stage, axis)
            if step:
                steps = (0,) * loop + (step,)
                others = tuple(other for other in range(depth) if other != loop)
                passed = Affine(low - first + step, steps, allocation.rows)
                return Progress(box, Affine(high - first, steps, stop), passed, others)
        return Progress(box, Affine(stop))

    def slots(
        self, name: str, scope: Scope, dtype: str, shape: Shape, depth: int, least: int = 0
    ) -> Allocation:
        """Return room for the tiles in flight. Each of the outer `depth` loops makes a new one."""
        tiles, kept = prod(self.counts[:depth]), max(self.stage.buffering, least)
        ring = kept if kept < tiles else 0
        return Allocation(name, scope, self.stage.core, dtype, (tiles, *shape), ring=ring)

    def in_slot(
        self,
        allocation: Allocation,
        made_at: int,
        dims: tuple[Dim, ...],
        depth: int,
        skipped: Sequence[int] = (),
    ) -> MemoryAccess:
        """Return the current tile of slots made for `made_at` loops, seen from inside `depth`
        loops.
        """
        inside = [Affine(n) for n in skipped] or [Affine()] * (len(allocation.shape) - 1)
        return self._in_tile(allocation, made_at, inside, dims, depth)

    def _in_tile(
        self,
        allocation: Allocation,
        made_at: int,
        inside: Sequence[Affine],
        dims: tuple[Dim, ...],
        depth: int,
        fill: float | None = None,
    ) -> MemoryAccess:
        """Return a view from the corner `inside` of the tile that the outer loops have reached."""
        steps = tuple(prod(self.counts[loop + 1 : made_at]) for loop in range(made_at))
        view = allocation.view((Affine(0, steps), *inside), dims, fill)
        after = Affine(1, steps)
        progress = Progress(whole_box(allocation.shape), after, after, tuple(range(made_at, depth)))
        return MemoryAccess(allocation, view, progress)
