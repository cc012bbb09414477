"""Maps, reductions, softmax and normalisation, with byte inputs and with wide ones."""

import numpy as np
import pytest
from quant_helpers import b, errors, graph_of, lowered, normal, source

from bitline.compiler.frontend import compose
from bitline.compiler.frontend import compose_activations as act
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.expr import call, clip, walk
from bitline.compiler.graph.nodes import QuantParams
from bitline.compiler.graph.window import Window

BYTES = QuantParams((0.03125,), (-9,), "int8", style="onnx")
WORDS = QuantParams((2.0**-12,), (77,), "int16", style="onnx")
CHANNELS = b.constant(normal(24))


def unary(formula):
    return lambda x, y: b.map(formula, x)


def binary(formula):
    return lambda x, y: b.map(formula, x, y)


CASES = {
    **{fn: unary(lambda v, fn=fn: call(fn, v)) for fn in ("exp", "tanh", "sigmoid", "erf", "sin")},
    **{fn: unary(lambda v, fn=fn: call(fn, v * 3.0)) for fn in ("floor", "ceil", "round", "sign")},
    **{f.__name__: unary(f) for f in (act.gelu, act.mish, act.hard_swish, act.elu, act.softsign)},
    **{fn: binary(lambda u, v, fn=fn: call(fn, u, v)) for fn in ("add", "sub", "mul", "max", "lt")},
    "abs": unary(lambda v: call("abs", v)),
    "sqrt": unary(lambda v: call("sqrt", call("abs", v))),
    "log": unary(lambda v: call("log", v * v + 0.01)),
    "leaky": unary(lambda v: act.leaky_relu(v, 0.1)),
    "clip": unary(lambda v: clip(v, -0.5, 1.25)),
    "line": unary(lambda v: 1.5 - v * 0.3),
    "truncate": unary(lambda v: call("cast", v * 4.0, dtype="int32")),
    "div": binary(lambda u, v: u / (call("abs", v) + 0.5)),
    "reciprocal": binary(lambda u, v: 3.0 / (u * u + v * v + 0.5)),
    "pow": binary(lambda u, v: call("pow", call("abs", u) + 0.5, v * 0.5)),
    "rem": binary(lambda u, v: call("rem", u, call("abs", v) + 0.5)),
    "hypot": binary(lambda u, v: call("sqrt", u * u + v * v)),
    "select": binary(lambda u, v: call("select", call("le", u, 0.25), v, u * 2.0)),
    "gated": binary(lambda u, v: call("sigmoid", u) * call("tanh", v)),
    "prelu": lambda x, y: b.map(act.leaky_relu, x, CHANNELS),
    "norm": lambda x, y: b.map(lambda v, c: call("mad", v, c, c), x, CHANNELS),
    "curve by channel": lambda x, y: b.map(lambda v, c: call("tanh", v * c), x, CHANNELS),
    "softmax": lambda x, y: b.softmax(x, 1),
    "softmax of columns": lambda x, y: b.softmax(x, 0),
    "log softmax": lambda x, y: b.softmax(x, 1, log=True),
    "layer norm": lambda x, y: b.normalize(x, [1], 1e-12),
    "rms norm": lambda x, y: b.normalize(x, [0, 1], 1e-5, centre=False),
    "mean": lambda x, y: b.mean(x, [0]),
    "padded sum": lambda x, y: b.pool("sum", x, [Window(3, 2, 1, 1, 1), Window()], 0.25),
    "padded max": lambda x, y: b.pool("max", x, [Window(3, 2, 1, 1, 1), Window(2)]),
    "clamped min": lambda x, y: b.clamp(b.reduce("min", x, [0]), -1.5, 0),
    "pad": lambda x, y: compose.pad(b, x, [1, 0], [0, 2], fill=1.5),
    "clamped move": lambda x, y: b.clamp(b.permute(x, (1, 0)), 0, 1),
    "concat": lambda x, y: b.concat([x, b.constant(normal(2, 24)), b.apply("tanh", y)], 0),
    "arg max": lambda x, y: compose.arg_extreme(b, x, 1),
}


