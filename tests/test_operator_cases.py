"""The front ends' small models of each operator, all the way through the binary."""

import numpy as np
import onnx_cases
import pytest
import tflite_cases
from checks import assert_binary_equals_graph

import bitline

SMALL = {"memory.shared.size": "24 KiB", "memory.register.size": "1 KiB"}
CHIPS = [
    ("npu-multi", SMALL | {"mesh": [2, 1], "matrix.rows": 8, "matrix.cols": 4}),
    ("rram-mesh", SMALL | {"matrix.rows": 16, "matrix.arrays": 4, "contexts": 2}),
    ("npu-micro", {}),
]


def check(model, inputs, number):
    """Cases take the chips in turn."""
    program = bitline.compile(model, bitline.load_chip(*CHIPS[number % len(CHIPS)]), calib=inputs)
    twice = {name: np.stack([x, x]) for name, x in inputs.items()}
    assert_binary_equals_graph(program, twice, orders=["random"])


@pytest.mark.long_cases(keep_every=11)
@pytest.mark.parametrize(("number", "name"), list(enumerate(onnx_cases.CASES)))
def test_onnx(number, name):
    check(*onnx_cases.CASES[name](), number)


@pytest.mark.long_cases(keep_every=23)
@pytest.mark.parametrize(("number", "name"), list(enumerate(tflite_cases.CASES)))
def test_tflite(number, name, tmp_path):
    data, inputs = tflite_cases.CASES[name]()
    (tmp_path / "m.tflite").write_bytes(data)
    check(tmp_path / "m.tflite", inputs, number + number // len(CHIPS))
