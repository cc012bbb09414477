"""The built-in operators from the command line, against golden data from NumPy and SciPy."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from scipy.special import softmax

import bitline

RANDOM = np.random.default_rng(0)


def drawn(dtype, *shapes):
    scale = 1 if "float" in dtype else 30
    return [(RANDOM.standard_normal(shape) * scale).astype(dtype) for shape in shapes]


def add(dtype, *shape):
    x, y = drawn(dtype, shape, shape)
    return "AddCustom", [x, y], [x + y], {}


def matmul(dtype, wide, *shapes):
    a, b, *bias = drawn(dtype, *shapes[:2]) + drawn(wide, *shapes[2:])
    c = a.astype(float) @ b.astype(float) + sum(bias)
    return "MatmulCustom", [a, b, *bias], [c.astype(wide)], {}


def soft(dtype, axis, *shape):
    (x,) = drawn(dtype, shape)
    return "SoftmaxCustom", [x], [softmax(x.astype(float), axis).astype(dtype)], {"axis": axis}


def norm(dtype, *shape):
    x, gamma, beta = drawn(dtype, shape, shape[-1:], shape[-1:])
    wide = x.astype(float)
    y = (wide - wide.mean(-1, keepdims=True)) / np.sqrt(wide.var(-1, keepdims=True) + 0.1)
    outputs = [own.astype(dtype) for own in (y * gamma + beta, wide.mean(-1))]
    return "LayerNormCustom", [x, gamma, beta], outputs, {"epsilon": 0.1}


@pytest.mark.parametrize(
    "case",
    [
        (add, "float16", 8, 2048),
        (add, "float32", 1),
        (add, "int32", 7, 1013),
        (matmul, "int8", "int32", (128, 256), (256, 128)),
        (matmul, "int8", "int32", (3, 131, 777), (777, 70), (70,)),
        (matmul, "float16", "float32", (37, 1001), (1001, 53), (53,)),
        (matmul, "float32", "float32", (1, 1), (1, 1)),
        (soft, "float16", -1, 16, 128),
        (soft, "float32", 1, 3, 50, 7),
        (soft, "float32", -1, 2, 30011),
        (norm, "float32", 16, 128),
        (norm, "float16", 3, 5, 77),
        (norm, "float32", 1, 30011),
    ],
    ids=lambda case: "-".join([case[0].__name__, *map(str, case[1:])]),
)
def test_an_operator_tiles_and_passes(cli, describe, case):
    op_type, inputs, outputs, attrs = case[0](*case[1:])
    flags = describe(op_type, inputs, outputs, **attrs)
    path = Path(cli("tiling", *flags).json["tiling_bin"])
    assert path.parent == Path("debug_workspace", op_type, "tiling")
    assert len([*path.parent.iterdir()]) == 6
    found = cli("kernel", *flags, "--tiling-bin", path).json
    assert found["ok"] and "output y0" in [check["name"] for check in found["checks"]]
    assert sum(core["elements"] for core in found["cores"]) == sum(y.size for y in outputs)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_a_large_sum_uses_all_cores_and_most_of_the_bandwidth(cli, describe, dtype):
    _, inputs, outputs, _ = add(dtype, 300_007)
    flags = describe("AddCustom", inputs, outputs)
    found = cli("kernel", *flags, "--tiling-bin", cli("tiling", *flags).json["tiling_bin"]).json
    assert found["cores_used"] == 8 and found["balance"] > 0.9
    assert 0.8 < 3 * outputs[0].nbytes / 64 / found["cycles"] <= 1
    assert bitline.load(found["program"]).profile().cycles == found["cycles_with_host"]


def test_the_six_files(cli, describe):
    flags = describe(*add("float16", 8, 2048)[:3])
    cli("tiling", *flags, "--set", "mesh=1,1", "-w", "out")
    cli("tiling", *flags, "-w", "out")
    files = {x.name: x.read_bytes() for x in Path("out/AddCustom/tiling").iterdir()}
    total, tiles = struct.unpack(
        "II", files.pop("tiling_data_tiling_key_0_block_dim_8_workspace_0.bin")
    )
    parsed = {name: json.loads(content) for name, content in files.items()}
    assert total == 16384 and parsed.pop("tiling_parse_result.json") == {
        "totalLength": {"dtype": "uint32", "value": total},
        "tileNum": {"dtype": "uint32", "value": tiles},
    }
    assert parsed.pop("tiling_run_info.bin") == {"block_dim": 8, "tiling_key": 0, "workspaces": [0]}
    assert {name: [x["shape"] for x in own] for name, own in parsed.items()} == {
        "attrs.json": [],
        "inputs.json": [[8, 2048]] * 2,
        "outputs.json": [[8, 2048]],
    }


def test_what_cannot_run_is_refused_with_its_cause(cli, describe):
    x = drawn("int8", (4, 300))
    for op_type in "SoftmaxCustom", "LayerNormCustom":
        assert "cannot be int8" in cli("tiling", *describe(op_type, x, x), status=2).err
    flags = describe("AddCustom", x + x, x)
    flags += "--tiling-bin", cli("tiling", *flags).json["tiling_bin"], "--chip-version", "npu-edge"
    assert "block_dim of 8, and npu-edge has 1 core" in cli("kernel", *flags, status=2).err


def test_wrong_golden_data_fails(cli, describe):
    op_type, inputs, outputs, _ = soft("float16", -1, 4, 3000)
    outputs[0][2, 5] += 2e-5
    flags = describe(op_type, inputs, outputs)
    flags += "--tiling-bin", cli("tiling", *flags).json["tiling_bin"]
    found = cli("kernel", *flags, status=1).json
    assert not found["ok"] and "1 of 12000" in found["checks"][-1]["detail"]
    cli("kernel", *flags, "--tolerance", 0.5)


def test_a_mask_s_huge_values_hide_no_error(cli, describe):
    (x,), mask = drawn("float32", (16, 16)), np.triu(np.full((16, 16), -1e9, np.float32), 1)
    golden = x + mask
    golden[9, 2] += 0.01
    flags = describe("AddCustom", [x, mask], [golden])
    flags += "--tiling-bin", cli("tiling", *flags).json["tiling_bin"]
    assert "1 of 256 elements" in cli("kernel", *flags, status=1).json["checks"][-1]["detail"]


@pytest.mark.parametrize("given", [{"tileNum": 1}, {"tileNum": 500, "block_dim": 1}])
def test_tuning_mends_and_speeds_up_a_tiling(cli, describe, given):
    flags = describe(*add("float32", 100_000)[:3])
    Path("hand.json").write_text(json.dumps(given))
    path = cli("tiling", *flags, "--tiling-json", "hand.json").json["tiling_bin"]
    tuned = cli("kernel", *flags, "--tiling-bin", path, "--tune", "--trials", 3).json
    assert tuned["cycles"] < (tuned["tune"]["cycles_before"] or 25_000) and Path(path).exists()
    again = cli("kernel", *flags, "--tiling-bin", tuned["tune"]["tiling_bin"]).json
    assert again["cycles"] == tuned["cycles"]
