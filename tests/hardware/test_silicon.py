"""The laws and the timing model against measured chips, by the benchmark's own code."""

from dataclasses import asdict
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from bitline.hardware.laws import fitted

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "benchmarks")
        return import_module("silicon")


@pytest.fixture(scope="module")
def fitter(benchmark):
    return benchmark.Fitter(benchmark.read_points())


@pytest.fixture(scope="module")
def check(fitter):
    return fitter.left_out()


def test_every_target_is_met(benchmark, fitter, check, workloads):
    rows = list(benchmark.rows(fitter, check, workloads / "models" / "mlperf_tiny"))
    assert len(rows) == 16
    assert [row for row in rows if row[1] > row[3]] == []


def test_a_chip_is_left_out_of_its_own_fit(fitter):
    assert fitter.fit(without="cicc-2023-choi").resistive_fj > 1.05 * fitter.fit().resistive_fj


def test_the_laws_hold_what_the_check_gives(fitter, check):
    assert asdict(fitted.Fitted()) == pytest.approx(asdict(fitter.fit()), rel=0.02)
    for stated, factors in (
        (fitted.ENERGY_FACTOR, check.efficiency.by_chip()),
        (fitted.COMPARISON_FACTOR, check.efficiency.within_chip()),
        (fitted.DENSITY_FACTOR, check.density.by_chip()),
    ):
        assert stated == pytest.approx(np.quantile(factors, 0.8), rel=0.03)


def test_the_manual_gives_what_the_check_gives(check):
    page = (ROOT / "docs" / "silicon.md").read_text("utf-8")
    efficiency = check.efficiency
    rows = efficiency.by_chip(), efficiency.by_point(), efficiency.within_chip()
    for factors in *rows, check.density.by_chip():
        assert " | ".join(f"{x:.2f}" for x in np.quantile(factors, [0.5, 0.8, 0.9])) in page


def test_the_spans_are_those_of_the_measured_chips(benchmark):
    points = benchmark.read_points()
    for cell, span in fitted.SPANS.items():
        family = [x for x in points if benchmark.CONSTANT_OF[x.cell] == benchmark.CONSTANT_OF[cell]]
        for key in "technology.node_nm", "technology.volts", "matrix.rows_at_once":
            values = [point.keys[key] for point in family]
            assert getattr(span, key.partition(".")[2]) == (min(values), max(values))
