"""Analog chips: the simulator's speed beside its baselines, and what each strategy wins back.

    python benchmarks/analog.py [--model resnet18.onnx] [--workloads FOLDER] [--only PART]
        [--baseline RELEASE]

PART is speed, accuracy or wires. FOLDER has models/mlperf_tiny and data; without it, ResNet-8 and
DS-CNN are left out. RELEASE is a checkout of the last release. Exits with 1 if a target is missed.
Run it on an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from speed import Row, onnx_runtime_seconds, resnet18, seconds, show
from threadpoolctl import threadpool_limits

import bitline

WHOLE = {"matrix.cell_bits": 8, "matrix.input_bits": 8}
FAST = {"max_error": "inf"}  # so that a program has only the techniques that are named
WIRES = {"matrix.device.wire_ohms": 1.0}
MACRO_WIRES = {"matrix.device.wire_ohms": 0.2182}  # as `bitline macro build` prints for both chips
STRATEGIES = "amplify", "replicate", "high-bit", "multi-point", "pn"
MODELS = {  # the file, the data, float's top-1, and the points that may be lost
    "ResNet-8": ("resnet8_cifar10_float.onnx", "cifar10", 90.0, 3),
    "DS-CNN": ("dscnn_kws_float.onnx", "kws", 89.1, 2),
}
CHIPS = {"pcm-64": "1d", "flash-tiny": None}  # with their ages
TRIALS = 5
TIMED_RUN = """
import timeit, bitline, numpy
program, x = bitline.load("matrix.blp"), numpy.load("x.npy")
print(min(timeit.repeat(lambda: program.run(x, threads=1), number=1, repeat=10)))
"""


def matrix_model() -> tuple[onnx.ModelProto, np.ndarray, np.ndarray]:
    """4,096 vectors through 1152 x 256 weights."""
    random = np.random.default_rng(0)
    weights = random.integers(-127, 128, (1152, 256)).astype(np.float32)
    x = random.uniform(-1, 1, (4096, 1152)).astype(np.float32)
    ports = [
        helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, size])
        for name, size in zip("xy", weights.shape)
    ]
    node, constant = (
        helper.make_node("MatMul", ["x", "w"], ["y"]),
        numpy_helper.from_array(weights, "w"),
    )
    model = helper.make_model(helper.make_graph([node], "matrix", ports[:1], ports[1:], [constant]))
    return model, weights, x


def matrix_rows() -> Iterator[Row]:
    model, weights, x = matrix_model()
    chips = (bitline.load_chip("rram-mesh", keys) for keys in ({}, WHOLE, WIRES))
    runs = [partial(bitline.compile(model, chip, calib=x[:256], **FAST).run, x) for chip in chips]
    # In turns, so that a busy moment of the machine falls on all of them alike.
    turns = [[seconds(work) for work in (lambda: x @ weights, *runs)] for _ in range(5)]
    float_s, sliced_s, whole_s, wires_s = np.min(turns, axis=0)
    baseline = f"a float matmul takes {float_s:.3f} s"
    yield "sliced / matmul", sliced_s / float_s, "<=", 80, f"{baseline}; peers: 150 and more"
    yield "whole / matmul", whole_s / float_s, "<=", 4, "peers: 4.5 to 10"
    yield "with wires / without", wires_s / sliced_s, "<=", 1.15, "CrossSim: 80"


def release_rows(folder: Path, baseline: Path) -> Iterator[Row]:
    """The release compiles the program, so that both virtual chips run the same bytes."""

    def python(source: Path, *words: str) -> bytes:
        environment = os.environ | {"PYTHONPATH": str(source.resolve() / "src")}
        return subprocess.check_output([sys.executable, *words], cwd=folder, env=environment)

    model, _, x = matrix_model()
    onnx.save(model, folder / "matrix.onnx")
    np.save(folder / "x.npy", x)
    words = "matrix.onnx", "--chip", "rram-mesh", "--calib", "x.npy", "-o", "matrix.blp"
    python(baseline, "-m", "bitline", "compile", *words)
    sources = Path(__file__).parents[1], baseline
    now_s, before_s = (float(python(source, "-c", TIMED_RUN)) for source in sources)
    yield "sliced / the release's", now_s / before_s, "<=", 0.5, f"it takes {before_s:.2f} s"


def resnet18_rows(model: Path) -> Iterator[Row]:
    images = np.random.default_rng(0).standard_normal((32, 3, 224, 224), np.float32)
    program = bitline.compile(
        model, bitline.load_chip("rram-mesh", WHOLE), calib=images[:16], **FAST
    )
    program.run(images[:1])
    ratio = seconds(lambda: program.run(images)) / onnx_runtime_seconds(model, images)
    yield "ResNet-18 / ONNX Runtime", ratio, "<=", 2.5, "aihwkit: 14"


def tiny(folder: Path, name: str, chip: object, **options: object) -> tuple[bitline.Program, dict]:
    file, data, *_ = MODELS[name]
    calib, test = (dict(np.load(folder / "data" / data / f"{x}.npz")) for x in ("calib", "test"))
    model = folder / "models" / "mlperf_tiny" / file
    return bitline.compile(model, chip, calib=calib["x"], **FAST | options), test


def wire_rows(folder: Path) -> Iterator[Row]:
    for what, goal in ("without copies", "memory"), ("with copies", "latency"):
        program, test = tiny(folder, "ResNet-8", bitline.load_chip("rram-mesh", WIRES), goal=goal)
        program.run(test["x"][:1], ideal=True)
        start = time.perf_counter()
        program.run(test["x"][:1])
        solve_s, arrays = time.perf_counter() - start, program.profile().arrays_used
        yield f"wires, {what}, s", solve_s, "<=", 60, f"ResNet-8 in {arrays} arrays"


def compensation_rows(folder: Path) -> Iterator[Row]:
    """ResNet-8 with the wires of its own macro, beside what it gets with none."""
    for chip, goal in ("pcm-64", "latency"), ("pcm-64", "accuracy"), ("flash-tiny", "latency"):
        top1 = []
        for keys in {}, MACRO_WIRES:
            target = bitline.load_chip(chip, keys)
            program, test = tiny(folder, "ResNet-8", target, goal=goal, max_error="inf")
            runs = (program.run(test["x"], seed=s, age=CHIPS[chip]) for s in range(TRIALS))
            top1.append(100 * np.mean([y["output"].argmax(axis=1) == test["y"] for y in runs]))
        yield f"{chip}, {goal}, top-1", top1[1], ">=", top1[0] - 2, f"no wires: {top1[0]:.1f}"


def only(*names: str) -> dict[str, object]:
    return {"enable": names, "disable": [s for s in (*STRATEGIES, "trim") if s not in names]}


def accuracy_table(folder: Path, chip: str) -> Iterator[Row]:
    """Prints the manual's table as it goes, and gives the targets."""
    cases = {"none, and no trim": only(), "none": only("trim")}
    cases |= {name: only(name, "trim") for name in STRATEGIES}
    cases |= {"all five": only(*STRATEGIES, "trim"), "`--goal latency`": {}}
    cases |= {"`--goal accuracy`": {"goal": "accuracy"}}
    print(f"{chip}: top-1, thousands of cells, cycles and uJ of", " and ".join(MODELS))
    top1 = {}
    for case, options in cases.items():
        line = [case]
        for name in MODELS:
            program, test = tiny(folder, name, chip, **options)
            runs = (program.run(test["x"], seed=s, age=CHIPS[chip]) for s in range(TRIALS))
            hits = [100 * (y["output"].argmax(axis=1) == test["y"]).mean() for y in runs]
            rects = (r for group in program._debug.plan.groups for s in group for r in s.rects)
            each = program._binary.chip.matrix.cells_per_weight
            cells, figures = each * sum(r.height * r.width for r in rects), program.profile()
            top1[name] = float(np.mean(hits))
            line += [f"{top1[name]:.1f} ± {np.std(hits):.1f}", f"{cells / 1000:,.0f}"]
            line += [f"{figures.cycles:,}", f"{figures.energy_uj:.3g}"]
        print(f"| {' | '.join(line)} |", flush=True)
    for name, (*_, float_top1, points) in MODELS.items():
        yield f"{name}, top-1", top1[name], ">=", float_top1 - points, f"float: {float_top1}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="as examples/resnet18.py exports it")
    parser.add_argument("--workloads", type=Path)
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--only", choices=["speed", "accuracy", "wires"])
    options, met = parser.parse_args(), []
    if options.only in (None, "speed"):
        with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
            met.append(show("rram-mesh, 1152 x 256", matrix_rows()))
            if options.baseline:
                met.append(show("the same product", release_rows(Path(folder), options.baseline)))
            met.append(show("rram-mesh", resnet18_rows(options.model or resnet18(Path(folder)))))
            if options.workloads:
                met.append(show("rram-mesh, 1 ohm", wire_rows(options.workloads)))
    if options.only in (None, "accuracy") and options.workloads:
        met += [show(chip, [*accuracy_table(options.workloads, chip)]) for chip in CHIPS]
    if options.only in (None, "wires") and options.workloads:
        met.append(show("the macro's wires", compensation_rows(options.workloads)))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
