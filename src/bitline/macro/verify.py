"""`macro verify`: every check, on the files that lie in a folder."""

from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np

from bitline._base.files import read_text
from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import unpack_image
from bitline.macro import tools
from bitline.macro.checks import circuit, connections, protocol, synthesis
from bitline.macro.checks.abstract import abstract
from bitline.macro.checks.behaviour import jobs_of, verilog_against_chip
from bitline.macro.checks.drawn import read_layout
from bitline.macro.checks.patterns import patterns
from bitline.macro.checks.products import RecordedProduct
from bitline.macro.checks.replay import Replay, replayed
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.checks.rules import design_rules
from bitline.macro.checks.schematic import read_netlist
from bitline.macro.checks.solver import whole_array
from bitline.macro.design import Macro
from bitline.macro.folder import VERILOG, open_macro
from bitline.macro.library import MAX_FILE_BYTES
from bitline.macro.spice import SpiceError

MAX_CELLS = 1 << 22
MAX_CYCLES = 1 << 20  # of one vector, or of writing all rows
_PLANES = 3  # of real inputs, beside the vector that drives every row


def _check_limits(macro: Macro) -> None:
    matrix = macro.matrix
    cells = macro.size[0] * macro.size[1]
    if cells > MAX_CELLS:
        raise BitlineError(
            f"{macro.name} has {cells:,} cells, and verify takes up to {MAX_CELLS:,}"
        )
    cycles = max(
        int(matrix.cost.pass_cycles(matrix.weights_per_row)),
        int(matrix.cost.rewrite_cycles(matrix.rows)),
    )
    if cycles > MAX_CYCLES:
        raise BitlineError(
            f"a vector or an image takes {cycles:,} cycles, and verify takes up to {MAX_CYCLES:,}"
        )


def _stimulus(macro: Macro, product: RecordedProduct) -> tuple[Array, Array, tuple[int, int]]:
    """Return the cells of a product's first rectangle, the rows to drive, and its corner."""
    matrix = macro.matrix
    rect = product.step.rects[0]
    job = jobs_of(macro.matrix, product)[0]
    levels = unpack_image(matrix, job.image)
    column = rect.column * matrix.cells_per_weight
    if not matrix.is_analog:
        levels = ((levels[..., None] >> np.arange(matrix.cell_bits)) & 1).reshape(macro.size)
        column *= matrix.cell_bits
    # Rows are on or off, so a vector is one bit of the inputs: those that drive about half.
    planes = (np.abs(job.codes[:64, None]) >> np.arange(8)[:, None] & 1).reshape(-1, matrix.rows)
    best = np.argsort(np.abs(planes.sum(axis=1) - rect.height / 2), kind="stable")[:_PLANES]
    return levels, np.vstack([np.ones(matrix.rows, int), planes[best]]), (rect.row, column)


def _guarded(name: str, check: Callable[[], MacroCheck]) -> MacroCheck:
    """Run a check, and count it as failed if a tool refuses its file."""
    try:
        return check()
    except (tools.ToolFailed, SpiceError) as error:
        return checked(name, "could not be completed", [str(error)])


def verify(folder: Path, replay: Replay | None = None, seed: int = 0) -> list[MacroCheck]:
    """Run every check that suits the macro's kind, and return the verdicts."""
    macro = open_macro(folder)
    digital = macro.cell.kind == "digital"
    tools.require("ngspice", "iverilog", "vvp", *(["yosys"] if digital else []))
    _check_limits(macro)
    drawn = read_layout(macro, folder)
    source = read_text(folder / VERILOG, MAX_FILE_BYTES)
    netlist = cache(lambda: read_netlist(macro, folder))
    layer = replayed(macro.chip, replay) if replay else None
    made = patterns(macro.chip, seed)
    levels, on, (row, column) = _stimulus(macro, (layer.products if layer else made)[0])
    side = circuit.SIDES[macro.cell.kind]
    part = levels[row:, column:][:side, :side], on[:, row:][:, :side], (row, column)

    def behaviour(name: str, products: list[RecordedProduct], what: str) -> MacroCheck:
        return _guarded(name, lambda: verilog_against_chip(macro, source, products, name, what))

    checks = [
        design_rules(macro, drawn),
        _guarded(
            connections.NAME, lambda: connections.layout_against_schematic(macro, drawn, netlist())
        ),
        abstract(macro, drawn, folder),
        _guarded(circuit.NAME, lambda: circuit.ngspice_against_solver(macro, netlist(), *part)),
        *([] if digital else [whole_array(macro, levels, on)]),
        behaviour("Verilog against the virtual chip", made, f"{len(made)} patterns"),
        _guarded(protocol.NAME, lambda: protocol.verilog_against_datasheet(macro, source, seed)),
    ]
    if layer:
        count = sum(len(product.x) for product in layer.products)
        what = f"{layer.name}, {count:,} of {layer.vectors:,} vectors"
        checks.append(behaviour("replayed layer", layer.products, what))
    if digital:
        checks.append(_guarded(synthesis.NAME, lambda: synthesis.synthesis(macro, source)))
    return checks
