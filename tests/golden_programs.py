"""Small programs whose bytes, cycles and energy are on record. A refactor changes none of them.

`make golden` records them anew, and shows what moved.

Weights and samples are small multiples of a power of two. Sums of those are exact in float32, so
calibration gives the same ranges on every processor.
"""

import difflib
import hashlib
import json
import sys
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from networks import Network

import bitline
from bitline.hardware.isa.codec import encode
from bitline.hardware.isa.disassemble import disassemble
from bitline.kernel import build

FOLDER = Path(__file__).with_name("golden")
RECORDS = FOLDER / "programs.json"


class ExactNetwork(Network):
    def normal(self, *shape):
        return self.constant(np.float32(self.random.integers(-4, 5, shape) / 8))

    def samples(self, count):
        return np.float32(self.random.integers(-4, 5, (count, *self.input[1])) / 4)

    def relu(self, x):
        return self.op("Relu", [x], x[1])


def cnn():
    """A residual block, a pool and a classifier."""
    net = ExactNetwork((1, 3, 12, 12))
    first = net.relu(net.conv(net.input, 8))
    joined = net.relu(net.op("Add", [net.conv(first, 8), first], first[1]))
    pooled = net.op("MaxPool", [joined], (1, 8, 6, 6), kernel_shape=[2, 2], strides=[2, 2])
    return net.model(net.dense(pooled, 10)), net.samples(8)


def separable():
    """A depthwise and a pointwise convolution, joined to the input."""
    net = ExactNetwork((1, 8, 20, 10))
    mixed = net.conv(net.relu(net.conv(net.input, 8, group=8)), 16, (1, 1))
    return net.model(net.op("Concat", [mixed, net.input], (1, 24, 20, 10), axis=1)), net.samples(8)


def wide():
    """Dense layers that span several arrays."""
    net = ExactNetwork((1, 300))
    return net.model(net.dense(net.relu(net.dense(net.input, 160)), 12)), net.samples(16)


def product():
    """A product of two activations."""
    net = ExactNetwork((1, 12, 16))
    keys = net.op("MatMul", [net.input, net.normal(16, 16)], (1, 12, 16))
    turned = net.op("Transpose", [keys], (1, 16, 12), perm=(0, 2, 1))
    return net.model(net.op("MatMul", [net.input, turned], (1, 12, 12))), net.samples(8)


def one_layer():
    net = ExactNetwork((1, 4, 6, 6))
    return net.model(net.relu(net.conv(net.input, 8))), net.samples(4)


def network(make, chip, settings=None, **options):
    model, samples = make()
    return bitline.compile(model, bitline.load_chip(chip, settings or {}), calib=samples, **options)


def decoder(chip, family, **options):
    """Its calibration takes exponentials, which differ by processor, so it has no weights."""
    sizes = {
        "gpt2": {"n_embd": 64, "n_head": 4, "n_layer": 2, "n_positions": 64},
        "llama": {
            "hidden_size": 64,
            "num_attention_heads": 4,
            "num_key_value_heads": 2,
            "num_hidden_layers": 2,
            "intermediate_size": 128,
            "max_position_embeddings": 64,
        },
    }
    with tempfile.TemporaryDirectory() as folder:
        config = {"model_type": family, "vocab_size": 300, **sizes[family]}
        Path(folder, "config.json").write_text(json.dumps(config))
        return bitline.compile(folder, chip, context=32, timing_only=True, **options)


def add_by_tiles(k, x, y, z):
    a, b, c = (k.alloc(name, "shared", 256, x.dtype, buffering=2) for name in "abc")
    for start in range(k.core * 256, x.size, k.cores * 256):
        part = slice(start, start + 256)
        k.copy(a, x[part])
        k.copy(b, y[part])
        k.vector("add", c, a, b)
        k.copy(z[part], c)


def kernel():
    spec = (4096, "float32")
    ports = {"inputs": {"x": spec, "y": spec}, "outputs": {"z": spec}}
    return build(add_by_tiles, "npu-multi", **ports, cores=4)


