"""A model as a chip computes it, as a PyTorch module with gradients."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import replace
from math import inf
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bitline._base.files import PathLike
from bitline._base.progress import report
from bitline.compiler.frontend.trained import check_name, write_trained
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.learned import Trained
from bitline.compiler.graph.move import Concat, Permute, Reshape, Slice
from bitline.compiler.graph.nodes import NO_CLAMP, Graph, Node, Port, QuantParams, with_unique_names
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.quant.formats import GridGroup
from bitline.compiler.quant.groups import is_sum, keeps_format, pools_channels
from bitline.compiler.quant.learned import learned_from
from bitline.errors import BitlineError
from bitline.training.formulas import as_tensor
from bitline.training.kernels import WeightedSum
from bitline.training.layers import ChipLayer, Drawn, input_vectors
from bitline.training.network import Network, Value, Values, clamped
from bitline.training.placement import placements
from bitline.training.primitives import primitive
from bitline.training.rounding import Rounding
from bitline.training.start import Start
from bitline.training.weights import LearnedWeights

_LINEAR = Contract, Product, Reduce, Concat, Permute, Reshape, Slice


class Simulated(Network):
    """Each call runs a batch on a newly drawn chip. Get one from `bitline.training.simulate`.

    The parameters are the weights and biases of the layers, the bounds at which weights are
    clipped, and the ranges of the tensors in bytes. `program` is the untrained model, compiled.
    """

    def __init__(self, start: Start, age_s: float) -> None:
        ladder, steps = start.quantized.ladder, start.quantized.steps
        super().__init__(start.graph, ladder.guarded(steps))
        self._quantized, self.program = start.quantized, start.program
        self._rounding_of = _roundings(start)
        self.ranges = torch.nn.ModuleList(dict.fromkeys(self._rounding_of.values()))
        where, weights = placements(start, age_s), dict[Node, LearnedWeights]()
        report("Preparing the layers")
        vectors = input_vectors(start)
        self._layer_of: dict[Node, ChipLayer] = {}
        for layer in start.layers:
            node = layer.node
            if node.inputs[1] not in weights:
                weights[node.inputs[1]] = LearnedWeights(layer)
            parts = weights[node.inputs[1]], where.get(node), vectors[node]
            self._layer_of[node] = ChipLayer(layer, *parts)
        self.layers = torch.nn.ModuleList(self._layer_of.values())
        self._drawn: dict[tuple[LearnedWeights, bool], Drawn] = {}
        self._is_mirrored = False

    def __deepcopy__(self, memo: dict[int, Any]) -> "Simulated":
        """Copy the parameters, and share the graph, which is too deep to copy and never changes."""
        layers = (layer.weights.layer for layer in self.layers)
        shared = self._quantized, self.program, self.graph, *self.graph.nodes, *layers
        memo |= {id(part): part for part in shared}
        copy = memo[id(self)] = object.__new__(Simulated)
        copy.__dict__ = deepcopy(self.__dict__, memo)
        return copy

    def store(self, node: Node, real: Tensor) -> Value:
        if (rounding := self._rounding_of.get(node)) is None:
            return Value(clamped(real, *node.clamp))
        step, is_rectified = rounding.step, node.clamp == (0, inf)
        real = real if is_rectified else clamped(real, *node.clamp)
        return rounding.of_steps(real * step.reciprocal(), step, is_rectified)

    @contextmanager
    def mirrored(self, is_mirrored: bool) -> Iterator[None]:
        """Meanwhile, give each random error of a chip's cells the other sign."""
        self._is_mirrored = is_mirrored
        try:
            yield
        finally:
            self._is_mirrored = False

    def _draw(self, layer: ChipLayer, input_step: Tensor | None) -> Drawn:
        """Return a layer's weights on this call's chip. Layers that share weights share a draw."""
        if (key := (layer.weights, layer.errors is None)) not in self._drawn:
            self._drawn[key] = layer.draw(input_step, self._is_mirrored)
        return self._drawn[key]

    def compute(self, node: Node, values: Values) -> Value:
        """Compute a node. Where it can, a layer makes steps of its output's grid at once."""
        rounding, layer = self._rounding_of.get(node), self._layer_of.get(node)
        is_plain = node.clamp in (NO_CLAMP, (0, inf)) and node not in self._formulas
        if layer:
            x = self.value(node.inputs[0], values)
            drawn = self._draw(layer, x.step)
            has_formula = node.epilogue is not None and layer.bias is None
            if has_formula:
                return self.finish(node, values, layer(x, drawn))
            if not (rounding and is_plain):
                return self.store(node, layer(x, drawn))
            step = rounding.step
            return rounding.of_steps(layer(x, drawn, step), step, node.clamp[0] == 0)
        if rounding and is_plain and is_sum(node) and _adds_samples(node, values):
            step, (a, b) = rounding.step, (self.value(x, values) for x in node.inputs)
            gains = [(1 if x.step is None else x.step) / step for x in (a, b)]
            total = WeightedSum.apply(a.data, gains[0], b.data, gains[1])
            return rounding.of_steps(total, step, node.clamp[0] == 0)
        picks = rounding and node.clamp == NO_CLAMP and _picks_steps(node, rounding)
        if picks and (x := values[node.inputs[0]]).step is not None:
            return Value(primitive(node.op, [x.data]), x.step)
        return super().compute(node, values)

    def frames(
        self,
        inputs: Sequence[Mapping[str, Tensor]],
        states: Mapping[str, Tensor],
        wanted: Sequence[Node],
    ) -> list[list[Tensor]]:
        try:
            # Small operators are quicker together than between large ones, which empty the caches.
            for node, layer in self._layer_of.items():
                if (step := self._input_step(node)) is not None:
                    self._draw(layer, step)
            return super().frames(inputs, states, wanted)
        finally:
            self._drawn.clear()

    def forward(self, *args: Any, **named: Any) -> Any:
        """Return the model's output for a batch, or a tuple of its outputs.

        If the model has state, the samples are consecutive frames from the state's first value.
        """
        graph = self.graph
        given = _arguments(graph.inputs, args, named)
        batches = {x.name: _samples(x, given[x.name]).to(self.device) for x in graph.inputs}
        count = max(map(len, batches.values()))
        batches = {name: x.expand(count, *x.shape[1:]) for name, x in batches.items()}
        states = {tie.name: as_tensor(tie.initial[None], self.device) for tie in graph.states}
        frames = [batches]
        if states:
            frames = [{name: x[n : n + 1] for name, x in batches.items()} for n in range(count)]
        made = self.frames(frames, states, [port.node for port in graph.outputs])
        first = graph.inputs[0]
        is_folded = given[first.name].ndim == len(first.node.shape)
        outputs = [_joined(parts, is_folded) for parts in zip(*made)]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _input_step(self, layer: Node) -> Tensor | None:
        rounding = self._rounding_of.get(layer.inputs[0])
        return rounding.step if rounding else None

    def tighten_bounds(self) -> None:
        """Call this after a step of the optimizer, to make the bounds learn sooner."""
        for node, layer in self._layer_of.items():
            layer.weights.tighten(layer.growth(self._input_step(node)))

    @torch.no_grad()
    def trained(self) -> Trained:
        """Return what has been learned so far, which `bitline.compile` takes."""
        if not all(parameter.isfinite().all() for parameter in self.parameters()):
            raise BitlineError(
                "training has diverged, so the module has NaN or infinite parameters"
            )
        shared: dict[Node, Node] = {}

        def change(old: Node, node: Node) -> Node:
            if old not in self._layer_of:
                return node
            node = self._layer_of[old].trained(node, self._input_step(old))
            x, weights, *rest = node.inputs
            return replace(node, inputs=(x, shared.setdefault(old.inputs[1], weights), *rest))

        ladder = self._quantized.ladder
        grids = {
            node: rounding.grid()
            for node, rounding in self._rounding_of.items()
            if node in ladder.layout.groups and rounding.first.dtype == "int8"
        }
        learned = learned_from(ladder, self._quantized.steps, self._quantized.graph, grids)
        calib = {port.name: ladder.calibration.samples[port.name] for port in self.graph.inputs}
        return Trained(with_unique_names(self.graph.rebuild(change)), learned, calib)

    def save(self, path: PathLike) -> None:
        """Write the trained model as a .blt file, which every command takes as a model."""
        write_trained(check_name(path), self.trained())


