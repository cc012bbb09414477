"""Ranges, equalisation and the rounding of weights, each on data that needs it."""

from dataclasses import replace

import numpy as np
import pytest
from quant_helpers import b, conv, dense, errors, graph_of, lowered, normal, relu, source
from threadpoolctl import threadpool_limits

from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.nodes import QuantParams
from bitline.compiler.graph.window import Window
from bitline.compiler.quant import quantize
from bitline.compiler.quant.ranges import METHODS
from bitline.compiler.quant.statistics import summarise
from bitline.errors import BitlineError

FINE = QuantParams((2.0**-11,), (0,), "int16", style="onnx")  # so that only the weights are rounded
UNEVEN = np.geomspace(0.01, 1, 8)


def test_only_min_max_follows_an_outlier():
    values = normal(20, 100_000)
    values[3, 7] = 40
    highs = {name: method(summarise(values))[1] for name, method in METHODS.items()}
    assert highs["min-max"] == 40
    assert 4 < highs["percentile"] < 5
    assert highs["percentile"] < highs["least-error"] < 30


def test_least_error_leaves_room_where_few_values_were_seen():
    seen = summarise(normal(4, 10))
    low, high = METHODS["least-error"](seen)
    assert low < seen.low < 0 < seen.high < high


def test_statistics_do_not_depend_on_how_the_samples_are_cut():
    values = normal(9, 5, 3)
    whole, parts = (
        summarise(values, True),
        summarise(values[4:], True) + summarise(values[:4], True),
    )
    for field in ("lows", "highs", "bins", "counts"):
        np.testing.assert_array_equal(getattr(whole, field), getattr(parts, field))


@pytest.mark.parametrize("ranges", METHODS)
def test_each_way_to_choose_ranges_is_close_to_float(ranges, floats):
    x = source("x", 1, 8, 8, 3)
    graph = graph_of([x], conv("out", relu(conv("hidden", x, 8)), 4))
    assert errors(graph, {"x": normal(16, 1, 8, 8, 3)}, floats, ranges=ranges)[0] < 0.03


def test_an_unknown_way_gets_the_nearest():
    x = source("x", 3)
    with pytest.raises(BitlineError, match="did you mean 'min-max'"):
        quantize(graph_of([x], x), None, floats=True, ranges="minmax")


def test_weights_that_are_not_finite_are_refused():
    x = source("x", 1, 3)
    with pytest.raises(BitlineError, match="layer 'broken' has NaN or infinity"):
        quantize(graph_of([x], dense("broken", x, 2, gain=np.nan)), None, floats=True)


@pytest.mark.parametrize("between", ["nothing", "sum", "pool"])
def test_weak_channels_get_finer_steps(between, floats):
    x = source("x", 1, 12, 12, 3)
    y = conv("uneven", x, 8, gains=UNEVEN)
    y = relu(b.apply("add", y, conv("other", x, 8, gains=UNEVEN)) if between == "sum" else y)
    if between == "pool":
        y = b.pool("max", y, [Window(), *[Window(3, 2, 1, 1, 1)] * 2, Window()])
    graph = graph_of([x], conv("out", y, 8, groups=8, gains=1 / UNEVEN))
    data, pinned = {"x": normal(16, 1, 12, 12, 3)}, {"out": "int8", "uneven": "int8"}
    scales = lowered(graph, data, floats, precision=pinned).graph.by_name["uneven"].grid.scale
    assert scales[0] < scales[-1] / 5
    assert errors(graph, data, floats, {"x": normal(4, 1, 12, 12, 3)}, precision=pinned)[0] < 0.05


def test_channels_that_seldom_fire_keep_their_range(floats):
    x = source("x", 1, 64)
    rare = relu(b.map(lambda v: v - 2.0, dense("rare", x, 256, bias=0)))
    graph = graph_of([x], dense("out", rare, 8, bias=0))
    assert errors(graph, {"x": normal(16, 1, 64)}, floats, {"x": normal(64, 1, 64)})[0] < 0.1


def against_plain_rounding(x, y, data, test):
    """The error with calibration, as a share of that with each weight rounded on its own."""
    graph = graph_of([x], y)
    return (
        errors(graph, {"x": data}, True, {"x": test})[0] / errors(graph, None, True, {"x": test})[0]
    )


def test_the_bias_makes_up_for_the_mean_error_of_weights():
    x = source("x", 1, 64, grid=FINE)
    data, test = (normal(32, 1, 64, seed=seed) * 0.1 + 5 for seed in (1, 2))
    assert against_plain_rounding(x, dense("out", x, 16), data, test) < 0.1


@pytest.mark.parametrize("groups", [1, 2, 40])
def test_errors_of_weights_cancel_on_smooth_inputs(groups):
    x = source("x", 1, 8, 8, 40, grid=FINE)
    data, test = (
        normal(64, 1, 1, 1, 1, seed=s) + 0.1 * normal(64, *x.shape, seed=s) for s in (1, 2)
    )
    assert against_plain_rounding(x, conv("out", x, 40, groups), data, test) < 0.8


def test_few_samples_do_not_make_weights_worse():
    x = source("x", 1, 200, grid=FINE)
    data, test = normal(8, 1, 200), normal(64, 1, 200)
    assert against_plain_rounding(x, dense("out", x, 32), data, test) < 1.15


def test_the_number_of_threads_changes_nothing():
    x = source("x", 1, 640)
    graph, data = graph_of([x], dense("out", relu(dense("wide", x, 512)), 300)), normal(96, 1, 640)
    results = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            nodes = lowered(graph, {"x": data}, True).graph.nodes
        results.append([(node.grid, node.is_constant and node.data.tobytes()) for node in nodes])
    assert results[0] == results[1]


def test_an_input_that_the_model_quantizes_arrives_on_that_grid(floats):
    x, grid = source("x", 2, 3), QuantParams((0.05,), (7,), style="onnx")
    y = b.snap(dense("out", b.snap(b.permute(x, (1, 0)), grid), 4), replace(grid, zero=(0,)))
    graph = graph_of([x], y)
    result, data = lowered(graph, None, floats), {"x": normal(5, 2, 3)}
    assert (result.graph.inputs[0].node.grid, result.synthetic) == (grid, False)
    np.testing.assert_allclose(
        evaluate(result.graph, data)["y0"], evaluate(graph, data)["y0"], atol=0.051
    )
