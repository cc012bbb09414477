"""No point wins by what it leaves to the host, whose work is not timed."""

import csv
import re
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
from onnx import parser

from bitline.sweep.ranking import pareto_front, ranked
from bitline.sweep.results import Result

KEYS = "latency_us", "energy_uj", "area_mm2", "top1"


def test_the_front_is_the_points_that_none_beats():
    random = np.random.default_rng(0)
    costs = random.integers(0, 5, (200, 4))
    hosts = [{name for name in "ab" if random.random() < 0.7} for _ in costs]
    results = {
        n: Result("ok", figures=dict(zip(KEYS, cost * (1, 1, 1, -1))), on_host=tuple(hosts[n]))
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
    whole = Result("ok", figures=dict(zip(KEYS, (9, 9, 2, 1))))
    leaning = Result("ok", figures=dict(zip(KEYS, (1, 1, 1, 1))), on_host=("Conv a",))
    results = {0: leaning, 1: whole}
    assert pareto_front(results) == {0, 1}
    assert [ranked(results, {0, 1}, key)[0] for key in KEYS[:3]] == [1, 1, 0]


def test_a_sweep_does_not_prefer_the_point_that_leaves_a_layer_to_the_host(sweep, inline):
    model = parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        net (float[1, 4, 4] x) => (float[1] y) { r = Relu(x)\n y = Det(r) }
    """)
    onnx.save(model, "in/m.onnx")
    np.save("in/x.npy", np.random.default_rng(0).normal(size=(16, 4, 4)).astype(np.float32))
    run_point = inline.run

    def as_if_the_second_chip_had_determinants(item):
        ((key, result),) = run_point(item).items()
        if len(inline.ran) == 1:
            return {key: result}
        slower = {name: 2 * result.figures[name] for name in ("latency_us", "energy_uj")}
        return {key: replace(result, on_host=(), figures=result.figures | slower | {"host_ops": 0})}

    inline.run = as_if_the_second_chip_had_determinants
    sweep('model = "m.onnx"\nchip = "npu-edge"\ncalib = "x.npy"\n[grid]\nseed = [1, 2]\n')
    assert sweep(None)["reused"] == 2
    leaning, whole = csv.DictReader(Path("out/results.csv").read_text().splitlines())
    assert (leaning["host_ops"], leaning["pareto"], whole["pareto"]) == ("1", "false", "true")
    page = Path("out/results.html").read_text("utf-8")
    assert set(re.findall(r"<h2>Best .*?seed = (\d)", page)) == {"2"}
    assert page.count("+ host</td>") == 2
