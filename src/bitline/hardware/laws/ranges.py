"""How far a real chip may be from a derived energy or area."""

from collections.abc import Mapping
from math import exp, hypot, log

from bitline.hardware.chip.schema import Chip
from bitline.hardware.cost.area import area_by_part_mm2, matrix_area_mm2
from bitline.hardware.laws.derive import AREA_KEYS, ENERGY_KEYS
from bitline.hardware.laws.fitted import ARRAY_TIME_FACTOR

# The keys that price each part.
_ENERGY_PARTS = {
    "matrix": ["matrix.cell_pj"],
    "drivers": ["matrix.driver_pj"],
    "adc": ["matrix.adc.pj"],
    "vector": ["vector.pj_per_op"],
    "global": ["memory.global.pj_per_byte"],
    "shared": ["memory.shared.pj_per_byte"],
    "register": ["memory.register.pj_per_byte"],
    "static": ["core_static_mw"],
}
_AREA_PARTS = {
    "multipliers": ["area.mac_um2"],
    "cells and adders": ["area.digital_cell_um2"],
    "cells": ["area.cell_um2"],
    "drivers": ["area.dac_um2"],
    "adc": ["area.adc_um2"],
    "vector": ["area.lane_um2"],
    "global": ["area.sram_um2_per_byte"],
    "shared": ["area.sram_um2_per_byte"],
    "register": ["area.sram_um2_per_byte"],
    "code": ["area.sram_um2_per_byte"],
    "control": ["area.core_um2"],
}
_AREAS_OF_ARRAYS = "area.digital_cell_um2", "area.cell_um2", "area.dac_um2", "area.adc_um2"


def _factor(chip: Chip, key: str) -> float:
    """Return the factor by which a figure may be off. It is 1 for one that has no range."""
    uncertainty = chip.uncertainty
    if key in uncertainty.known or key not in (*ENERGY_KEYS, *AREA_KEYS):
        return 1
    if key in ENERGY_KEYS:
        return uncertainty.energy
    return uncertainty.array_area if key in _AREAS_OF_ARRAYS else uncertainty.area


def figure_range(chip: Chip, key: str, value: float) -> tuple[float, float] | None:
    factor = _factor(chip, key)
    return (value / factor, value * factor) if factor > 1 and value else None


def _range(
    chip: Chip, by_part: Mapping[str, float], keys: Mapping[str, list[str]]
) -> tuple[float, float]:
    """The parts' errors are taken to lean the same way, as the check measures them together."""
    factors = {part: max(_factor(chip, key) for key in keys[part]) for part in by_part}
    low = sum(amount / factors[part] for part, amount in by_part.items())
    return low, sum(amount * factors[part] for part, amount in by_part.items())


def link_keys(chip: Chip) -> list[str]:
    """Return the keys that price the links which this chip has."""
    has = {"mesh": chip.cores_per_chip > 1, "chip": chip.chips > 1, "host": True}
    return [f"{link}_link.pj_per_byte" for link in has if has[link]]


def energy_range(chip: Chip, energy_by_part: Mapping[str, float]) -> tuple[float, float]:
    """Return the low and the high end for the sum of a profile's parts, in their own unit."""
    return _range(chip, energy_by_part, _ENERGY_PARTS | {"links": link_keys(chip)})


def area_range(chip: Chip) -> tuple[float, float]:
    """Return the low and the high end of a chip's area, in mm2."""
    return _range(chip, area_by_part_mm2(chip), _AREA_PARTS)


def density_range(chip: Chip, tops_per_mm2: float, knows_time: bool) -> tuple[float, float]:
    """Return the ends of the peak's TOPS/mm2, from independent errors in its area and its time."""
    by_part = matrix_area_mm2(chip)
    mm2 = sum(by_part.values())
    least_mm2, most_mm2 = _range(chip, by_part, _AREA_PARTS)
    of_time = 0 if knows_time else log(ARRAY_TIME_FACTOR)
    down, up = (exp(hypot(log(end / mm2), of_time)) for end in (most_mm2, least_mm2))
    return tops_per_mm2 / down, tops_per_mm2 * up
