"""A macro's figures: area and wires from its geometry, and timing from the chip's cost formulas."""

from typing import Any

from bitline.macro.design import Macro
from bitline.macro.frame import MacroFrame
from bitline.macro.templates import render
from bitline.macro.verilog import widths


def _line(macro: Macro, name: str) -> dict[str, Any]:
    """Return the size, resistance, capacitance and delay of one line across the array."""
    line = macro.cell.lines[name]
    cells = macro.size[0 if macro.cell.runs_up(name) else 1]
    length_um = cells * macro.pitch_nm(name) / 1000
    ohms = cells * macro.line_ohms(name)
    farads = length_um * macro.technology.layers[line.layer].ff_per_um * 1e-15
    return {
        "layer": line.layer,
        "width_nm": line.width_nm,
        "length_um": length_um,
        "ohms_per_cell": macro.line_ohms(name),
        "ohms": ohms,
        "capacitance_ff": farads * 1e15,
        "delay_ns": ohms * farads / 2 * 1e9,  # Elmore's, of a uniform line
    }


def figures(macro: Macro, frame: MacroFrame) -> dict[str, Any]:
    """Return the figures of a macro's datasheet, by name."""
    matrix = macro.matrix
    left, bottom, right, top = frame.outline
    cycles = int(matrix.cost.pass_cycles(matrix.weights_per_row))
    pass_ns = macro.chip.cost.nanoseconds(cycles)
    return {
        "name": macro.name,
        "kind": matrix.kind,
        "cell": macro.cell.name,
        "technology": macro.technology.name,
        "rows": macro.size[0],
        "cols": macro.size[1],
        "width_um": (right - left) / 1000,
        "height_um": (top - bottom) / 1000,
        "area_um2": (right - left) * (top - bottom) / 1e6,
        "cell_area_um2": macro.cell.size_nm[0] * macro.cell.size_nm[1] / 1e6,
        "wire_ohms": macro.wire_ohms,
        "lines": {name: _line(macro, name) for name in macro.cell.lines},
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
