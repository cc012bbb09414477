"""The chip files of published designs, against what their makers report."""

from math import ceil, sqrt
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import bitline
from bitline.hardware.chip.complete import complete
from bitline.hardware.cost.peak import peak
from bitline.hardware.laws.explain import explain
from bitline.hardware.laws.fitted import Fitted

# By input and output bits: Wan 2022, through CiMLoop.
NEURRAM_TOPS_PER_W = {
    (1, 3): 43.1, (2, 4): 40.3, (3, 5): 23.1, (4, 6): 16.0,
    (5, 7): 11.0, (6, 8): 8.26, (7, 9): 7.75, (8, 10): 6.44,
}  # fmt: skip
_NEURRAM_BITS_IN_ONE_PHASE = 4
# The rows of silicon.csv with the same circuits, which a fair fit leaves out.
NEURRAM_IN_THE_TABLE, HERMES_IN_THE_TABLE = "nature-2022-wan", "vlsi-2021-khaddamaljameh"
HERMES_TOPS_PER_W = 9.76  # Le Gallo 2023, with one read phase
# MLPerf Tiny 1.4, Renesas's RA8P1. The times include the processor's share.
ETHOS_US = {
    "dscnn_kws": 109, "resnet8_cifar10": 340, "mobilenetv1_vww": 362, "autoencoder_toycar": 132
}  # fmt: skip
# Jouppi 2017: the weights, the layers, the batch and the TOPS. The layers' shapes are not public.
TPU_MLPS = {"MLP0": (20_000_000, 5, 200, 12.3), "MLP1": (5_000_000, 4, 168, 9.7)}


def _tops_per_w(design: str, keys: dict[str, object], fitted: Fitted) -> float:
    return peak(complete({"name": design} | keys, design, design, fitted)).tops_per_w


def neurram_ratios(fitted: Fitted) -> dict[tuple[int, int], float]:
    """Return the laws' TOPS/W over the measured, at each precision."""
    ratios = {}
    for (inputs, outputs), measured in NEURRAM_TOPS_PER_W.items():
        phases = ceil(inputs / _NEURRAM_BITS_IN_ONE_PHASE)
        keys: dict[str, object] = {
            "matrix.weight_bits": 4,
            "matrix.dac.bits": inputs,
            "matrix.input_bits": ceil(inputs / phases),
            "matrix.adc.bits": outputs,
        }
        ratios[inputs, outputs] = _tops_per_w("neurram", keys, fitted) / measured
    return ratios


def after_one_factor(ratios: list[float]) -> np.ndarray:
    """Divide ratios by their geometric mean."""
    return np.array(ratios) / np.exp(np.log(ratios).mean())


def hermes_ratio(fitted: Fitted) -> float:
    return _tops_per_w("hermes", {}, fitted) / HERMES_TOPS_PER_W


def isaac_ratios() -> dict[str, float]:
    """Return the law's value over ISAAC's own, for each energy and area that its file gives."""
    figures = explain(bitline.load_chip("isaac")).figures
    return {x.key: x.by_law / x.value for x in figures if x.origin == "preset" and x.range}


def ethos_ratio(models: Path, name: str) -> float:
    """Return a program's time over the measured."""
    program = bitline.compile(models / f"{name}_int8.tflite", "ethos-u55")
    return program.profile().latency_us / ETHOS_US[name]


def _perceptron(width: int, layers: int, batch: int) -> onnx.ModelProto:
    """Return square dense layers, each with a ReLU."""
    generator, nodes, weights = np.random.default_rng(0), [], []
    for layer in range(layers):
        values = generator.standard_normal((width, width), np.float32) / np.float32(sqrt(width))
        weights.append(numpy_helper.from_array(values, f"w{layer}"))
        nodes.append(helper.make_node("MatMul", [f"x{layer}", f"w{layer}"], [f"sums{layer}"]))
        nodes.append(helper.make_node("Relu", [f"sums{layer}"], [f"x{layer + 1}"]))
    first, last = (
        helper.make_tensor_value_info(f"x{layer}", TensorProto.FLOAT, [batch, width])
        for layer in (0, layers)
    )
    graph = helper.make_graph(nodes, "perceptron", [first], [last], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def tpu_ratio(name: str) -> float:
    """Return the TOPS of back-to-back batches over the measured."""
    weights, layers, batch, tops = TPU_MLPS[name]
    model = _perceptron(round(sqrt(weights / layers)), layers, batch)
    profile = bitline.compile(model, "tpu-v1").profile()
    return 2 * profile.macs * profile.throughput_per_s / 1e12 / tops
