"""A part of the array in ngspice, transistors and wires, against the nodal solver."""

from collections.abc import Sequence

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.macro import ngspice
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.design import Macro
from bitline.macro.spice import Netlist
from bitline.sim.analog.wires import exact

NAME = "ngspice against the solver"
SIDES = {"analog": 32, "digital": 8}  # of the part
_SLOT_NS = 10  # for a write or a read
_LEAST_ON_US = 0.1  # a digital cell that conducts less is broken


def _wires(macro: Macro, rows: int, columns: int) -> list[str]:
    """Return the deck of the wires, whose columns end in ammeters.

    Cell i, j lies between the nodes ri_j+1 and ci+1_j.
    """
    deck = [f"vc{j} c0_{j} 0 0" for j in range(columns)]
    for i, j in np.ndindex(rows, columns):
        deck.append(f"rr{i}_{j} r{i}_{j} r{i}_{j + 1} {macro.wire_ohms}")
        deck.append(f"rc{i}_{j} c{i}_{j} c{i + 1}_{j} {macro.wire_ohms}")
    return [*deck, *(f".save i(vc{j})" for j in range(columns))]


def _analog(macro: Macro, netlist: Netlist, levels: Array, on: Array) -> tuple[Array, Array]:
    """Return an analog part's column currents for each vector, by ngspice and by the solver."""
    cell, matrix = macro.cell, macro.matrix
    top = 2**matrix.cell_bits - 1
    used, which = np.unique(np.r_[levels.ravel(), top], return_inverse=True)
    cells = ngspice.program(macro, netlist, used / top * matrix.device.g_max_us)
    which = which[:-1].reshape(levels.shape)
    deck = [f"vwl wl 0 {cell.supply_v}", "vturn turn 0 0", f".dc vturn 0 {len(on) - 1} 1"]
    for i, driven in enumerate(on.T):
        volts = "+".join(f"{cell.read_v}*(abs(v(turn)-{n})<0.5)" for n in np.flatnonzero(driven))
        deck.append(f"br{i} r{i}_0 0 v={volts or 0}")
    for (i, j), state in np.ndenumerate(cells.states[which]):
        deck.append(f"x{i}_{j} wl r{i}_{j + 1} c{i + 1}_{j} 0 {cell.name} state={state:.9e}")
    saved = ngspice.simulate(macro, netlist, deck + _wires(macro, *levels.shape))
    seen = exact(cells.reached_us[which] * 1e-6 * macro.wire_ohms) / macro.wire_ohms
    simulated = np.stack([saved[f"i(vc{j})"] for j in range(levels.shape[1])], 1)
    return simulated, on * cell.read_v @ seen


def _waveform(node: str, highs: Sequence[float] | Array, volts: float, late: bool = False) -> str:
    """Return a source with a level for each slot. A `late` one pulses inside it, as a word line."""
    start, end = (0.2, 0.7) if late else (0.0, 0.95)
    shape = (start, 0), (start + 0.02, 1), (end, 1), (end + 0.02, 0)
    points = (
        f"{(slot + at) * _SLOT_NS:.2f}n {volts * high * up:g}"
        for slot, high in enumerate(highs)
        for at, up in shape
    )
    return f"v{node} {node} 0 pwl({' '.join(points)})"


def _digital(macro: Macro, netlist: Netlist, bits: Array, on: Array) -> tuple[Array, Array]:
    """Return a digital part's column currents for each vector, by ngspice and by the solver.

    Each row is written with its opposite and then with itself, through its bit lines. One more
    cell, on no wires, holds a 1 and gives the conductance for the solver.
    """
    cell = macro.cell
    rows, columns = bits.shape
    supply = macro.cell.supply_v
    data = np.vstack([1 - bits, bits])
    idle = np.zeros(len(on))
    # The supplies rise from 0, where a latch has one operating point and not three.
    deck = [f"vdd vdd 0 pwl(0 0 0.2n {supply})", f"vread read 0 pwl(0 0 0.2n {cell.read_v})"]
    for i in range(rows):
        deck.append(_waveform(f"wl{i}", np.r_[np.arange(2 * rows) % rows == i, idle], supply, True))
        deck += [
            _waveform(f"in{i}", np.r_[np.zeros(2 * rows), on[:, i]], supply),
            f"vr{i} r{i}_0 0 0",
        ]
    for j in range(columns):
        deck.append(_waveform(f"bl{j}", np.r_[data[:, j], idle + 1], supply))
        deck.append(_waveform(f"blb{j}", np.r_[1 - data[:, j], idle + 1], supply))
    for i, j in np.ndindex(rows, columns):
        deck.append(f"x{i}_{j} wl{i} in{i} bl{j} blb{j} c{i + 1}_{j} vdd r{i}_{j + 1} {cell.name}")
    deck += [f"xone wl0 vdd vdd 0 one vdd 0 {cell.name}", "vone one read 0", ".save i(vone)"]
    deck += [line.replace(" 0 0", " read 0") for line in _wires(macro, rows, columns)]
    deck += [
        ".options reltol=1e-4",
        f".tran {_SLOT_NS / 4}n {(2 * rows + len(on)) * _SLOT_NS}n",
    ]
    saved = ngspice.simulate(macro, netlist, deck)
    times = (2 * rows + np.arange(len(on)) + 0.9) * _SLOT_NS * 1e-9
    one, *currents = (
        -np.interp(times, saved["time"], saved[f"i(v{name})"])
        for name in ("one", *(f"c{j}" for j in range(columns)))
    )
    unit = max(one[-1] / cell.read_v, _LEAST_ON_US * 1e-6) * macro.wire_ohms
    solved = [exact(bits * vector[:, None] * unit).sum(axis=0) for vector in on]
    return np.stack(currents, 1), np.array(solved) * cell.read_v / macro.wire_ohms


def ngspice_against_solver(
    macro: Macro, netlist: Netlist, levels: Array, on: Array, corner: tuple[int, int]
) -> MacroCheck:
    """Check the currents of a part of the array in ngspice against the nodal solver's.

    `levels` are the part's cells from `corner` on, and `on` the rows that each vector drives.
    """
    report("Simulating the array in ngspice")
    analog = macro.cell.kind == "analog"
    got, wanted = (_analog if analog else _digital)(macro, netlist, levels.astype(int), on)
    one_cell = macro.cell.read_v * (macro.matrix.device.g_max_us if analog else _LEAST_ON_US) * 1e-6
    errors = np.abs(got - wanted) / max(wanted.max(), one_cell)
    faults = [
        f"column {corner[1] + j}, vector {v}: ngspice gives {got[v, j] * 1e6:.5g} uA, and the "
        f"solver {wanted[v, j] * 1e6:.5g} uA"
        for j, v in enumerate(errors.argmax(axis=0))
        if not errors[v, j] <= macro.cell.tolerance
    ]
    summary = (
        f"{levels.shape[0]} x {levels.shape[1]} cells from row {corner[0]} and column {corner[1]}, "
        f"{len(on)} vectors: off by {errors.max():.1e} of the largest current"
    )
    return checked(NAME, summary, faults[:4], error=float(errors.max()))
