"""A macro's read energy and settling time, from transients in ngspice."""

import math
from dataclasses import dataclass

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.macro import estimate, ngspice, tools, transient
from bitline.macro.design import Macro
from bitline.macro.spice import Netlist
from bitline.macro.transient import Timing

_SIDE = 8  # of the grid of cells that stands for the array
_LAGS_A_REST = 10  # time constants of the gate line
_LEAST_REST_NS = 0.05
_RESTS_SIMULATED = 1000  # of a pulse. A longer one is extrapolated, as ngspice cannot span it
_PATIENCE = 5  # tries, each ten times as long as the last, for a cell that is slow
# The rows that are on. The pattern is symmetric, so that it favours neither end of a wire.
_HALF = np.array([1, 0, 0, 1])


@dataclass(frozen=True)
class Measured:
    """These are the figures of one pulse on half of the rows."""

    settling_ns: float
    step_cycles: int  # the chip's, or more if the array needs them
    pulse_ns: float
    energy_pj: float  # with the cells at half of their largest level
    empty_pj: float  # with the cells at 0
    line_ff: float  # for each cell, as charged to the cell's supply


def _settle(macro: Macro, netlist: Netlist, states: Array) -> tuple[float, float]:
    """Return the settling time with all rows on, and a time that is well beyond it."""
    rest_ns = max(_LAGS_A_REST * estimate.gate_delay_ns(macro), _LEAST_REST_NS)
    for _ in range(_PATIENCE):
        timing = Timing(2 * rest_ns, rest_ns)
        found = transient.read(macro, netlist, states, np.ones(len(states)), timing)
        # Outputs also lie still while a slow gate line has yet to open the cells.
        if max(found.settling_ns, found.charging_ns) < rest_ns:
            return found.settling_ns, rest_ns
        rest_ns *= 10
    raise tools.ToolFailed(
        f"the outputs of {macro.name} have not settled after {timing.pulse_ns:.3g} ns: "
        f"check the circuit of the cell {macro.cell.name}"
    )


def measure(macro: Macro, netlist: Netlist) -> Measured:
    """Simulate reads of nominal cells. The grid has an even size, so that it has exact halves."""
    report("Simulating a read in ngspice")
    rows, columns = (min(n + n % 2, _SIDE) for n in macro.size)
    on = np.resize(_HALF, rows)
    if macro.cell.kind == "analog":
        targets_us = np.array([0, 0.5, 1]) * macro.matrix.device.g_max_us
        states = ngspice.program(macro, netlist, targets_us).states
        empty, half, slowest = (np.full((rows, columns), state) for state in states)
    else:
        half = slowest = np.resize(_HALF, columns) ^ (np.arange(rows)[:, None] % 2)
        empty = np.zeros_like(half)
    settling_ns, rest_ns = _settle(macro, netlist, slowest)
    cycle_ns = macro.chip.cost.nanoseconds(1)
    step_cycles = max(macro.matrix.cost.step_cycles(), math.ceil(settling_ns / cycle_ns))
    pulse_ns = step_cycles * cycle_ns

    def pulse_pj(states: Array, ns: float) -> float:
        steady_ns = min(ns, _RESTS_SIMULATED * rest_ns)
        pj = transient.read(macro, netlist, states, on, Timing(steady_ns, rest_ns)).energy_pj
        if ns > steady_ns and macro.cell.kind == "analog":  # whose current goes on flowing
            pj += (pj - pulse_pj(states, steady_ns / 2)) * (ns - steady_ns) / (steady_ns / 2)
        return pj

    # A short pulse on empty cells does little but charge the lines.
    charging_fj = pulse_pj(empty, rest_ns) * 1000 / (macro.size[0] * macro.size[1] / 2)
    line_ff = charging_fj / macro.cell.supply_v**2
    energy_pj, empty_pj = (pulse_pj(states, pulse_ns) for states in (half, empty))
    return Measured(settling_ns, step_cycles, pulse_ns, energy_pj, empty_pj, line_ff)
