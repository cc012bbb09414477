"""A view, at one event, as runs of evenly spaced elements. One walk serves a whole batch."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.validate import MAX_DIMS
from bitline.sim.decode.tables import (
    AXES,
    AXIS_LENGTH,
    AXIS_START,
    AXIS_STRIDE,
    BASE,
    CAP,
    DIM_AXIS,
    DIM_COUNT,
    DIM_SIZE,
    DIM_STEP,
    DIMS,
    FIRST_LOOP,
    HAS_FILL,
    OFFSET,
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
    """Allocate room for the runs of any view of at most so many elements."""
    return np.empty(RUNS + 2 * elements, np.int64)


@kernel
def affine(tables: Tables, row: int, index: Array) -> int:
    """Evaluate a row of the affine table at the loop indices `index`."""
    value: int = tables.affines[row, OFFSET]
    for loop in range(len(index)):
        value += tables.affines[row, FIRST_LOOP + loop] * index[loop]
    return int(min(value, tables.affines[row, CAP]))


@kernel
def elements(tables: Tables, view: int, first: int, stop: int, index: Array) -> int:
    """Return the product of the sizes of a view's dims from `first` up to `stop`."""
    total = 1
    for dim in range(first, stop):
        total *= affine(tables, tables.dims[tables.views[view, DIMS] + dim, DIM_SIZE], index)
    return total


@kernel
def _as_footprint(tables: Tables, view: int, dims: int, runs: int) -> int:
    """Rewrite the dims to touch the same bytes in the order of memory, once where possible."""
    listing, axes = pointer(runs, np.int64), tables.views[view, AXES]
    for dim in range(dims):
        if listing[_STEP + dim] < 0:
            listing[_AT + listing[_AXIS + dim]] += listing[_STEP + dim] * (listing[_SIZE + dim] - 1)
            listing[_STEP + dim] *= -1
        listing[_INDEX + dim] = (
            listing[_STEP + dim] * tables.axes[axes + listing[_AXIS + dim], AXIS_STRIDE]
        )
        for place in range(dim, 0, -1):
            if listing[_INDEX + place - 1] < listing[_INDEX + place]:
                for field in (_SIZE + place, _AXIS + place, _STEP + place, _INDEX + place):
                    listing[field - 1], listing[field] = listing[field], listing[field - 1]
    kept = 0
    for dim in range(dims):
        size, axis, step = listing[_SIZE + dim], listing[_AXIS + dim], listing[_STEP + dim]
        if step and kept and listing[_AXIS + kept - 1] == axis:
            apart = listing[_STEP + kept - 1] // step
            windows_touch = 0 < apart <= size and apart * step == listing[_STEP + kept - 1]
            if windows_touch:
                kept -= 1
                size += (listing[_SIZE + kept] - 1) * apart
        if step:
            listing[_SIZE + kept], listing[_AXIS + kept], listing[_STEP + kept] = size, axis, step
            kept += 1
    return kept


@kernel
def _append(runs: int, offset: int, length: int) -> None:
    """Add a run to a list, or lengthen the last run if this one continues it."""
    listing = pointer(runs, np.int64)
    last = RUNS + 2 * listing[COUNT] - 2
    if offset == OUTSIDE:
        joins = listing[COUNT] > 0 and listing[last] == OUTSIDE
    else:
        joins = (
            listing[COUNT] > 0
            and listing[last] != OUTSIDE
            and listing[last] + listing[last + 1] * listing[STRIDE] == offset
        )
    if joins:
        listing[last + 1] += length
    elif length:
        listing[last + 2], listing[last + 3] = offset, length
        listing[COUNT] += 1


