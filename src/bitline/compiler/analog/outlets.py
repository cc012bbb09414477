"""How much of an error before a model's last softmax or sigmoid shows in its outputs.

A slope would say that only the few samples in doubt matter, and overstate those. So errors of a
likely size are tried.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.evaluate import evaluate_node
from bitline.compiler.graph.move import Concat, Permute, Reshape
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Map, Softmax
from bitline.compiler.quant.groups import probes
from bitline.compiler.quant.statistics import Calibration

_MANY_SAMPLES = 32  # with fewer, chance decides whether any is in doubt, so none is tried
_LIKELY_ERROR, _DRAWS = 0.04, 8  # of a tensor's deviation
_SHARED = 0.2  # of a sample's gain is the mean of all, since other samples will be in doubt later


def _outlets(graph: Graph) -> list[Node]:
    """Return the tensors from which errors reach the outputs.

    A state is none. Its errors count only as far as they show in the outputs of later frames.
    """
    return probes(replace(graph, states=()))


def _moved(
    graph: Graph, values: Mapping[Node, Array], start: Node, value: Array
) -> dict[Node, Array]:
    """Return the values of the last elementwise steps, if one tensor had another value."""
    moved = {start: value}
    for node in graph.nodes:
        is_last = isinstance(node.op, Softmax | Map | Concat | Reshape | Permute)
        if is_last and node is not start and any(x in moved for x in node.inputs):
            moved[node] = evaluate_node(node, [moved.get(x, values[x]) for x in node.inputs])
    return moved


def _gains(
    graph: Graph,
    values: Mapping[Node, Array],
    node: Node,
    variance: float,
    spreads: Mapping[Node, float],
) -> Array:
    """Return, for each sample, the outputs' squared error for a squared error of 1 in a tensor."""
    random, x = np.random.default_rng(0), values[node]
    total = np.zeros(len(x))
    for _ in range(_DRAWS):
        error = random.standard_normal(x.shape, np.float32) * np.float32(
            _LIKELY_ERROR * variance**0.5
        )
        moved = _moved(graph, values, node, x + error)
        for output in (output for output in spreads if output in moved):
            apart = np.nan_to_num(moved[output] - values[output], posinf=0, neginf=0)
            total += np.square(apart).reshape(len(x), -1).mean(axis=1) / spreads[output]
    gains = total / (_DRAWS * _LIKELY_ERROR**2 * variance)
    return np.asarray((1 - _SHARED) * gains + _SHARED * gains.mean())


def gradient_sizes(
    calibration: Calibration, values: Mapping[Node, Array], samples: int
) -> dict[Node, Array]:
    """Return each sample's size of gradient, at the tensors from which errors reach the outputs.

    `values` are those of a part of the `samples`.
    """
    graph, spreads = calibration.graph, dict[Node, float]()
    outputs = calibration.outputs() if samples >= _MANY_SAMPLES else {}
    for port in (port for port in graph.outputs if port.name in outputs):
        if 0 < (spread := float(outputs[port.name].var(axis=0).mean())) < np.inf:
            spreads[port.node] = spread
    sizes = {}
    for node in _outlets(graph):
        if not (variance := calibration.variance(node)) > 0:
            continue
        gains = np.zeros(len(values[node]))
        if spreads and all(port.node is not node for port in graph.outputs):
            gains = _gains(graph, values, node, variance, spreads)
        gains = gains if gains.any() else gains + 1 / variance
        size = np.sqrt(gains / (node.size * samples)).astype(np.float32)
        sizes[node] = size.reshape(-1, *[1] * len(node.shape))
    return sizes


def ends_in_probabilities(calibration: Calibration) -> bool:
    """Tell whether a last softmax or sigmoid has kept all outputs between 0 and 1."""
    graph = calibration.graph
    if set(_outlets(graph)).intersection(port.node for port in graph.outputs):
        return False
    return all(y.min() >= 0 and y.max() <= 1 for y in calibration.outputs().values() if y.size)
