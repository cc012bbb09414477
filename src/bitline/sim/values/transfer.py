"""The host's WRITE and READ: between a view and a packed tensor, a lane at a time."""

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode.tables import DST, ITEM, TYPE, Tables
from bitline.sim.decode.walk import COUNT, ELEMENTS, RUNS, STRIDE, walk
from bitline.sim.native import kernel, pointer
from bitline.sim.values.access import load, row_type, store
from bitline.sim.values.machine import Machine, fetch, put

Host = tuple[int, bool]  # the address of its [lanes, elements] or 0, and whether it writes them


@kernel
def transfer(
    tables: Tables, machine: Machine, step: int, index: Array, inference: int, host: Host
) -> None:
    """Move the view that a step writes, or else reads, from or to the host's tensor."""
    at, writes = host
    view = tables.steps[step, DST if writes else DST + 1]
    runs, packed, row = machine.runs[0], machine.runs[1], machine.rows[0]
    walk(tables, view, index, inference, 0, False, runs)
    kind, item = tables.views[view, TYPE], tables.views[view, ITEM]
    work = row_type(kind)
    count, listing = pointer(runs, np.int64)[ELEMENTS], pointer(packed, np.int64)
    listing[COUNT], listing[STRIDE], listing[ELEMENTS] = 1, item, count
    listing[RUNS], listing[RUNS + 1] = 0, count  # the packed tensor is one run
    for lane in range(machine.lanes):
        tensor = at + lane * count * item
        if writes:
            load(packed, tensor, kind, 0, row, work, machine.spare)
            put(tables, machine, view, lane, work, row)
        else:
            fetch(tables, machine, view, lane, runs, work, row)
            store(packed, tensor, kind, row, work, machine.spare)
