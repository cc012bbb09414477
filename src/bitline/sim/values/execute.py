"""The interpreter of the values pass. Each event is decoded once for a whole batch."""

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa import instructions as isa
from bitline.sim.decode import tables as t
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import DST, OPERANDS, Tables
from bitline.sim.decode.walk import ELEMENTS, RUNS, walk
from bitline.sim.native import entry, kernel, pointer
from bitline.sim.values.arrays import Panels
from bitline.sim.values.elementwise import elementwise, gather
from bitline.sim.values.machine import IN_DISPUTE, UNREAD, Lanes, Machine, arena
from bitline.sim.values.matrix import matmul
from bitline.sim.values.transfer import Host, transfer
from bitline.sim.values.watch import copy_out

GATHER, MATMUL, SETW = isa.Gather.opcode, isa.Matmul.opcode, isa.Setw.opcode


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


@kernel
def _walk_operands(
    tables: Tables, machine: Machine, step: int, index: Array, inference: int
) -> None:
    for operand in range(OPERANDS):
        view, runs = tables.steps[step, DST + operand], machine.runs[operand]
        if view >= 0 and tables.views[view, t.ARENA] == t.IMMEDIATE:
            pointer(runs, np.int64)[ELEMENTS] = pointer(machine.runs[0], np.int64)[ELEMENTS]
        elif view >= 0:
            skip = int(tables.steps[step, t.OPCODE] == GATHER and operand == 1)
            walk(tables, view, index, inference, skip, False, runs)


@entry
def execute(
    tables: Tables,
    events: Events,
    machine: Machine,
    panels: Panels,
    order: Array,
    stops: Array,
    host: Host,
) -> int:
    """Run events in order, up to the first whose step `stops` it.

    Returns how many ran; or, at a gather's index that is out of range or at flags that disagree,
    minus one less than that. If the `host` gives a tensor, the event is its turn, and is done.
    """
    for place in range(len(order)):
        inference, event = divmod(order[place], len(events.step))
        step, index = events.step[event], events.rounds[event]
        if host[0]:
            transfer(tables, machine, step, index, inference, host)
            if host[1]:
                copy_out(tables, machine, step, index, inference)
            continue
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
        _walk_operands(tables, machine, step, index, inference)
        while lanes[0] < count:
            if opcode == MATMUL:
                matmul(tables, machine, panels, step, index, lanes, inference, event)
            elif opcode != GATHER:
                elementwise(tables, machine, step, index, lanes)
            elif not gather(tables, machine, step, index, lanes):
                return -1 - place
            lanes = _next_lanes(machine, choice, inference, lanes[1], count)
        copy_out(tables, machine, step, index, inference)
    return len(order)
