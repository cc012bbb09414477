"""A convolution or a dense layer as the chip computes it, with parameters to train."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from bitline._base.types import Array
from bitline.compiler.analog.inputs import patches
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.evaluate import trace
from bitline.compiler.graph.expr import arg, head
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.window import slide
from bitline.compiler.quant.error import is_usual
from bitline.compiler.quant.sensitivity import sample_parts
from bitline.compiler.quant.weights import with_input_scales
from bitline.training.arrays import ArrayErrors, Programmed, normals
from bitline.training.formulas import as_tensor
from bitline.training.kernels import WithNoise
from bitline.training.network import Value, adds_bias
from bitline.training.placement import Placement
from bitline.training.primitives import contract
from bitline.training.start import Layer, Start
from bitline.training.weights import LearnedWeights

_SAMPLES, _VECTORS = 256, 512


def _share_inside(layer: Node) -> Array:
    """Return for each tap the share of the layer's points at which it meets no padding."""
    assert isinstance(layer.op, Contract)
    windows = layer.op.windows
    inside = slide(np.ones(layer.inputs[0].shape[-1 - len(windows) : -1]), 0, windows, 0)
    return np.asarray(inside.mean(axis=tuple(range(len(windows)))))


def input_vectors(start: Start) -> dict[Node, Array]:
    """Return a random few of the real vectors that each layer meets in calibration."""
    graph, random = start.graph, np.random.default_rng(0)
    found: dict[Node, list[Array]] = {layer.node: [] for layer in start.layers}
    parts = sample_parts(graph, start.quantized.calibration.samples, _SAMPLES)
    for part in parts:
        for node, x in trace(graph, part):
            for layer in (y for y in graph.users[node] if y in found and y.inputs[0] is node):
                points = x.shape[:1] + layer.shape[:-1]
                picks = random.permutation(np.prod(points))[: -(-_VECTORS // len(parts))]
                found[layer].append(patches(layer, x)[np.unravel_index(picks, points)])
    joined = {node: random.permutation(np.concatenate(some)) for node, some in found.items()}
    return {node: np.where(is_usual(x), x, 0) for node, x in joined.items()}


def _first_bias(layer: Layer, vectors: Array) -> Array | None:
    """Return a layer's bias, with what the compiler adds to it against the weights' rounding."""
    node, stored = layer.node, layer.stored
    if node.epilogue is None:
        return layer.offsets if layer.offsets is not None and layer.offsets.any() else None
    real, *rest = node.inputs[1:]
    if not adds_bias(node):
        return None
    if layer.offsets is not None:
        return np.asarray(rest[0].data + layer.offsets)
    if stored is None or stored.from_source:
        return rest[0].data
    scaled = stored.error(with_input_scales(real.data, layer.shares))
    rounding = with_input_scales(scaled, 1 / layer.shares).reshape(*real.shape[:2], -1)
    mean = vectors.mean(axis=0).reshape(real.shape[0], -1, 1)
    return np.asarray(rest[0].data - (rounding @ mean).ravel())


class Drawn(NamedTuple):
    """These are a layer's weights on one chip, which all frames and all steps of a scan share."""

    whole: Tensor  # in steps
    held: Tensor  # with their errors, and without their zero point
    step: Tensor
    programmed: Programmed | None


class ChipLayer(torch.nn.Module):
    def __init__(
        self, layer: Layer, weights: LearnedWeights, placement: Placement | None, vectors: Array
    ) -> None:
        """`vectors` are real inputs, and `weights` may be another layer's too."""
        super().__init__()
        node, grid = layer.node, layer.input_grid
        assert isinstance(node.op, Contract)
        self.node, self.op, self.weights, self.errors = node, node.op, weights, None
        # The arrays' errors count steps of the highest byte.
        self.byte_steps = 256 ** (np.dtype(grid.dtype).itemsize - 1) if grid else 1
        step = np.multiply(grid.scale, self.byte_steps) if grid else np.ones(1)
        self.register_buffer("first_step", as_tensor(step).squeeze())
        self.largest_step = float(step.max())
        if placement:
            along = (vectors.shape[1], *(1,) * len(self.op.windows), -1) if step.size > 1 else -1
            steps, x = weights.in_steps(None)[0], vectors / step.reshape(along)
            self.errors = ArrayErrors(self.op, placement, steps, x, _share_inside(node))
        self.bias = None
        if (bias := _first_bias(layer, vectors)) is not None:
            # It counts in each output's usual size, so that one learning rate suits all.
            columns = node.inputs[1].data.reshape(len(bias), -1)
            sizes = np.linalg.norm(columns, axis=1) * np.sqrt(np.square(vectors).mean())
            sizes = np.where(sizes > 0, sizes, sizes.max() or 1)
            self.bias = torch.nn.Parameter(as_tensor(bias / sizes))
            self.register_buffer("bias_sizes", as_tensor(sizes))

    def growth(self, step: Tensor | None) -> Tensor | None:
        """Return the factor by which each channel's step has changed, if the input is equalised."""
        return step / self.first_step if step is not None and self.first_step.ndim else None

    def draw(self, input_step: Tensor | None, is_mirrored: bool) -> Drawn:
        steps, step = self.weights.in_steps(self.growth(input_step))
        steps = steps.flatten(2)
        whole = steps + (steps.round() - steps).detach() if self.weights.rounds else steps
        programmed = None
        if self.errors:
            programmed = self.errors.program(steps, whole.detach().round(), is_mirrored)
        held = whole + programmed.errors if programmed else whole
        held = held if self.weights.zero is None else held - self.weights.zero.flatten(2)
        return Drawn(whole, held, step.flatten(), programmed)

    def _in_steps(self, x: Value) -> tuple[Tensor, Tensor | float]:
        """Return the input in steps of its highest byte, and the step that the weights leave."""
        if x.step is None:
            return x.data / self.first_step, self.largest_step
        if self.first_step.ndim:
            return x.data, self.largest_step
        if x.step.ndim:
            return x.real / self.first_step, self.largest_step
        return (
            x.data if self.byte_steps == 1 else x.data / self.byte_steps,
            x.step * self.byte_steps,
        )

    def forward(self, x: Value, drawn: Drawn, output_step: Tensor | None = None) -> Tensor:
        """Return the sums with their bias, as real values or else in steps of the output."""
        inputs, input_step = self._in_steps(x)
        gains = drawn.step * (input_step if output_step is None else input_step / output_step)
        bias = None if self.bias is None else self.bias * self.bias_sizes
        bias = bias if bias is None or output_step is None else bias / output_step
        held = (drawn.held * gains.view(len(drawn.held), -1, 1)).view(self.node.inputs[1].shape)
        if self.errors is None or drawn.programmed is None:
            return contract(self.op, inputs, held, bias)
        inputs = self.errors.driven(inputs)
        offset, deviation, at_points = self.errors.read(inputs, drawn.whole, drawn.programmed)
        bias = offset * gains if bias is None else torch.addcmul(bias, offset, gains)
        sums = contract(self.op, inputs, held, bias)
        return WithNoise.apply(sums, normals(sums.shape, sums.device), at_points, deviation * gains)

    def trained(self, node: Node, input_step: Tensor | None) -> Node:
        """Return a copy of the layer's node, with its constants as they are now."""
        weights, grown = self.weights.trained(self.growth(input_step))
        x, _, *rest = node.inputs
        if self.bias is None:
            return replace(node, inputs=(x, weights, *rest))
        values = (self.bias * self.bias_sizes).cpu().numpy()
        bias = Builder(rest[0].name if rest else f"{node.name}/offsets").constant(values)
        if rest and (grid := rest[0].grid) and weights.grid:
            # A model's integer bias counts in the units of the sums, which follow the weights.
            scale = np.multiply(grid.scale, 1 if self.weights.log_bound is None else grown)
            grid = replace(grid, scale=tuple(scale.tolist()), zero=(0,), axis=0)
            bias = Builder(bias.name).constant(grid.quantize(values.astype(np.float64)), grid)
        return replace(node, inputs=(x, weights, bias), epilogue=head() + arg(2))
