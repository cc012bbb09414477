"""Equalisation: a layer's weak channels get finer steps, and the next layer's weights undo it."""

import numpy as np

from bitline._types import Array
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.quant.statistics import Seen

_FINEST = 2.0**-5  # a channel that calibration never woke may still wake


def _has_own_weights(graph: Graph, node: Node) -> bool:
    if not isinstance(node.op, Contract):
        return False
    weights = node.inputs[1]
    return weights.is_constant and weights.grid is None and graph.has_one_use(weights)


def can_equalise(graph: Graph, node: Node) -> bool:
    """Both sides must have a scale for each channel to spare, and a clamp must hold zero."""
    readers = graph.users[node]
    absorbed = all(_has_own_weights(graph, x) and node not in x.inputs[1:] for x in readers)
    holds_zero = node.clamp[0] <= 0 <= node.clamp[1]
    return isinstance(node.op, Contract) and absorbed and holds_zero and node not in graph.results


def channel_shares(graph: Graph, node: Node, seen: Seen, span: tuple[float, float]) -> Array:
    """Each channel's step, as a share of the tensor's.

    It goes half way to filling the channel's range, which leaves room for values that calibration
    missed. Where the next layer's weights for the channel are small too, it goes less far, since
    those weights shrink with the step and would lose their own precision.
    """
    low, high = span
    used = np.maximum(seen.highs / high if high else 0, seen.lows / low if low else 0)
    strength = np.max([_strength(x.inputs[1].data) for x in graph.users[node]], axis=0)
    return np.asarray(np.clip(np.sqrt(used / np.maximum(strength, 1e-12)), _FINEST, 1))


def _strength(weights: Array) -> Array:
    """For each input channel, its largest weight as a share of the largest for the same output."""
    taps = np.abs(weights).reshape(*weights.shape[:2], -1, weights.shape[-1]).max(2)
    return np.asarray((taps / np.maximum(taps.max(2, keepdims=True), 1e-30)).max(1).ravel())
