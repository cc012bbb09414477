from pathlib import Path

import numpy as np

import bitline
from bitline.cli import options, terminal
from bitline.cli.terminal import figure
from bitline.demo import MODEL, digits
from bitline.runtime.host import run_segment

_CHIPS = ("npu-edge", "rram-mesh")
_CALIBRATION_SAMPLES = 128


def _float_top1(model: Path, x: np.ndarray, y: np.ndarray) -> float:
    return float((run_segment(model.read_bytes(), [x])[0].argmax(axis=1) == y).mean())


def command(as_json: options.Json = False) -> None:
    """Compile a digit classifier for an NPU and a crossbar chip, and compare the two."""
    figures = {}
    with terminal.progress():
        (train, _), (x, y) = digits()
        for chip in _CHIPS:
            program = bitline.compile(MODEL, chip, calib=train[:_CALIBRATION_SAMPLES])
            (scores,) = program.run(x, ideal=True).values()
            timed = program.profile()
            figures[chip] = {"top1": float((scores.argmax(axis=1) == y).mean())} | {
                key: timed[key] for key in ("latency_us", "throughput_per_s", "energy_uj")
            }
    float_top1 = _float_top1(MODEL, x, y)
    if as_json:
        terminal.say_json({"samples": len(x), "float_top1": float_top1, "chips": figures})
        return
    terminal.say(
        f"A small CNN on {len(x)} handwritten digits; in float it gets {float_top1:.1%}.\n"
    )
    rows = [["accuracy", *(f"{own['top1']:.1%}" for own in figures.values())]]
    for label, key in (
        ("latency (us)", "latency_us"),
        ("inferences a second", "throughput_per_s"),
        ("energy (uJ)", "energy_uj"),
    ):
        rows.append([label, *(figure(own[key]) for own in figures.values())])
    terminal.table(["", *_CHIPS], rows)
    terminal.say(
        "\nEach figure comes from running the compiled binary on an ideal virtual chip."
        "\nData: UCI Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak."
        "\nNext: bitline compile MODEL --chip npu-edge --calib DATA -o model.blp"
    )
