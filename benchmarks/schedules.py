"""The quality of Bitline's schedules, each figure beside its target and its peer's.

    python benchmarks/schedules.py [--model resnet18.onnx] [--tiny FOLDER] [--large]

`--tiny` is a folder with MLPerf Tiny's int8 models, and `--large` adds ResNet-50 and VGG-19. The
peers' figures were measured elsewhere; docs/figures.md says how. It exits with 1 on a miss.
"""

import argparse
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from speed import Row, command, resnet18, show

import bitline

TINY = {"dscnn_kws": (12, 15.6), "resnet8_cifar10": (28, 35), "mobilenetv1_vww": (44, 48)}  # KiB
IMAGES = np.random.default_rng(0).standard_normal((2, 3, 224, 224), np.float32)


def resnet18_rows(model: Path) -> Iterator[Row]:
    def profile(chip: str, keys: dict | None = None, **options: str):
        return bitline.compile(
            model, bitline.load_chip(chip, keys), calib=IMAGES, **options
        ).profile()

    yield "npu-edge, cycles", profile("npu-edge").cycles, "<=", 2.4e6, "ZigZag: 3,865,041"
    one, eight = (profile("npu-multi", {"mesh": mesh}).cycles for mesh in ([1, 1], [2, 4]))
    yield "npu-multi / one core", one / eight, ">=", 5, f"{eight:,} cycles against {one:,}"
    puma, quick, steady = (
        profile("rram-mesh", **way) for way in ({"strategy": "puma"}, {}, {"goal": "throughput"})
    )
    cycles = f"{quick.cycles:,} cycles against {puma.cycles:,}; PIMCOMP claims 2.4"
    yield "puma / latency", puma.cycles / quick.cycles, ">=", 2.4, cycles
    rate, bound = steady.throughput_per_s, steady.bound_throughput_per_s
    rates = f"{rate:,.0f} a second against {puma.throughput_per_s:,.0f}; PIMCOMP claims 1.6"
    yield "throughput / puma", rate / puma.throughput_per_s, ">=", 1, rates
    loose = f"{bound:,.0f} a second; {rate * steady.bound_cycles / 1e9:.2f} of one in bound_cycles"
    yield "throughput / bound", rate / bound, ">=", 0.7, loose


def tiny_rows(folder: Path) -> Iterator[Row]:
    for name, (kib, vela_kib) in TINY.items():
        model = folder / f"{name}_int8.tflite"
        fast, small = (
            bitline.compile(model, "npu-micro", goal=g).profile() for g in ("latency", "memory")
        )
        short = name.partition("_")[0]
        yield f"{short}, KiB", small.peak_bytes["shared"] / 1024, "<=", kib, f"Vela: {vela_kib}"
        yield (
            f"{short}, slowdown",
            small.cycles / fast.cycles,
            "<=",
            4,
            f"of {fast.cycles:,} cycles",
        )


def chain(layers: int) -> onnx.ModelProto:
    random, nodes, weights = np.random.default_rng(0), [], []
    for i in range(layers):
        kernel = random.standard_normal((32, 32, 3, 3), np.float32) / 12
        weights.append(numpy_helper.from_array(kernel, f"w{i}"))
        nodes.append(helper.make_node("Conv", [f"x{i}", f"w{i}"], [f"y{i}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"y{i}"], [f"x{i + 1}"]))
    x, y = (
        helper.make_tensor_value_info(f"x{i}", TensorProto.FLOAT, (1, 32, 28, 28))
        for i in (0, layers)
    )
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=9)


def depth_rows() -> Iterator[Row]:
    calib = np.random.default_rng(0).standard_normal((8, 32, 28, 28))
    for chip in "npu-edge", "rram-mesh":
        times = []
        for layers in 2, 20, 200:  # the first only warms up
            start = time.perf_counter()
            bitline.compile(chain(layers), chip, calib=calib)
            times.append(time.perf_counter() - start)
        both = f"{times[2]:.1f} s for 200 layers against {times[1]:.1f} s for 20"
        yield f"depth x10, {chip}", times[2] / times[1], "<=", 15, both


def light(name: str) -> onnx.ModelProto:
    """A model from the onnx package, with seeded random weights in place of its constant ones."""
    model = onnx.load(Path(onnx.__file__).parent / f"backend/test/data/light/light_{name}.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    shapes = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    positive = {n.input[i] for n in graph.node if n.op_type == "BatchNormalization" for i in (1, 4)}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape, (output,) = tuple(shapes[node.input[0]]), node.output
        spread = np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.05
        values = (
            random.uniform(0.5, 1, shape) if output in positive else random.normal(0, spread, shape)
        )
        graph.initializer.append(numpy_helper.from_array(values.astype(np.float32), output))
        graph.node.remove(node)
    model.ir_version = max(model.ir_version, 4)
    return model


def large_rows(folder: Path) -> Iterator[Row]:
    model, data, program = folder / "light.onnx", folder / "images.npy", folder / "light.blp"
    np.save(data, IMAGES)
    for name in "resnet50", "vgg19":
        onnx.save(light(name), model)
        compile_s, _ = command(
            "compile", model, "--chip", "sram-cim", "--calib", data, "-o", program
        )
        command("verify", program, "--model", model, "--data", data)
        figures = bitline.load(program).profile()
        note = f"verified; {figures.cycles:,} cycles, compiled in {compile_s:.0f} s"
        yield f"{name}, host ops", len(figures.host_ops), "<=", 0, note


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--model", type=Path, help="as examples/resnet18.py exports it")
    parser.add_argument("--tiny", type=Path, help="holds dscnn_kws_int8.tflite and the like")
    parser.add_argument("--large", action="store_true", help="takes minutes, and 5 GB")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        met = [show("ResNet-18", resnet18_rows(options.model or resnet18(Path(folder))))]
        met.append(show("Compile time", depth_rows()))
        if options.tiny:
            met.append(show("npu-micro, --goal memory", tiny_rows(options.tiny)))
        if options.large:
            met.append(show("sram-cim", large_rows(Path(folder))))
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
