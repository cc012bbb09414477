"""A float graph as a PyTorch module, with its scans and its states."""

from collections.abc import Iterable, Mapping, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitline.compiler.graph.evaluate import evaluate_node
from bitline.compiler.graph.expr import Expr, arg, head, walk
from bitline.compiler.graph.host import Host, Result
from bitline.compiler.graph.nodes import NO_CLAMP, Graph, Node, Port, Scan, Tie, topological
from bitline.compiler.graph.op import Map
from bitline.compiler.graph.scan import Bracket, Carry, Hold, Last, Stack, Step
from bitline.training.formulas import as_tensor, formula, rounded
from bitline.training.primitives import primitive


class Value(NamedTuple):
    """A tensor's samples. With a `step`, they count steps of a grid, which saves multiplying."""

    data: Any  # a Tensor, but an array for a host's segment and for lengths that vary
    step: Tensor | None = None  # one for all channels, or one for each

    @property
    def real(self) -> Tensor:
        return self.data if self.step is None else self.data * self.step


Values = dict[Node, Value]


def clamped(x: Tensor, low: float, high: float) -> Tensor:
    if (low, high) == NO_CLAMP:
        return x
    return x.relu() if (low, high) == (0, inf) else functional.hardtanh(x, low, high)


def adds_bias(layer: Node) -> bool:
    """Tell whether a layer's whole formula is to add a constant for each channel."""
    rest = [(x.is_constant, x.shape) for x in layer.inputs[2:]]
    return layer.epilogue == head() + arg(2) and rest == [(True, layer.shape[-1:])]


