import numpy as np
import pytest
from quant_helpers import lowered

from bitline.compiler.frontend.tflite import read_tflite, source_values
from bitline.compiler.graph.evaluate import evaluate, real_value, trace
from bitline.compiler.graph.op import Softmax
from bitline.compiler.passes import simplify

TINY = ["resnet8_cifar10", "dscnn_kws", "mobilenetv1_vww", "autoencoder_toycar"]


def samples(workloads, model):
    return np.load(workloads / "data" / model.split("_")[1] / "test.npz")["x"][:8, None].astype(
        "f4"
    )


@pytest.mark.parametrize("model", [*TINY, "uint8"])
def test_every_layer_of_a_quantized_model_equals_litert(workloads, model):
    if model == "uint8":
        path = workloads / "models/wild/mobilenet_v1_0.25_128_uint8.tflite"
        x = (
            np.pad(samples(workloads, TINY[2]), [(0, 0), (0, 0), (16, 16), (16, 16), (0, 0)]) * 2
            - 1
        )
    else:
        path, x = workloads / f"models/mlperf_tiny/{model}_int8.tflite", samples(workloads, model)
    graph = simplify(read_tflite(path, {}))
    (port,) = graph.inputs
    layers = {node.origin.tensor: node for node in graph.nodes if node.origin}
    wanted = source_values(path, {port.name: port.grid.quantize(x)}, layers)
    for floats in (True, False):
        integer = lowered(graph, None, floats).graph
        seen = {n.origin.tensor: (n, v) for n, v in trace(integer, {port.name: x}) if n.origin}
        assert seen.keys() == layers.keys()
        for name, (node, value) in seen.items():
            steps = int(
                node is integer.outputs[0].node
                and any(isinstance(n.op, Softmax) for n in graph.nodes)
            )
            error = np.abs(real_value(node, value).ravel() - wanted[name].ravel())
            assert error.max() <= steps * node.grid.scale[0], name


@pytest.mark.parametrize("model", TINY)
def test_a_float_model_equals_litert(workloads, model):
    kind = "hybrid" if model == "dscnn_kws" else "float"
    path = workloads / f"models/mlperf_tiny/{model}_{kind}.tflite"
    graph = simplify(read_tflite(path, {}))
    inputs = {graph.inputs[0].name: samples(workloads, model)}
    ((name, got),) = evaluate(graph, inputs).items()
    wanted = source_values(path, inputs, [name])[name]
    assert np.abs(got - wanted).max() < (0.05 if kind == "hybrid" else 1e-4) * np.abs(wanted).max()
