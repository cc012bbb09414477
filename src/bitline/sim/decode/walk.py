"""A view, at one event, as runs of evenly spaced elements. One walk serves a whole batch."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.validate import MAX_DIMS
from bitline.sim.decode.tables import (
    AXES,
    BASE,
    DIM_COUNT,
    DIMS,
    HAS_FILL,
    RANK,
    RING,
    RING_AXIS,
    RING_START,
    Tables,
)
from bitline.sim.native import kernel, pointer

OUTSIDE = -1  # the offset of a run that lies outside its buffer's shape
# A list of runs is these int64s, then working space, then an offset and a length for each run.
COUNT, STRIDE, ELEMENTS, STRAYED = range(4)
_SIZE, _AXIS, _STEP, _INDEX, _AT = (4 + MAX_DIMS * i for i in range(5))
RUNS = 4 + 5 * MAX_DIMS


def run_list(elements: int) -> Array:
    """Room for the runs of any view of at most so many elements."""
    return np.empty(RUNS + 2 * elements, np.int64)


@kernel
def affine(tables: Tables, row: int, index: Array) -> int:
    value: int = tables.affines[row, 0]
    for loop in range(len(index)):
        value += tables.affines[row, 2 + loop] * index[loop]
    return int(min(value, tables.affines[row, 1]))


@kernel
def elements(tables: Tables, view: int, first: int, stop: int, index: Array) -> int:
    """In the dims of a view from `first` up to `stop`."""
    total = 1
    for dim in range(first, stop):
        total *= affine(tables, tables.dims[tables.views[view, DIMS] + dim, 0], index)
    return total


@kernel
def _as_footprint(tables: Tables, view: int, dims: int, runs: int) -> int:
    """Rewrite the dims to touch the same bytes in the order of memory, once where possible."""
    r, axes = pointer(runs, np.int64), tables.views[view, AXES]
    for dim in range(dims):
        if r[_STEP + dim] < 0:
            r[_AT + r[_AXIS + dim]] += r[_STEP + dim] * (r[_SIZE + dim] - 1)
            r[_STEP + dim] *= -1
        r[_INDEX + dim] = r[_STEP + dim] * tables.axes[axes + r[_AXIS + dim], 1]
        for place in range(dim, 0, -1):
            if r[_INDEX + place - 1] < r[_INDEX + place]:
                for field in (_SIZE + place, _AXIS + place, _STEP + place, _INDEX + place):
                    r[field - 1], r[field] = r[field], r[field - 1]
    kept = 0
    for dim in range(dims):
        size, axis, step = r[_SIZE + dim], r[_AXIS + dim], r[_STEP + dim]
        if step and kept and r[_AXIS + kept - 1] == axis:
            apart = r[_STEP + kept - 1] // step
            if 0 < apart <= size and apart * step == r[_STEP + kept - 1]:  # windows that touch
                kept -= 1
                size += (r[_SIZE + kept] - 1) * apart
        if step:
            r[_SIZE + kept], r[_AXIS + kept], r[_STEP + kept] = size, axis, step
            kept += 1
    return kept


@kernel
def _append(runs: int, offset: int, length: int) -> None:
    r = pointer(runs, np.int64)
    last = RUNS + 2 * r[COUNT] - 2
    if offset == OUTSIDE:
        joins = r[COUNT] > 0 and r[last] == OUTSIDE
    else:
        joins = r[COUNT] > 0 and r[last] != OUTSIDE and r[last] + r[last + 1] * r[STRIDE] == offset
    if joins:
        r[last + 1] += length
    elif length:
        r[last + 2], r[last + 3] = offset, length
        r[COUNT] += 1


@kernel
def _inside(at: int, step: int, size: int, length: int) -> tuple[int, int]:
    """The range of i for which at + i * step is a coordinate of an axis of that length."""
    if step < 0:
        at, step = length - 1 - at, -step
    first = min(size, (step - 1 - at) // step) if at < 0 else 0
    stop = size if at + (size - 1) * step < length else (length - at + step - 1) // step
    return first, max(first, stop)


@kernel
def walk(
    tables: Tables, view: int, index: Array, inference: int, skip: int, footprint: bool, runs: int
) -> None:
    """List the elements of a view in order, without its first `skip` dims; or its `footprint`."""
    r, views, axes = pointer(runs, np.int64), tables.views, tables.axes
    first_axis, rank, ring = views[view, AXES], views[view, RANK], views[view, RING]
    for axis in range(rank):
        r[_AT + axis] = affine(tables, axes[first_axis + axis, 2], index)
    dims, total = 0, 1
    for dim in range(views[view, DIMS] + skip, views[view, DIMS] + views[view, DIM_COUNT]):
        size = affine(tables, tables.dims[dim, 0], index)
        if size > 1:
            r[_SIZE + dims], total = size, total * size
            r[_AXIS + dims], r[_STEP + dims] = tables.dims[dim, 1], tables.dims[dim, 2]
            dims += 1
    if footprint and rank:
        dims = _as_footprint(tables, view, dims, runs)
    size, moving, step = 1, -1, 0
    if dims:
        dims -= 1
        size, step = r[_SIZE + dims], r[_STEP + dims]
        moving = r[_AXIS + dims] if step else -1
    r[COUNT], r[ELEMENTS], r[STRAYED] = 0, total, 0
    r[STRIDE] = step * axes[first_axis + moving, 1] if step else 0
    for dim in range(dims):
        r[_INDEX + dim] = 0
    ring_axis = views[view, RING_AXIS]
    turned = (
        (inference * axes[first_axis + ring_axis, 0] + views[view, RING_START]) % ring
        if ring
        else 0
    )
    while True:
        offset, first, stop = views[view, BASE], 0, size
        for axis in range(rank):
            at = r[_AT + axis]
            if axis != moving:
                if at < 0 or at >= axes[first_axis + axis, 0]:
                    stop = 0
                offset += ((at + turned) % ring if axis == ring_axis else at) * axes[
                    first_axis + axis, 1
                ]
        if stop and step:
            first, stop = _inside(r[_AT + moving], step, size, axes[first_axis + moving, 0])
        if stop - first < size and not views[view, HAS_FILL]:
            r[STRAYED] = 1
        if first:
            _append(runs, OUTSIDE, first)
        while first < stop:
            length, moved = stop - first, 0
            if step:
                at = r[_AT + moving] + first * step
                if moving == ring_axis:
                    at = (at + turned) % ring
                    length = min(length, (ring - 1 - at if step > 0 else at) // abs(step) + 1)
                moved = at * axes[first_axis + moving, 1]
            _append(runs, offset + moved, length)
            first += length
        if stop < size:
            _append(runs, OUTSIDE, size - stop)
        dim = dims - 1
        while dim >= 0 and r[_INDEX + dim] == r[_SIZE + dim] - 1:
            r[_AT + r[_AXIS + dim]] -= r[_STEP + dim] * r[_INDEX + dim]
            r[_INDEX + dim] = 0
            dim -= 1
        if dim < 0:
            return
        r[_INDEX + dim] += 1
        r[_AT + r[_AXIS + dim]] += r[_STEP + dim]
