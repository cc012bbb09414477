"""The memory of one batch of samples, and the working space that executing on it needs."""

from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode.tables import ARENA, CONSTANT, FILL, IMMEDIATE, TYPE, Tables
from bitline.sim.decode.walk import ELEMENTS
from bitline.sim.native import kernel, pointer
from bitline.sim.values.access import load, store

BLOCK_ELEMENTS = 1 << 18  # the float32s of a product's inputs that stay in a core's cache

Lanes = tuple[int, int]  # the first, and the one after the last


class Machine(NamedTuple):
    """The addresses that kernels work on. Whoever makes one keeps the arrays behind them alive."""

    constants: int
    working: int
    lane_bytes: int  # from one sample's working arena to the next
    lanes: int
    runs: tuple[int, int, int, int, int]  # a list for each operand
    rows: tuple[int, int, int, int, int]  # likewise
    sgemm: int
    blas_arguments: int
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
def fetch(tables: Tables, view: int, runs: int, address: int, floats: bool, row: int) -> None:
    """Read a walked view from the arena at `address`. For an immediate, set ELEMENTS of `runs`."""
    if tables.views[view, ARENA] == IMMEDIATE:
        count = pointer(runs, np.int64)[ELEMENTS]
        reals, wholes = pointer(row, np.float32), pointer(row, np.int64)
        if floats:
            for i in range(count):
                reals[i] = tables.real_fills[view]
        else:
            for i in range(count):
                wholes[i] = tables.views[view, FILL]
    elif floats:
        load(runs, address, tables.views[view, TYPE], tables.real_fills[view], row, np.float32)
    else:
        load(runs, address, tables.views[view, TYPE], tables.views[view, FILL], row, np.int64)


@kernel
def put(tables: Tables, machine: Machine, view: int, lane: int, floats: bool, row: int) -> None:
    """Write a row to a view that was walked into the first list of runs."""
    address = machine.working + lane * machine.lane_bytes
    store(machine.runs[0], address, tables.views[view, TYPE], row, floats)
