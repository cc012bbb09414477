"""A macro's delays and energies in closed form, from its geometry and its devices' capacitances.

They describe the circuit that `transient` simulates, and share no arithmetic with it.
"""

import math
from dataclasses import dataclass

from bitline.macro.design import SETTLED, Macro
from bitline.macro.devices import capacitances_ff, pull_down_ohms


@dataclass(frozen=True)
class LoadedLine:
    """This is one line across the whole array, with the devices that hang on it."""

    ohms: float
    wire_ff: float
    devices_ff: float

    @property
    def total_ff(self) -> float:
        return self.wire_ff + self.devices_ff

    def delay_ns(self, driver_ohms: float) -> float:
        """Return Elmore's delay to the far end."""
        return (driver_ohms + self.ohms / 2) * self.total_ff * 1e-6


def loaded_lines(macro: Macro) -> dict[str, LoadedLine]:
    devices_ff = capacitances_ff(macro)
    lines = {}
    for name in macro.cell.lines:
        of_a_cell = macro.line_ohms(name), macro.wire_ff(name), devices_ff[name]
        lines[name] = LoadedLine(*(macro.cells_on(name) * figure for figure in of_a_cell))
    return lines


def cell_ff(macro: Macro, line: str) -> float:
    """Return one cell's share of a line's capacitance."""
    return loaded_lines(macro)[line].total_ff / macro.cells_on(line)


def switched_ff(macro: Macro) -> float:
    """Return the capacitance for each cell that an active input charges, as if to the supply."""
    cell = macro.cell
    switched = cell_ff(macro, macro.gate_line)
    if cell.kind == "analog":
        switched += cell_ff(macro, "sl") * (cell.read_v / cell.supply_v) ** 2
    return switched


def gate_delay_ns(macro: Macro) -> float:
    return loaded_lines(macro)[macro.gate_line].delay_ns(macro.technology.driver_ohms)


def settling_ns(macro: Macro) -> float:
    """Return the time in which the farthest cell's output settles."""
    delay_ns = gate_delay_ns(macro)
    lags = math.log(1 / SETTLED)
    if macro.cell.kind == "analog":
        return lags * delay_ns
    # A digital product starts to fall once its input is half way up.
    return math.log(2) * delay_ns + lags * pull_down_ohms(macro) * cell_ff(macro, "rbl") * 1e-6


def pulse_ns(macro: Macro) -> float:
    """Return the time for which the chip reads its array in one step."""
    return macro.chip.cost.nanoseconds(macro.matrix.cost.step_cycles())


def _reached_share(macro: Macro, siemens: float, drive: float) -> float:
    """Return the share of the cells' current that is left by the drops along rows and columns."""
    loss = 0.0
    for line, conducting in ("sl", 1), ("bl", drive):
        # A uniform leaky line takes tanh(x) / x of what its cells would take without it.
        x = macro.cells_on(line) * math.sqrt(macro.line_ohms(line) * siemens * conducting)
        loss += x / math.tanh(x) - 1 if x else 0
    return 1 / (1 + loss)


def read_pj(macro: Macro, pulse_ns: float, drive: float = 0.5, level: float = 0.5) -> float:
    """Return the energy of a pulse on a share `drive` of the rows, with cells at a mean `level`."""
    cell = macro.cell
    fj = switched_ff(macro) * cell.supply_v**2
    if cell.kind == "analog":
        siemens = level * macro.matrix.device.g_max_us * 1e-6
        watts = cell.read_v**2 * siemens * _reached_share(macro, siemens, drive)
        fj += watts * pulse_ns * 1e6
    else:
        fj += level * cell_ff(macro, "rbl") * cell.supply_v**2
    return drive * macro.size[0] * macro.size[1] * fj / 1000
