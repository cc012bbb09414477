"""From a cell's variation to a model's accuracy.

    python examples/cell_variation.py
    python examples/cell_variation.py --model model.onnx --calib calib.npz --data test.npz

Builds a chip's macro, characterizes its cell at several times its variation, and compiles and
scores a model on each chip file that comes out. The default model is that of `bitline demo`.
Needs the extra `macro` and ngspice.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from bitline import demo

# Copies of the weights in spare cells would average most of the variation away.
ONE_COPY = "--disable", "replicate"


def bitline(*words: object) -> dict:
    command = [sys.executable, "-m", "bitline", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--chip", default="pcm-64")
    parser.add_argument("--variation", type=float, nargs="+", default=[1, 4, 8])
    for name in "--model", "--calib", "--data":
        parser.add_argument(name)
    given = parser.parse_args()
    files = given.model, given.calib, given.data
    if any(files) and not all(files):
        parser.error("--model, --calib and --data go together")
    with tempfile.TemporaryDirectory() as name:
        macro, chip, program = (Path(name) / own for own in ("macro", "chip.toml", "model.blp"))
        model, calib, data = files if given.model else digits(Path(name))
        bitline("macro", "build", "--chip", given.chip, "-o", macro)
        print("variation  largest sigma (uS)  top-1")
        for variation in given.variation:
            found = bitline("macro", "characterize", macro, "-o", chip, "--variation", variation)
            sigma = max(row["sigma_us"] for row in found["table"] if not row["age_s"])
            bitline("compile", model, "--chip", chip, "--calib", calib, "-o", program, *ONE_COPY)
            top1 = bitline("evaluate", program, "--data", data, "--trials", 3)["top1"]
            print(f"{variation:9g}  {sigma:18.2f}  {top1:.1%}", flush=True)


def digits(folder: Path) -> tuple[Path, Path, Path]:
    (train, _), (x, y) = demo.digits()
    np.savez(folder / "calib.npz", x=train[:200])
    np.savez(folder / "test.npz", x=x, y=y)
    return demo.MODEL, folder / "calib.npz", folder / "test.npz"


if __name__ == "__main__":
    main()
