"""How far a real chip may be from a derived energy or area."""

from collections.abc import Mapping

from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.area import area_by_part_mm2

# The keys that price each part. A part has no range if the user gave them all.
_ENERGY_KEYS = {
    "matrix": ["matrix.cell_pj"],
    "drivers": ["matrix.driver_pj"],
    "adc": ["matrix.adc.pj"],
    "vector": ["vector.pj_per_op"],
    "global": ["memory.global.pj_per_byte"],
    "shared": ["memory.shared.pj_per_byte"],
    "register": ["memory.register.pj_per_byte"],
    "links": ["mesh_link.pj_per_byte", "chip_link.pj_per_byte", "host_link.pj_per_byte"],
    "static": ["core_static_mw"],
}
_AREA_KEYS = {
    "multipliers": ["area.mac_um2"],
    "cells and adders": ["area.digital_cell_um2"],
    "cells": ["area.cell_um2"],
    "drivers": ["area.dac_um2"],
    "adc": ["area.adc_um2"],
    "vector": ["area.lane_um2"],
    "global": ["area.sram_um2_per_byte"],
    "shared": ["area.sram_um2_per_byte"],
    "register": ["area.sram_um2_per_byte"],
    "control": ["area.core_um2"],
}


def _range(
    chip: Chip, by_part: Mapping[str, float], keys: Mapping[str, list[str]], factor: float
) -> tuple[float, float]:
    """The parts' errors are taken to lean the same way, as the check measures them together."""
    known = set(chip.uncertainty.known)
    certain = sum(amount for part, amount in by_part.items() if known.issuperset(keys[part]))
    derived = sum(amount for part, amount in by_part.items() if not known.issuperset(keys[part]))
    return certain + derived / factor, certain + derived * factor


def energy_range(chip: Chip, energy_by_part: Mapping[str, float]) -> tuple[float, float]:
    """Return the low and the high end for the sum of a profile's parts, in their own unit."""
    return _range(chip, energy_by_part, _ENERGY_KEYS, chip.uncertainty.energy)


def area_range(chip: Chip, by_part_mm2: Mapping[str, float] | None = None) -> tuple[float, float]:
    """Return the low and the high end, in mm2, for some parts of a chip or else for all."""
    parts = area_by_part_mm2(chip) if by_part_mm2 is None else by_part_mm2
    return _range(chip, parts, _AREA_KEYS, chip.uncertainty.area)