class Network(torch.nn.Module):
    """This computes what the float graph does, and has no parameters."""

    def __init__(self, graph: Graph, formulas: Mapping[Node, Expr] | None = None) -> None:
        super().__init__()
        self.graph, self._formulas = graph, formulas or {}
        self._constants: dict[tuple[Node, torch.device], Value] = {}
        self.register_buffer("_here", torch.zeros(()), persistent=False)

    @property
    def device(self) -> torch.device:
        return self._here.device

    def value(self, node: Node, values: Values) -> Value:
        if not node.is_constant:
            return values[node]
        if (key := (node, self.device)) not in self._constants:
            with torch.inference_mode(False):  # since a later pass may need gradients
                self._constants[key] = Value(as_tensor(node.data[None], self.device))
        return self._constants[key]

    def store(self, node: Node, real: Tensor) -> Value:
        """Return a node's value as it is kept: clamped, and rounded if the model asks for that."""
        real = clamped(real, *node.clamp)
        if (grid := node.grid) is None or len(grid.scale) > 1:
            return Value(real)
        limits, step, zero = np.iinfo(grid.dtype), grid.scale[0], grid.zero[0]
        return Value(rounded(real / step).clamp(limits.min - zero, limits.max - zero) * step)

    def finish(self, node: Node, values: Values, head: Tensor | None) -> Value:
        """Apply a node's formula to the result of its primitive, and store that."""
        if (epilogue := self._formulas.get(node, node.epilogue)) is not None:
            inputs = [
                _aligned(self.value(x, values).real, node) if _reads(epilogue, place) else None
                for place, x in enumerate(node.inputs)
            ]
            head = formula(epilogue, inputs, head)
        assert head is not None
        return self.store(node, head.float().expand(len(head), *node.shape))

    def compute(self, node: Node, values: Values) -> Value:
        if node.dtype != "float32" or isinstance(node.op, Host | Result):
            return self._with_numpy(node, values)
        if isinstance(node.op, Map):
            return self.finish(node, values, None)
        inputs = [self.value(x, values).real.float() for x in node.inputs[:1]]
        inputs += [self.value(x, values).real for x in node.inputs[1 : node.op.arity]]
        return self.finish(node, values, primitive(node.op, inputs))

    def _with_numpy(self, node: Node, values: Values) -> Value:
        """Compute what has no gradient: integers, and the work of the host."""
        inputs = (self.value(x, values).real for x in node.inputs)
        arrays = [x if isinstance(x, np.ndarray) else x.detach().cpu().numpy() for x in inputs]
        result = evaluate_node(node, arrays)
        if result.dtype == object:
            return Value(result)
        return self._given(node, as_tensor(result, self.device))

    def _given(self, node: Node, x: Tensor) -> Value:
        if node.dtype != "float32":
            return Value(x.to(getattr(torch, node.dtype)))
        return self.store(node, x.float())

    def _scan(self, scan: Scan, values: Values) -> None:
        """Go through a scan's steps. Each result of its body is left with an axis of steps."""
        each_step = [node for node in scan.body if node in self.graph.scan_of]
        self._advance((x for x in scan.body if x not in self.graph.scan_of), values)
        rows = {
            x: self.value(x.inputs[0], values).real.unbind(1)[:: -1 if x.op.backwards else 1]
            for x in each_step
            if isinstance(x.op, Step)
        }
        leaving = (x for x in self.graph.users[scan.end] if isinstance(x.op, Stack | Last))
        results: dict[Node, list[Tensor]] = {node.inputs[0]: [] for node in leaving}
        carried = {x: self.value(x.inputs[0], values).real for x in scan.carried}
        for step in range(scan.steps):
            for node in each_step:
                if isinstance(node.op, Step):
                    values[node] = self._given(node, rows[node][step])
                elif isinstance(node.op, Carry):
                    values[node] = self._given(node, carried[node])
                elif isinstance(node.op, Hold):
                    values[node] = self.value(node.inputs[0], values)
                else:
                    values[node] = self.compute(node, values)
            carried = {x: self.value(made, values).real for x, made in scan.carried.items()}
            for node, made_so_far in results.items():
                made_so_far.append(values[node].real)
        for node, made in results.items():
            values[node] = Value(torch.stack(torch.broadcast_tensors(*made), 1))

    def _advance(self, nodes: Iterable[Node], values: Values) -> None:
        scans = {scan.start: scan for scan in self.graph.scans}
        for node in nodes:
            if node in scans:
                self._scan(scans[node], values)
            elif node in values or node.is_constant or isinstance(node.op, Bracket):
                continue
            elif isinstance(node.op, Stack):
                steps = values[node.inputs[0]].real
                values[node] = self._given(node, steps.flip(1) if node.op.backwards else steps)
            elif isinstance(node.op, Last):
                values[node] = self._given(node, values[node.inputs[0]].real[:, -1])
            else:
                values[node] = self.compute(node, values)

    def frames(
        self,
        inputs: Sequence[Mapping[str, Tensor]],
        states: Mapping[str, Tensor],
        wanted: Sequence[Node],
    ) -> list[list[Tensor]]:
        """Return the real values of some nodes in each frame, given the states of the first.

        Each tensor holds that frame of several streams. Without state, one frame is a batch.
        """
        graph, results = self.graph, []
        nodes = topological([*wanted, *(tie.next for tie in graph.states)])
        ports: tuple[Port | Tie, ...] = *graph.inputs, *graph.states
        for frame in inputs:
            given = {**frame, **states}
            values = {port.node: self._given(port.node, given[port.name]) for port in ports}
            self._advance(nodes, values)
            results.append([self.value(node, values).real for node in wanted])
            states = {tie.name: self.value(tie.next, values).real for tie in graph.states}
        return results


def _reads(epilogue: Expr, place: int) -> bool:
    return any(expr.fn == "arg" and expr.index == place for expr in walk(epilogue))


def _aligned(x: Tensor, node: Node) -> Tensor:
    """Put axes of length 1 after the samples, so that the others line up with the node's."""
    missing = len(node.shape) + 1 - x.ndim
    return x.reshape(len(x), *(1,) * missing, *x.shape[1:]) if missing else x
