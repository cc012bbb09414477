"""A chip's figures with their laws, its energy and area by part, and its peak."""

from dataclasses import dataclass

from bitline.hardware.chip.complete import figures_of
from bitline.hardware.chip.load import stated_keys
from bitline.hardware.chip.schema import RESISTIVE_CELLS, Chip
from bitline.hardware.cost.area import area_by_part_mm2
from bitline.hardware.cost.peak import Peak, mac_energy_pj, peak
from bitline.hardware.cost.vector import ARITHMETIC
from bitline.hardware.laws import ranges
from bitline.hardware.laws.derive import Figure, stored_value
from bitline.hardware.laws.fitted import COMPARISON_FACTOR

_OF_RESISTIVE_CELLS = "matrix.read_volts", "matrix.line_ff", "matrix.pulse_ns"
_OF_CONVERTERS = "matrix.adc.", "area.adc_", "area.dac_", "area.cell_um2"
_OF_ARRAYS = "matrix.read_cycles", "matrix.driver_", "matrix.write_pj"
_SUPPLY_FACTOR = 1.5  # assumed: so far from a node's usual supply, energy still goes as its square


@dataclass(frozen=True)
class Explained:
    key: str
    value: float
    origin: str  # "given", "preset", "scaled" or "law"
    law: str
    source: str
    by_law: float  # what the law alone would give
    range: tuple[float, float] | None  # for an energy or an area that is not known


@dataclass(frozen=True)
class Explanation:
    figures: list[Explained]
    outside: list[str]  # how the design leaves the ranges that its laws were fitted on
    peak: Peak
    tops_per_mm2_range: tuple[float, float] | None
    mac_energy_by_part_pj: dict[str, float]  # of one multiply-accumulate in a full array
    mac_energy_range_pj: tuple[float, float]
    vector_energy_pj: dict[str, float]  # of each function on one lane
    area_by_part_mm2: dict[str, float]
    area_mm2: float
    area_range_mm2: tuple[float, float]
    comparison_factor: float  # by which the ratio of two designs in one technology may be off


def _is_used(chip: Chip, key: str) -> bool:
    """Say whether a figure prices anything on this chip."""
    matrix = chip.matrix
    if key.startswith(_OF_RESISTIVE_CELLS):
        return matrix.cell in RESISTIVE_CELLS
    if key.startswith(_OF_CONVERTERS):
        return matrix.is_analog
    if key.startswith(_OF_ARRAYS):
        return matrix.holds_weights
    if key.endswith("_link.pj_per_byte"):
        return key in ranges.link_keys(chip)
    if key.startswith("vector.float_"):
        return chip.vector.floats
    return {
        "area.mac_um2": not matrix.holds_weights,
        "area.digital_cell_um2": matrix.holds_weights and not matrix.is_analog,
    }.get(key, True)


def _explained(chip: Chip, key: str, figure: Figure) -> Explained:
    value, estimate = stored_value(key, figure), figure.estimate
    by_law = stored_value(key, Figure(estimate.value, "law", estimate))
    spread = ranges.figure_range(chip, key, value)
    return Explained(key, value, figure.origin, estimate.law, estimate.source, by_law, spread)


def _outside(chip: Chip, figures: dict[str, Figure]) -> list[str]:
    """List each remark once, with the figures that it bears on."""
    keys_by_remark: dict[str, list[str]] = {}
    for key, figure in figures.items():
        if figure.origin in ("law", "scaled"):
            for remark in figure.estimate.outside:
                keys_by_remark.setdefault(remark, []).append(key)
    remarks = [f"{', '.join(keys)}: {remark}" for remark, keys in keys_by_remark.items()]
    supply = figures["technology.volts"]
    usual_volts = supply.estimate.value
    if not usual_volts / _SUPPLY_FACTOR <= supply.value <= usual_volts * _SUPPLY_FACTOR:
        remarks.append(
            f"technology.volts is {supply.value:g} V, and the laws of logic and SRAM are for "
            f"about {usual_volts:g} V at this node"
        )
    if chip.matrix.holds_weights and chip.matrix.rows_at_once > chip.matrix.rows:
        remarks.append(
            "matrix.rows_at_once is above matrix.rows: the peak has several arrays share a "
            "conversion, and a program converts each array apart"
        )
    return remarks


def _vector_energy_pj(chip: Chip) -> dict[str, float]:
    unit = chip.vector.cost
    energies = {f"integer {name}": unit.energy(1.0, name) for name in ("add", "mul", "div")}
    if chip.vector.floats:
        energies |= {name: unit.energy(1.0, name, floats=True) for name in ("add", *ARITHMETIC)}
    return energies


def explain(chip: Chip) -> Explanation:
    stated = stated_keys(chip)
    preset = stated.pop("extends", None)
    figures = {key: x for key, x in figures_of(stated, preset).items() if _is_used(chip, key)}
    energies, areas = mac_energy_pj(chip), area_by_part_mm2(chip)
    best = peak(chip)
    knows_time = all(x.origin == "given" for key, x in figures.items() if key.endswith("cycles"))
    return Explanation(
        [_explained(chip, key, figure) for key, figure in figures.items()],
        _outside(chip, figures),
        best,
        ranges.density_range(chip, best.tops_per_mm2, knows_time) if best.tops_per_mm2 else None,
        energies,
        ranges.energy_range(chip, energies),
        _vector_energy_pj(chip),
        areas,
        sum(areas.values()),
        ranges.area_range(chip),
        COMPARISON_FACTOR,
    )
