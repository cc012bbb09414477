import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from networks import Network
from onnx import numpy_helper
from PIL import Image


def outputs(bitline, program):
    bitline(f"run {program} --input data.npz -o out.npz --ideal")
    (y,) = np.load("out.npz").values()
    return y


def test_the_demo_compares_two_chips(bitline):
    figures = bitline("demo --json").json
    assert [chip["top1"] > 0.97 for chip in figures["chips"].values()] == [True, True]
    assert re.search(r"npu-edge +rram-mesh\naccuracy", bitline("demo").out)


def test_a_chip_prints_as_json_and_as_a_file_that_loads(bitline):
    assert "rram-mesh" in bitline("chips").out
    settings = "--set matrix.adc.bits=6 --set memory.shared.size=64KiB --set mesh=2,3"
    chip = bitline(f"chips rram-mesh {settings} --json").json
    assert (chip["matrix"]["adc"]["bits"], chip["memory"]["shared"]["size"]) == (6, 65536)
    assert chip["mesh"] == [2, 3]
    Path("mine.toml").write_text(bitline(f"chips rram-mesh {settings}").out)
    assert bitline("chips mine.toml --json").json == chip
    assert "extends" in bitline("chips --schema").json["properties"]


@pytest.mark.long_cases(keep_every=2)
@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_another_process_compiles_the_same_file(bitline, chip):
    line = f"compile m.onnx --chip {chip} --calib data.npz -o again.blp"
    subprocess.run([sys.executable, "-m", "bitline", *line.split()], check=True)
    assert Path("again.blp").read_bytes() == Path(f"{chip}.blp").read_bytes()


def test_evaluate_counts_top1(bitline):
    result = bitline("evaluate npu-edge.blp --data data.npz --trials 2 --json")
    figures = {"samples": 8, "trials": 2, "top1": 0.75, "top1_std": 0}
    assert result.json == figures | {"ages": [{"age": "0s"} | figures]}
    result = bitline("evaluate rram-mesh.blp --data data.npz --ideal --limit 4")
    assert (result.out, "warning" in result.err) == ("top-1 100.00% on 4 samples\n", False)


def test_profile_has_the_promised_figures(bitline):
    figures = bitline("profile rram-mesh.blp --json").json
    convolutions = 100 * 8 * 27 + 100 * 8 * 72 + 25 * 6 * 72
    assert figures["macs"] == figures["macs_on_chip"] == convolutions + 150 * 5
    assert figures["latency_us"] == figures["cycles"] / 1000
    assert figures["energy_uj"] == pytest.approx(sum(figures["energy_by_part_uj"].values()))
    assert figures["arrays_used"] >= 5 and figures["host_ops"] == []
    assert set(figures["peak_bytes"]) == {"global", "shared", "register"}
    assert "conv0" in [layer["name"] for layer in figures["layers"] if layer["matrix_cycles"]]
    assert f"{figures['cycles']:,}" in bitline("profile rram-mesh.blp").out


def test_inspect_prints_each_stage(bitline):
    assert "'conv0': int8[1, 10, 10, 8] = Contract(" in bitline("inspect npu-edge.blp").out
    assert bitline("inspect npu-edge.blp --stage plan").json["groups"]


@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
def test_assembly_round_trips_and_an_edit_shows_in_its_layer(bitline, chip):
    text = bitline(f"inspect {chip}.blp --stage asm").out
    Path("same.s").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    bitline(f"asm same.s --base {chip}.blp -o same.blp")
    assert Path("same.blp").read_bytes() == Path(f"{chip}.blp").read_bytes()
    assert bitline("verify same.blp --model m.onnx --data data.npz --json").json["ok"]

    edited, count = re.subn(r"(# 'conv2'\n *RESCALE .*high=)127", r"\g<1>0", text)
    assert count
    Path("edited.s").write_text(edited)
    bitline(f"asm edited.s --base {chip}.blp -o edited.blp")
    assert not np.array_equal(outputs(bitline, "edited.blp"), outputs(bitline, "same.blp"))
    result = bitline("verify edited.blp --model m.onnx --data data.npz --json", status=1).json
    assert [check["first_difference"] for check in result["checks"]] == [None] * 3 + ["conv2"] * 3
    assert [layer["name"] for layer in result["checks"][3]["layers"] if not layer["ok"]] == [
        "conv2"
    ]


