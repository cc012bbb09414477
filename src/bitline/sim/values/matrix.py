"""MATMUL: exact products of weights from views or arrays, or what analog arrays read."""

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode import tables as t
from bitline.sim.decode.tables import DST, FLOAT32, INT8, INT32, Tables
from bitline.sim.decode.walk import affine, elements
from bitline.sim.native import call, kernel, pointer
from bitline.sim.values.arrays import COLUMNS, INPUT, OUTPUT, ROWS, WEIGHTS, Panels
from bitline.sim.values.dots import FACTOR_BYTES, STRIP
from bitline.sim.values.machine import BLOCK_ELEMENTS, Lanes, Machine, fetch, place_of_result, put
from bitline.sim.values.product import (
    SIGNED_INPUTS,
    Sizes,
    add_constant,
    add_packed,
    add_plain,
    factor_form,
    pack,
)

_SUMS, _X, _W, _SCRATCH = range(4)  # the rows that it uses
_VECTORS_TO_PACK = 4  # for fewer, packing the weights costs more than it saves
_VECTORS_ALONE = 24  # with fewer, too many are left over from whole tiles


@kernel
def _add_analog(
    machine: Machine, step: int, event: int, samples: int, lanes: int, vectors: int, outputs: int
) -> None:
    """Add what the analog arrays read for a block of vectors to its sums."""
    rows, record = machine.rows, machine.analog_steps[step]
    where = record, machine.analog_scratch, rows[_X], rows[_SCRATCH], samples, lanes, vectors, event
    call(machine.analog_kernel, where)
    sums, totals = pointer(rows[_SUMS], np.int32), pointer(rows[_SCRATCH], np.float64)
    for n in range(lanes * vectors * outputs):
        sums[n] += np.int64(np.rint(totals[n]))


@kernel
def _meter(
    machine: Machine, step: int, inference: int, block: tuple[int, int], sizes: tuple[int, ...]
) -> None:
    """Count the activity of a block's operands, once for each sample that they stand for."""
    (first, count), rows = block, machine.rows
    # The last lanes may only fill a batch up, by repeating its last sample.
    samples, distinct = machine.samples, machine.lanes
    while distinct > 1 and samples[inference, distinct - 1] == samples[inference, distinct - 2]:
        distinct -= 1
    lanes, times = min(count, distinct - first), distinct if machine.shared_steps[step] else 1
    where = machine.meter_steps[step], machine.meter_counts, rows[_SCRATCH], rows[_X], rows[_W]
    if lanes > 0:
        call(machine.meter_kernel, where + (lanes, times) + sizes)  # noqa: RUF005


