"""The float model as a teacher: which of its tensors are imitated, and the loss."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.host import Result
from bitline.compiler.graph.nodes import NO_CLAMP, Graph, Node
from bitline.compiler.graph.op import Softmax
from bitline.compiler.graph.scan import Bracket
from bitline.compiler.quant.bits import weighted_layers
from bitline.compiler.quant.fixed import INFINITE
from bitline.compiler.quant.groups import is_real, is_sum, probes
from bitline.training.network import Network, Value, Values, adds_bias
from bitline.training.primitives import contract

# Softer probabilities show more of how the teacher ranks the other classes.
_TEMPERATURE = 3.0
# A few class scores tell little of what went wrong, and inner tensors make training several times
# faster. Labels count for little, since a model has often learned its training data by heart.
_MOST_HINTS, _HINTS_WEIGHT, _HINTS_FADING, _LABELS_WEIGHT = 4, 3.0, 0.8, 0.01


def _after_weights(graph: Graph) -> set[Node]:
    """Return the tensors from which a gradient leads to some weights."""
    found = set(weighted_layers(graph))
    for node in graph.nodes:
        passes_on = is_real(node) or isinstance(node.op, Bracket)
        if passes_on and not isinstance(node.op, Result) and found.intersection(node.inputs):
            found.add(node)
    return found


def hints(graph: Graph) -> list[Node]:
    """Return a few inner tensors, spread over the model: its residual sums, or layers' inputs."""
    trained = _after_weights(graph) - graph.scan_of.keys()
    inner = [x for x in graph.nodes if x in trained and is_sum(x)]
    inputs = dict.fromkeys(layer.inputs[0] for layer in weighted_layers(graph))
    inner = inner or [x for x in inputs if x in trained]
    return inner[:: -max(-(-len(inner) // _MOST_HINTS), 1)][::-1]


def imitated(graph: Graph) -> list[Node]:
    """Return the outputs before any last softmax or sigmoid, and the tensors where gradients end.

    None passes the host or an integer, such as a class, so the layers before learn from its inputs.
    """
    trained = _after_weights(graph)
    ends = (x for x in graph.nodes if not is_real(x) and not isinstance(x.op, Bracket))
    handed = (x for end in ends if end not in graph.scan_of for x in end.inputs)
    nodes = dict.fromkeys([*probes(replace(graph, states=())), *handed])
    return [node for node in nodes if node in trained and node.size]


def _class_axis(graph: Graph, node: Node) -> int | None:
    """Return the axis of a softmax that alone reads a tensor, counted with the samples."""
    users = graph.users[node]
    if graph.has_one_use(node) and users and isinstance(users[0].op, Softmax):
        return users[0].op.axis + 1
    return None


class Teacher(Network):
    def __init__(self, graph: Graph) -> None:
        super().__init__(graph)
        self.ends = imitated(graph)
        self.wanted = [*self.ends, *hints(graph)]
        self._variances = [1.0] * len(self.wanted)

    def compute(self, node: Node, values: Values) -> Value:
        """Compute a node. With no gradient to keep, a layer takes its bias and clamp in place."""
        is_float = is_real(node) and node.grid is None
        is_plain = is_float and adds_bias(node) and node.inputs[1].is_constant
        if not (isinstance(node.op, Contract) and is_plain):
            return super().compute(node, values)
        x, weights, bias = (self.value(x, values).real.float() for x in node.inputs)
        sums = contract(node.op, x, weights[0], bias[0])
        return Value(sums if node.clamp == NO_CLAMP else sums.clamp_(*node.clamp))

    @torch.no_grad()
    def targets(
        self, inputs: Sequence[Mapping[str, Tensor]], states: Mapping[str, Tensor]
    ) -> list[Tensor]:
        return over_frames(self.frames(inputs, states, self.wanted))

    def weigh(self, targets: Sequence[Tensor]) -> None:
        """Let each tensor's error count by how much it varies in these samples."""
        usual = (y[y.abs() < INFINITE] for y in targets)
        self._variances = [float(y.var()) if len(y) > 1 and y.var() > 0 else 1.0 for y in usual]

    def loss(self, got: Sequence[Tensor], targets: Sequence[Tensor], progress: float) -> Tensor:
        """Return the loss, given the share of the run that is done. Hints count ever less."""
        losses = []
        for node, y, target, variance in zip(self.wanted, got, targets, self._variances):
            if (axis := _class_axis(self.graph, node)) is not None:
                ours, its = (torch.log_softmax(x / _TEMPERATURE, axis) for x in (y, target))
                losses.append((its.exp() * (its - ours)).sum(axis).mean())
            elif max(map(abs, torch.aminmax(target))) < INFINITE:
                losses.append(functional.mse_loss(y, target) / variance)
            else:
                apart = torch.where(target.abs() < INFINITE, y - target, 0)
                losses.append(apart.square().mean() / variance)
        of_ends, of_hints = losses[: len(self.ends)], losses[len(self.ends) :]
        weight = _HINTS_WEIGHT * (1 - _HINTS_FADING * progress) / max(len(of_hints), 1)
        return sum(of_ends) / len(of_ends) + weight * sum(of_hints)


def over_frames(frames: Sequence[Sequence[Tensor]]) -> list[Tensor]:
    """Join each tensor's samples of all frames."""
    return [torch.cat(parts) if len(parts) > 1 else parts[0] for parts in zip(*frames)]


def labels_loss(scores: Tensor, chances: Tensor) -> Tensor:
    """Return the cross entropy of class scores, for labels that are mixed as the samples were."""
    return _LABELS_WEIGHT * functional.cross_entropy(scores.flatten(1), chances)
