"""The best that a chip's matrix units can do, with their drivers and converters."""

from dataclasses import dataclass

from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.activity import STATED, Activity
from bitline.hardware.cost.area import matrix_area_mm2


@dataclass(frozen=True)
class Peak:
    """A multiply-accumulate is two operations. A ratio is None if its divisor is zero."""

    tops: float  # of all cores
    tops_per_w: float | None
    tops_per_mm2: float | None
    # These count a product of a bits and w bits as a times w products, as surveys do.
    tops_per_w_1b: float | None
    tops_per_mm2_1b: float | None


def mac_energy_pj(chip: Chip) -> dict[str, float]:
    """Return the energy of a multiply-accumulate in a full array, at the stated activity."""
    matrix = chip.matrix
    if not matrix.holds_weights:
        return {"matrix": float(matrix.cost.streamed_energy(1, 1))}
    # One cell of a pair is always at 0.
    activity = Activity(STATED.inputs, STATED.products / 2) if matrix.paired else STATED
    columns, rows = matrix.weights_per_row, matrix.rows_summed
    energy = matrix.cost.pass_energy(rows, columns, activity)
    return {
        "matrix": float(energy.cells) / (rows * columns),
        "drivers": float(energy.drivers) / (rows * columns),
        "adc": float(energy.adc) / (matrix.rows_at_once * columns),
    }


def _bit_products(chip: Chip) -> int:
    """Count the products of one bit by one bit that the unit makes for a multiply-accumulate."""
    matrix = chip.matrix
    if not matrix.holds_weights:
        return 8 * matrix.weight_bits
    step_bits = min(matrix.input_bits, matrix.dac.bits) if matrix.is_analog else matrix.input_bits
    return matrix.input_steps * step_bits * matrix.slices * matrix.cell_bits


def peak(chip: Chip) -> Peak:
    tops = 2 * chip.matrix.cost.peak_macs() * chip.cores * chip.cost.times_a_second(1) / 1e12
    mac_pj, mm2 = sum(mac_energy_pj(chip).values()), sum(matrix_area_mm2(chip).values())
    bits = _bit_products(chip)
    return Peak(
        tops,
        2 / mac_pj if mac_pj else None,
        tops / mm2 if mm2 else None,
        2 * bits / mac_pj if mac_pj else None,
        tops * bits / mm2 if mm2 else None,
    )
