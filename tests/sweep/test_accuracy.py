"""Accuracy's interval covers the truth, and the front turns on no difference within its margin."""

import csv
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest
from onnx import parser, save
from scipy import stats
from scipy.special import ndtr

import bitline
from bitline.sweep.accuracy import interval, margins, scatter_of
from bitline.sweep.ranking import pareto_front
from bitline.sweep.results import PointResult, read_result


def point(cost, scores, metric="top1"):
    scores = np.atleast_2d(scores).astype(float)
    value = np.exp(scores.mean()) if metric == "perplexity" else scores.mean()
    figures = {"latency_us": cost, "energy_uj": cost, "area_mm2": cost, metric: value}
    return PointResult("ok", figures=figures, scatter={metric: scatter_of(scores)})


def hits(misses, samples=64):
    return np.arange(samples) >= misses


def front(*points):
    return pareto_front(dict(enumerate(points)))


@pytest.mark.parametrize("misses", [0, 1, 20, 64])
def test_one_chip_has_wilson_s_interval(misses):
    wilson = stats.binomtest(64 - misses, 64).proportion_ci(method="wilson")
    scores = hits(misses)[None].astype(float)
    assert interval("top1", scores.mean(), scores) == pytest.approx(wilson, abs=0.004)


def test_mse_and_perplexity_have_student_s_interval():
    scores = np.random.default_rng(0).gamma(9, 0.3, (1, 20))
    student = stats.ttest_1samp(scores[0], 0).confidence_interval()
    assert interval("mse", scores.mean(), scores) == pytest.approx(student)
    assert interval("perplexity", np.exp(scores.mean()), scores) == pytest.approx(np.exp(student))
    assert interval("mse", 1.0, scores[:, :1]) is None


@pytest.mark.parametrize(("chips", "chip_sigma"), [(1, 0), (3, 0.1), (8, 0.6)])
def test_the_interval_covers_the_accuracy_over_all_samples_and_chips(chips, chip_sigma):
    random = np.random.default_rng(0)
    truth = ndtr(1 / np.sqrt(1 + chip_sigma**2 + 0.3**2))
    covered = 0
    for _ in range(600):
        ease = random.normal(1, 1, 200) + random.normal(0, chip_sigma, (chips, 1))
        scores = (ease + random.normal(0, 0.3, ease.shape) > 0).astype(float)
        low, high = interval("top1", scores.mean(), scores)
        covered += low <= truth <= high
    assert 0.92 < covered / 600 < 0.985


@pytest.mark.parametrize(("samples", "tolerance"), [(100, 1e-9), (3000, 0.15)])
def test_a_margin_is_that_of_a_paired_test(samples, tolerance):
    random = np.random.default_rng(0)
    first = random.gamma(2, 1, (1, samples))
    second = first + random.normal(0.2, 0.1, samples)
    (margin,) = margins("mse", scatter_of(first), [scatter_of(second)])
    wanted = stats.norm.ppf(0.975) * stats.sem((first - second)[0])
    assert margin == pytest.approx(wanted, rel=tolerance)
    assert len(scatter_of(first).by_group) <= 256


def test_one_sample_in_64_buys_no_place_on_the_front_but_eight_do():
    assert front(point(1, hits(1)), point(2, hits(0))) == {0}
    assert front(point(1, hits(8)), point(2, hits(0))) == {0, 1}
    # As many more hits mean less where the two also differ on many other samples.
    assert front(point(1, hits(24)), point(2, hits(16))) == {0, 1}
    assert front(point(1, hits(24)), point(2, hits(16)[::-1])) == {0}


def test_at_equal_costs_only_a_sure_lead_wins():
    assert front(point(1, hits(1)), point(1, hits(0))) == {0, 1}
    assert front(point(1, hits(9)), point(1, hits(0))) == {1}


def test_a_lead_that_depends_on_the_chip_does_not_count():
    steady = point(2, [hits(100, 1000)] * 3)
    assert front(point(1, [hits(130, 1000)] * 3), steady) == {0, 1}
    assert front(point(1, [hits(n, 1000) for n in (60, 130, 200)]), steady) == {0}


def test_small_losses_do_not_add_up_along_a_chain_in_any_order():
    chain = [point(cost, hits(12 - 3 * cost)) for cost in range(1, 5)]
    for order in permutations(range(4)):
        assert {order[n] for n in front(*(chain[n] for n in order))} == {0, 2}


@pytest.mark.parametrize("metric", ["mse", "perplexity"])
def test_an_error_counts_if_it_is_steady_from_sample_to_sample(metric):
    random = np.random.default_rng(0)
    errors, noise = random.gamma(4, 1, 50), random.normal(0, 0.2, 50)
    dear = point(2, errors, metric)
    assert front(point(1, errors + 0.01 + noise - noise.mean(), metric), dear) == {0}
    assert front(point(1, errors + 0.01, metric), dear) == {0, 1}


def test_a_sweep_gives_the_interval_in_each_of_its_outputs(sweep, inline):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 16] x) => (float[1, 16] y) { y = Relu(x) }
    """)
    save(model, "in/m.onnx")
    np.save("in/x.npy", x := np.random.default_rng(0).normal(size=(24, 16)).astype(np.float32))
    head = 'model = "m.onnx"\nchip = "npu-micro"\ncalib = "x.npy"\ndata = "x.npy"\n'
    (said,) = sweep(head + "[grid]\nmatrix.rows = [8]\n")["front"]
    (y,) = bitline.compile(model, "npu-micro", calib=x).run(x).values()
    errors = np.square(y.reshape(x.shape) - x).mean(axis=1)
    low, high = stats.ttest_1samp(errors, 0).confidence_interval()
    (row,) = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    (stored,) = map(read_result, Path("out/points").iterdir())
    for figures in said, row, stored.figures:
        ends = [float(figures[key]) for key in ("mse_low", "mse_high")]
        assert ends == pytest.approx([low, high], rel=1e-5)
    assert stored.scatter["mse"].samples == 24
    assert f"({low:.4g} to {high:.4g})" in Path("out/results.html").read_text("utf-8")
