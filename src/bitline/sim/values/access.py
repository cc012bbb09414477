"""Moving a view's elements between chip memory and a row, in which they lie side by side.

A row's type is called `work`, and is INT32, INT64 or FLOAT32. Bytes may also stay as they are, with
INT8, or be read as FLIPPED or INT16 for a product.
Other pairs of types meet in a spare row.
"""

from typing import Any

import numpy as np

from bitline.sim.decode.tables import BOOL, FLOAT32, INT8, INT16, INT32, INT64
from bitline.sim.decode.walk import COUNT, ELEMENTS, OUTSIDE, RUNS, STRIDE
from bitline.sim.moves import fill_with, move
from bitline.sim.native import bytes_of, kernel, pointer, widest_vectors

FLIPPED = -1  # the type of a row of bytes whose top bits are flipped


@kernel
def _load(runs: int, arena: int, dtype: Any, fill: int, row: int, work: Any, flips: int) -> None:
    widest_vectors()
    listing = pointer(runs, np.int64)
    stride = listing[STRIDE] // bytes_of(dtype)
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        offset, length, out = listing[run], listing[run + 1], pointer(row, work)
        source = pointer(arena + offset, dtype)
        if offset == OUTSIDE or stride == 0:
            fill_with(length, out, (fill if offset == OUTSIDE else source[0]) ^ flips)
        else:
            move(length, source, stride, out, 1, flips)
        row += length * bytes_of(work)


@kernel
def _store(runs: int, arena: int, dtype: Any, row: int, work: Any) -> None:
    widest_vectors()
    listing = pointer(runs, np.int64)
    stride = listing[STRIDE] // bytes_of(dtype)
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        offset, length = listing[run], listing[run + 1]
        if offset != OUTSIDE:
            move(length, pointer(row, work), 1, pointer(arena + offset, dtype), stride, 0)
        row += length * bytes_of(work)


@kernel
def _cast(count: int, row: int, dtype: Any, to: int, work: Any) -> None:
    widest_vectors()
    source, out = pointer(row, dtype), pointer(to, work)
    for i in range(count):
        out[i] = source[i]


@kernel
def _whole_parts(count: int, row: int, to: int, work: int) -> None:
    """Turn floats into integers, towards zero. NaN, and what is too large for an int64, gives 0."""
    widest_vectors()
    reals, words, beyond = pointer(row, np.float32), pointer(to, np.int32), np.int32(0)
    if work == INT32:  # which processors convert many at a time, if the results fit
        for i in range(count):
            fits = abs(reals[i]) < np.float32(2**31)
            words[i] = np.int32(reals[i] if fits else np.float32(0))
            beyond = np.int32(beyond | (not fits))
        if not beyond:
            return
    for i in range(count):
        whole = np.int64(reals[i]) if abs(reals[i]) < 9e18 else np.int64(0)
        if work == INT32:
            words[i] = whole
        else:
            pointer(to, np.int64)[i] = whole


@kernel
def _convert(count: int, row: int, kind: int, to: int, work: int) -> None:
    """Write a row of one type to another row, as another type. Integers wrap."""
    if kind == FLOAT32:
        _whole_parts(count, row, to, work)
    elif kind == INT32 and work == FLOAT32:
        _cast(count, row, np.int32, to, np.float32)
    elif kind == INT32:
        _cast(count, row, np.int32, to, np.int64)
    elif work == FLOAT32:
        _cast(count, row, np.int64, to, np.float32)
    else:
        _cast(count, row, np.int64, to, np.int32)


@kernel
def _flags(count: int, row: int, work: int, to: int) -> None:
    """Write an int32 for each element of a row: 1 unless it is zero."""
    out = pointer(to, np.int32)
    for i in range(count):
        if work == FLOAT32:
            out[i] = pointer(row, np.float32)[i] != 0
        elif work == INT64:
            out[i] = pointer(row, np.int64)[i] != 0
        else:
            out[i] = pointer(row, np.int32)[i] != 0


@kernel
def row_type(kind: int) -> int:
    """Return the type of the rows that hold any element of a view's type."""
    return kind if kind in (INT64, FLOAT32) else INT32


@kernel
def load(runs: int, arena: int, kind: int, fill: int, row: int, work: int, spare: int) -> None:
    """Load runs of type `kind` from the arena at that address. A float's `fill` is its bits."""
    if work in (INT8, FLIPPED):
        _load(runs, arena, np.int8, fill, row, np.int8, 0x80 * (work == FLIPPED))
    elif work == INT16 and kind == INT8:
        _load(runs, arena, np.int8, fill, row, np.int16, 0)
    elif work == INT16:
        _load(runs, arena, np.uint8, fill, row, np.int16, 0)
    else:
        first = row if work == row_type(kind) else spare
        if kind == INT8:
            _load(runs, arena, np.int8, fill, first, np.int32, 0)
        elif kind == INT16:
            _load(runs, arena, np.int16, fill, first, np.int32, 0)
        elif kind in (INT32, FLOAT32):
            _load(runs, arena, np.int32, fill, first, np.int32, 0)
        elif kind == INT64:
            _load(runs, arena, np.int64, fill, first, np.int64, 0)
        else:
            _load(runs, arena, np.uint8, fill, first, np.int32, 0)
        if first != row:
            _convert(pointer(runs, np.int64)[ELEMENTS], spare, row_type(kind), row, work)


@kernel
def store(runs: int, arena: int, kind: int, row: int, work: int, spare: int) -> None:
    """Store a row into runs of type `kind`. Floats go to integers towards zero."""
    if work == INT8:
        _store(runs, arena, np.int8, row, np.int8)
        return
    count, last = pointer(runs, np.int64)[ELEMENTS], spare
    if kind == BOOL:
        _flags(count, row, work, spare)
    elif work != row_type(kind):
        _convert(count, row, work, spare, row_type(kind))
    else:
        last = row
    if kind == INT16:
        _store(runs, arena, np.int16, last, np.int32)
    elif kind in (INT32, FLOAT32):
        _store(runs, arena, np.int32, last, np.int32)
    elif kind == INT64:
        _store(runs, arena, np.int64, last, np.int64)
    else:
        _store(runs, arena, np.int8, last, np.int32)
