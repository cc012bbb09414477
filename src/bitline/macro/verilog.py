"""The macro's Verilog: synthesizable for a digital chip, and behavioural for an analog one."""

from dataclasses import dataclass

from bitline.hardware.chip.schema import Matrix
from bitline.macro.design import Macro
from bitline.macro.templates import render


@dataclass(frozen=True)
class Widths:
    """These are the widths of the macro's ports, in bits."""

    row: int
    data: int
    input: int  # of one row
    sum: int  # of one weight's column


def widths(matrix: Matrix) -> Widths:
    row = max((matrix.rows - 1).bit_length(), 1)
    data = matrix.cols * matrix.cell_bits
    return Widths(row, data, *((8, 32) if not matrix.is_analog else (9, 64)))


def port_bits(matrix: Matrix) -> dict[str, int]:
    """Return the width of each port that is more than a single wire."""
    bits = widths(matrix)
    weights = matrix.weights_per_row
    ports = {"write_row": bits.row, "write_data": bits.data, "x": bits.input * matrix.rows}
    if matrix.is_analog:
        ports |= {"first_weight": 16, "weights": 16, "adc_steps": 32 * weights * matrix.slices}
    return ports | {"y": bits.sum * weights}


def _masks(rows: int) -> list[str]:
    """Return, for each level of an adder tree, a Verilog mask of every adder's lower operand."""
    levels = range(max((rows - 1).bit_length(), 1))
    return [
        f"{{{1 << (len(levels) - n - 1)}{{{{{1 << n}{{1'b0}}}}, {{{1 << n}{{1'b1}}}}}}}}"
        for n in levels
    ]


def verilog(macro: Macro) -> str:
    matrix = macro.matrix
    return render(
        f"{matrix.kind}.v",
        name=macro.name,
        m=matrix,
        widths=widths(matrix),
        masks=_masks(matrix.rows),
        cell=macro.cell.verilog.strip().replace("bit_cells", f"{macro.name}_cells"),
    )
