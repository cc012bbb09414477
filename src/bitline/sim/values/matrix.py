"""MATMUL. An ideal one goes through float32 BLAS, in pieces short enough to be exact."""

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode.tables import DEPTH, DIM_COUNT, DST, GROUPS, INT8, KEEP, TYPE, Tables
from bitline.sim.decode.walk import affine, elements
from bitline.sim.native import call, kernel, pointer
from bitline.sim.values.arrays import COLUMNS, INPUT, LARGEST, OUTPUT, ROWS, WEIGHTS, Panels
from bitline.sim.values.machine import BLOCK_ELEMENTS, Lanes, Machine, arena, fetch, put

_EXACT = 1 << 24  # float32 holds every integer up to this
_SMALL_PANEL = 64  # weights; for fewer, calling BLAS costs more than it saves


@kernel
def _multiply(
    machine: Machine, x: int, x_pitch: int, w: int, w_pitch: int, sizes: tuple[int, int, int]
) -> None:
    """Multiply x[vectors, depth] by w[columns, depth] transposed, into the fourth row."""
    vectors, depth, columns = sizes
    if depth * columns < _SMALL_PANEL:
        a, b = pointer(x, np.float32), pointer(w, np.float32)
        out = pointer(machine.rows[3], np.float32)
        for m in range(vectors):
            for n in range(columns):
                total = np.float32(0)
                for k in range(depth):
                    total += a[m * x_pitch + k] * b[n * w_pitch + k]
                out[m * columns + n] = total
        return
    # Fortran takes all by address: five int32 sizes, float32 alpha and beta, and two letters.
    at = machine.blas_arguments
    words, reals = pointer(at, np.int32), pointer(at + 20, np.float32)
    letters = pointer(at + 28, np.uint8)
    words[0], words[1], words[2], words[3], words[4] = columns, vectors, depth, w_pitch, x_pitch
    reals[0], reals[1], letters[0], letters[1] = 1, 0, ord("T"), ord("N")
    shape = (at + 28, at + 29, at, at + 4, at + 8)
    call(machine.sgemm, shape + (at + 20, w, at + 12, x, at + 16, at + 24, machine.rows[3], at))  # noqa: RUF005


