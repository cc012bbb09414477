"""ResNet-18's speeds on both kinds of chip, each beside its baseline or limit from the same run.

    python benchmarks/speed.py [--model resnet18.onnx] [--chip CHIP ...] [--profiled CHIP ...]

Speed does not depend on the pixels, so the images are seeded noise. Exits with 1 if a target is
missed. Run it on an idle machine with two cores or more.
"""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
import onnxruntime

import bitline

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "resnet18.py"
CALIBRATION_IMAGES, IMAGES, REPEATS = 16, 32, 3
Row = tuple[str, float, str, float, str]  # what, figure, "<=" or ">=", target, baseline


def seconds(work: Callable[[], object]) -> float:
    """The best of a few runs."""
    times = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def processor_seconds(work: Callable[[], object]) -> float:
    """The processor's time for one run, here and in children. A busy machine adds little to it."""

    def used() -> float:
        usages = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
        return sum(usage.ru_utime + usage.ru_stime for usage in usages)

    start = used()
    work()
    return used() - start


def command(*arguments: object) -> tuple[float, float]:
    """The seconds and the peak gigabytes of a `bitline` command, from its start to its exit."""
    start = time.perf_counter()
    words = [sys.executable, "-m", "bitline", *map(str, arguments)]
    with subprocess.Popen(words, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {' '.join(words)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return time.perf_counter() - start, peak_bytes / 1e9


def onnx_runtime_seconds(model: Path, images: np.ndarray) -> float:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    name = session.get_inputs()[0].name
    return seconds(lambda: [session.run(None, {name: image[None]}) for image in images])


def measure(model: Path, chip: str, images: np.ndarray, folder: Path) -> list[Row]:
    path, calib = folder / "model.blp", folder / "calib.npy"
    np.save(calib, images[:CALIBRATION_IMAGES])
    compile_s, compile_gb = command("compile", model, "--chip", chip, "--calib", calib, "-o", path)
    program = bitline.load(path)
    float_s = onnx_runtime_seconds(model, images)
    one_s, two_s = (seconds(lambda n=n: program.run(images, ideal=True, threads=n)) for n in (1, 2))
    timing_s = seconds(lambda: bitline.load(path).profile())
    one_image = f"{float_s / IMAGES:.3f} s an image in ONNX Runtime"
    return [
        ("compile, s", compile_s, "<=", 15, f"{compile_s / float_s * IMAGES:.0f}x {one_image}"),
        ("compile, GB", compile_gb, "<=", 2, "PIMCOMP, measured elsewhere: 4.6"),
        ("instructions", program.profile().instructions, "<=", 50_000, "PIMCOMP: 3.4 million"),
        ("run / ONNX Runtime", one_s / float_s, "<=", 5, f"{one_s:.2f} s against {float_s:.2f} s"),
        ("1 thread / 2 threads", one_s / two_s, ">=", 1.5, f"{one_s:.2f} s against {two_s:.2f} s"),
        ("load and time, s", timing_s, "<=", 2, f"{timing_s / float_s * IMAGES:.0f}x {one_image}"),
    ]


def measure_profiling(model: Path, chip: str, images: np.ndarray, folder: Path) -> list[Row]:
    """`profile` with data against `run`, for one image and for many, in three ways to call them."""
    path, data, outputs = folder / "model.blp", folder / "data.npy", folder / "outputs.npz"
    program = bitline.compile(model, chip, calib=images[:CALIBRATION_IMAGES])
    program.save(path)
    ways: dict[str, list[Callable[[], object]]] = {
        "command": [
            lambda: command("profile", path, "--data", data),
            lambda: command("run", path, "--input", data, "-o", outputs),
        ],
        "first call": [
            lambda: bitline.load(path).profile(data),
            lambda: bitline.load(path).run(data),
        ],
        "later call": [lambda: program.profile(data), lambda: program.run(data)],
    }
    rows = []
    for count in 1, IMAGES:
        np.save(data, images[:count])
        for way, both in ways.items():
            turns = [[processor_seconds(work) for work in both] for _ in range(REPEATS)]
            profile_s, run_s = np.min(turns, axis=0)
            times = f"{profile_s:.2f} s against {run_s:.2f} s"
            rows.append((f"{way}, images: {count}", profile_s / run_s, "<=", 1.5, times))
    return rows


def resnet18(folder: Path) -> Path:
    subprocess.run([sys.executable, EXAMPLE, "-o", folder / "resnet18.onnx"], check=True)
    return folder / "resnet18.onnx"


def show(title: str, rows: Iterable[Row]) -> bool:
    """Whether all targets are met."""
    print(title)
    verdicts = []
    for what, figure, sign, target, baseline in rows:
        verdicts.append(
            "met" if (figure <= target if sign == "<=" else figure >= target) else "MISSED"
        )
        shown = f"{figure:,.0f}" if figure >= 1000 else f"{figure:.3g}"
        print(f"  {what:24}{shown:>10}  {sign} {target:<8g}{verdicts[-1]:8}{baseline}", flush=True)
    return "MISSED" not in verdicts


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="as examples/resnet18.py exports it")
    parser.add_argument("--chip", nargs="*", default=["npu-edge", "rram-mesh"])
    parser.add_argument("--profiled", nargs="*", default=["npu-edge", "sram-cim", "rram-mesh"])
    options = parser.parse_args()
    images = np.random.default_rng(0).standard_normal((IMAGES, 3, 224, 224), np.float32)
    with tempfile.TemporaryDirectory() as folder:
        model = options.model or resnet18(Path(folder))
        met = [show(chip, measure(model, chip, images, Path(folder))) for chip in options.chip]
        for chip in options.profiled:
            rows = measure_profiling(model, chip, images, Path(folder))
            met.append(show(f"profile --data / run, in processor time, on {chip}", rows))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
