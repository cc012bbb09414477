"""Moving a view's elements between chip memory and a row of int64s or float32s."""

from typing import Any

import numpy as np

from bitline.sim.decode.tables import BOOL, FLOAT32, INT8, INT16, INT32, INT64
from bitline.sim.decode.walk import COUNT, ELEMENTS, OUTSIDE, RUNS, STRIDE
from bitline.sim.native import Pointer, kernel, pointer, widest_vectors


@kernel
def _load(runs: int, arena: int, dtype: Any, item: int, fill: float, row: int, work: Any) -> None:
    widest_vectors()
    listing, out, done = pointer(runs, np.int64), pointer(row, work), 0
    stride = listing[STRIDE] // item
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        source, length = pointer(arena + listing[run], dtype), listing[run + 1]
        if listing[run] == OUTSIDE:
            for i in range(length):
                out[done + i] = fill
        elif stride == 1:
            for i in range(length):
                out[done + i] = source[i]
        else:
            for i in range(length):
                out[done + i] = source[i * stride]
        done += length


@kernel
def load(runs: int, arena: int, kind: int, fill: float, row: int, work: Any) -> None:
    """Load runs of type `kind` from the arena at that address, into a row of type `work`."""
    if kind == INT8:
        _load(runs, arena, np.int8, 1, fill, row, work)
    elif kind == INT16:
        _load(runs, arena, np.int16, 2, fill, row, work)
    elif kind == INT32:
        _load(runs, arena, np.int32, 4, fill, row, work)
    elif kind == INT64:
        _load(runs, arena, np.int64, 8, fill, row, work)
    elif kind == FLOAT32:
        _load(runs, arena, np.float32, 4, fill, row, work)
    else:
        _load(runs, arena, np.uint8, 1, fill, row, work)


@kernel
def _store(runs: int, arena: int, dtype: Any, item: int, values: Pointer) -> None:
    widest_vectors()
    listing, done = pointer(runs, np.int64), 0
    stride = listing[STRIDE] // item
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        target, length = pointer(arena + listing[run], dtype), listing[run + 1]
        if listing[run] != OUTSIDE and stride == 1:
            for i in range(length):
                target[i] = values[done + i]
        elif listing[run] != OUTSIDE:
            for i in range(length):
                target[i * stride] = values[done + i]
        done += length


@kernel
def store(runs: int, arena: int, kind: int, row: int, floats: bool) -> None:
    """Store a row into runs, which uses the row up.

    Floats go to integers towards zero, and integers wrap.

    A row of floats must have room for as many int64s.
    """
    reals, wholes = pointer(row, np.float32), pointer(row, np.int64)
    count = pointer(runs, np.int64)[ELEMENTS]
    if kind == FLOAT32:
        _store(runs, arena, np.float32, 4, reals)
        return
    if floats:
        for i in range(count - 1, -1, -1):
            real = reals[i]
            wholes[i] = real != 0 if kind == BOOL else int(real) if abs(real) < 9e18 else 0
    elif kind == BOOL:
        for i in range(count):
            wholes[i] = wholes[i] != 0
    if kind == INT16:
        _store(runs, arena, np.int16, 2, wholes)
    elif kind == INT32:
        _store(runs, arena, np.int32, 4, wholes)
    elif kind == INT64:
        _store(runs, arena, np.int64, 8, wholes)
    else:
        _store(runs, arena, np.int8, 1, wholes)