_PRESETS = (
    "npu-edge", "npu-micro", "npu-multi", "rram-mesh", "pcm-64", "flash-tiny", "sram-cim", "puma",
    "pimsim-64",
)  # fmt: skip
_FEW_ARRAYS = {"mesh": [1, 1], "matrix.arrays": 4}

PROGRAMS: dict[str, Callable[[], bitline.Program]] = {
    **{f"cnn on {chip}": partial(network, cnn, chip) for chip in _PRESETS},
    **{
        f"cnn on {chip} for {goal}": partial(network, cnn, chip, goal=goal)
        for chip in ("npu-multi", "rram-mesh")
        for goal in ("throughput", "memory", "energy")
    },
    "cnn on pcm-64 for accuracy": partial(network, cnn, "pcm-64", goal="accuracy"),
    "cnn on rram-mesh by puma": partial(network, cnn, "rram-mesh", strategy="puma"),
    "cnn on npu-edge with effort": partial(network, cnn, "npu-edge", effort=3),
    "cnn on npu-micro in 16 bits": partial(network, cnn, "npu-micro", max_error=0.002),
    "cnn on two chips": partial(network, cnn, "npu-multi", {"chips": 2, "mesh": [1, 2]}),
    "cnn on a part of a mesh": partial(network, cnn, "npu-multi", cores=(1, 1, 1, 3)),
    "separable on npu-micro for memory": partial(network, separable, "npu-micro", goal="memory"),
    "separable on flash-tiny": partial(network, separable, "flash-tiny"),
    "separable on npu-edge": partial(network, separable, "npu-edge"),
    "wide on rram-mesh": partial(network, wide, "rram-mesh"),
    "wide on pimsim-64": partial(network, wide, "pimsim-64"),
    "wide on too few arrays": partial(network, wide, "sram-cim", _FEW_ARRAYS),
    "product on npu-edge": partial(network, product, "npu-edge"),
    "product on sram-cim": partial(network, product, "sram-cim"),
    "gpt2 on npu-multi": partial(decoder, "npu-multi", "gpt2"),
    "llama on sram-cim": partial(decoder, "sram-cim", "llama"),
    "llama on rram-mesh in 4 bits": partial(decoder, "rram-mesh", "llama", weight_bits=4),
    "kernel on npu-multi": kernel,
}


def _digest(parts):
    return hashlib.sha256(repr(list(parts)).encode()).hexdigest()[:12]


def record(name):
    """Return what is on record of a program."""
    program = PROGRAMS[name]()
    binary, figures = program._binary, program.profile()
    return {
        "code": _digest([encode(binary.code)]),
        "constants": _digest((x.scope, x.core, x.address, x.data) for x in binary.constants),
        "images": _digest(sorted(binary.images.items())),
        "cycles": figures.cycles,
        "energy_uj": float(f"{figures.energy_uj:.6g}"),
    }


def texts():
    """Return the three stages of one convolution as `bitline inspect` prints them, by file name."""
    from bitline.compiler.graph.text import graph_text

    program = network(one_layer, "npu-edge")
    names = program._debug.info.layer_names
    return {
        "convolution.graph": graph_text(program._debug.graph),
        "convolution.plan.json": str(program._debug.plan),
        "convolution.asm": disassemble(program._binary.code, names),
    }


def main():
    warnings.simplefilter("ignore")
    before = json.loads(RECORDS.read_text()) if RECORDS.exists() else {}
    after = {name: record(name) for name in PROGRAMS}
    moved = [f"{name}: dropped" for name in before if name not in after]
    for name, found in after.items():
        old = before.get(name, {})
        changes = [f"{key} {old.get(key)} -> {x}" for key, x in found.items() if old.get(key) != x]
        if changes:
            moved.append(f"{name}: {', '.join(changes)}")
    lines = (f" {json.dumps(name)}: {json.dumps(found)}" for name, found in after.items())
    RECORDS.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    for name, text in texts().items():
        path = FOLDER / name
        old_lines = path.read_text().splitlines() if path.exists() else []
        moved += difflib.unified_diff(old_lines, text.splitlines(), name, name, lineterm="")
        path.write_text(text)
    sys.stdout.write("\n".join(moved or ["Nothing moved."]) + "\n")


if __name__ == "__main__":
    main()
