"""A chip's area, by which designs can be compared."""

from bitline.hardware.chip.schema import Chip


def matrix_area_mm2(chip: Chip) -> dict[str, float]:
    """Return the area of the matrix units of all cores, by part."""
    parts = chip.matrix.cost.area_um2(chip.area)
    return {part: chip.cores * um2 / 1e6 for part, um2 in parts.items()}


def area_by_part_mm2(chip: Chip) -> dict[str, float]:
    """Return the area of all cores, in use or not. `global` counts only if it is SRAM."""
    area, memory = chip.area, chip.memory
    core_um2 = {
        "vector": chip.vector.lanes * area.lane_um2,
        "shared": memory.shared.size * area.sram_um2_per_byte,
        "register": memory.register_.size * area.sram_um2_per_byte,
        "control": area.core_um2,
    }
    if chip.control.code_size:
        core_um2["code"] = chip.control.code_size * area.sram_um2_per_byte
    parts = matrix_area_mm2(chip) | {part: chip.cores * x / 1e6 for part, x in core_um2.items()}
    if memory.global_.kind == "sram":
        parts["global"] = memory.global_.size * area.sram_um2_per_byte / 1e6
    return parts


def area_mm2(chip: Chip) -> float:
    return sum(area_by_part_mm2(chip).values())
