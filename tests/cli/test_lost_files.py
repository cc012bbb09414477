"""No output takes the place of an input, or of a file that a user has edited."""

import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from bitline import BitlineError, load
from bitline.export.firmware import c_programs, write_firmware


def contents():
    files = (path for path in Path().rglob("*") if path.is_file())
    return {path: path.read_bytes() for path in files if "__pycache__" not in path.parts}


@pytest.fixture
def inputs(bitline, cnn):
    """Adds inputs that name other files."""
    external = {"save_as_external_data": True, "size_threshold": 0}
    onnx.save(onnx.load("m.onnx"), "one.onnx", location="one.data", **external)
    Path("split").mkdir()
    onnx.save(onnx.load("m.onnx"), "split/m.onnx", location="weights.bin", **external)
    os.symlink("one.data", "soft")
    os.link("data.npz", "hard")
    Path("chips").mkdir()
    Path("chips/cells.csv").write_text("target_us,sigma_us\n0,0.1\n1000,1\n")
    Path("chips/base.toml").write_text('extends = "rram-mesh"\nmatrix.device.table = "cells.csv"\n')
    Path("chips/mine.toml").write_text('extends = "base.toml"\n')
    Path("images").mkdir()
    for number, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (3, 20, 20, 3))):
        Image.fromarray(pixels.astype(np.uint8)).save(f"images/{number}.png")
    Path("images/labels.csv").write_text("0.png,0\n1.png,1\n2.png,2\n")
    Path("code.s").write_text(bitline("inspect npu-edge.blp --stage asm").out)


COMPILE = "compile m.onnx --calib data.npz --chip"


@pytest.mark.parametrize(
    "line",
    [
        "compile one.onnx --calib data.npz --chip npu-edge -o one.data",
        "compile one.onnx --calib data.npz --chip npu-edge -o soft",
        "compile split/m.onnx --calib data.npz --chip npu-edge -o split/../split/weights.bin",
        f"{COMPILE} npu-edge -o hard",
        f"{COMPILE} chips/mine.toml -o chips/base.toml",
        f"{COMPILE} chips/mine.toml -o chips/cells.csv",
        f"{COMPILE} rram-mesh --set matrix.device.table=chips/cells.csv -o chips/cells.csv",
        "compile m.onnx --chip npu-edge --calib images -o images/2.png",
        "compile m.onnx --chip npu-edge --calib images -o images/labels.csv",
        "run npu-edge.blp --input images -o y.npz --monitor images/labels.csv",
        "report npu-edge.blp --data images --limit 1 -o images/2.png",
        "report npu-edge.blp --data data.npz --model one.onnx -o one.data",
        "asm code.s --base npu-edge.blp -o npu-edge.blp",
    ],
)
def test_an_output_that_is_an_input_is_refused(bitline, inputs, line):
    before = contents()
    assert "is an input of this command" in bitline(line, status=2).err
    assert contents() == before


def test_results_beside_the_inputs_can_be_written_again(bitline, inputs):
    for _ in range(2):
        bitline("compile split/m.onnx --chip npu-edge --calib images -o split/m.blp")
        bitline("run split/m.blp --input images -o images/y.npz")
    assert len(next(iter(np.load("images/y.npz").values()))) == 3


def test_a_module_that_a_kernel_imports_is_an_input(bitline):
    Path("kernels.py").write_text("import beside_kernels\n")
    Path("beside_kernels.py").write_text("SIZE = 4\n")
    line = f"{COMPILE} npu-edge --kernels kernels.py -o beside_kernels.py"
    assert "is an input of this command" in bitline(line, status=2).err


@pytest.mark.parametrize(("output", "mine"), [("main.c", "main.h"), (".", "npu_edge.c")])
def test_firmware_replaces_only_firmware(bitline, output, mine):
    line = f"export npu-edge.blp --to c -o {output}"
    bitline(line)
    bitline(line)
    Path(mine).write_text("int main(void);\n")
    before = contents()
    assert "did not generate it" in bitline(line, status=2).err
    assert contents() == before


def test_firmware_that_fails_half_way_keeps_both_files(bitline):
    bitline("export rram-mesh.blp --to c -o model.c")
    Path("model.h").write_text(Path("model.h").read_text() + "/* earlier */")
    Path("model.c").chmod(0o444)
    before = contents()
    programs = c_programs({"model": load("npu-edge.blp")._chip})
    with pytest.raises(BitlineError, match="read-only"):
        write_firmware(Path("model.c"), Path("model.h"), programs)
    assert contents() == before


def test_an_output_keeps_its_permissions(bitline):
    line, output = "run npu-edge.blp --input data.npz -o y.npz", Path("y.npz")
    output.touch(0o600)
    bitline(line)
    assert output.stat().st_mode & 0o777 == 0o600
    output.chmod(0o400)
    assert "it is read-only" in bitline(line, status=2).err
