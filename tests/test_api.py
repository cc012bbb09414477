import numpy as np
import onnxruntime
import pytest
from networks import Network

import bitline


@pytest.mark.parametrize(
    "call",
    [
        lambda program: bitline.load(None),
        lambda program: program.save(None),
        lambda program: program.run(None),
        lambda program: bitline.load_chip(None),
        lambda program: bitline.load_chip("npu-edge", ["mesh=2"]),
        lambda program: bitline.compile(None, "npu-edge"),
        lambda program: bitline.compile("m.onnx", "npu-edge", shapes=[1, 3]),
        lambda program: bitline.compile("m.onnx", "npu-edge", effort=0),
    ],
)
def test_a_wrong_argument_is_a_bitline_error(programs, call):
    with pytest.raises(bitline.BitlineError):
        call(programs["npu-edge"])


@pytest.mark.parametrize(("axes", "direct"), [(("s0", "s1", 4), True), (("seq_len", 1, 4), False)])
def test_a_free_first_axis_that_is_time_is_not_taken_for_the_batch(axes, direct):
    net = Network(axes)
    steps = net.input if direct else net.op("Tanh", [net.input], ())
    weights = net.normal(1, 9, 4), net.normal(1, 9, 3)
    model = net.model(net.op("GRU", [steps, *weights], (10, 1, 1, 3), hidden_size=3))
    x = net.random.standard_normal((10, 1, 4), np.float32)
    (wanted,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})
    (got,) = bitline.compile(model, "npu-edge", calib=x).run(x).values()
    assert got.shape == wanted.shape and np.abs(got - wanted).max() < 0.05
