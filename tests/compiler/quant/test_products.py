from dataclasses import replace

import numpy as np
import pytest
from quant_helpers import (
    b,
    conv,
    dense,
    errors,
    graph_of,
    lowered,
    normal,
    on_matrix_unit,
    products,
    relu,
    source,
)

from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.nodes import QuantParams
from bitline.compiler.graph.window import Window


def grid(scale, zero, dtype="int8"):
    return QuantParams((scale,), (zero,), dtype, style="onnx")


def small_cnn():
    x = source("x", 1, 9, 9, 4)
    first = relu(conv("first", x, 8))
    y = relu(b.apply("add", conv("depthwise", first, 8, groups=8), first))
    y = b.mean(relu(conv("grouped", y, 12, groups=2, stride=2)), [1, 2])
    logits = dense("logits", b.reshape(y, (1, 12)), 5)
    return graph_of([x], logits, b.softmax(logits, 1)), {"x": normal(16, 1, 9, 9, 4) + 1}


def test_a_cnn_is_bytes_up_to_its_logits(floats):
    graph, data = small_cnn()
    result = lowered(graph, data, floats)
    assert max(errors(graph, data, floats)) < 0.02
    assert on_matrix_unit(result.graph)
    assert [node.dtype for node in products(result.graph)] == ["int8"] * 3 + ["int16"]
    assert (result.synthetic, result.notes) == (False, ())
    assert {n.name for n in graph.nodes if not n.is_constant} <= result.graph.by_name.keys()


def test_logits_have_room_beyond_calibration(floats):
    x = source("x", 1, 16)
    graph = graph_of([x], dense("logits", x, 4, bias=0))
    aligned = np.sign(graph.outputs[0].node.inputs[1].data[0, :1])[None] * 1.5
    assert errors(graph, {"x": normal(32, 1, 16)}, floats, test={"x": aligned})[0] < 0.02


def test_without_data_the_ranges_are_made_up(floats):
    assert lowered(small_cnn()[0], None, floats).synthetic


def test_quantizing_twice_gives_the_same_graph(floats):
    def text(graph):
        return [
            (n.name, str(n.epilogue), n.grid, n.is_constant and n.data.tobytes())
            for n in graph.nodes
        ]

    assert text(lowered(*small_cnn(), floats).graph) == text(lowered(*small_cnn(), floats).graph)


@pytest.mark.parametrize("groups", [1, 2, 4])
@pytest.mark.parametrize("computed", [False, True])
@pytest.mark.parametrize("input_grid", [grid(0.03, 101, "uint8"), grid(2e-4, -300, "int16")])
def test_zero_points_of_inputs_and_weights_are_corrected(input_grid, computed, groups, floats):
    x, weight_grid = source("x", 1, 6, 5, 4, grid=input_grid), grid(0.01, 140, "uint8")
    shape = (groups, 8 // groups, 3, 3, 4 // groups)
    steps = np.random.default_rng(0).integers(0, 256, shape)
    w = source("w", *shape, grid=weight_grid)
    weights = w if computed else b.constant(steps, weight_grid)
    y = b.contract(x, weights, b.constant(normal(8)), [Window(3, 2, 1, 1, 2)] * 2)
    graph = graph_of([x, w], y)
    data = {"x": normal(3, 1, 6, 5, 4), "w": weight_grid.dequantize(np.stack([steps] * 3))}
    assert errors(graph, data, floats)[0] < 1e-5
    assert on_matrix_unit(lowered(graph, None, floats).graph)


def test_source_scales_by_group_and_output_are_kept(floats):
    x = source("x", 1, 4, grid=grid(0.03, 5))
    scales = QuantParams(tuple(np.linspace(0.01, 0.2, 6).tolist()), (0,) * 6, style="onnx")
    steps = np.random.default_rng(0).integers(-20, 20, (2, 3, 2))
    graph = graph_of([x], b.contract(x, b.constant(steps, scales)))
    assert errors(graph, {"x": normal(9, 1, 4)}, floats)[0] < 1e-5


@pytest.mark.parametrize("right", [grid(0.03, -20), grid(2e-4, 0, "int16"), None])
@pytest.mark.parametrize("left", [grid(0.03, 9), grid(2e-4, 55, "int16")])
def test_a_product_of_activations_is_exact(left, right, floats):
    x, y = source("x", 3, 4, 7, grid=left), source("y", 3, 7, 5, grid=right)
    steps = np.random.default_rng(0).integers(-128, 128, y.shape)
    graph = graph_of([x, y], b.matmul(x, y if right else b.constant(steps, grid(0.02, 3))))
    assert errors(graph, {"x": normal(4, 3, 4, 7), "y": normal(4, 3, 7, 5)}, floats)[0] < 1e-4
    assert on_matrix_unit(lowered(graph, None, floats).graph)


def test_attention(floats):
    x = source("x", 6, 16)
    q, k, v = (dense(name, x, 16) for name in ("q", "key", "value"))
    scores = b.map(lambda s: s * 0.25, b.matmul(q, b.permute(k, (1, 0))))
    y = b.normalize(b.apply("add", b.matmul(b.softmax(scores, 1), v), x), [1], 1e-5)
    assert errors(graph_of([x], dense("out", y, 8)), {"x": normal(16, 6, 16)}, floats)[0] < 0.03


def test_byte_passes_and_unrolled_steps_share_one_weight_node(floats):
    x = source("x", 1, 8, grid=grid(2e-4, 0, "int16"))
    step = dense("step", x, 8)
    again = replace(step, inputs=(b.apply("tanh", step), *step.inputs[1:]))
    layers = products(lowered(graph_of([x], again), {"x": normal(8, 1, 8)}, floats).graph)
    assert len(layers) == 3
    assert len({node.inputs[1] for node in layers}) == 1


@pytest.mark.parametrize(("gain", "bias"), [(0, 1), (0, 0), (1e-12, 1e4), (1e-25, 1), (1e6, 1e-6)])
def test_extreme_weights_and_biases(gain, bias, floats):
    x = source("x", 1, 12)
    hidden = dense("hidden", x, 10, gain, bias)
    graph = graph_of([x], dense("out", relu(hidden), 6), dense("direct", x, 6, gain, bias))
    assert max(errors(graph, {"x": normal(16, 1, 12)}, floats)) < 0.03


def test_dead_channels_and_all_zero_inputs(floats):
    x = source("x", 1, 5, 5, 3)
    graph = graph_of([x], conv("out", relu(conv("in", x, 4, gains=np.array([1, 0, 1e-20, 2]))), 3))
    data = {"x": normal(8, 1, 5, 5, 3)}
    assert errors(graph, data, floats)[0] < 0.03
    assert errors(graph, data, floats, test={"x": np.zeros_like(data["x"])})[0] < 0.03


def test_constant_and_passed_through_outputs(floats):
    x, ids = source("x", 3), source("ids", 2, dtype="int64")
    graph = graph_of([x, ids], b.constant(normal(4)), x, ids, b.constant([1, 2]))
    data = {"x": normal(4, 3), "ids": np.arange(8).reshape(4, 2)}
    assert max(errors(graph, data, floats)) < 1e-3


def test_raw_integer_products_stay_as_they_are(floats):
    x = source("x", 2, 3, dtype="int32")
    graph = graph_of([x], b.reduce("sum", b.matmul(x, b.permute(x, (1, 0))), [0]))
    data = {"x": np.arange(-6, 6, dtype=np.int32).reshape(2, 2, 3)}
    got = evaluate(lowered(graph, data, floats).graph, data)["y0"]
    np.testing.assert_array_equal(got, evaluate(graph, data)["y0"])
