"""The Liberty file: the drawn array's area, pins, delays and power, for synthesis and timing tools.

Every row reaches every column. The arcs therefore meet at one internal pin, so that their number
is the sum of the rows and the columns, and not their product.
"""

import math
from dataclasses import dataclass

from bitline.macro import estimate
from bitline.macro.cell import COLUMN_LINES, ROW_LINES
from bitline.macro.design import Macro
from bitline.macro.devices import capacitances_ff, pull_down_ohms
from bitline.macro.frame import MacroFrame
from bitline.macro.templates import render

_SLEWS_NS = 0.01, 0.1, 1.0, 10.0
_LOADS_PF = 0.0, 0.01, 0.1, 1.0
# In time constants, a lag reaches a half at ln 2, and goes from 10% to 90% in ln 9.
_TO_HALF, _TO_SLEW = math.log(2), math.log(9)


@dataclass(frozen=True)
class Arc:
    """An arc's tables have a row for each slew at its start, and a column for each load."""

    delays_ns: list[list[float]]
    slews_ns: list[list[float]]


def _arc(lag_ns: float, ohms: float) -> Arc:
    """Return the arc of a lag, which grows as a load is charged through `ohms`."""
    lags_ns = [lag_ns + ohms * load_pf / 1000 for load_pf in _LOADS_PF]
    return Arc(
        [[_TO_HALF * lag for lag in lags_ns] for _ in _SLEWS_NS],
        [[math.hypot(slew, _TO_SLEW * lag) for lag in lags_ns] for slew in _SLEWS_NS],
    )


def _row_energy_pj(macro: Macro) -> tuple[str, float]:
    """Return the line whose pulse spends energy inside a row of cells, and how much.

    Tools add the charging of the pins themselves.
    """
    cell, columns = macro.cell, macro.size[1]
    if cell.kind == "analog":
        microwatts = columns * cell.read_v**2 * macro.matrix.device.g_max_us / 2
        return "sl", microwatts * estimate.pulse_ns(macro) / 1000
    inner_ff = sum(ff for net, ff in capacitances_ff(macro).items() if net not in cell.ports)
    # A write flips half of the cells, and a flip charges half of a cell's inner nodes.
    return "wl", columns * inner_ff / 4 * cell.supply_v**2 / 1000


def liberty(macro: Macro, frame: MacroFrame) -> str:
    kind = macro.cell.kind
    lines = estimate.loaded_lines(macro)
    inputs = ROW_LINES[kind] if kind == "analog" else (macro.gate_line,)
    output = macro.current_lines[1]
    # One digital cell may have to discharge its whole column. An analog column is held still.
    cell_ohms = pull_down_ohms(macro) if kind == "digital" else 0
    energy_line, energy_pj = _row_energy_pj(macro)
    return render(
        "macro.lib",
        macro=macro,
        area_um2=frame.area_um2,
        row_lines=ROW_LINES[kind],
        column_lines=COLUMN_LINES[kind],
        pin_pf={name: line.total_ff / 1000 for name, line in lines.items()},
        slews_ns=_SLEWS_NS,
        loads_pf=_LOADS_PF,
        row_arcs={name: _arc(lines[name].delay_ns(0), 0) for name in inputs},
        output=output,
        column_arc=_arc(lines[output].delay_ns(cell_ohms), cell_ohms + lines[output].ohms),
        energy_line=energy_line,
        energy_pj=energy_pj,
    )
