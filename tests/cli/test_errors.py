"""Bad input gets a message that names the cause and status 2, and loses nothing."""

from pathlib import Path

import numpy as np
import onnx
import pytest


@pytest.fixture
def broken_files(bitline, cnn):
    model, program = Path("m.onnx").read_bytes(), Path("npu-edge.blp").read_bytes()
    Path("cut.onnx").write_bytes(model[: len(model) // 2])
    Path("text.onnx").write_text("<html>Not found</html>")
    Path("cut.blp").write_bytes(program[:-100])
    Path("corrupt.blp").write_bytes(program[:-100] + b"?" + program[-99:])
    Path("bad.s").write_text("QUEUE engine='vector'\nLOOP count=2\n")
    Path("layers.toml").write_text('[conv0]\nprecison = "int16"\n')
    unknown = onnx.load("m.onnx")
    unknown.graph.node[1].op_type = "Frobnicate"
    onnx.save(unknown, "unknown.onnx")
    np.save("nan.npy", np.where(cnn[1] > 2, np.nan, cnn[1]))
    np.save("last.npy", cnn[1].transpose(0, 2, 3, 1))
    np.savez("classes.npz", x=cnn[1], y=np.arange(8))
    np.savez("few.npz", x=cnn[1], y=np.arange(3))
    Path("out").write_text("earlier")


COMPILE, RUN = "compile m.onnx -o out --chip", "run npu-edge.blp -o out --input"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("compile cut.onnx --chip npu-edge -o out", "corrupt"),
        ("compile text.onnx --chip npu-edge -o out", "text.onnx"),
        ("compile absent.onnx --chip npu-edge -o out", "no such file"),
        ("compile unknown.onnx --chip npu-edge -o out", "Frobnicate"),
        ("compile m.onnx --chip npu-edge -o m.onnx", "is an input of this command"),
        ("compile m.onnx --chip npu-edge -o nowhere/out", "there is no folder nowhere"),
        (f"{COMPILE} npu-egde", "did you mean 'npu-edge'"),
        (f"{COMPILE} npu-edge --set matrix.row=8", "did you mean 'matrix.rows'"),
        (f"{COMPILE} npu-edge --set matrix.rows", "KEY=VALUE"),
        (
            f"{COMPILE} rram-mesh --set mesh=1,1 --set matrix.arrays=1 --set matrix.rows=16",
            "has 1 arrays",
        ),
        (f"{COMPILE} npu-edge --calib nan.npy", "NaN"),
        (f"{COMPILE} npu-edge --shape x=1,3,ten", "whole numbers"),
        (f"{COMPILE} npu-edge --goal fast", "unknown goal"),
        (f"{COMPILE} npu-edge --layers layers.toml", "did you mean 'precision'"),
        (f"{RUN} nan.npy", "NaN"),
        (f"{RUN} last.npy", "the data has its channels last"),
        (f"{RUN} m.onnx", "is no .npy or .npz file"),
        (f"{RUN} data.npz --mean 0.5", "are for a folder of images"),
        (f"{RUN} .", "there are no images"),
        ("run cut.blp --input data.npz -o out", "cut short"),
        ("run corrupt.blp --input data.npz -o out", "checksum"),
        ("run npu-edge.blp --input data.npz -o out.npy", "write out.npz"),
        ("profile m.onnx", "not a Bitline program"),
        ("evaluate npu-edge.blp --data classes.npz", "5 is no class"),
        ("evaluate npu-edge.blp --data few.npz", "8 samples, and labels of shape [3]"),
        ("asm bad.s --base npu-edge.blp -o out", "a LOOP has no END"),
        ("export npu-edge.blp --to arrays -o out", "keeps no weights in arrays"),
    ],
)
def test_bad_input(bitline, broken_files, line, cause):
    before = {path: path.read_bytes() for path in Path().iterdir()}
    result = bitline(line, status=2)
    assert cause in result.err and "error: " in result.err and result.out == ""
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_write_that_fails_half_way_keeps_the_earlier_file(bitline, monkeypatch):
    def disk_full(file, *_, **__):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    Path("out").write_text("earlier")
    before = set(Path().iterdir())
    monkeypatch.setattr(np.lib.format, "write_array", disk_full)
    assert "No space left" in bitline(f"{RUN} data.npz", status=2).err
    assert Path("out").read_text() == "earlier" and set(Path().iterdir()) == before
