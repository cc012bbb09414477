"""Calibration that is none, and the error that `compile` measures."""

import numpy as np
import onnx
import pytest
from networks import Network

import bitline as api
from bitline.runtime import open_device


@pytest.mark.parametrize(
    "line",
    [
        "run t.blp --input data.npz -o out.npz",
        "run t.blp --input data.npz -o out.npz --monitor bus.log",
        "evaluate t.blp --data data.npz",
        "report t.blp --data data.npz -o out.html",
        "export t.blp --to c -o out.c",
        "export t.blp --to tosa -o out.mlir",
    ],
)
def test_a_program_without_calibration_gives_no_values(bitline, tmp_path, line):
    assert "for timing alone" in bitline("compile m.onnx --chip npu-micro -o t.blp").err
    assert "bitline compile MODEL --chip npu-micro --calib DATA" in bitline(line, status=2).err
    assert not list(tmp_path.glob("out.*"))


def test_a_program_without_calibration_is_timed_and_no_device_loads_it(bitline):
    assert bitline("compile m.onnx --chip npu-edge -o t.blp --json").json["output_error"] is None
    assert bitline("profile t.blp --json").json["cycles"] > 0
    with pytest.raises(api.BitlineError, match="for timing alone"):
        open_device("npu-edge").load("t.blp")


def test_random_ranges_can_be_asked_for(bitline):
    assert bitline("compile m.onnx --chip npu-edge --calib random -o r.blp").err == ""
    with pytest.warns(api.BitlineWarning, match="synthetic ranges"):
        (y,) = api.load("r.blp").run(np.load("data.npz")["x"]).values()
    assert y.std() > 0


GREY = np.float32([0.1, 0.2, 0.3])[:, None, None]


@pytest.mark.parametrize(
    ("level", "found"), [(0, "is 0 everywhere"), (0.5, "is 0.5 everywhere"), (GREY, "blank image")]
)
def test_constant_calibration_data_is_refused(bitline, level, found):
    np.savez("flat.npz", x=np.zeros((4, 3, 10, 10), np.float32) + level)
    line = "compile m.onnx --chip npu-edge --calib flat.npz -o flat.blp"
    assert found in bitline(line, status=2).err


def test_compile_prints_the_error_that_it_measured(bitline):
    line = "compile m.onnx --chip npu-edge --calib data.npz -o e.blp"
    loose = bitline(f"{line} --json").json["output_error"]
    assert f"{loose:.2%} on the calibration data" in bitline(line).out
    assert bitline(f"{line} --max-error inf --json").json["output_error"] == loose
    assert bitline(f"{line} --max-error {loose / 4} --json").json["output_error"] <= loose / 4
    assert "takes a fraction" in bitline(f"{line} --max-error lots", status=2).err


def test_verify_fails_a_layer_that_is_off_by_a_third(bitline):
    net = Network((1, 16))
    hidden = net.op("Relu", [net.input], (1, 16))
    onnx.save(net.model(net.dense(hidden, 4)), "clips.onnx")
    x = np.sign(net.samples(6))
    np.savez("usual.npz", x=x)
    np.savez("louder.npz", x=1.5 * x)
    bitline("compile clips.onnx --chip npu-edge --calib usual.npz -o clips.blp")
    bitline("verify clips.blp --model clips.onnx --data usual.npz")
    checks = bitline("verify clips.blp --model clips.onnx --data louder.npz --json", 1).json
    assert [check["name"] for check in checks["checks"] if not check["ok"]] == [
        "float graph ~ integer graph"
    ]
