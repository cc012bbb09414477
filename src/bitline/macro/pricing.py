"""From a measured read to the keys of a chip file, so that programs are priced by the circuit.

As few keys are pinned as will do, so that a change to the rest of the chip still follows the laws.
"""

from math import sqrt

from bitline.hardware.chip.complete import preset_keys
from bitline.hardware.chip.keys import Table
from bitline.hardware.chip.load import from_stated_keys
from bitline.hardware.chip.schema import RESISTIVE_CELLS, Chip
from bitline.hardware.cost.activity import STATED
from bitline.hardware.laws.cells import multiplier_share, pulses
from bitline.macro.design import Macro
from bitline.macro.measure import Measured

_CELL_KEYS = {"matrix.cell_pj", "matrix.input_share", "matrix.weight_share"}


def _resistive(macro: Macro, chip: Chip, read: Measured) -> Table:
    """Return the two figures with which the law of resistive cells gives the measured energy.

    The read voltage comes out under the cell's by what the wires drop.
    """
    cell_fj = read.energy_pj * 1000 / (macro.size[0] * macro.size[1])
    charged_fj = read.line_ff * macro.cell.supply_v**2
    flow_fj = max(cell_fj - STATED.inputs * charged_fj, 0)
    microsiemens = STATED.products * macro.matrix.device.g_max_us
    return {
        "matrix.line_ff": charged_fj / chip.technology.volts**2,
        "matrix.read_volts": sqrt(flow_fj / microsiemens / read.pulse_ns),
    }


def _outright(chip: Chip, read: Measured) -> Table:
    """Return a cell's energy and its shares. Adder trees are not drawn, and keep their law."""
    matrix = chip.matrix
    cells = matrix.rows * matrix.cols
    by_inputs = read.empty_pj / cells
    by_products = max(read.energy_pj - read.empty_pj, 0) / cells
    fixed = 0.0
    if matrix.is_analog:
        by_inputs *= pulses(matrix)
    else:
        adders = float(matrix.cost.cell_energy(STATED)) * (1 - multiplier_share(matrix))
        following = adders * matrix.input_share
        fixed = adders - following
        by_inputs = by_inputs * matrix.input_bits + following * (1 - matrix.weight_share)
        by_products = by_products * matrix.input_bits + following * matrix.weight_share
    total = fixed + by_inputs + by_products
    return {
        "matrix.cell_pj": total,
        "matrix.input_share": 1 - fixed / total if total else 1.0,
        "matrix.weight_share": by_products / (total - fixed) if total > fixed else 0.0,
        # A given cell_pj would otherwise include the drivers.
        "matrix.driver_pj": float(matrix.cost.driver_energy(STATED)),
    }


def priced_by_circuit(macro: Macro, stated: Table, read: Measured) -> Chip:
    """Return the chip that has the stated keys, but for the energy and time of its cells."""
    keys = {key: value for key, value in stated.items() if key not in _CELL_KEYS}
    # The cell is named, since it might otherwise change with the device model.
    keys |= {"matrix.cell": macro.matrix.cell, "matrix.read_cycles": read.step_cycles}
    chip = from_stated_keys(keys)
    of_preset = preset_keys(keys["extends"]) if "extends" in keys else {}
    follows_law = chip.matrix.cell in RESISTIVE_CELLS and not _CELL_KEYS & of_preset.keys()
    figures = _resistive(macro, chip, read) if follows_law else _outright(chip, read)
    figures = {key: float(f"{figure:.6g}") for key, figure in figures.items()}
    # A simulation of a part of the array is no measured chip, so these energies keep their range.
    known = [key for key in chip.uncertainty.known if key != "matrix.cell_pj"]
    ranges = {} if follows_law and "uncertainty.known" not in keys else {"uncertainty.known": known}
    return from_stated_keys(keys | figures | ranges)
