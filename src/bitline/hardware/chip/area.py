"""A first estimate of a chip's area, by which designs can be compared."""

from bitline.hardware.chip.schema import Chip


def area_mm2(chip: Chip) -> float:
    """Of all its cores, in use or not. `global` lies outside."""
    area, matrix = chip.area, chip.matrix
    each = {"systolic": area.mac_um2, "digital": area.digital_cell_um2, "analog": area.cell_um2}
    array_um2 = matrix.rows * matrix.cols * each[matrix.kind]
    if matrix.kind == "analog":
        array_um2 += matrix.adc.count * area.adc_um2 * 2.0 ** (matrix.adc.bits - 8)
        array_um2 += matrix.rows * area.dac_um2 * 2.0 ** (matrix.input_bits - 1)
    core_um2 = (
        area.core_um2
        + array_um2 * (matrix.arrays if matrix.holds_weights else 1)
        + chip.vector.lanes * area.lane_um2
        + (chip.memory.shared.size + chip.memory.register_.size) * area.sram_um2_per_byte
    )
    return chip.cores * core_um2 / 1e6
