"""How `evaluate`'s memory grows with the data, and how long `--explain` takes beside a release.

    python benchmarks/evaluation.py [--baseline FOLDER] [--program resnet18.blp] [--only PART]

FOLDER is a checkout of the release, such as `git worktree add ../release 4f4e367` makes. Both
explain one program, which the release compiles. Without it, only the memory is measured. Neither
figure depends on the pixels, so the images are seeded noise. Exits with 1 if a target is missed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
from PIL import Image
from speed import Row, resnet18, show

HERE = Path(__file__).resolve().parents[1]
FEW, MANY, SIDE, CLASSES = 1000, 10_000, 64, 1000
# The model is small, so that what a process needs anyway hides little of any growth.
SMALL_MODEL = f"""
<ir_version: 8, opset_import: ["" : 17]>
small (float[1, 3, {SIDE}, {SIDE}] x) => (float[1, {CLASSES}] scores) {{
    patches = Conv<strides = [8, 8]>(x, filters)
    pooled = GlobalAveragePool(patches)
    flat = Flatten(pooled)
    scores = MatMul(flat, weights)
}}
"""


class Usage(NamedTuple):
    wall_s: float
    processor_s: float
    peak_mb: float


def command(checkout: Path, *arguments: object) -> Usage:
    """What a `bitline` command of this checkout uses, from its start to its exit."""
    words = [sys.executable, "-m", "bitline", *map(str, arguments)]
    environment, start = os.environ | {"PYTHONPATH": str(checkout / "src")}, time.perf_counter()
    quiet = subprocess.DEVNULL
    with subprocess.Popen(words, stdout=quiet, stderr=quiet, env=environment) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed in {checkout}: {' '.join(words)}")
    peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Usage(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, peak_bytes / 1e6)


def images(count: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(0)
    return (random.integers(0, 256, (SIDE, SIDE, 3), np.uint8) for _ in range(count))


def as_folder(folder: Path, count: int) -> Path:
    (path := folder / f"images{count}").mkdir()
    for number, image in enumerate(images(count)):
        Image.fromarray(image).save(path / f"{number}.jpg")
    rows = (f"{number}.jpg,{number % CLASSES}\n" for number in range(count))
    (path / "labels.csv").write_text("file,label\n" + "".join(rows))
    return path


def as_archive(folder: Path, count: int) -> Path:
    """Written image by image, since a child's peak memory is never below its parent's."""
    path = folder / f"images{count}.npz"
    header = {"descr": "<f4", "fortran_order": False, "shape": (count, 3, SIDE, SIDE)}
    with zipfile.ZipFile(path, "w") as archive:
        with archive.open("x.npy", "w") as member:
            np.lib.format.write_array_header_1_0(member, header)
            for image in images(count):
                member.write((image.transpose(2, 0, 1) / np.float32(255)).tobytes())
        with archive.open("y.npy", "w") as member:
            np.save(member, np.arange(count) % CLASSES)
    return path


def memory_rows(folder: Path) -> Iterator[Row]:
    model, random = onnx.parser.parse_model(SMALL_MODEL), np.random.default_rng(0)
    for name, shape in ("filters", (16, 3, 8, 8)), ("weights", (16, CLASSES)):
        values = random.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    onnx.save(model, source := folder / "small.onnx")
    program, calib = folder / "small.blp", as_archive(folder, 32)
    command(HERE, "compile", source, "--chip", "npu-edge", "--calib", calib, "-o", program)
    for form, write in ("a folder of JPEGs", as_folder), ("a .npz file", as_archive):
        few, many = (
            command(HERE, "evaluate", program, "--data", write(folder, count)).peak_mb
            for count in (FEW, MANY)
        )
        yield form, many / few, "<=", 1.2, f"{many:.0f} MB against {few:.0f} MB"


def explain_rows(folder: Path, baseline: Path, program: Path | None, count: int) -> Iterator[Row]:
    x = np.random.default_rng(0).standard_normal((count, 3, 224, 224), np.float32)
    np.savez(data := folder / "explained.npz", x=x, y=np.arange(count))
    if program is None:
        model, program = resnet18(folder), folder / "resnet18.blp"
        command(baseline, "compile", model, "--chip", "rram-mesh", "--calib", data, "-o", program)
    usages = []
    for checkout in HERE, baseline:
        command(checkout, "demo")  # which compiles the kernels
        usages.append(command(checkout, "evaluate", program, "--data", data, "--explain"))
    now, then = usages
    times = f"{now.wall_s:.1f} s against {then.wall_s:.1f} s; "
    times += f"in processor time {now.processor_s:.1f} s against {then.processor_s:.1f} s"
    yield "wall time", now.wall_s / then.wall_s, "<=", 0.5, times


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--baseline", type=Path, metavar="FOLDER", help="a checkout of the release")
    parser.add_argument("--program", type=Path, help="ResNet-18, as the release compiles it")
    parser.add_argument("--images", type=int, default=16, help="how many to explain")
    parser.add_argument("--only", choices=["memory", "explain"])
    options, met = parser.parse_args(), []
    if options.baseline and not (options.baseline / "src" / "bitline").is_dir():
        parser.error(f"{options.baseline} is no checkout of Bitline")
    if options.only == "explain" and not options.baseline:
        parser.error("the time of --explain needs a --baseline")
    with tempfile.TemporaryDirectory() as name:
        if options.only != "explain":
            title = f"peak memory of {MANY:,} images / that of {FEW:,}"
            met.append(show(title, memory_rows(Path(name))))
        if options.only != "memory" and options.baseline:
            rows = explain_rows(Path(name), options.baseline, options.program, options.images)
            met.append(show(f"--explain of ResNet-18 / the release, {options.images} images", rows))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
