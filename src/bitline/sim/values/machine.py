"""The memory of one batch of samples, and the working space that executing on it needs."""

from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode.tables import (
    ARENA,
    CONSTANT,
    FILL,
    FLOAT32,
    IMMEDIATE,
    INT64,
    ITEM,
    TYPE,
    Tables,
)
from bitline.sim.decode.walk import COUNT, ELEMENTS, OUTSIDE, RUNS, STRIDE
from bitline.sim.native import kernel, pointer
from bitline.sim.values.access import load, store

BLOCK_ELEMENTS = 1 << 17  # of a product's inputs, which stay in a core's cache

Lanes = tuple[int, int]  # the first, and the one after the last


class Machine(NamedTuple):
    """The addresses that kernels work on. Whoever makes one keeps the arrays behind them alive."""

    constants: int
    working: int
    lane_bytes: int  # from one sample's working arena to the next
    lanes: int
    runs: tuple[int, int, int, int, int]  # a list for each operand
    rows: tuple[int, int, int, int, int]  # likewise
    spare: int  # one more row, in which types are converted
    shared_steps: Array
    shared_views: Array
    analog_kernel: int
    analog_steps: Array  # for each step, what that kernel reads; 0 for an ideal step
    analog_scratch: int
    samples: Array  # each one's place in its call, by inference and lane
    watched: Array  # Watch.steps, or no rows
    meter_kernel: int  # 0 unless the run measures activity
    meter_steps: Array  # for each step, what that kernel reads
    meter_counts: int
    choices: Array  # by inference, lane and number: 0, 1, or one of these two


UNREAD, IN_DISPUTE = -1, 2  # no flag of the choice has been read; two of them disagree


@kernel
def arena(tables: Tables, machine: Machine, view: int, lane: int) -> int:
    """Return the address of the arena in which a lane finds a view."""
    if tables.views[view, ARENA] == CONSTANT:
        return machine.constants
    return machine.working + (0 if machine.shared_views[view] else lane * machine.lane_bytes)


@kernel
def fetch(
    tables: Tables, machine: Machine, view: int, lane: int, runs: int, work: int, row: int
) -> None:
    """Read a lane's elements of a walked view. For an immediate, set ELEMENTS of `runs`."""
    kind, fill = tables.views[view, TYPE], tables.views[view, FILL]
    is_immediate = tables.views[view, ARENA] == IMMEDIATE
    if kind == FLOAT32 or (is_immediate and work == FLOAT32):
        fill = tables.fill_bits[view]
    if not is_immediate:
        load(runs, arena(tables, machine, view, lane), kind, fill, row, work, machine.spare)
    elif work == INT64:
        for i in range(pointer(runs, np.int64)[ELEMENTS]):
            pointer(row, np.int64)[i] = fill
    else:
        for i in range(pointer(runs, np.int64)[ELEMENTS]):
            pointer(row, np.int32)[i] = fill


@kernel
def place_of_result(tables: Tables, machine: Machine, view: int, lane: int, work: int) -> int:
    """Return where `put` would write a row unchanged and in one piece, or else 0."""
    listing, item = pointer(machine.runs[0], np.int64), tables.views[view, ITEM]
    is_dense = listing[COUNT] == 1 and listing[RUNS] != OUTSIDE and listing[STRIDE] == item
    if not is_dense or work != tables.views[view, TYPE]:
        return 0
    return int(machine.working + lane * machine.lane_bytes + listing[RUNS])


@kernel
def put(tables: Tables, machine: Machine, view: int, lane: int, work: int, row: int) -> None:
    """Write a row to a view that was walked into the first list of runs."""
    address = machine.working + lane * machine.lane_bytes
    store(machine.runs[0], address, tables.views[view, TYPE], row, work, machine.spare)