def _adds_samples(node: Node, values: Values) -> bool:
    """Tell whether both terms of a sum have all the samples, which a constant has not."""
    return (
        all(x in values for x in node.inputs)
        and len({len(values[x].data) for x in node.inputs}) == 1
    )


def _picks_steps(node: Node, rounding: Rounding) -> bool:
    """Tell whether a node only picks among its input's steps, which then need no new rounding."""
    moves = isinstance(node.op, Reshape | Permute) and len(rounding.first.scale) == 1
    return pools_channels(node) or (moves and keeps_format(node))


def _may_learn(graph: Graph, group: GridGroup) -> bool:
    """Tell whether a range lies between sums, products and moves alone.

    An input's range is known. Those around other functions set the sizes of tables in the Plan.
    """

    def is_linear(node: Node) -> bool:
        return is_sum(node) or isinstance(node.op, _LINEAR)

    return all(is_linear(x) and all(map(is_linear, graph.users[x])) for x in group.members)


def _roundings(start: Start) -> dict[Node, Rounding]:
    """Return the grid of each tensor in 8 or 16 bits. Those that are joined or moved share one."""
    ladder, found = start.quantized.ladder, dict[object, Rounding]()
    roundings = {}
    for node, grid in ladder.formats(start.quantized.steps).items():
        if node.is_constant or not isinstance(grid, QuantParams) or grid.dtype == "int32":
            continue
        group = ladder.layout.groups.get(node)
        if (key := group or grid) not in found:
            is_free = group and grid.dtype == "int8" and _may_learn(start.graph, group)
            found[key] = Rounding(grid, learns=bool(is_free))
        roundings[node] = found[key]
    return roundings


