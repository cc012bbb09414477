"""The instructions that work element by element, each in the narrowest type that is exact."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa import instructions as isa
from bitline.sim.decode import tables as t
from bitline.sim.decode.tables import DST, FLOAT32, INT8, INT16, INT32, INT64, OPERANDS, Tables
from bitline.sim.decode.walk import COUNT, ELEMENTS, OUTSIDE, RUNS, STRIDE, affine, elements
from bitline.sim.moves import fill_with
from bitline.sim.native import kernel, pointer
from bitline.sim.values import vector
from bitline.sim.values.access import load, row_type
from bitline.sim.values.depthwise import add_windows
from bitline.sim.values.machine import Lanes, Machine, arena, fetch, place_of_result, put
from bitline.sim.values.rescaling import rescale_floats, rescale_integers
from bitline.sim.values.vector import Rows

COPY, VEC, REDUCE = isa.Copy.opcode, isa.Vec.opcode, isa.Reduce.opcode
LUT, RESCALE = isa.Lut.opcode, isa.Rescale.opcode


@kernel
def _work_type(tables: Tables, step: int) -> int:
    """Return the type of a step's rows. Int32s serve where they give what int64s would."""
    fields = tables.steps[step]
    opcode, fn, result = fields[t.OPCODE], fields[t.FUNCTION], tables.views[fields[DST], t.TYPE]
    if opcode == COPY and result <= INT8:  # or UINT8
        return INT8
    if fields[t.FLOATS]:
        return FLOAT32
    for operand in range(OPERANDS):
        view = fields[DST + operand]
        is_large = view >= 0 and not -(1 << 31) <= tables.views[view, t.FILL] < 1 << 31
        if is_large or (view >= 0 and tables.views[view, t.TYPE] == INT64):
            return INT64
    # A result that wraps has the right low bits, which do not tell whether it is zero or largest.
    compares_products = opcode == REDUCE and fn != vector.SUM and fields[DST + 2] >= 0
    if result == t.BOOL or compares_products or (opcode == VEC and vector.needs_int64(fn)):
        return INT64
    return INT32


@kernel
def _row_of(
    tables: Tables, machine: Machine, step: int, operand: int, lane: int, work: int, is_new: bool
) -> int:
    """Return the address of an operand's elements. A row lasts if all samples share it."""
    view, runs = tables.steps[step, DST + operand], machine.runs[operand]
    if view < 0:
        return 0
    listing, place = pointer(runs, np.int64), tables.views[view, t.ARENA]
    # A source is read where it lies unless the step could overwrite it too early: as a COPY
    # stores, or with the first lane's result, if the other lanes share it.
    is_exposed = tables.steps[step, t.OPCODE] == COPY or machine.shared_views[view]
    stays = place == t.CONSTANT or (place == t.WORKING and not is_exposed)
    if stays and work in (INT8, tables.views[view, t.TYPE]) and listing[COUNT] == 1:
        is_dense = listing[RUNS] != OUTSIDE and listing[STRIDE] == tables.views[view, t.ITEM]
        if is_dense:
            return int(arena(tables, machine, view, lane) + listing[RUNS])
    if is_new or not machine.shared_views[view]:
        fetch(tables, machine, view, lane, runs, work, machine.rows[operand])
    return machine.rows[operand]


@kernel
def _target(tables: Tables, machine: Machine, step: int, lane: int, work: int, rows: Rows) -> int:
    """Return where a VEC can write its results in place, or else the address of their row."""
    view = tables.steps[step, DST]
    address = place_of_result(tables, machine, view, lane, work)
    size_bytes = pointer(machine.runs[0], np.int64)[ELEMENTS] * tables.views[view, t.ITEM]
    for operand in range(1, len(rows)):
        if abs(rows[operand] - address) < size_bytes:  # it would overwrite a source
            return rows[0]
    return address or rows[0]


@kernel
def _is_depthwise(tables: Tables, machine: Machine, step: int, work: int) -> bool:
    """Tell whether a step sums products of which `add_windows` can read the first factors."""
    fields, stride = tables.steps[step], pointer(machine.runs[1], np.int64)[STRIDE]
    if fields[t.OPCODE] != REDUCE or fields[DST + 2] < 0 or work != INT32:
        return False
    source = fields[DST + 1]
    is_narrow = tables.views[source, t.TYPE] == INT8 or tables.views[source, t.TYPE] == INT16
    return bool(is_narrow and stride == tables.views[source, t.ITEM])