@kernel
def _add_panel(
    machine: Machine,
    block: tuple[int, int, int],
    panel: tuple[int, int, int, int],
    weights: int,
    largest_product: int,
) -> None:
    """Add a panel's share to the sums of a block of vectors, with its inputs and outputs."""
    (vectors, inputs, outputs), (first, rows, left, columns) = block, panel
    pieces = -(-rows // max(1, _EXACT // largest_product))
    length = -(-rows // pieces)
    for start in range(0, rows, length):
        x = machine.rows[1] + 4 * (first + start)
        sizes = vectors, min(length, rows - start), columns
        _multiply(machine, x, inputs, weights + 4 * start, rows, sizes)
        for m in range(vectors):
            sums = pointer(machine.rows[0] + 8 * (m * outputs + left), np.int64)
            part = pointer(machine.rows[3] + 4 * m * columns, np.float32)
            for n in range(columns):
                sums[n] += np.int32(part[n])


@kernel
def _add_analog(
    machine: Machine, step: int, event: int, samples: int, lanes: int, vectors: int, outputs: int
) -> None:
    """Add what the analog arrays read for a block of vectors to its sums."""
    rows, record = machine.rows, machine.analog_steps[step]
    where = record, machine.analog_scratch, rows[1], rows[3], samples, lanes, vectors, event
    call(machine.analog_kernel, where)
    sums, totals = pointer(rows[0], np.int64), pointer(rows[3], np.float64)
    for n in range(lanes * vectors * outputs):
        sums[n] += np.int64(np.rint(totals[n]))


@kernel
def _distinct_lanes(machine: Machine, inference: int) -> int:
    """Count the lanes before those that only fill a batch up, by repeating its last sample."""
    samples, lanes = machine.samples, machine.lanes
    while lanes > 1 and samples[inference, lanes - 1] == samples[inference, lanes - 2]:
        lanes -= 1
    return lanes


@kernel
def _meter(
    machine: Machine, step: int, inference: int, block: tuple[int, int], sizes: tuple[int, ...]
) -> None:
    """Count the activity of a block's operands, once for each sample that they stand for."""
    (first, count), rows, distinct = block, machine.rows, _distinct_lanes(machine, inference)
    lanes, times = min(count, distinct - first), distinct if machine.shared_steps[step] else 1
    where = machine.meter_steps[step], machine.meter_counts, rows[4], rows[1], rows[2]
    if lanes > 0:
        call(machine.meter_kernel, where + (lanes, times) + sizes)  # noqa: RUF005


@kernel
def matmul(
    tables: Tables,
    machine: Machine,
    panels: Panels,
    step: int,
    index: Array,
    lanes: Lanes,
    inference: int,
    event: int,
) -> None:
    """Execute a MATMUL, for as many lanes at a time as fit the cache."""
    dst, x, w = tables.steps[step, DST], tables.steps[step, DST + 1], tables.steps[step, DST + 2]
    rank = tables.views[x, DIM_COUNT]
    first_depth = rank - tables.steps[step, DEPTH]
    first_group = first_depth - tables.steps[step, GROUPS]
    vectors = elements(tables, x, 0, first_group, index)
    groups = elements(tables, x, first_group, first_depth, index)
    depth = elements(tables, x, first_depth, rank, index)
    columns = elements(tables, dst, first_depth, first_depth + 1, index)
    inputs, outputs = groups * depth, groups * columns
    keep = affine(tables, tables.steps[step, KEEP], index) > 0
    largest_x = 128 if tables.views[x, TYPE] == INT8 else 255
    weights_vary = w >= 0 and not machine.shared_views[w]
    together = 1 if weights_vary else max(1, BLOCK_ELEMENTS // (vectors * max(inputs, outputs)))
    runs, rows = machine.runs, machine.rows
    for first in range(lanes[0], lanes[1], together):
        count = min(together, lanes[1] - first)
        if w >= 0 and (weights_vary or first == lanes[0]):
            fetch(tables, w, runs[2], arena(tables, machine, w, first), True, rows[2])
        for i in range(count):
            address = arena(tables, machine, x, first + i)
            fetch(tables, x, runs[1], address, True, rows[1] + 4 * i * vectors * inputs)
            row = rows[0] + 8 * i * vectors * outputs
            if keep:
                fetch(tables, dst, runs[0], arena(tables, machine, dst, first + i), False, row)
            else:
                sums = pointer(row, np.int64)
                for n in range(vectors * outputs):
                    sums[n] = 0
        if machine.meter_kernel:
            _meter(machine, step, inference, (first, count), (vectors, groups, depth, columns))
        block = count * vectors, inputs, outputs
        for g in range(groups if w >= 0 else 0):
            largest = largest_x * (128 if tables.views[w, TYPE] == INT8 else 255)
            panel = g * depth, depth, g * columns, columns
            _add_panel(machine, block, panel, rows[2] + 4 * g * depth * columns, largest)
        first_panel, last_panel = panels.ranges[step, 0], panels.ranges[step, 1]
        if machine.analog_steps[step]:
            # What all samples of a batch share must not take the noise of the first among them.
            place = inference * machine.lanes + first
            numbers_at = np.int64(machine.samples.ctypes.data) + 8 * place
            samples = 0 if machine.shared_steps[step] else int(numbers_at)
            _add_analog(machine, step, event, samples, count, vectors, outputs)
            last_panel = first_panel
        for p in panels.table[first_panel:last_panel]:
            weights = np.int64(panels.weights.ctypes.data) + 4 * p[WEIGHTS]
            panel = p[INPUT], p[ROWS], p[OUTPUT], p[COLUMNS]
            _add_panel(machine, block, panel, int(weights), largest_x * p[LARGEST])
        for i in range(count):
            put(tables, machine, dst, first + i, False, rows[0] + 8 * i * vectors * outputs)
