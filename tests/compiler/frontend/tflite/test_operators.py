"""Every operator against LiteRT's reference kernels."""

import numpy as np
import pytest
from quant_helpers import lowered
from tflite_cases import CASES, STEPS
from tflite_writer import run

from bitline.compiler.frontend.tflite import read_tflite
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.passes import simplify

INTEGER = [name for name in CASES if "int" in name.rpartition("-")[2]]


def real(port, value):
    return port.grid.dequantize(value) if port.grid else value.astype(port.node.dtype)


def prepared(name, folder):
    """The float graph, real inputs, and LiteRT's real outputs."""
    content, sample = CASES[name]()
    (path := folder / "model.tflite").write_bytes(content)
    graph, wanted = simplify(read_tflite(path, {})), run(content, sample)
    inputs = {port.name: real(port, sample[port.name])[None] for port in graph.inputs}
    return graph, inputs, {port: real(port, wanted[port.name])[None] for port in graph.outputs}


def worst(graph, inputs, port, wanted):
    got = evaluate(graph, inputs)[port.name]
    assert got.shape == wanted.shape
    return np.abs(got.astype(float) - wanted).max()


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.parametrize("name", INTEGER)
def test_an_integer_model_gives_the_integers_of_litert(name, tmp_path):
    graph, inputs, wanted = prepared(name, tmp_path)
    for floats in (True, False):
        result = lowered(graph, None, floats)
        assert not result.synthetic
        for port, y in wanted.items():
            step = port.grid.scale[0] if port.grid else 0
            assert worst(result.graph, inputs, port, y) <= STEPS[name] * step * 1.01 + 1e-6


@pytest.mark.parametrize("name", [name for name in CASES if name not in INTEGER])
def test_a_float_model_is_close_to_litert_before_and_after_quantizing(name, tmp_path):
    graph, inputs, wanted = prepared(name, tmp_path)
    integers = [lowered(graph, inputs, floats).graph for floats in (True, False)]
    tolerance = 0.02 if name.endswith("hybrid") else 1e-5  # LiteRT rounds a hybrid layer's input
    for port, y in wanted.items():
        assert worst(graph, inputs, port, y) <= tolerance * np.abs(y).max()
        assert max(worst(g, inputs, port, y) for g in integers) <= 0.05 * np.abs(y).max()
