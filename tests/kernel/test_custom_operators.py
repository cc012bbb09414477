"""Registered kernels inside models."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper

import bitline
from bitline.explore.verify import verify
from bitline.kernel import register

RANDOM = np.random.default_rng(0)
SHAPE = 1, 4, 6, 6
X = RANDOM.standard_normal((6, *SHAPE[1:]), np.float32)
WEIGHTS = {"w": RANDOM.normal(0, 0.2, (4, 4, 3, 3)), "c": RANDOM.normal(0, 1, SHAPE)}
BETWEEN = "Conv x w a", "Relu a b", "Axpy b a f", "Conv f w g", "Add g b y"
CHAINED = "Axpy x c f", "Axpy f x g", "Conv g w a", "Axpy a f y"


def model(lines, custom=True):
    """Without `custom`, Axpy is written as the standard operators that it stands for."""
    nodes = []
    for op, *inputs, output in map(str.split, lines):
        if op == "Axpy" and not custom:
            nodes.append(helper.make_node("Sum", [inputs[0], *inputs], [output]))
        else:
            own = {"Axpy": {"domain": "acme", "alpha": 2.0}, "Conv": {"pads": [1] * 4}}.get(op, {})
            nodes.append(helper.make_node(op, inputs, [output], f"{op}_{output}", **own))
    x, y = ([helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, SHAPE)] for name in "xy")
    weights = [numpy_helper.from_array(np.float32(w), name) for name, w in WEIGHTS.items()]
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("acme", 1)]
    return helper.make_model(
        helper.make_graph(nodes, "m", x, y, weights), opset_imports=opsets, ir_version=8
    )


def axpy(k, x, y, z):
    for channel in range(k.core, x.shape[1], k.cores):
        a, b = (k.alloc(name, "shared", x.shape[2:], x.dtype, buffering=2) for name in "ab")
        k.copy(a, x[0, channel])
        k.copy(b, y[0, channel])
        k.vector("mad", a, a, k.attrs["alpha"], b)
        k.copy(z[0, channel], a)


def failures(program, proto):
    checks = verify(program._chip, program._debug, proto, program._samples(X)[0])
    return {check.first_difference for check in checks if not check.ok}


@pytest.mark.parametrize(
    ("chip", "keeps"),
    [("npu-multi", True), ("sram-cim", True), ("npu-multi", False), ("npu-micro", False)],
)
@pytest.mark.parametrize("lines", [BETWEEN, CHAINED], ids=["between", "chained"])
def test_a_kernel_runs_on_the_chip_among_other_layers(chip, keeps, lines):
    register(
        "acme.Axpy",
        axpy,
        lambda x, y, alpha: alpha * x + y,
        tiling=lambda context: {"block_dim": min(context.cores, 3)},
        keep_schedule=keeps,
    )
    program = bitline.compile(model(lines), chip, calib=X)
    session = onnxruntime.InferenceSession(model(lines, custom=False).SerializeToString())
    wanted = np.concatenate([session.run(None, {"x": x[None]})[0] for x in X])
    assert np.linalg.norm(program.run(X)["y"] - wanted) < 0.04 * np.linalg.norm(wanted)
    figures = program.profile()
    assert not figures.host_ops and not program._binary.host_models
    assert any(layer.name.startswith("Axpy_f") and layer.cycles for layer in figures.layers)
    assert keeps == any("keep_schedule" in note for note in program._debug.info.notes)
    assert failures(program, model(lines)) == set()


@pytest.mark.parametrize(
    ("lines", "keeps", "name"),
    [(BETWEEN, True, "f"), (["Axpy x c y"], True, "output y"), (BETWEEN, False, "Axpy_f")],
)
def test_verify_finds_a_kernel_that_differs_from_its_reference(lines, keeps, name):
    register("Axpy", axpy, lambda x, y, alpha: alpha * x + 1.02 * y, keep_schedule=keeps)
    assert failures(bitline.compile(model(lines), "npu-edge", calib=X), model(lines)) == {name}


def test_a_new_project_compiles_from_the_command_line(cli, cc):
    onnx.save(model(BETWEEN), "m.onnx")
    np.save("x.npy", X)
    line = "compile", "m.onnx", "--chip", "npu-edge", "--calib", "x.npy", "-o", "m.blp"
    assert "--kernels" in cli(*line, status=2).err
    cli("new", "op", "Axpy")
    cli(*line, "--kernels", "Axpy/kernel.py")
    assert "Axpy_f" in cli("inspect", "m.blp").out
    cli("verify", "m.blp", "--model", "m.onnx", "--data", "x.npy", "--kernels", "Axpy/kernel.py")
