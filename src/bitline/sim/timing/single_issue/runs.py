"""The elements that each operand of each event touches, as runs of addresses."""

from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.instructions import Gather
from bitline.sim.decode import tables as t
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import DST, OPERANDS, Decoded, Tables
from bitline.sim.decode.walk import COUNT, OUTSIDE, RUNS, STRIDE, run_list, walk
from bitline.sim.native import entry, pointer

_GATHER = Gather.opcode


class Runs(NamedTuple):
    """The runs of all operands of all events. Operand i of event e is number e * OPERANDS + i."""

    first: Array  # each operand's first run, and then the number of runs
    stride_bytes: Array  # between the elements of each operand's runs
    runs: Array  # bytes from the view's base, or OUTSIDE; and elements


@entry
def _list(tables: Tables, events: Events, room: int, out: Runs) -> None:
    """Counts the runs, and writes as many as there is space for."""
    listing, total = pointer(room, np.int64), 0
    for number in range(len(events.step) * OPERANDS):
        event, operand = divmod(number, OPERANDS)
        fields = tables.steps[events.step[event]]
        view = fields[DST + operand]
        if view >= 0 and tables.views[view, t.ARENA] != t.IMMEDIATE:
            skip = int(fields[t.OPCODE] == _GATHER and operand == 1)
            walk(tables, view, events.rounds[event], 0, skip, False, room)
            out.stride_bytes[number] = listing[STRIDE]
            for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
                if total < len(out.runs):
                    base = 0 if listing[run] == OUTSIDE else tables.views[view, t.BASE]
                    out.runs[total, 0], out.runs[total, 1] = listing[run] - base, listing[run + 1]
                total += 1
        out.first[number + 1] = total


def list_runs(program: Decoded, events: Events) -> Runs:
    """List all runs, with one pass to count them and another to write them."""
    room, operands = run_list(program.largest_view), len(events.step) * OPERANDS
    runs = Runs(
        np.zeros(operands + 1, np.int64), np.zeros(operands, np.int64), np.zeros((0, 2), np.int64)
    )
    _list(program.tables, events, room.ctypes.data, runs)
    runs = runs._replace(runs=np.zeros((runs.first[-1], 2), np.int64))
    _list(program.tables, events, room.ctypes.data, runs)
    return runs
