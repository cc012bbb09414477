"""The component laws and the timing model against measured chips.

    python benchmarks/silicon.py [--tiny FOLDER] [--plot docs/silicon.svg]

`--tiny` is a folder with MLPerf Tiny's int8 models, for the Ethos-U55. docs/silicon.md gives the
method. It exits with 1 on a miss.
"""

import argparse
import sys
from collections.abc import Iterator
from dataclasses import asdict
from math import log10
from pathlib import Path

import numpy as np
import silicon_designs as designs
from silicon_macros import CONSTANT_OF, Check, Fitter, Ratios, read_points
from speed import Row, show

_FAMILIES = {
    "digital_switching": ("digital SRAM", "#0072b2"),
    "charge_ff": ("charge SRAM", "#009e73"),
    "current_ff": ("current SRAM", "#e69f00"),
    "resistive_fj": ("resistive", "#cc3311"),
}
_DECADES, _DECADE_PX, _MARGIN_PX = 4, 110, 60  # the axes run from 1 to 10,000 TOPS/W


def _px(tops_per_w: float) -> float:
    return round(log10(tops_per_w) * _DECADE_PX, 1)


def _diagonal(factor: float, dashes: str) -> str:
    """Draw the line on which the laws give `factor` times the measurement."""
    side, shift = _DECADES * _DECADE_PX, _px(factor)
    x1, x2 = max(-shift, 0), min(side - shift, side)
    ends = f'x1="{x1:g}" y1="{side - x1 - shift:g}" x2="{x2:g}" y2="{side - x2 - shift:g}"'
    return f'<line {ends} stroke="#777" stroke-dasharray="{dashes}"/>'


def plot(efficiency: Ratios) -> str:
    """Return an SVG of each point's predicted TOPS/W against its measured one."""
    side = _DECADES * _DECADE_PX
    shapes = [f'<rect width="{side}" height="{side}" fill="none" stroke="#777"/>']
    shapes += [_diagonal(1, "none"), *(_diagonal(x, "6 4") for x in (2, 1 / 2))]
    shapes += [_diagonal(x, "2 4") for x in (8, 1 / 8)]
    for decade in range(_DECADES + 1):
        at, label = decade * _DECADE_PX, f"{10**decade:,}"
        shapes.append(f'<text x="{at}" y="{side + 18}" text-anchor="middle">{label}</text>')
        shapes.append(f'<text x="-6" y="{side - at + 4}" text-anchor="end">{label}</text>')
    for point, ratio in zip(efficiency.points, efficiency.ratios):
        x, y = _px(point.tops_per_w_1b), side - _px(point.tops_per_w_1b * ratio)
        _, colour = _FAMILIES[CONSTANT_OF[point.cell]]
        dot = f'cx="{x:g}" cy="{y:g}" r="4" fill="{colour}" fill-opacity="0.8"'
        shapes.append(f"<circle {dot}><title>{point.chip}</title></circle>")
    for place, (name, colour) in enumerate(_FAMILIES.values()):
        y = side - 75 + 18 * place
        shapes.append(f'<circle cx="{side - 105}" cy="{y}" r="4" fill="{colour}"/>')
        shapes.append(f'<text x="{side - 95}" y="{y + 4}">{name}</text>')
    centred = 'text-anchor="middle"'
    shapes.append(f'<text x="{side // 2}" y="{side + 40}" {centred}>measured, 1-bit TOPS/W</text>')
    upright = f'transform="translate(-46 {side // 2}) rotate(-90)"'
    shapes.append(f"<text {upright} {centred}>the laws, fitted without this chip</text>")
    size = side + _MARGIN_PX + 30
    head = f'<svg xmlns="http://www.w3.org/2000/svg" width="{size}" height="{size}"'
    return "\n".join(
        [
            f'{head} font-family="sans-serif" font-size="13">',
            f'<rect width="{size}" height="{size}" fill="white"/>',
            f'<g transform="translate({_MARGIN_PX + 4} 24)">',
            *shapes,
            "</g></svg>\n",
        ]
    )


def say_errors(check: Check) -> None:
    print("Factors of error: at the median, for four in five, and at the 90th percentile")
    for what, factors in (
        ("TOPS/W, by chip", check.efficiency.by_chip()),
        ("TOPS/W, by point", check.efficiency.by_point()),
        ("TOPS/W, within a chip", check.efficiency.within_chip()),
        ("TOPS/mm2, by chip", check.density.by_chip()),
        ("TOPS/mm2, within a chip", check.density.within_chip()),
    ):
        shown = "".join(f"{x:8.2f}" for x in np.quantile(factors, [0.5, 0.8, 0.9]))
        print(f"  {what:24}{shown}  of {len(factors)}")
    print(f"  The laws' TOPS/mm2 is {np.median(check.density.ratios):.1f} times the measured")


def _off(ratio: float) -> float:
    return abs(ratio - 1)


def rows(fitter: Fitter, check: Check, tiny: Path | None) -> Iterator[Row]:
    factors = check.efficiency.by_chip()
    yield "TOPS/W, median", np.median(factors), "<=", 2, "each chip left out of its fit"
    yield "TOPS/W, 90th percentile", np.quantile(factors, 0.9), "<=", 8, "likewise"
    ratios = designs.neurram_ratios(fitter.fit(without=designs.NEURRAM_IN_THE_TABLE))
    scaled = designs.after_one_factor(list(ratios.values()))
    for ((inputs, outputs), ratio), relative in zip(ratios.items(), scaled):
        remark = f"{relative:.2f} after one factor, and {ratio:.2f} before"
        yield f"NeuRRAM {inputs}/{outputs}", _off(relative), "<=", 0.3, remark
    for name in designs.TPU_MLPS:
        ratio = designs.tpu_ratio(name)
        yield f"TPU {name}", _off(ratio), "<=", 0.2, f"{ratio:.2f} of the measured TOPS"
    for name in designs.ETHOS_US if tiny else ():
        ratio, short = designs.ethos_ratio(tiny, name), name.partition("_")[0]
        yield f"Ethos {short}", _off(ratio), "<=", 0.35, f"{ratio:.2f} of the measured time"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--tiny", type=Path)
    parser.add_argument("--plot", type=Path)
    options = parser.parse_args()
    fitter = Fitter(read_points())
    check = fitter.left_out()
    print("Fitted:", ", ".join(f"{name} = {x:.3g}" for name, x in asdict(fitter.fit()).items()))
    say_errors(check)
    hermes = designs.hermes_ratio(fitter.fit(without=designs.HERMES_IN_THE_TABLE))
    print(f"HERMES: the laws give {hermes:.2f} times its TOPS/W")
    for key, ratio in designs.isaac_ratios().items():
        print(f"ISAAC: the laws give {ratio:.2f} times its {key}")
    if options.plot:
        options.plot.write_text(plot(check.efficiency), encoding="utf-8")
    return int(not show("Targets", rows(fitter, check, options.tiny)))


if __name__ == "__main__":
    sys.exit(main())
