"""A first estimate of a chip's area, by which designs can be compared."""

from bitline.hardware.chip.schema import Chip


def area_mm2(chip: Chip) -> float:
    """Return the area of all its cores, in use or not. `global` lies outside the chip."""
    area = chip.area
    core_um2 = (
        area.core_um2
        + chip.matrix.cost.area_um2(area)
        + chip.vector.lanes * area.lane_um2
        + (chip.memory.shared.size + chip.memory.register_.size) * area.sram_um2_per_byte
    )
    return chip.cores * core_um2 / 1e6
