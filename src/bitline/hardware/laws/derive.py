"""The law of each key, and applying them all to a chip."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import ceil
from typing import Literal

from bitline.hardware.chip.schema import MAX_AMOUNT, MAX_CYCLES, Chip
from bitline.hardware.laws import cells, converters, logic, memories, technology
from bitline.hardware.laws.design import Design, Estimate, Law
from bitline.hardware.laws.fitted import Fitted

# In the order in which they apply, since a law may use the figures before it.
LAWS: dict[str, Law] = {
    "technology.volts": technology.supply,
    "memory.global.pj_per_byte": memories.global_energy,
    "memory.shared.pj_per_byte": memories.shared_energy,
    "memory.register.pj_per_byte": memories.register_energy,
    "matrix.read_cycles": cells.read_cycles,
    "matrix.read_volts": cells.read_volts,
    "matrix.pulse_ns": cells.pulse_time,
    "matrix.line_ff": cells.line_capacitance,
    "matrix.cell_pj": cells.cell_energy,
    "matrix.input_share": cells.input_share,
    "matrix.weight_share": cells.weight_share,
    "matrix.driver_pj": converters.driver_energy,
    "matrix.driver_share": converters.driver_share,
    "matrix.write_pj": cells.write_energy,
    "matrix.adc.cycles": converters.adc_cycles,
    "matrix.adc.pj": converters.adc_energy,
    "vector.pj_per_op": logic.lane_energy,
    "vector.multiply_pj": logic.multiply_energy,
    "vector.float_add_pj": logic.float_add_energy,
    "vector.float_multiply_pj": logic.float_multiply_energy,
    "mesh_link.pj_per_byte": memories.mesh_energy,
    "chip_link.pj_per_byte": memories.die_to_die_energy,
    "host_link.pj_per_byte": memories.die_to_die_energy,
    "area.core_um2": logic.core_area,
    "area.sram_um2_per_byte": memories.sram_area,
    "area.lane_um2": logic.lane_area,
    "area.mac_um2": logic.mac_area,
    "area.digital_cell_um2": cells.digital_cell_area,
    "area.cell_um2": cells.analog_cell_area,
    "area.adc_um2": converters.adc_area,
    "area.adc_growth": converters.adc_area_growth,
    "area.dac_um2": converters.driver_area,
    "area.dac_growth": converters.driver_area_growth,
    "core_static_mw": logic.leakage,
}
ENERGY_KEYS = tuple(key for key in LAWS if "pj" in key or key.endswith("_mw"))
AREA_KEYS = tuple(key for key in LAWS if "um2" in key)
# A preset's figure for one of these follows its law. Its others, such as the supply, stay.
FOLLOWING_KEYS = (*ENERGY_KEYS, *AREA_KEYS, "matrix.adc.cycles")
_DIGITS = 6  # that a derived figure keeps, so that every machine stores the same bytes


@dataclass(frozen=True)
class Figure:
    """A key's value, and how it came about.

    `origin` is "scaled" for a preset's figure away from the preset's own design point.
    """

    value: float
    origin: Literal["given", "preset", "scaled", "law"]
    estimate: Estimate  # what the law says, whether or not that was used


def _followed(at_preset: Figure, estimate: Estimate) -> Figure:
    """Move a preset's figure as its law has moved. Under another law it says nothing."""
    before, now = (x.value if x.basis is None else x.basis for x in (at_preset.estimate, estimate))
    if at_preset.estimate.law != estimate.law or not before:
        return Figure(estimate.value, "law", estimate)
    if now == before:
        return Figure(at_preset.value, "preset", estimate)
    return Figure(at_preset.value * now / before, "scaled", estimate)


def derive(
    chip: Chip,
    stated: Mapping[str, float],
    given: frozenset[str],
    at_preset: Mapping[str, Figure],
    fitted: Fitted,
) -> dict[str, Figure]:
    """Return the figure of each key that has a law.

    `stated` figures stand, and `given` names all the user's own keys. `at_preset` has the figures
    that a preset states, as they are at its own design point.
    """
    figures: dict[str, Figure] = {}
    values: dict[str, float] = {}
    design = Design(chip, values, given, fitted)
    for key, law in LAWS.items():
        estimate = law(design)
        if key in stated:
            figures[key] = Figure(stated[key], "given" if key in given else "preset", estimate)
        elif key in at_preset:
            figures[key] = _followed(at_preset[key], estimate)
        else:
            figures[key] = Figure(estimate.value, "law", estimate)
        values[key] = figures[key].value
    return figures


def stored_value(key: str, figure: Figure) -> float:
    """Return the plain number that a chip holds for a figure."""
    if figure.origin in ("given", "preset"):
        return figure.value
    rounded = float(f"{figure.value:.{_DIGITS}g}")
    return min(ceil(rounded), MAX_CYCLES) if key.endswith("cycles") else min(rounded, MAX_AMOUNT)