def test_array_images_round_trip_and_an_edit_changes_the_output(bitline):
    Path("code.s").write_text(bitline("inspect rram-mesh.blp --stage asm").out)
    bitline("export rram-mesh.blp --to arrays -o arrays.npz")
    bitline("asm code.s --base rram-mesh.blp --arrays arrays.npz -o same.blp")
    assert Path("same.blp").read_bytes() == Path("rram-mesh.blp").read_bytes()
    cells = np.load("arrays.npz")["core0_array0"]
    assert np.allclose(np.unique(cells), [0, 40 / 3, 80 / 3, 40])
    np.savez("edited.npz", core0_array0=np.roll(cells, 1, axis=0))
    bitline("asm code.s --base rram-mesh.blp --arrays edited.npz -o edited.blp")
    assert not np.array_equal(outputs(bitline, "edited.blp"), outputs(bitline, "same.blp"))
    result = bitline("verify edited.blp --model m.onnx --data data.npz", status=1)
    assert "the first layer that differs is conv0" in result.out


def test_verify_names_the_layer_whose_weights_are_another_models(bitline):
    model = onnx.load("m.onnx")
    weights = model.graph.initializer[2]
    weights.CopyFrom(numpy_helper.from_array(-numpy_helper.to_array(weights), weights.name))
    onnx.save(model, "other.onnx")
    result = bitline("verify npu-edge.blp --model other.onnx --data data.npz", status=1)
    assert "float graph ~ integer graph: the first layer that differs is conv2" in result.out


def test_verify_notices_a_change_too_small_for_the_outputs_to_show(bitline):
    model = onnx.load("m.onnx")
    bias = model.graph.initializer[-1]
    bias.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(bias) * 1.02, bias.name))
    onnx.save(model, "other.onnx")
    result = bitline("verify npu-edge.blp --model other.onnx --data data.npz", status=1)
    assert "those compiled: the first layer that differs is gemm6" in result.out


def test_a_folder_of_images_is_data(bitline):
    Path("photos").mkdir()
    pixels = np.random.default_rng(0).integers(256, size=(3, 10, 10, 3), dtype=np.uint8)
    for number, image in enumerate(pixels):
        Image.fromarray(image).save(f"photos/{number}.png")
    np.savez("data.npz", x=((pixels / np.float32(255) - 0.5) / 0.25).transpose(0, 3, 1, 2))
    images = "--mean 0.5,0.5,0.5 --std 1/4"
    bitline(f"compile m.onnx --chip npu-edge --calib photos {images} -o m.blp")
    for flags in f" {images}", "":  # the program remembers how its calibration was prepared
        bitline(f"run m.blp --input photos -o photos.npz{flags}")
        assert np.array_equal(*np.load("photos.npz").values(), outputs(bitline, "m.blp"))
    Path("photos/labels.csv").write_text("0.png,cat\n1.png,dog\n2.png,cat\n")
    bitline("run m.blp --input photos -o photos.npz")
    assert "'cat' is text" in bitline("evaluate m.blp --data photos", status=2).err


def test_precision_can_be_set_by_layer(bitline):
    Path("layers.toml").write_text('[conv0]\nprecision = "int16"\n')
    flags = "--layers layers.toml --disable multi-point"
    bitline(f"compile m.onnx --chip npu-edge --calib data.npz {flags} -o m.blp")
    assert "'conv0': int16" in bitline("inspect m.blp").out


def test_host_work_is_listed_and_names_stay_text(bitline):
    net = Network((1, 6))
    net.op("Det", [net.op("Reshape", [net.dense(net.input, 4), net.constant([2, 2])], ())], ())
    net.nodes[-1].name = "[bold]\x1b[2J"
    onnx.save(net.model((net.nodes[-1].output[0], ())), "host.onnx")
    np.save("x.npy", net.samples(4))
    summary = bitline("compile host.onnx --chip npu-edge --calib x.npy -o host.blp").out
    assert re.search(r"\[bold\]\\x1b\[2J +Det +\w", summary)
    assert [op["op"] for op in bitline("profile host.blp --json").json["host_ops"]] == ["Det"]
    bitline("verify host.blp --model host.onnx --data x.npy")
