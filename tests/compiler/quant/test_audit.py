"""Models on which the first-order estimate of rounding noise is far out."""

import numpy as np
import onnxruntime
import pytest
from networks import Network

import bitline

SCALES = np.float32([1e5, 50, 1, 0.01, 1e3, 1, 5, 0.1])


def standardised(net):
    """Features in unlike units, which the model itself brings to one scale."""
    return net.op("Div", [net.input, net.constant(SCALES)], (1, 8)), net.samples(48) * SCALES


def logarithm(net):
    return net.op("Log", [net.input], (1, 8)), np.exp(3 * net.samples(48))


def unit_length(net):
    y = net.dense(net.input, 32)
    length = net.op("ReduceL2", [y], (1, 1), axes=[1])
    gains = np.exp(1.5 * net.random.standard_normal((48, 1, 1), np.float32))
    return net.op("Div", [y, length], y[1]), net.samples(48) * gains


@pytest.mark.parametrize("chip", ["npu-edge", "npu-micro"])
@pytest.mark.parametrize("front", [standardised, logarithm, unit_length])
def test_a_front_end_that_bytes_would_ruin_is_widened(front, chip):
    net = Network((1, 8))
    features, x = front(net)
    model = net.model(net.dense(features, 4))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    wanted = np.stack([session.run(None, {"x": sample})[0] for sample in x])
    (got,) = bitline.compile(model, chip, calib=x).run(x).values()
    assert np.linalg.norm(got - wanted) < 0.2 * np.linalg.norm(wanted)


def test_results_that_stay_poor_are_warned_of():
    net = Network((1, 8))
    features, x = standardised(net)
    model, layers = net.model(net.dense(features, 4)), {features[0]: {"precision": "int8"}}
    with pytest.warns(bitline.BitlineWarning, match="results are off by"):
        bitline.compile(model, "npu-edge", calib=x, layers=layers)
