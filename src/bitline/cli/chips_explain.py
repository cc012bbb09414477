"""What `bitline chips CHIP --explain` prints."""

from bitline.cli import terminal
from bitline.cli.terminal import figure
from bitline.hardware.chip.schema import Chip
from bitline.hardware.laws.explain import Explained, Explanation

_PART_NAMES = {"matrix": "cells", "adc": "ADCs", "drivers": "DACs and drivers"}


def _span(ends: tuple[float, float] | None) -> str:
    return f"{figure(ends[0])} to {figure(ends[1])}" if ends else ""


def _with_span(value: float, unit: str, ends: tuple[float, float]) -> str:
    return f"{figure(value)} {unit}" + (f" ({_span(ends)})" if ends[0] < ends[1] else "")


def _how(explained: Explained) -> str:
    law, alone = f"{explained.law} [{explained.source}]", figure(explained.by_law)
    return {
        "law": law,
        "scaled": f"the preset's, scaled by: {law}",
        "preset": f"the preset's; the law gives {alone}: {law}",
        "given": f"given; the law gives {alone}: {law}",
    }[explained.origin]


def _say_parts(heading: str, unit: str, parts: dict[str, float], names: dict[str, str]) -> None:
    total = sum(parts.values())
    rows = [[names.get(x, x), figure(y), f"{y / (total or 1):.0%}"] for x, y in parts.items() if y]
    terminal.say()
    terminal.table([heading, unit, "share"], rows)


def _summary(chip: Chip, explanation: Explanation) -> list[list[str]]:
    peak, matrix = explanation.peak, chip.matrix
    input_bits = matrix.dac.bits if matrix.is_analog else 8
    bits = f"with {input_bits}-bit inputs and {matrix.weight_bits}-bit weights"
    rows = [["peak", f"{figure(peak.tops)} TOPS in all matrix units, {bits}"]]
    if peak.tops_per_w and peak.tops_per_w_1b:
        low_pj, high_pj = explanation.mac_energy_range_pj
        efficiency = _with_span(peak.tops_per_w, "TOPS/W", (2 / high_pj, 2 / low_pj))
        rows.append(["efficiency", f"{efficiency}, or {figure(peak.tops_per_w_1b)} in 1-bit terms"])
    if peak.tops_per_mm2 and (ends := explanation.tops_per_mm2_range):
        rows.append(["density", _with_span(peak.tops_per_mm2, "TOPS/mm2", ends)])
    leakage = f"{figure(chip.cost.static_milliwatts(chip.cores))} mW"
    gated = ", less that of the cores that a program leaves idle" if chip.power_gating else ""
    return [
        *rows,
        ["area", _with_span(explanation.area_mm2, "mm2", explanation.area_range_mm2)],
        ["leakage", leakage + gated],
    ]


def say_explanation(chip: Chip, explanation: Explanation) -> None:
    terminal.table(
        ["key", "value", "range", "law [source]"],
        ([x.key, figure(x.value), _span(x.range), _how(x)] for x in explanation.figures),
        left=4,
    )
    names = _PART_NAMES | ({} if chip.matrix.holds_weights else {"matrix": "multipliers"})
    _say_parts("a multiply-accumulate", "pJ", explanation.mac_energy_by_part_pj, names)
    _say_parts("area", "mm2", explanation.area_by_part_mm2, names)
    functions = ", ".join(f"{x} {figure(pj)}" for x, pj in explanation.vector_energy_pj.items())
    terminal.say(f"\nVector functions, in pJ an element: {functions}\n")
    terminal.table(["", ""], _summary(chip, explanation), left=2)
    terminal.say(
        "\nEnergies are for inputs and cells halfway up their ranges.\n"
        "The ranges hold four measured arrays in five. A ratio of two designs' energies in one\n"
        f"technology is tighter: within a factor of {explanation.comparison_factor:g}."
    )
    if explanation.outside:
        terminal.say("\nThis design lies outside the range of some laws, so trust these less:")
    for remark in explanation.outside:
        terminal.say(f"  {remark}")