def _arguments(ports: Sequence[Port], args: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
    names = [port.name for port in ports]
    given = {
        port.name: np.full(port.node.shape, port.fixed) for port in ports if port.fixed is not None
    }
    given |= dict(zip(names, args)) | named
    if len(args) > len(names) or given.keys() != set(names):
        raise BitlineError(f"the module takes the inputs {names}")
    return {name: x if isinstance(x, Tensor) else as_tensor(x) for name, x in given.items()}


def _samples(port: Port, x: Tensor) -> Tensor:
    """Return a batch with an axis of samples, which may have taken the place of a leading 1."""
    shape, found = port.node.shape, tuple(x.shape)
    if found == shape or (found[1:] == shape[1:] and shape[:1] == (1,) and found):
        return x.reshape(-1, *shape)
    if found[1:] != shape:
        batch = ", ".join(["N", *map(str, shape[1:] if shape[:1] == (1,) else shape)])
        raise BitlineError(f"the input '{port.name}' takes shape [{batch}], and not {list(found)}")
    return x


def _joined(frames: Sequence[Any], is_folded: bool) -> Any:
    """Return one output of all frames, in the form that the input had."""
    if isinstance(frames[0], np.ndarray):  # its length depends on the data
        return np.concatenate(frames)
    y = torch.cat(list(frames)) if len(frames) > 1 else frames[0]
    if is_folded and y.shape[1:2] == (1,):
        return y[:, 0]
    return y[0] if is_folded and len(y) == 1 else y
