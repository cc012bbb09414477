"""How much of a whole grid's Pareto front a search of 60 points finds, on four design spaces.

    python benchmarks/search.py [--seeds 10] [--keep FOLDER]

Each grid of the demo's model is run whole, and each search then finds its results in the same
folder. With --keep, so does the next run of this script. Exits with 1 if a target is missed.
"""

import argparse
import shutil
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
from speed import show

from bitline.demo import MODEL, digits
from bitline.sweep.results import OK
from bitline.sweep.run import sweep
from bitline.sweep.study import read_study

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from hypervolume import share_of_front

BUDGET, TARGET = 60, 0.95
HEAD = 'model = "digits.onnx"\ncalib = "calib.npz"\n'
SPACES = {
    "rram-mesh": """
        data = "test.npz"
        set = {mesh = [1, 1], matrix.arrays = 8}
        [grid]
        matrix.adc.bits = {min = 3, max = 8}
        matrix.adc.count = [2, 8, 32]
        matrix.rows = {min = 32, max = 256, scale = "pow2"}
        matrix.cell_bits = [1, 2, 4]
        matrix.input_bits = [1, 2, 8]
    """,
    "pcm-64": """
        data = "test.npz"
        age = "1d"
        [grid]
        mesh = [[1, 1], [2, 2], [3, 3]]
        matrix.adc.bits = [3, 4, 5, 6, 8]
        matrix.adc.count = [4, 16, 64]
        matrix.rows = [64, 128, 256]
        matrix.cols = [64, 256]
        goal = ["latency", "energy"]
    """,
    "npu-edge": """
        [grid]
        matrix.rows = {min = 4, max = 64, scale = "pow2"}
        matrix.cols = {min = 4, max = 64, scale = "pow2"}
        vector.lanes = [4, 16, 64]
        memory.shared.size = ["8 KiB", "64 KiB", "1 MiB"]
        memory.global.bytes_per_cycle = [1, 4, 16]
    """,
    "sram-cim": """
        set = {mesh = [1, 1]}
        [grid]
        matrix.rows = {min = 32, max = 256, scale = "pow2"}
        matrix.cols = {min = 32, max = 256, scale = "pow2"}
        matrix.arrays = {min = 2, max = 16, scale = "pow2"}
        vector.lanes = [4, 16, 64]
        memory.shared.size = ["8 KiB", "64 KiB", "512 KiB"]
    """,
}


def figures(folder: Path, chip: str, search: str = "") -> list[dict[str, float]]:
    """Sweep one space, and return the figures of each point, which has none if it does not fit."""
    path = folder / f"{chip}.toml"
    path.write_text(f'{HEAD}chip = "{chip}"\n{SPACES[chip]}\n{search}')
    results = sweep(read_study(path), folder / chip, None, None).results
    return [result.figures if result.status == OK else {} for _, result in sorted(results.items())]


def measure(folder: Path, chip: str, seeds: int) -> bool:
    grid = figures(folder, chip)
    searches = [
        figures(folder, chip, f"[search]\nbudget = {BUDGET}\nseed = {seed}\n")
        for seed in range(seeds)
    ]
    draws = [np.random.default_rng(seed).choice(grid, BUDGET, False) for seed in range(seeds)]
    fitting = [*filter(None, grid)]
    rows = []
    for beyond_the_front, is_logarithmic in product((False, True), repeat=2):
        searched, drawn = (
            [
                share_of_front(filter(None, x), fitting, is_logarithmic, beyond_the_front)
                for x in runs
            ]
            for runs in (searches, draws)
        )
        what = f"{'front' if beyond_the_front else 'grid'}, {'log' if is_logarithmic else 'linear'}"
        others = f"median {np.median(searched):.3f}; at random {np.median(drawn):.3f}"
        rows.append((f"worst seed: {what}", min(searched), ">=", TARGET, others))
    return show(f"{chip}: {len(grid)} points, of which {len(fitting)} fit", rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--keep", type=Path, help="a folder for the results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = options.keep or Path(name)
        folder.mkdir(exist_ok=True)
        (train, _), (x, y) = digits()
        shutil.copy(MODEL, folder / "digits.onnx")
        np.savez(folder / "calib.npz", x=train[:16])
        np.savez(folder / "test.npz", x=x[:64], y=y[:64])
        met = [measure(folder, chip, options.seeds) for chip in SPACES]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
