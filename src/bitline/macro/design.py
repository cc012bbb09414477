"""A macro: a chip's array in one cell and one technology, and the blocks that it is made of."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from bitline.errors import BitlineError
from bitline.hardware.analog.models import MODELS
from bitline.hardware.chip.schema import Chip, Matrix
from bitline.macro.cell import COLUMN_LINES, ROW_LINES, SUPPLIES, Cell
from bitline.macro.technology import Technology

TILE = 16  # cells along a tile, and tiles along a bank
SETTLED = 0.01  # an output has settled once it stays within this share of its swing
Size = tuple[int, int]  # rows and columns of cells


class Run(NamedTuple):
    """A run is equal blocks side by side, the first of which starts at `row` and `column`."""

    size: Size
    row: int
    column: int
    counts: Size


def supplied_cell(matrix: Matrix) -> str:
    if not matrix.is_analog:
        return "sram"
    of_model = MODELS.find(matrix.device.model).macro_cell
    # A model that is of no particular cell, such as a table, says rram.
    return matrix.cell if of_model == "rram" and matrix.cell in ("pcm", "flash") else of_model


def _cuts(length: int, step: int) -> list[tuple[int, int, int]]:
    """Cut a length into equal parts and a rest, each given as its size, start and count."""
    whole, rest = divmod(length, step)
    return [cut for cut in ((step, 0, whole), (rest, whole * step, 1)) if cut[0] and cut[2]]


def runs(size: Size) -> Iterator[Run]:
    """Yield a block's parts: cells, tiles or banks, with smaller ones along its far edges."""
    step = next((n for n in (TILE * TILE, TILE) if max(size) > n), 1)
    for rows, row, down in _cuts(size[0], step):
        for columns, column, across in _cuts(size[1], step):
            yield Run((rows, columns), row, column, (down, across))


@dataclass(frozen=True)
class Macro:
    chip: Chip
    cell: Cell
    technology: Technology

    def __post_init__(self) -> None:
        cell, metal = self.cell, self.technology.roles.metal
        if cell.kind != self.matrix.kind:
            raise BitlineError(
                f"the cell {cell.name} is {cell.kind}, and the arrays of {self.chip.name} are "
                f"{self.matrix.kind}: choose another cell or chip"
            )
        if self.matrix.rows_summed < self.matrix.rows:
            raise BitlineError(
                f"a macro reads all its {self.matrix.rows} rows at once, and {self.chip.name} has "
                f"matrix.rows_at_once = {self.matrix.rows_at_once}: set the two keys alike"
            )
        if problem := self.technology.unknown_layer([layer for layer, _ in cell.boxes()]):
            raise BitlineError(f"the cell {cell.name} cannot be drawn: {problem}")
        for name, line in cell.lines.items():
            if (line.layer == metal) != (name in SUPPLIES[cell.kind]):
                raise BitlineError(
                    f"the line {name} of the cell {cell.name} is on {line.layer}: supplies must be "
                    f"on {metal}, to join the guard ring, and other lines must cross it on another"
                )
            if not self.technology.layers[line.layer].sheet_ohms:
                raise BitlineError(f"{line.layer} carries the line {name}, so it needs sheet_ohms")
        if max(n * nm for n, nm in zip(self.size[::-1], cell.size_nm)) > 10**9:
            raise BitlineError(f"{self.name} would be over 1 m long, which GDS cannot hold")

    @property
    def matrix(self) -> Matrix:
        return self.chip.matrix

    @property
    def size(self) -> Size:
        """Return the rows and columns of cells. A digital cell of n bits counts as n cells."""
        side_by_side = self.matrix.cell_bits if self.cell.kind == "digital" else 1
        return self.matrix.rows, self.matrix.cols * side_by_side

    @property
    def name(self) -> str:
        chip = re.sub("[^a-z0-9]+", "_", self.chip.name.lower())[:40]
        return f"cim_{chip}_{self.matrix.rows}x{self.matrix.cols}"

    def block_name(self, size: Size) -> str:
        return self.cell.name + ("" if size == (1, 1) else f"_{size[0]}x{size[1]}")

    def blocks(self) -> list[Size]:
        """Return the sizes of the blocks between the cell and the macro, each after its parts."""
        sizes = {run.size for run in runs(self.size)}
        sizes |= {run.size for size in sizes for run in runs(size)}
        return sorted(sizes - {(1, 1)})

    def pins(self, size: Size, row: int = 0, column: int = 0) -> list[str]:
        """Return the pins of a block that starts at that row and column, in its ports' order."""
        kind = self.cell.kind
        rows, columns = range(row, row + size[0]), range(column, column + size[1])
        names = [f"{line}_{i}" for line in ROW_LINES[kind] for i in rows]
        names += [f"{line}_{j}" for line in COLUMN_LINES[kind] for j in columns]
        return names + list(SUPPLIES[kind])

    def pitch_nm(self, line: str) -> int:
        width_nm, height_nm = self.cell.size_nm
        return height_nm if self.cell.runs_up(line) else width_nm

    def line_ohms(self, line: str) -> float:
        """Return a line's resistance from one cell to the next."""
        wire = self.cell.lines[line]
        return self.technology.layers[wire.layer].sheet_ohms * self.pitch_nm(line) / wire.width_nm

    def wire_ff(self, line: str) -> float:
        """Return the capacitance of a line's bare wire from one cell to the next."""
        layer = self.technology.layers[self.cell.lines[line].layer]
        return layer.ff_per_um * self.pitch_nm(line) / 1000

    def cells_on(self, line: str) -> int:
        return self.size[0 if self.cell.runs_up(line) else 1]

    @property
    def gate_line(self) -> str:
        """Return the row's line that an active input raises to the supply."""
        return "wl" if self.cell.kind == "analog" else "rwl"

    @property
    def current_lines(self) -> tuple[str, str]:
        """Return the row's line and the column's line that carry a cell's current."""
        return ("sl", "bl") if self.cell.kind == "analog" else ("vss", "rbl")

    @property
    def wire_ohms(self) -> float:
        """Return the worse of the row's and the column's resistance, for a chip file's one key."""
        return float(f"{max(map(self.line_ohms, self.current_lines)):.4g}")

    def where(self, x_nm: float, y_nm: float) -> str:
        """Describe a point of the layout by its row and column, and in micrometres."""
        row, column = int(y_nm // self.cell.size_nm[1]), int(x_nm // self.cell.size_nm[0])
        inside = 0 <= row < self.size[0] and 0 <= column < self.size[1]
        row, column = (min(max(n, 0), most - 1) for n, most in zip((row, column), self.size))
        site = f"{'' if inside else 'the edge by '}row {row}, column {column}"
        return f"{site} (x {x_nm / 1000:.3f}, y {y_nm / 1000:.3f} um)"
