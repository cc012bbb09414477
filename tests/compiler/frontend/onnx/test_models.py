"""Deployed models, and those that ONNX Runtime's own tools write, against ONNX Runtime."""

from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx_cases import Net
from onnx_conformance import host_ops, outputs_of
from onnxruntime import quantization

from bitline.compiler.frontend.onnx import read_onnx, source_values
from bitline.compiler.graph.contract import Contract
from bitline.compiler.passes import simplify


def checked(path, feed, tolerance):
    """The simplified graph, once it has proved to equal ONNX Runtime with nothing on the host."""
    graph = simplify(read_onnx(path, {}, feed))
    assert not host_ops(graph)
    found = outputs_of(graph, feed)
    expected = source_values(path, {name: x[None] for name, x in feed.items()}, list(found))
    for name, y in found.items():
        np.testing.assert_allclose(y, expected[name][0], 1e-4, tolerance, strict=True)
    return graph


@pytest.mark.parametrize(
    ("name", "shapes", "products", "maps", "transposes"),
    [
        ("mlperf_tiny/resnet8_cifar10_float", {"input": (1, 32, 32, 3)}, 10, 3, 0),
        ("mlperf_tiny/dscnn_kws_float", {"input": (1, 49, 10, 1)}, 10, 0, 0),
        ("mlperf_tiny/mobilenetv1_vww_float", {"input": (1, 96, 96, 3)}, 28, 0, 0),
        ("mlperf_tiny/autoencoder_toycar_float", {"input": (1, 640)}, 10, 0, 0),
        ("wild/ultraface_rfb_320", {"input": (1, 3, 240, 320)}, 52, 6, 1),
        ("wild/fastestdet", {"input.1": (1, 3, 352, 352)}, 70, 2, 3),
        ("wild/silero_vad_16k", {"input": (1, 576), "state": (2, 1, 128)}, 8, 18, 0),
    ],
)
def test_deployed_model(workloads, name, shapes, products, maps, transposes):
    random = np.random.default_rng(0)
    feed = {port: random.random(shape, np.float32) for port, shape in shapes.items()}
    feed |= {"sr": np.array(16000)} if "state" in feed else {}
    graph = checked(workloads / "models" / f"{name}.onnx", feed, 1e-4)
    kinds = Counter(type(node.op).__name__ for node in graph.nodes)
    assert kinds["Contract"] == products
    assert kinds["Map"] <= maps and kinds["Permute"] <= transposes


@pytest.fixture
def classifier(tmp_path):
    """The path of a float model with many kinds of layer, and a sample."""
    n = Net(opset=13)
    x = n.Relu(n.conv(n.input(1, 3, 8, 8), 3, 6))
    y = n.Add(x, n.LeakyRelu(n.conv(x, 6, 6), alpha=0.2))
    y = n.Concat(
        n.Mul(y, n.Sigmoid(x)),
        n.Resize(n.MaxPool(x, kernel_shape=[2, 2], strides=[2, 2]), None, [1, 1, 2.0, 2]),
        axis=1,
    )
    y = n.Flatten(n.GlobalAveragePool(n.AveragePool(y, kernel_shape=[3, 3])))
    y = n.MatMul(n.Relu(n.Gemm(y, n.normal(8, 12), n.normal(8), transB=1)), n.normal(8, 5))
    model = n.model(y)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, 1, [1, 5]))
    onnx.save(model, tmp_path / "float.onnx")
    return tmp_path / "float.onnx", n.feed


class Samples(quantization.CalibrationDataReader):
    def __init__(self, *feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("per_channel", [False, True])
def test_statically_quantized_model(classifier, tmp_path, form, per_channel):
    path, feed = classifier
    quantization.quantize_static(
        path,
        tmp_path / "int8.onnx",
        Samples(feed),
        quantization.QuantFormat[form],
        per_channel=per_channel,
        reduce_range=True,  # else ONNX Runtime's integer kernels saturate on some processors
        activation_type=quantization.QuantType.QUInt8,
    )
    step = read_onnx(tmp_path / "int8.onnx", {}).outputs[0].node.grid.scale[0]
    graph = checked(tmp_path / "int8.onnx", feed, 1.01 * step)
    products = [node for node in graph.nodes if isinstance(node.op, Contract)]
    assert len(products) == 4
    assert all(node.grid and node.inputs[1].grid for node in products)


def test_dynamically_quantized_model(classifier, tmp_path):
    path, feed = classifier
    quantization.quantize_dynamic(
        path, tmp_path / "int8.onnx", weight_type=quantization.QuantType.QUInt8
    )
    assert sum(bool(node.macs) for node in checked(tmp_path / "int8.onnx", feed, 5e-3).nodes) == 4


def test_model_saved_by_the_optimiser(classifier, tmp_path):
    path, feed = classifier
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "fused.onnx")
    onnxruntime.InferenceSession(path, options)
    kinds = {node.op_type for node in onnx.load(tmp_path / "fused.onnx").graph.node}
    assert {"FusedConv", "FusedGemm"} <= kinds
    checked(tmp_path / "fused.onnx", feed, 1e-5)
