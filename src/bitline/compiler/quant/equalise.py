"""Equalisation: a layer's weak channels get finer steps, and the layers that read it undo them."""

from itertools import product

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.quant.groups import is_sum, outlet
from bitline.compiler.quant.statistics import TensorStats

_POWERS = (0.5, 0.75)  # how far a channel goes towards filling its range
_FLOORS = tuple(2.0**-n for n in range(1, 6))  # under the shares
_PEAK = 8  # about how many values are clipped where one peak is
_GAIN = 0.85  # the share of the rounding noise that equalising must at most leave


def _absorbs(graph: Graph, reader: Node, node: Node) -> bool:
    if not isinstance(reader.op, Contract) or node in reader.inputs[1:]:
        return is_sum(reader)
    weights = reader.inputs[1]
    return weights.is_constant and weights.grid is None and graph.has_one_use(weights)


def can_equalise(graph: Graph, node: Node) -> bool:
    """Tell whether a layer and all its readers can take a scale for each channel at no cost."""
    scales = isinstance(node.op, Contract) or is_sum(node)
    last = outlet(graph, node)
    absorbed = all(_absorbs(graph, reader, last) for reader in graph.users[last])
    holds_zero = node.clamp[0] <= 0 <= node.clamp[1]
    return scales and absorbed and holds_zero and last not in graph.results


def channel_shares(graph: Graph, node: Node, seen: TensorStats, span: tuple[float, float]) -> Array:
    """Return each channel's step as a share of the tensor's, or a lone 1 if that does not pay.

    It goes part of the way to filling the channel's range, which leaves room for values that
    calibration missed. Where the next layer's weights for the channel are small too, it goes less
    far, since those weights shrink with the step and would lose their own precision.
    """
    low, high = span
    used = np.maximum(seen.highs / high if high else 0, seen.lows / low if low else 0)
    users = graph.users[outlet(graph, node)]
    readers = [x.inputs[1].data for x in users if isinstance(x.op, Contract)]
    strength = np.max([input_strengths(weights) for weights in readers] or [np.ones(1)], axis=0)
    rounding = seen.nonzero * ((high - low) / 255) ** 2 / 12

    def trial(power: float, floor: float) -> tuple[float, Array]:
        """Return the error of one choice, and its shares.

        A channel that fires for few samples looks weak until one of them comes. So each is judged
        on its strongest sample, with the share that it would have without that sample.
        """
        shares, blind = np.clip(used**power / np.maximum(strength, 1e-12) ** (1 - power), floor, 1)
        lost = (np.maximum(np.minimum(used[0], 1) - blind, 0) * max(-low, high)) ** 2
        return float(rounding * np.mean(shares**2) + _PEAK * lost.sum()), shares

    error, shares = min((trial(*pair) for pair in product(_POWERS, _FLOORS)), key=lambda t: t[0])
    return shares if error < _GAIN * rounding else np.ones(1)


def input_strengths(weights: Array) -> Array:
    """Return each input channel's largest weight, as a share of the largest for the same output."""
    taps = np.abs(weights).reshape(*weights.shape[:2], -1, weights.shape[-1]).max(2)
    return np.asarray((taps / np.maximum(taps.max(2, keepdims=True), 1e-30)).max(1).ravel())
