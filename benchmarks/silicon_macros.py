"""The laws against measured compute-in-memory macros, with each chip left out of its own fit.

The figures of `silicon.csv` come from UIUC-IMC-Benchmarking (MIT; Shanbhag and Roy, CICC 2022),
CiMLoop (MIT, Tanner Andrulis) and ZigZag-IMC (BSD, KU Leuven), which took them from the papers.
"""

import csv
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import combinations
from math import ceil, exp, log
from pathlib import Path

import numpy as np
from scipy.optimize import minimize_scalar

from bitline.hardware.chip.complete import complete
from bitline.hardware.chip.schema import RESISTIVE_CELLS
from bitline.hardware.cost.peak import Peak, peak
from bitline.hardware.laws.fitted import Fitted

CONSTANT_OF = {
    "sram-digital": "digital_switching",
    "sram-charge": "charge_ff",
    "sram-current": "current_ff",
    **dict.fromkeys(RESISTIVE_CELLS, "resistive_fj"),
}
_USUAL_CELLS = 256  # in a row or a column, where the source gives no size
_SOFT_LOG = 0.5  # beyond this error in the logarithm, a chip's pull on the fit stops growing


@dataclass(frozen=True)
class Point:
    """One operating point of a measured chip."""

    chip: str
    cell: str
    keys: dict[str, object]
    bits_counted: float  # that the source counts for a weight, over those that `keys` describe
    tops_per_w_1b: float
    tops_per_mm2_1b: float | None


@dataclass(frozen=True)
class Ratios:
    """The laws' figure over the measured one, for each of some points."""

    points: list[Point]
    ratios: list[float]

    def _logs_by_chip(self) -> list[list[float]]:
        logs = defaultdict(list)
        for point, ratio in zip(self.points, self.ratios):
            logs[point.chip].append(log(ratio))
        return list(logs.values())

    def by_point(self) -> np.ndarray:
        """Return the factor by which each point is off, either way."""
        return np.exp(np.abs(np.log(self.ratios)))

    def by_chip(self) -> np.ndarray:
        """Return the geometric mean of that factor over each chip's points."""
        return np.exp([np.abs(logs).mean() for logs in self._logs_by_chip()])

    def within_chip(self) -> np.ndarray:
        """Return, for each chip with several points, how far the ratio of two of them is off."""
        several = [logs for logs in self._logs_by_chip() if len(logs) > 1]
        return np.exp([np.mean([abs(a - b) for a, b in combinations(x, 2)]) for x in several])


@dataclass(frozen=True)
class Check:
    efficiency: Ratios  # of TOPS/W
    density: Ratios  # of TOPS/mm2


def _point(row: dict[str, str]) -> Point:
    """Describe a row as a chip file would."""
    bits = float(row["weight_bits"])
    is_ternary = bits == 1.5
    slices = ceil(bits / 8)  # a digital array adds a wider weight in equal slices
    keys: dict[str, object] = {
        "name": row["chip"],
        "memory.shared.size": "64 KiB",
        "technology.node_nm": float(row["node_nm"]),
        "technology.volts": float(row["volts"]),
        "matrix.cell": row["family"],
        "matrix.rows": int(row["rows"] or _USUAL_CELLS),
        "matrix.cols": int(row["cols"] or _USUAL_CELLS),
        "matrix.rows_at_once": int(row["rows_at_once"]),
        "matrix.input_bits": int(row["input_bits_per_step"]),
        "matrix.cell_bits": int(bits / slices),
        "matrix.differential": is_ternary,
    }
    if row["adc_bits"]:
        keys["matrix.adc.bits"] = int(row["adc_bits"])
        keys["matrix.adc.count"] = int(row["adc_count"])
        keys["matrix.adc.kind"] = row["adc_kind"] or "sar"
    density = float(row["tops_per_mm2_1b"]) if row["tops_per_mm2_1b"] else None
    counted = 1.5 if is_ternary else 1.0
    return Point(row["chip"], row["family"], keys, counted, float(row["tops_per_w_1b"]), density)


def read_points() -> list[Point]:
    with (Path(__file__).parent / "silicon.csv").open(encoding="utf-8", newline="") as file:
        return [_point(row) for row in csv.DictReader(file)]


def predicted(point: Point, fitted: Fitted) -> Peak:
    return peak(complete(point.keys, None, point.chip, fitted))


def efficiency_ratio(point: Point, fitted: Fitted) -> float:
    """Return the laws' TOPS/W over the measured."""
    return predicted(point, fitted).tops_per_w_1b * point.bits_counted / point.tops_per_w_1b


def density_ratio(point: Point, fitted: Fitted) -> float:
    """Return the laws' TOPS/mm2 over the measured."""
    return predicted(point, fitted).tops_per_mm2_1b * point.bits_counted / point.tops_per_mm2_1b


def _energy_line(point: Point) -> tuple[float, float]:
    """Return the laws' energy over the measured, at a constant of 0 and for each 1 of it."""
    name = CONSTANT_OF[point.cell]
    at_0, at_1 = (1 / efficiency_ratio(point, replace(Fitted(), **{name: x})) for x in (0.0, 1.0))
    return at_0, at_1 - at_0


def _loss(weights: np.ndarray, ratios: np.ndarray) -> np.ndarray:
    return weights @ np.sqrt(1 + (np.log(ratios) / _SOFT_LOG) ** 2)


class Fitter:
    """Fits the laws' constants. Every chip counts alike, however many points it has."""

    def __init__(self, points: list[Point]) -> None:
        self._points = points
        self._lines = np.array([_energy_line(point) for point in points])
        self._chips = np.array([point.chip for point in points])
        self._weights = np.array([1 / (self._chips == chip).sum() for chip in self._chips])
        self._constants = np.array([CONSTANT_OF[point.cell] for point in points])

    def _constant(self, name: str, without: str | None) -> float:
        used = (self._constants == name) & (self._chips != without)
        offsets, slopes = self._lines[used].T

        def loss(log_constant: float) -> float:
            return float(_loss(self._weights[used], offsets + slopes * exp(log_constant)))

        return exp(minimize_scalar(loss, bounds=(-5, 7), method="bounded").x)

    def fit(self, without: str | None = None) -> Fitted:
        return Fitted(**{name: self._constant(name, without) for name in set(CONSTANT_OF.values())})

    def left_out(self) -> Check:
        """Price each point by a fit without its chip."""
        fits = {chip: self.fit(without=chip) for chip in set(self._chips)}
        sized = [point for point in self._points if point.tops_per_mm2_1b]
        return Check(
            Ratios(self._points, [efficiency_ratio(x, fits[x.chip]) for x in self._points]),
            Ratios(sized, [density_ratio(x, fits[x.chip]) for x in sized]),
        )
