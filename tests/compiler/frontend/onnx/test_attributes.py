"""Attributes whose effect is easy to miss, against ONNX Runtime."""

from itertools import product

import numpy as np
import onnxruntime
import pytest
from onnx_cases import Net
from onnx_conformance import host_ops, outputs_of

import bitline
from bitline.compiler.frontend.onnx import read_onnx
from bitline.errors import BitlineError

PLACES = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners")
ROUNDINGS = ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")


def in_onnx_runtime(model, feed):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)


def assert_equals_onnx_runtime(net, *outputs):
    model = net.model(*outputs)
    graph = read_onnx(model, {})
    assert not host_ops(graph)
    for got, wanted in zip(outputs_of(graph, net.feed).values(), in_onnx_runtime(model, net.feed)):
        np.testing.assert_allclose(got, wanted, atol=2e-5, strict=True)


@pytest.mark.parametrize(("places", "rounding"), list(product(PLACES, ROUNDINGS)))
def test_nearest_neighbours_at_every_small_size(places, rounding):
    net, outputs = Net(19), []
    how = {"coordinate_transformation_mode": places, "nearest_mode": rounding}
    for length in (3, 7, 14, 20):
        x = net.input(1, length)
        outputs += [net.Resize(x, None, None, [1, size], **how) for size in range(1, 24)]
        outputs += [net.Resize(x, None, [1, scale], **how) for scale in (0.6, 1.05, 7 / 3)]
    assert_equals_onnx_runtime(net, *outputs)


def test_a_tie_on_the_chip():
    """The third output lies at 3.5, and at a little less in float32."""
    net = Net()
    how = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "round_prefer_ceil"}
    model = net.model(net.Resize(net.input(1, 1, 1, 7), None, None, [1, 1, 1, 4], **how))
    x = net.normal(64, 1, 1, 1, 7, scale=1)
    (got,) = bitline.compile(model, "npu-edge", calib=x).run(x).values()
    wanted = np.stack([in_onnx_runtime(model, {"input0": sample})[0] for sample in x])
    assert np.linalg.norm(got - wanted) <= 0.02 * np.linalg.norm(wanted - wanted.mean())


@pytest.mark.parametrize(
    ("region", "scales", "attributes"),
    [
        (None, [1, 1, 1.1, 1.05], {}),
        (None, [1, 1, 1.1, 0.5], {"antialias": 1}),
        (
            [0, 0, 0.2, 0.1, 1, 1, 0.8, 0.9],
            [1, 1, 1, 2.0],
            {"coordinate_transformation_mode": "tf_crop_and_resize"},
        ),
    ],
)
def test_an_axis_that_keeps_its_length(region, scales, attributes):
    net = Net()
    y = net.Resize(net.input(1, 2, 6, 9), region, scales, mode="linear", **attributes)
    assert_equals_onnx_runtime(net, y)


@pytest.mark.parametrize(("kind", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_a_sequence_of_no_steps(kind, gates):
    net = Net()
    weights = net.normal(1, 3 * gates, 5), net.normal(1, 3 * gates, 3), None
    x, lengths, state = net.input(4, 2, 5), net.input(value=np.int32([0, 3])), net.normal(1, 2, 3)
    outputs = net.node(kind, x, *weights, lengths, state, outputs=2, hidden_size=3)
    assert_equals_onnx_runtime(net, *outputs)


def test_a_fused_activation_takes_its_settings_by_name():
    net = Net()
    settings = {"activation_alpha": 0.3, "activation_beta": 0.2, "activation_gamma": 0.7}
    x, weights = net.input(3, 4), net.normal(4, 5)
    y = net.FusedGemm(x, weights, domain="com.microsoft", activation="HardSigmoid", **settings)
    assert_equals_onnx_runtime(net, y)


@pytest.mark.parametrize(
    ("kind", "weights", "attributes", "message"),
    [
        (
            "MaxPool",
            [],
            {"kernel_shape": [3], "dilations": [2], "auto_pad": "SAME_UPPER"},
            "dilations",
        ),
        ("LpPool", [], {"kernel_shape": [1], "strides": [4], "auto_pad": "SAME_UPPER"}, "stride"),
        ("ConvTranspose", [(2, 3, 1)], {"strides": [2], "auto_pad": "SAME_UPPER"}, "auto_pad"),
        ("RNN", [(1, 3, 8), (1, 3, 3)], {"activations": ["Affine"]}, "activation_alpha"),
    ],
)
def test_what_the_two_references_disagree_on_is_refused(kind, weights, attributes, message):
    net = Net()
    y = net.node(kind, net.input(1, 2, 8), *(net.normal(*x) for x in weights), **attributes)
    with pytest.raises(BitlineError, match=f"disagree.*{message}"):
        read_onnx(net.model(y), {})