@kernel
def _add_groups(
    rows: tuple[int, ...],
    to: int,
    groups: int,
    sizes: Sizes,
    offsets: tuple[int, int],
    has_packed: bool,
) -> bool:
    """Add the products of x[vectors, groups, depth] and w[groups, columns, depth] to the sums.

    Returns whether all these weights are now packed, which a later call takes as `has_packed`.
    """
    (vectors, depth, columns), (x_offset, w_offset) = sizes, offsets
    # With half a strip of columns, the packed weights also fit a row.
    packs = has_packed or (vectors >= _VECTORS_TO_PACK and 2 * columns >= STRIP)
    for group in range(groups):
        x = rows[_X] + FACTOR_BYTES * group * depth, FACTOR_BYTES * groups * depth, x_offset
        sums = to + 4 * group * columns, 4 * groups * columns
        weights = rows[_W] + FACTOR_BYTES * group * depth * columns
        if packs:
            if not has_packed:
                pack(weights, columns, depth, rows[_SCRATCH])
            add_packed(x, rows[_SCRATCH], sizes, sums)
        else:
            add_plain(x, weights, sizes, sums)
        if w_offset:
            add_constant(x, w_offset, sizes, sums)
    return packs and groups == 1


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
    rank = tables.views[x, t.DIM_COUNT]
    first_depth = rank - tables.steps[step, t.DEPTH]
    first_group = first_depth - tables.steps[step, t.GROUPS]
    vectors = elements(tables, x, 0, first_group, index)
    groups = elements(tables, x, first_group, first_depth, index)
    depth = elements(tables, x, first_depth, rank, index)
    columns = elements(tables, dst, first_depth, first_depth + 1, index)
    inputs, outputs = groups * depth, groups * columns
    keep = affine(tables, tables.steps[step, t.KEEP], index) > 0
    is_analog, weights_vary = (
        machine.analog_steps[step] != 0,
        w >= 0 and not machine.shared_views[w],
    )
    together = 1 if weights_vary else max(1, BLOCK_ELEMENTS // (vectors * max(inputs, outputs)))
    # A lane with enough vectors goes alone if its sums can then grow where they belong.
    is_own = not (is_analog or (keep and machine.shared_views[dst]))
    in_place = (
        is_own
        and vectors >= _VECTORS_ALONE
        and place_of_result(tables, machine, dst, 0, INT32) != 0
    )
    together = 1 if in_place else together
    runs, rows = machine.runs, machine.rows
    x_type, x_offset = factor_form(tables.views[x, t.TYPE] == INT8, SIGNED_INPUTS)
    w_type, w_offset = factor_form(w < 0 or tables.views[w, t.TYPE] == INT8, True)
    has_packed = False
    # Lane 0 goes last, since its result may overwrite what the other lanes share with it.
    last = lanes[1] - 1 - (lanes[1] - 1 - lanes[0]) % together
    for first in range(last, lanes[0] - 1, -together):
        count = min(together, lanes[1] - first)
        if is_analog or machine.meter_kernel:  # both of which take floats
            for i in range(count):
                row = rows[_X] + 4 * i * vectors * inputs
                fetch(tables, machine, x, first + i, runs[1], FLOAT32, row)
        if machine.meter_kernel:
            if w >= 0:
                fetch(tables, machine, w, first, runs[2], FLOAT32, rows[_W])
            _meter(machine, step, inference, (first, count), (vectors, groups, depth, columns))
        if w >= 0 and (weights_vary or first == last or machine.meter_kernel):
            fetch(tables, machine, w, first, runs[2], w_type, rows[_W])
            has_packed = False
        for i in range(0 if is_analog else count):
            row = rows[_X] + FACTOR_BYTES * i * vectors * inputs
            fetch(tables, machine, x, first + i, runs[1], x_type, row)
        sums = place_of_result(tables, machine, dst, first, INT32) if in_place else rows[_SUMS]
        for i in range(count if keep and not in_place else 0):
            row = rows[_SUMS] + 4 * i * vectors * outputs
            fetch(tables, machine, dst, first + i, runs[0], INT32, row)
        for n in range(0 if keep else count * vectors * outputs):
            pointer(sums, np.int32)[n] = 0
        if is_analog:
            # What all samples of a batch share must not take the noise of the first among them.
            place = inference * machine.lanes + first
            numbers_at = np.int64(machine.samples.ctypes.data) + 8 * place
            samples = 0 if machine.shared_steps[step] else int(numbers_at)
            _add_analog(machine, step, event, samples, count, vectors, outputs)
        elif w >= 0:
            sizes, offsets = (count * vectors, depth, columns), (x_offset, w_offset)
            has_packed = _add_groups(rows, sums, groups, sizes, offsets, has_packed)
        else:
            for p in range(panels.ranges[step, 0], panels.ranges[step, 1]):
                table = panels.table
                add_packed(
                    (rows[_X] + FACTOR_BYTES * table[p, INPUT], FACTOR_BYTES * inputs, x_offset),
                    np.int64(panels.weights.ctypes.data) + 4 * table[p, WEIGHTS],
                    (count * vectors, table[p, ROWS], table[p, COLUMNS]),
                    (sums + 4 * table[p, OUTPUT], 4 * outputs),
                )
        for i in range(0 if in_place else count):
            put(tables, machine, dst, first + i, INT32, rows[_SUMS] + 4 * i * vectors * outputs)