@kernel
def _look_up(
    tables: Tables, machine: Machine, step: int, lane: int, work: int, indices: int
) -> None:
    """Write the entries that a LUT's indices pick from its table, which is one run."""
    fields, runs, rows = tables.steps[step], machine.runs, machine.rows
    whole, listing = pointer(runs[2], np.int64), pointer(runs[3], np.int64)
    picks, count = pointer(indices, np.int64), pointer(runs[0], np.int64)[ELEMENTS]
    last, offset = whole[ELEMENTS] - 1, fields[t.ZERO]
    if work != INT64 and count > last:  # then reading the whole table is the shorter way
        fetch(tables, machine, fields[DST + 2], lane, runs[2], work, rows[2])
        entries, out = pointer(rows[2], np.int32), pointer(rows[0], np.int32)
        for i in range(count):
            out[i] = entries[min(max(picks[i] + offset, 0), last)]
        return
    listing[COUNT], listing[STRIDE], listing[ELEMENTS] = count, 0, count
    for i in range(count):
        entry = min(max(picks[i] + offset, 0), last)
        listing[RUNS + 2 * i], listing[RUNS + 2 * i + 1] = whole[RUNS] + entry * whole[STRIDE], 1
    fetch(tables, machine, fields[DST + 2], lane, runs[3], work, rows[0])


@kernel
def elementwise(tables: Tables, machine: Machine, step: int, index: Array, lanes: Lanes) -> None:
    """Execute a COPY, VEC, RESCALE, LUT or REDUCE for each lane."""
    fields, runs, out = tables.steps[step], machine.runs, machine.rows[0]
    opcode, fn, dst = fields[t.OPCODE], fields[t.FUNCTION], fields[DST]
    work, count = _work_type(tables, step), pointer(runs[0], np.int64)[ELEMENTS]
    keep = opcode == REDUCE and affine(tables, fields[t.KEEP], index) > 0
    is_depthwise = _is_depthwise(tables, machine, step, work)
    # Lane 0 goes last, since its result may overwrite what the other lanes share with it.
    for lane in range(lanes[1] - 1, lanes[0] - 1, -1):
        is_new = lane == lanes[1] - 1
        if keep:
            fetch(tables, machine, dst, lane, runs[0], work, out)
        if is_depthwise:
            source = fields[DST + 1]
            where = out, _row_of(tables, machine, step, 2, lane, work, is_new), machine.spare
            kind, fill = tables.views[source, t.TYPE], tables.views[source, t.FILL]
            fill_with(0 if keep else count, pointer(out, np.int32), 0)
            add_windows(runs[1], arena(tables, machine, source, lane), kind, fill, count, where)
            put(tables, machine, dst, lane, work, out)
            continue
        if opcode == LUT:
            indices = _row_of(tables, machine, step, 1, lane, INT64, is_new)
            _look_up(tables, machine, step, lane, work, indices)
            put(tables, machine, dst, lane, work, out)
            continue
        rows = (
            out,
            _row_of(tables, machine, step, 1, lane, work, is_new),
            _row_of(tables, machine, step, 2, lane, work, is_new),
            _row_of(tables, machine, step, 3, lane, work, is_new),
            _row_of(tables, machine, step, 4, lane, work, is_new),
        )
        if opcode == VEC:
            target = _target(tables, machine, step, lane, work, rows)
            vector.vec(fn, work, count, (target, rows[1], rows[2], rows[3], rows[4]))
            if target != out:
                continue
        elif opcode == RESCALE and work == FLOAT32:
            rounds, limits = tables.views[dst, t.TYPE] != FLOAT32, tables.real_limits
            zero, low, high = limits[step, 0], limits[step, 1], limits[step, 2]
            rescale_floats(rounds, count, rows, zero, low, high)
        elif opcode == RESCALE:
            zero_and_range = fields[t.ZERO], fields[t.LOW], fields[t.HIGH]
            rescale_integers(fn, work, count, rows, zero_and_range)
        elif opcode == REDUCE:
            terms = pointer(runs[1], np.int64)[ELEMENTS] // count
            with_spare = out, rows[1], rows[2], machine.spare, 0
            vector.reduce(fn, work, keep, count, terms, with_spare)
        put(tables, machine, dst, lane, work, rows[1] if opcode == COPY else out)


@kernel
def gather(tables: Tables, machine: Machine, step: int, index: Array, lanes: Lanes) -> bool:
    """Execute a GATHER for each lane. Returns False if an index is out of range."""
    fields, runs, rows = tables.steps[step], machine.runs, machine.rows
    src, indices = fields[DST + 1], fields[DST + 2]
    kind, length = tables.views[src, t.TYPE], elements(tables, src, 0, 1, index)
    axis = tables.views[src, t.AXES] + tables.dims[tables.views[src, t.DIMS], t.DIM_AXIS]
    work, picks = row_type(kind), pointer(rows[2], np.int64)
    row_bytes = pointer(runs[1], np.int64)[ELEMENTS] * (8 if work == INT64 else 4)
    for lane in range(lanes[1] - 1, lanes[0] - 1, -1):  # as in `elementwise`
        fetch(tables, machine, indices, lane, runs[2], INT64, rows[2])
        table = arena(tables, machine, src, lane)
        for i in range(pointer(runs[2], np.int64)[ELEMENTS]):
            if not -length <= picks[i] < length:
                return False
            address = table + picks[i] % length * tables.axes[axis, t.AXIS_STRIDE]
            load(runs[1], address, kind, 0, rows[0] + i * row_bytes, work, machine.spare)
        put(tables, machine, fields[DST], lane, work, rows[0])
    return True
