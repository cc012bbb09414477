"""The interpreter of the values pass. Each event is decoded once for a whole batch."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa import instructions as isa
from bitline.sim.decode import tables as t
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import DST, OPERANDS, Tables
from bitline.sim.decode.walk import COUNT, ELEMENTS, RUNS, STRIDE, affine, elements, walk
from bitline.sim.native import entry, kernel, pointer
from bitline.sim.values import vector
from bitline.sim.values.arrays import Panels
from bitline.sim.values.machine import IN_DISPUTE, UNREAD, Lanes, Machine, arena, fetch, put
from bitline.sim.values.matrix import matmul
from bitline.sim.values.watch import copy_out

COPY, GATHER, MATMUL = isa.Copy.opcode, isa.Gather.opcode, isa.Matmul.opcode
SETW = isa.Setw.opcode
VEC, REDUCE, LUT, RESCALE = isa.Vec.opcode, isa.Reduce.opcode, isa.Lut.opcode, isa.Rescale.opcode


@kernel
def _entries(table: int, picks: int, count: int, offset: int, runs: int) -> None:
    """List the entries that a row of indices picks from a table, which is one run."""
    whole, listing = pointer(table, np.int64), pointer(runs, np.int64)
    index = pointer(picks, np.int64)
    listing[COUNT], listing[STRIDE], listing[ELEMENTS] = count, 0, count
    for i in range(count):
        entry = min(max(index[i] + offset, 0), whole[ELEMENTS] - 1)
        listing[RUNS + 2 * i], listing[RUNS + 2 * i + 1] = whole[RUNS] + entry * whole[STRIDE], 1


@kernel
def _elementwise(tables: Tables, machine: Machine, step: int, index: Array, lanes: Lanes) -> None:
    """Execute a COPY, VEC, RESCALE, LUT or REDUCE for each lane."""
    fields, runs, rows = tables.steps[step], machine.runs, machine.rows
    opcode, fn, dst = fields[t.OPCODE], fields[t.FUNCTION], fields[DST]
    floats = fields[t.FLOATS] != 0
    count = pointer(runs[0], np.int64)[ELEMENTS]
    for lane in range(lanes[0], lanes[1]):
        for operand in range(1, 2 if opcode == LUT else OPERANDS):
            view = fields[DST + operand]
            # COPY and REDUCE use their first row up; other rows last, if all samples share them.
            spent = operand == 1 and opcode in (COPY, REDUCE)
            if view >= 0 and (lane == lanes[0] or spent or not machine.shared_views[view]):
                real = floats and opcode != LUT
                address = arena(tables, machine, view, lane)
                fetch(tables, view, runs[operand], address, real, rows[operand])
        if opcode == VEC:
            vector.vec(fn, floats, count, rows)
        elif opcode == RESCALE and floats:
            zero, low, high = tables.real_limits[step]
            vector.rescale_floats(
                tables.views[dst, t.TYPE] != t.FLOAT32, count, rows, zero, low, high
            )
        elif opcode == RESCALE:
            vector.rescale_integers(fn, count, rows, fields[t.ZERO], fields[t.LOW], fields[t.HIGH])
        elif opcode == LUT:
            _entries(runs[2], rows[1], count, fields[t.ZERO], runs[3])
            table = fields[DST + 2]
            fetch(tables, table, runs[3], arena(tables, machine, table, lane), floats, rows[0])
        elif opcode == REDUCE:
            total = pointer(runs[1], np.int64)[ELEMENTS]
            if fields[DST + 2] >= 0:
                vector.vec(vector.MUL, floats, total, (rows[1], rows[1], rows[2], 0, 0))
            keep = affine(tables, fields[t.KEEP], index) > 0
            if keep:
                fetch(tables, dst, runs[0], arena(tables, machine, dst, lane), floats, rows[0])
            vector.reduce(fn, floats, keep, count, total // count, rows)
        put(tables, machine, dst, lane, floats, rows[1] if opcode == COPY else rows[0])


@kernel
def _gather(tables: Tables, machine: Machine, step: int, index: Array, lanes: Lanes) -> bool:
    """Execute a GATHER for each lane. Returns False if an index is out of range."""
    fields, runs, rows = tables.steps[step], machine.runs, machine.rows
    src, indices, floats = fields[DST + 1], fields[DST + 2], fields[t.FLOATS] != 0
    length = elements(tables, src, 0, 1, index)
    axis = tables.views[src, t.AXES] + tables.dims[tables.views[src, t.DIMS], t.DIM_AXIS]
    row_bytes = pointer(runs[1], np.int64)[ELEMENTS] * (4 if floats else 8)
    picks = pointer(rows[2], np.int64)
    for lane in range(lanes[0], lanes[1]):
        fetch(tables, indices, runs[2], arena(tables, machine, indices, lane), False, rows[2])
        for i in range(pointer(runs[2], np.int64)[ELEMENTS]):
            if not -length <= picks[i] < length:
                return False
            address = (
                arena(tables, machine, src, lane)
                + picks[i] % length * tables.axes[axis, t.AXIS_STRIDE]
            )
            fetch(tables, src, runs[1], address, floats, rows[0] + i * row_bytes)
        put(tables, machine, fields[DST], lane, floats, rows[0])
    return True


@kernel
def _read_flags(tables: Tables, machine: Machine, step: int, index: Array, inference: int) -> bool:
    """Note each lane's flag for a step's choice. Returns False if an earlier flag disagrees."""
    view, runs = tables.steps[step, t.FLAG], machine.runs[0]
    choice = tables.guards[tables.steps[step, t.GUARD], t.CHOICE]
    walk(tables, view, index, inference, 0, False, runs)
    for lane in range(machine.lanes):
        address = arena(tables, machine, view, lane) + pointer(runs, np.int64)[RUNS]
        flag = int(pointer(address, np.uint8)[0] != 0)
        if machine.choices[inference, lane, choice] not in (UNREAD, flag):
            machine.choices[inference, lane, choice] = IN_DISPUTE
            return False
        machine.choices[inference, lane, choice] = flag
    return True


@kernel
def _next_lanes(machine: Machine, choice: int, inference: int, first: int, lanes: int) -> Lanes:
    """Return the next neighbouring lanes, from `first` on, in which a choice holds."""
    if choice < 0:
        return first, lanes
    while first < lanes and not machine.choices[inference, first, choice]:
        first += 1
    stop = first
    while stop < lanes and machine.choices[inference, stop, choice]:
        stop += 1
    return first, stop


@entry
def execute(
    tables: Tables, events: Events, machine: Machine, panels: Panels, order: Array, stops: Array
) -> int:
    """Run events in order, up to the first whose step `stops` it.

    Returns how many ran; or, at a gather's index that is out of range or at flags that disagree,
    minus one less than that.
    """
    for place in range(len(order)):
        inference, event = divmod(order[place], len(events.step))
        step, index = events.step[event], events.rounds[event]
        guard, opcode = tables.steps[step, t.GUARD], tables.steps[step, t.OPCODE]
        if not tables.guards[guard, t.OPEN]:
            continue
        if stops[step]:
            return place
        choice = tables.guards[guard, t.CHOICE]
        if choice >= 0 and not _read_flags(tables, machine, step, index, inference):
            return -1 - place
        count = 1 if machine.shared_steps[step] else machine.lanes
        lanes = _next_lanes(machine, choice, inference, np.int64(0), count)  # type: ignore[arg-type]
        if opcode == SETW or lanes[0] == count:  # a MATMUL's panels already hold what SETW writes
            continue
        for operand in range(OPERANDS):
            view, runs = tables.steps[step, DST + operand], machine.runs[operand]
            if view >= 0 and tables.views[view, t.ARENA] == t.IMMEDIATE:
                pointer(runs, np.int64)[ELEMENTS] = pointer(machine.runs[0], np.int64)[ELEMENTS]
            elif view >= 0:
                skip = int(opcode == GATHER and operand == 1)
                walk(tables, view, index, inference, skip, False, runs)
        while lanes[0] < count:
            if opcode == MATMUL:
                matmul(tables, machine, panels, step, index, lanes, inference, event)
            elif opcode != GATHER:
                _elementwise(tables, machine, step, index, lanes)
            elif not _gather(tables, machine, step, index, lanes):
                return -1 - place
            lanes = _next_lanes(machine, choice, inference, lanes[1], count)
        copy_out(tables, machine, step, index, inference)
    return len(order)
