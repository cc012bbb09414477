"""Separate scales for the parts of a Concat whose ranges are far apart.

The parts of a Concat share one grid, on which a weak part keeps only a few steps. If layers of
weights alone read the result, the weak part can be made stronger, and their weights for it weaker.
The gains are powers of two, so the float model's values do not change.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.evaluate import trace
from bitline.compiler.graph.expr import arg, head
from bitline.compiler.graph.move import Concat
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Constant
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.compiler.quant.equalise import input_strengths
from bitline.compiler.quant.error import is_usual
from bitline.compiler.quant.groups import is_copy, is_real
from bitline.compiler.quant.sensitivity import sample_parts
from bitline.compiler.quant.weights import with_input_scales

_SAMPLES = 16  # a gain is a power of two, so a rough range will do
_UNLIKE = 4  # parts that are closer than this lose at most two bits
_MOST_GAIN = 2.0**20


def balance_concats(graph: Graph, calib: Mapping[str, Array]) -> Graph:
    """Return the graph with its Concats' weak parts made stronger, where weights can undo it."""
    reach = {node: found for node in graph.nodes if (found := _reach(graph, node))}
    if not reach:
        return graph
    peaks = _peaks(graph, {part for concat in reach for part in concat.inputs}, calib)
    part_gains: dict[Node, Array] = {}
    channel_gains: dict[Node, Array] = {}  # of the Concats, and of what carries them to weights
    for concat, (carriers, readers) in reach.items():
        gains = _gains(concat, [peaks[part] for part in concat.inputs], readers)
        if (gains != 1).any():
            part_gains[concat] = gains
            by_channel = np.repeat(gains, [part.shape[-1] for part in concat.inputs])
            channel_gains |= dict.fromkeys(carriers, by_channel)

    def change(old: Node, node: Node) -> Node:
        if old in part_gains:
            parts = zip(old.inputs, node.inputs, part_gains[old].tolist())
            node = replace(node, inputs=tuple(_stronger(graph, old, *part) for part in parts))
        if old in channel_gains:
            return replace(node, origin=None)  # it no longer holds the source model's values
        if isinstance(old.op, Contract) and old.inputs[0] in channel_gains:
            x, weights, *bias = node.inputs
            weaker = with_input_scales(weights.data, 1 / channel_gains[old.inputs[0]])
            return replace(node, inputs=(x, _with_data(weights, weaker), *bias))
        return node

    return graph.rebuild(change) if part_gains else graph


def _reach(graph: Graph, concat: Node) -> tuple[list[Node], list[Node]] | None:
    """Return the nodes that carry a Concat's channels, and the layers of weights that end them.

    Returns None if the node is no Concat of channels, or if anything else reads those.
    """
    if concat.op != Concat(len(concat.shape) - 1) or not is_real(concat):
        return None
    if any(part.grid or not part.size for part in concat.inputs):
        return None
    carriers, readers = [concat], []
    for carrier in carriers:  # the list grows meanwhile
        keeps_gain = set(carrier.clamp) <= {0, np.inf, -np.inf}
        if carrier in graph.results or carrier.grid or not keeps_gain:
            return None
        for user in graph.users[carrier]:
            if carrier in user.inputs[1:]:
                return None
            if isinstance(user.op, Contract) and _has_free_weights(graph, user):
                readers.append(user)
            elif is_copy(user) or _pools(user):
                carriers.append(user)
            else:
                return None
    return carriers, readers


def _has_free_weights(graph: Graph, layer: Node) -> bool:
    constants = layer.inputs[1:]
    is_plain = isinstance(layer.op, Contract) and layer.op.fill == 0 and not layer.grid
    are_free = all(x.is_constant and not x.grid for x in constants)
    return is_plain and are_free and graph.has_one_use(constants[0])


def _pools(node: Node) -> bool:
    """Tell whether a node is a maximum, a sum or a mean over each channel apart."""
    if not isinstance(node.op, Reduce) or node.op.windows[-1] != Window():
        return False
    is_linear = node.epilogue in (None, head() * arg(1)) and node.op.fill in (0, np.inf, -np.inf)
    return is_linear and all(x.is_constant for x in node.inputs[1:])


def _peaks(graph: Graph, parts: set[Node], calib: Mapping[str, Array]) -> dict[Node, float]:
    peaks = dict.fromkeys(parts, 0.0)
    for samples in sample_parts(graph, calib, _SAMPLES):
        for node, value in trace(graph, samples):
            if node in parts:
                peaks[node] = float(np.abs(value[is_usual(value)]).max(initial=peaks[node]))
    return peaks


def _gains(concat: Node, peaks: list[float], readers: list[Node]) -> Array:
    """Return a gain for each part, the least of which is 1.

    A gain costs the readers' weights as many bits as it gives the part, unless those weights are
    larger than the others. So it is the geometric mean of what the part and the weights ask for.
    """
    if min(peaks) * _UNLIKE >= max(peaks) or not min(peaks) or not readers:
        return np.ones(len(peaks))
    by_channel = np.max([input_strengths(reader.inputs[1].data) for reader in readers], axis=0)
    starts = np.cumsum([0, *(part.shape[-1] for part in concat.inputs[:-1])])
    strengths = np.maximum.reduceat(by_channel, starts)
    if not strengths.all():
        return np.ones(len(peaks))
    wanted = np.sqrt(strengths / peaks)
    return np.asarray(np.minimum(2.0 ** np.rint(np.log2(wanted / wanted.min())), _MOST_GAIN))


def _with_data(constant: Node, data: Array) -> Node:
    return replace(constant, op=Constant(data.astype(np.float32)), origin=None)


def _stronger(graph: Graph, concat: Node, old: Node, part: Node, gain: float) -> Node:
    """Return the part times the gain. A layer of weights takes it in at no cost."""
    if gain == 1:
        return part
    is_private = graph.has_one_use(old) and concat.inputs.count(old) == 1
    is_layer = isinstance(old.op, Contract) and old.epilogue in (None, head() + arg(2))
    if not (is_private and is_layer and _has_free_weights(graph, old)):
        return Builder(f"{part.name}/stronger").map(lambda x: x * gain, part)
    x, *constants = part.inputs
    inputs = (x, *(_with_data(constant, constant.data * gain) for constant in constants))
    clamp = part.clamp[0] * gain, part.clamp[1] * gain
    return replace(part, inputs=inputs, clamp=clamp, origin=None)