def samples(grid):
    """On the bytes' grid, so that a step function has the same input at any width."""
    return {
        n: BYTES.dequantize(BYTES.quantize(normal(8, 6, 24, seed=i))) for i, n in enumerate("xy")
    }


@pytest.mark.parametrize("grid", [BYTES, WORDS, None], ids=["int8", "int16", "calibrated"])
@pytest.mark.parametrize("name", CASES)
def test_a_wide_result_is_close_to_float(name, grid, floats):
    x, y = (source(n, 6, 24, grid=grid) for n in "xy")
    (error,) = errors(graph_of([x, y], CASES[name](x, y)), samples(grid), floats)
    assert error < (1e-5 if floats else 2e-3)


@pytest.mark.parametrize("grid", [BYTES, WORDS], ids=["int8", "int16"])
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"lt", "truncate", "arg max"}))
def test_a_result_on_a_source_grid_is_within_a_step(name, grid, floats):
    x, y = (source(n, 6, 24, grid=grid) for n in "xy")
    out = QuantParams((0.043,), (120,), "uint8", style="onnx")
    graph = graph_of([x, y], b.snap(CASES[name](x, y), out))
    result = lowered(graph, None, floats)
    wanted, got = (evaluate(g, samples(grid))["y0"] for g in (graph, result.graph))
    assert not result.synthetic
    assert np.abs(got - wanted).max() < 1.01 * 0.043
    assert np.mean(got != wanted) < 0.02


@pytest.mark.parametrize(("name", "most"), [("add", 3), ("mul", 4), ("gelu", 1), ("line", 2)])
def test_common_maps_of_bytes_take_few_functions(name, most, floats):
    x, y = (source(n, 6, 24, grid=BYTES) for n in "xy")
    graph = graph_of([x, y], b.snap(CASES[name](x, y), QuantParams((0.05,), (3,), style="onnx")))
    formula = lowered(graph, None, floats).graph.outputs[0].node.epilogue
    assert sum(not e.is_leaf for e in walk(formula)) <= most


@pytest.mark.parametrize("minus", [-np.inf, -3.4e38, -1e9, -1e4])
@pytest.mark.parametrize("kind", ["constant", "input", "select", "flags"])
def test_masked_scores_get_no_weight(kind, minus, floats):
    x, mask = source("x", 6, 24), source("mask", 24)
    keep = source("keep", 24, dtype="bool")
    kept = np.arange(24) < np.arange(9, 17)[:, None]
    masks = np.where(kept, 0, minus).astype(np.float32)
    if kind == "select":
        scores = b.map(lambda k, v: call("select", k, v, float(minus)), keep, x)
    elif kind == "flags":
        worth = float(max(minus, -3.4e38))
        scores = b.apply(
            "add", x, b.map(lambda k: (1.0 - call("cast", k, dtype="float32")) * worth, keep)
        )
    else:
        scores = b.apply("add", x, mask if kind == "input" else b.constant(masks[0]))
    graph = graph_of([x, mask, keep], b.softmax(scores, 1))
    assert errors(graph, {"x": normal(8, 6, 24) * 3, "mask": masks, "keep": kept}, floats)[0] < 3e-3


def test_a_sum_too_long_for_32_bits(floats):
    x = source("x", 300, 300, grid=WORDS)
    data = {"x": np.abs(normal(2, 300, 300)) + 5}
    assert errors(graph_of([x], b.mean(x, [0, 1])), data, floats)[0] < 1e-5


def test_normalize_keeps_small_values_beside_outliers():
    x = source("x", 4, 768)
    data = normal(4, 4, 768)
    data[0, 0, 5] = 150
    assert errors(graph_of([x], b.normalize(x, [1], 1e-12)), {"x": data}, False)[0] < 0.01


def test_indices_stay_exact_through_floats(floats):
    ids = source("ids", 9, dtype="int64")
    halves = b.map(lambda v: v * 0.5, b.cast(ids, "float32"))
    rows = b.gather(b.constant(normal(200, 4)), b.cast(b.apply("add", halves, halves), "int64"), 0)
    data = {"ids": np.random.default_rng(0).integers(0, 200, (5, 9))}
    assert errors(graph_of([ids], rows, simplified=False), data, floats)[0] < 1e-3
