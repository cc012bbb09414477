"""How much of an error in each layer's arrays reaches the model's outputs, to first order."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bitline._base.progress import track
from bitline._base.types import Array
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.evaluate import trace
from bitline.compiler.graph.nodes import Node
from bitline.compiler.quant.sensitivity import gradients, sample_parts
from bitline.compiler.quant.statistics import Calibration

_MOST_SAMPLES = 128


class Sensitivity(NamedTuple):
    """Shares of the outputs' variance, for errors as large as each column's largest weight."""

    lasting: float  # a cell's own error, which is the same at every point of an image
    at_mean: float  # what that does at the mean input, where a trim removes it
    fresh: float  # an error that differs with each read


def _of_layer(
    node: Node, x: Array, y: Array, gradient: Array, mean: Array, random: np.random.Generator
) -> Array:
    """Return the fields of a layer's Sensitivity, summed over some samples.

    `x` and `y` are its inputs and outputs, and `gradient` is that of the model's outputs.
    """
    weights = node.inputs[1].data
    largest = np.abs(weights).max(axis=tuple(range(2, weights.ndim)), keepdims=True)
    errors = random.standard_normal(weights.shape, np.float32) * largest
    gradient = gradient * ((y > node.clamp[0]) & (y < node.clamp[1]))
    centre = mean.reshape(-1, mean.shape[-1]).mean(axis=0)

    def power(inputs: Array) -> float:
        effect = gradient * node.op.evaluate([inputs, errors[None]])
        return float(
            np.square(effect.reshape(len(gradient), -1, gradient.shape[-1]).sum(axis=1)).sum()
        )

    input_power = np.square(x - centre).mean() * weights[0, 0].size
    fresh = np.square(gradient * largest.ravel()).sum() * input_power
    return np.nan_to_num([power(x - centre), power(np.broadcast_to(centre, x[:1].shape)), fresh])


def sensitivities(calibration: Calibration) -> dict[str, Sensitivity]:
    """Return the Sensitivity of each layer of the float graph that has weights, by its name."""
    if calibration.data is None:  # made-up samples give no means and variances by themselves
        calibration = Calibration(calibration.graph, calibration.samples)
    graph, totals = calibration.graph, defaultdict[str, Array](lambda: np.zeros(3))
    parts = sample_parts(graph, calibration.samples, _MOST_SAMPLES) if graph.inputs else []
    count = sum(max(map(len, part.values())) for part in parts)
    random = np.random.default_rng(0)
    for part in track("Measuring each layer's sensitivity", parts):
        with np.errstate(all="ignore"):
            values = dict(trace(graph, part))
            for node, g in gradients(graph, values, calibration, random):
                if isinstance(node.op, Contract) and node.inputs[1].is_constant:
                    x, mean = values[node.inputs[0]], calibration.mean(node.inputs[0])
                    mean = x.mean(axis=0) if mean is None else mean
                    totals[node.name] += _of_layer(node, x, values[node], g, mean, random) / count
    return {name: Sensitivity(*shares.tolist()) for name, shares in totals.items()}
