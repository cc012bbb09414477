"""The host's WRITE and READ: between a view and the host's array, a lane at a time."""

import numpy as np

from bitline._types import Array
from bitline.sim.machine import Machine, arena, fetch, put
from bitline.sim.native import entry, kernel, pointer, widest_vectors
from bitline.sim.tables import FLOAT32, TYPE, Tables
from bitline.sim.walk import ELEMENTS, walk

Scaling = tuple[float, int, int, int]  # scale, zero, and the least and the greatest integer
UNSCALED: Scaling = 0.0, 0, 0, 0


@kernel
def _quantize(source: int, row: int, count: int, scaling: Scaling) -> None:
    widest_vectors()
    reals, wholes = pointer(source, np.float32), pointer(row, np.int64)
    scale, far = np.float32(scaling[0]), np.float32(2**62)
    for i in range(count):
        steps = np.rint(reals[i] / scale)
        steps = min(max(steps, -far), far) if steps == steps else np.float32(0)
        wholes[i] = min(max(np.int64(steps) + scaling[1], scaling[2]), scaling[3])


@kernel
def _dequantize(row: int, target: int, count: int, scaling: Scaling) -> None:
    wholes, reals = pointer(row, np.int64), pointer(target, np.float32)
    for i in range(count):
        reals[i] = (np.float64(wholes[i]) - scaling[1]) * scaling[0]


@entry
def transfer(
    tables: Tables,
    machine: Machine,
    view: int,
    index: Array,
    inference: int,
    writes: bool,
    at: int,
    scaling: Scaling,
) -> None:
    """`at` leads to [lanes, elements]: float32 if the view is that or has a scale, else int64."""
    runs, scaled = machine.runs[0], scaling[0] != 0
    walk(tables, view, index, inference, 0, False, runs)
    floats, count = tables.views[view, TYPE] == FLOAT32, pointer(runs, np.int64)[ELEMENTS]
    for lane in range(machine.lanes):
        own = at + lane * count * (4 if floats or scaled else 8)
        row = machine.rows[0] if scaled else own
        if writes:
            if scaled:
                _quantize(own, row, count, scaling)
            put(tables, machine, view, lane, floats, row)
        else:
            fetch(tables, view, runs, arena(tables, machine, view, lane), floats, row)
            if scaled:
                _dequantize(row, own, count, scaling)
