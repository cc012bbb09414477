"""`bitline demo`: compile a digit classifier for two chips, and compare them."""

import os
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

import bitline
from bitline._base.files import make_folder, replacing
from bitline.cli import options, terminal
from bitline.cli.terminal import figure
from bitline.data.array_files import write_arrays
from bitline.data.host import run_segment
from bitline.demo import MODEL, digits
from bitline.errors import BitlineError

_CHIPS = ("npu-edge", "rram-mesh")
_CALIBRATION_SAMPLES = 128
_REPORT = Path("bitline-demo.html")


def _float_top1(model: Path, x: np.ndarray, y: np.ndarray) -> float:
    return float((run_segment(model.read_bytes(), [x])[0].argmax(axis=1) == y).mean())


def _save(folder: Path) -> None:
    paths = model, calib, test = [folder / x for x in ("digits.onnx", "calib.npz", "test.npz")]
    if there := [path for path in paths if os.path.lexists(path)]:
        raise BitlineError(f"{there[0]} is there already: choose another folder")
    (train, _), (x, y) = digits()
    make_folder(folder)
    with replacing(model) as file:
        file.write(MODEL.read_bytes())
    write_arrays(calib, {"x": train[:_CALIBRATION_SAMPLES]})
    write_arrays(test, {"x": x, "y": y})
    terminal.say(f"Wrote {model}, {calib} and {test}")


def command(
    output: Annotated[Path, typer.Option("--output", "-o", help="The report to write.")] = _REPORT,
    save: Annotated[
        Path | None, typer.Option(help="Only write the model and its data to this folder.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    from bitline.explore.html import write_page
    from bitline.report.accuracy import measure_accuracy
    from bitline.report.page import report_page

    if save:
        return _save(save)
    options.check_output(output)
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
        accuracy = measure_accuracy(program, {"x": x, "y": y}, MODEL, None, 1, 0, None, curve=False)
        write_page(output, report_page(program, "The digit classifier", accuracy)[0])
    float_top1 = _float_top1(MODEL, x, y)
    if as_json:
        summary = {"samples": len(x), "float_top1": float_top1, "chips": figures}
        terminal.say_json(summary | {"report": str(output)})
        return
    terminal.say(
        f"A small CNN on {len(x)} handwritten digits; in float it gets {float_top1:.1%}.\n"
    )
    rows = [["accuracy", *(f"{of_chip['top1']:.1%}" for of_chip in figures.values())]]
    for label, key in (
        ("latency (us)", "latency_us"),
        ("inferences a second", "throughput_per_s"),
        ("energy (uJ)", "energy_uj"),
    ):
        rows.append([label, *(figure(of_chip[key]) for of_chip in figures.values())])
    terminal.table(["", *_CHIPS], rows)
    terminal.say(
        "\nEach figure comes from running the compiled binary on an ideal virtual chip."
        f"\nOpen {output} for a report on {_CHIPS[-1]}, with its analog errors."
        "\nData: UCI Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak."
        "\nNext: `bitline demo --save .` writes this model and its data, for `bitline compile`."
    )
