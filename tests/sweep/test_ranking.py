"""No point wins by what it leaves to the host, whose work is not timed."""

import csv
import re
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import parser

import bitline
from bitline.errors import BitlineWarning
from bitline.sweep import run
from bitline.sweep.ranking import pareto_front, ranked
from bitline.sweep.results import PointResult
from bitline.sweep.study import read_study

KEYS = "latency_us", "energy_uj", "area_mm2", "top1"


def test_the_front_is_the_points_that_none_beats():
    random = np.random.default_rng(0)
    costs = random.integers(0, 5, (200, 4))
    hosts = [{name for name in "ab" if random.random() < 0.7} for _ in costs]
    results = {
        n: PointResult("ok", figures=dict(zip(KEYS, cost * (1, 1, 1, -1))), on_host=tuple(hosts[n]))
        for n, cost in enumerate(costs)
    }
    results[0] = replace(results[0], status="failed")

    def beats(a, b):
        if hosts[a] == hosts[b]:
            return (costs[a] <= costs[b]).all() and (costs[a] < costs[b]).any()
        return hosts[a] < hosts[b] and (costs[a, 2:] <= costs[b, 2:]).all()

    points = range(1, 200)
    assert pareto_front(results) == {b for b in points if not any(beats(a, b) for a in points)}


def test_a_smaller_chip_that_leans_on_the_host_is_on_the_front_but_not_the_fastest():
    whole = PointResult("ok", figures=dict(zip(KEYS, (9, 9, 2, 1))))
    leaning = PointResult("ok", figures=dict(zip(KEYS, (1, 1, 1, 1))), on_host=("Conv a",))
    results = {0: leaning, 1: whole}
    assert pareto_front(results) == {0, 1}
    assert [ranked(results, {0, 1}, key)[0] for key in KEYS[:3]] == [1, 1, 0]


def test_a_sweep_does_not_prefer_the_point_that_leaves_layers_to_the_host(sweep, inline):
    """No integers meet the first bound, so that point computes on the host."""
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 256] x) => (float[1, 256] y) { e = Exp(x)\n y = Softmax(e) }
    """)
    onnx.save(model, "in/m.onnx")
    np.save("in/x.npy", x := np.random.default_rng(0).normal(size=(16, 256)).astype(np.float32))
    head = 'model = "m.onnx"\nchip = "npu-micro"\ncalib = "x.npy"\n'
    sweep(head + "[grid]\nmax-error = [1e-5, inf]\n")
    assert sweep(None)["reused"] == 2
    leaning, whole = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    for row in leaning, whole:
        program = bitline.compile(model, "npu-micro", calib=x, max_error=float(row["max_error"]))
        assert int(row["cycles"]) == program.profile().cycles
    assert int(leaning["host_ops"]) > int(whole["host_ops"]) == 0
    assert float(leaning["latency_us"]) < float(whole["latency_us"])
    assert (leaning["pareto"], whole["pareto"]) == ("false", "true")
    page = Path("out/results.html").read_text("utf-8")
    assert set(re.findall(r"<h2>Best .*?max_error = (\w+)", page)) == {"inf"}
    assert page.count("+ host</td>") == 2


def test_a_sweep_warns_if_only_some_points_have_ideal_costs(sweep, inline):
    def run_study(text):
        head = 'model = "m.onnx"\nchip = "npu-micro"\n[grid]\nvector.lanes = [128, 256]\n'
        Path("in/study.toml").write_text(head + text)
        run.sweep(read_study(Path("in/study.toml")), Path("out"), None, None)

    with pytest.warns(BitlineWarning, match="the others by ideal costs"):
        run_study("")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*ideal costs")
        run_study("[set]\npipeline.modelled = false\n")