@kernel
def _inside(at: int, step: int, size: int, length: int) -> tuple[int, int]:
    """Return the range of i for which at + i * step is a coordinate of an axis of that length."""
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
    listing, views, axes = pointer(runs, np.int64), tables.views, tables.axes
    first_axis, rank, ring = views[view, AXES], views[view, RANK], views[view, RING]
    for axis in range(rank):
        listing[_AT + axis] = affine(tables, axes[first_axis + axis, AXIS_START], index)
    dims, total = 0, 1
    for dim in range(views[view, DIMS] + skip, views[view, DIMS] + views[view, DIM_COUNT]):
        size = affine(tables, tables.dims[dim, DIM_SIZE], index)
        if size > 1:
            total *= size
            listing[_SIZE + dims] = size
            listing[_AXIS + dims] = tables.dims[dim, DIM_AXIS]
            listing[_STEP + dims] = tables.dims[dim, DIM_STEP]
            dims += 1
    if footprint and rank:
        dims = _as_footprint(tables, view, dims, runs)
    size, moving, step = 1, -1, 0
    if dims:
        dims -= 1
        size, step = listing[_SIZE + dims], listing[_STEP + dims]
        moving = listing[_AXIS + dims] if step else -1
    listing[COUNT], listing[ELEMENTS], listing[STRAYED] = 0, total, 0
    listing[STRIDE] = step * axes[first_axis + moving, AXIS_STRIDE] if step else 0
    for dim in range(dims):
        listing[_INDEX + dim] = 0
    ring_axis = views[view, RING_AXIS]
    turned = 0  # how far the ring has moved on by this inference
    if ring:
        per_inference = axes[first_axis + ring_axis, AXIS_LENGTH]
        turned = (inference * per_inference + views[view, RING_START]) % ring
    # The dim around the last has a loop of its own, if it can leave the rest of the work outside.
    rows, row_axis, row_step = 1, -1, 0
    if dims and (
        listing[_STEP + dims - 1] == 0 or listing[_AXIS + dims - 1] not in (moving, ring_axis)
    ):
        dims -= 1
        rows, row_step = listing[_SIZE + dims], listing[_STEP + dims]
        row_axis = listing[_AXIS + dims] if row_step else -1
    row_bytes = row_step * axes[first_axis + row_axis, AXIS_STRIDE] if row_step else 0
    moving_bytes = axes[first_axis + moving, AXIS_STRIDE] if step else 0
    while True:
        offset, first, stop, first_row, stop_row = views[view, BASE], 0, size, 0, rows
        is_outside = False
        for axis in range(rank):
            at, length = listing[_AT + axis], axes[first_axis + axis, AXIS_LENGTH]
            if axis == moving:
                first, stop = _inside(at, step, size, length)
                continue
            if axis == row_axis:
                first_row, stop_row = _inside(at, row_step, rows, length)
            elif at < 0 or at >= length:
                is_outside = True
            if axis == ring_axis:
                at = (at + turned) % ring
            offset += at * axes[first_axis + axis, AXIS_STRIDE]
        if is_outside:
            first_row = stop_row = 0
        if (stop - first) * (stop_row - first_row) < size * rows and not views[view, HAS_FILL]:
            listing[STRAYED] = 1
        start, outside = listing[_AT + moving] if step else 0, first_row * size
        for row in range(first_row, stop_row):
            if outside + first:
                _append(runs, OUTSIDE, outside + first)
            done = first
            while done < stop:
                at, length = start + done * step, stop - done
                if step and moving == ring_axis:
                    at = (at + turned) % ring
                    length = min(length, (ring - 1 - at if step > 0 else at) // abs(step) + 1)
                _append(runs, offset + row * row_bytes + at * moving_bytes, length)
                done += length
            outside = size - stop
        outside += (rows - stop_row) * size
        if outside:
            _append(runs, OUTSIDE, outside)
        dim = dims - 1
        while dim >= 0 and listing[_INDEX + dim] == listing[_SIZE + dim] - 1:
            listing[_AT + listing[_AXIS + dim]] -= listing[_STEP + dim] * listing[_INDEX + dim]
            listing[_INDEX + dim] = 0
            dim -= 1
        if dim < 0:
            return
        listing[_INDEX + dim] += 1
        listing[_AT + listing[_AXIS + dim]] += listing[_STEP + dim]
