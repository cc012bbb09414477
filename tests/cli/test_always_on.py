"""The commands, on programs that keep state."""

import csv
import re
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import soundfile
from numpy.testing import assert_array_equal
from remembering import causal, cell, error, frame_by_frame, normal, only, recurrent

FRAMES = normal(30, 1, 6)
COMPILE = "compile cell.onnx --calib frames.npz -o cell.blp --chip"


@pytest.fixture
def wanted(bitline):
    onnx.save(cell(), "cell.onnx")
    y = frame_by_frame(cell(), FRAMES)
    np.savez("frames.npz", x=FRAMES, y=y.argmax(-1)[:, 0])
    return y


def test_a_stream_through_the_commands(bitline, wanted):
    shown = bitline(f"{COMPILE} rram-mesh --state state=next").out
    assert "its samples are consecutive frames" in shown
    bitline("run cell.blp --input frames.npz --ideal -o out.npz")
    assert error(only(dict(np.load("out.npz"))), wanted) < 0.04
    assert bitline("evaluate cell.blp --data frames.npz --ideal --json").json["top1"] > 0.9
    assert "gemm" in bitline("evaluate cell.blp --data frames.npz --explain").out
    assert bitline("verify cell.blp --model cell.onnx --data frames.npz --json").json["ok"]
    assert "state 'state'" in bitline("inspect cell.blp --stage graph").out
    bitline("report cell.blp --data frames.npz --model cell.onnx -o page.html")
    assert "Error by layer" in Path("page.html").read_text("utf-8")


def test_the_flag_is_suggested(bitline, wanted):
    shown = bitline("compile cell.onnx --chip npu-micro -o cell.blp")
    assert "--state state=next" in shown.out + shown.err
    assert "--state state=next" in bitline(f"{COMPILE} npu-micro", 2).err
    assert "INPUT=OUTPUT" in bitline(f"{COMPILE} npu-micro --state state", 2).err


def test_the_debugger_comes_to_a_frame_through_those_before(bitline, wanted, tmp_path):
    bitline(f"{COMPILE} npu-micro --state state=next")
    bitline("run cell.blp --input frames.npz -o out.npz")
    Path("script").write_text("finish gemm0\ncheck gemm0\ncontinue\noutputs\n", "utf-8")
    shown = bitline("debug cell.blp --input frames.npz --sample 7 --script script").out
    got = np.array(re.findall(r"-?[\d.]+(?:e[-+]\d+)?", shown.rpartition("[[")[2]), float)
    assert "all as expected" in shown
    assert got == pytest.approx(only(dict(np.load("out.npz")))[7].ravel(), abs=1e-3)


def test_a_scan_in_the_report_and_the_debugger(bitline):
    onnx.save(recurrent(9), "rnn.onnx")
    np.savez("x.npz", x=normal(4, 9, 1, 8))
    bitline("compile rnn.onnx --chip rram-mesh --calib x.npz -o rnn.blp")
    bitline("report rnn.blp --data x.npz --model rnn.onnx -o page.html")
    assert "Error by layer" in Path("page.html").read_text("utf-8")
    Path("script").write_text("finish rnn#2\ncheck rnn#2\n", "utf-8")
    assert "all as expected" in bitline("debug rnn.blp --input x.npz --ideal --script script").out


def test_a_plan_of_a_streamed_network_serves_again(bitline):
    onnx.save(causal(), "causal.onnx")
    np.savez("x.npz", x=normal(70, 1, 10, 1, 1))
    line = "compile causal.onnx --chip npu-micro --calib x.npz --stream 2"
    assert "1 of the window's 49 frames" in bitline(f"{line} -o a.blp").out
    Path("plan.json").write_text(bitline("inspect a.blp --stage plan").out, "utf-8")
    bitline(f"{line} --plan plan.json -o b.blp")
    for name in "ab":
        bitline(f"run {name}.blp --input x.npz -o {name}.npz")
    assert_array_equal(*(only(dict(np.load(f"{name}.npz"))) for name in "ab"))


@pytest.mark.long
def test_a_study_ties_a_state(bitline, wanted):
    study = """
        model = "cell.onnx"
        chip = "npu-micro"
        calib = "frames.npz"
        data = "frames.npz"
        states = {state = "next"}
        grid = {"vector.lanes" = [4, 8]}
    """
    Path("study.toml").write_text(study, "utf-8")
    bitline("sweep study.toml -o swept --workers 1")
    (table,) = Path("swept").glob("*.csv")
    rows = list(csv.DictReader(table.read_text("utf-8-sig").splitlines()))
    assert len(rows) == 2 and all(float(row["top1"]) > 0.9 for row in rows)


def test_silero_hears_speech_with_its_state_on_the_chip(bitline, workloads):
    model, speech = workloads / "models/wild/silero_vad_16k.onnx", workloads / "data/speech"
    flags = f"--shape input=1,576 --hop 512 --state state=stateN --calib {speech}/calib.wav"
    bitline(f"compile {model} --chip npu-micro {flags} -o vad.blp")
    bitline(f"run vad.blp --input {speech}/test.wav -o out.npz --monitor bus.csv")

    sound = np.pad(soundfile.read(speech / "test.wav", dtype="float32")[0], (64, 0))
    session, state, wanted = onnxruntime.InferenceSession(model), np.zeros((2, 1, 128), "f"), []
    for start in range(0, 375 * 512, 512):
        frame = {"input": sound[None, start : start + 576], "state": state, "sr": np.array(16000)}
        y, state = session.run(None, frame)
        wanted.append(y.item() > 0.5)
    assert ((np.load("out.npz")["output"].ravel() > 0.5) == wanted).sum() >= 373

    rows = list(csv.DictReader(Path("bus.csv").read_text("utf-8").splitlines()))
    running = rows[[row["call"] for row in rows].index("launch") :]
    moved = {row["buffer"] for row in running if row["call"] in ("read", "write")}
    assert moved == {"input", "sr", "output"}
