"""A macro's figures: those of its geometry and devices, and the cycles of its chip."""

from typing import Any

from bitline.macro import estimate
from bitline.macro.design import Macro
from bitline.macro.frame import MacroFrame
from bitline.macro.templates import render
from bitline.macro.verilog import widths


def _line(macro: Macro, name: str, loaded: estimate.LoadedLine) -> dict[str, Any]:
    """Return the size, resistance, capacitance and delay of one line across the array."""
    line = macro.cell.lines[name]
    return {
        "layer": line.layer,
        "width_nm": line.width_nm,
        "length_um": macro.cells_on(name) * macro.pitch_nm(name) / 1000,
        "ohms_per_cell": macro.line_ohms(name),
        "ohms": loaded.ohms,
        "wire_ff": loaded.wire_ff,
        "capacitance_ff": loaded.total_ff,
        "delay_ns": loaded.delay_ns(macro.technology.driver_ohms),
    }


def figures(macro: Macro, frame: MacroFrame) -> dict[str, Any]:
    """Return the figures of a macro's datasheet, by name."""
    matrix = macro.matrix
    left, bottom, right, top = frame.outline
    cycles = int(matrix.cost.pass_cycles(matrix.weights_per_row))
    pass_ns = macro.chip.cost.nanoseconds(cycles)
    lines = estimate.loaded_lines(macro)
    return {
        "name": macro.name,
        "kind": matrix.kind,
        "cell": macro.cell.name,
        "technology": macro.technology.name,
        "rows": macro.size[0],
        "cols": macro.size[1],
        "width_um": (right - left) / 1000,
        "height_um": (top - bottom) / 1000,
        "area_um2": frame.area_um2,
        "cell_area_um2": macro.cell.size_nm[0] * macro.cell.size_nm[1] / 1e6,
        "wire_ohms": macro.wire_ohms,
        "lines": {name: _line(macro, name, line) for name, line in lines.items()},
        "line_ff": estimate.switched_ff(macro),
        "settling_ns": estimate.settling_ns(macro),
        "read_pj": estimate.read_pj(macro, estimate.pulse_ns(macro)),
        "read_ns": macro.chip.cost.nanoseconds(matrix.cost.step_cycles()),
        "pass_cycles": cycles,
        "pass_ns": pass_ns,
        "pass_pj": float(sum(matrix.cost.pass_energy(matrix.rows, matrix.weights_per_row))),
        "gmacs_per_s": matrix.rows * matrix.weights_per_row / pass_ns,
    }


def datasheet(macro: Macro, values: dict[str, Any]) -> str:
    return render(
        "datasheet.md", f=values, macro=macro, m=macro.matrix, widths=widths(macro.matrix)
    )
