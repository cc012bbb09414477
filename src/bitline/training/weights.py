"""A layer's weights, and the bound at which each output's are clipped, which training learns."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.op import Constant
from bitline.compiler.quant.groups import signed
from bitline.compiler.quant.rounding import most_steps
from bitline.compiler.quant.weights import with_input_scales
from bitline.training.formulas import as_tensor
from bitline.training.start import Layer

# A weight lies at most so many steps from the level to which it rounds, with a margin for floats.
_WITHIN_A_LEVEL = 0.49
# It starts nearer than that, or the first steps would undo the roundings that the compiler fitted.
_FIRST_DISTANCE = 0.25
_HALVINGS = 8


def _by_output(values: Array, weights: Array) -> Array:
    return np.reshape(values, (*weights.shape[:2], *(1,) * (weights.ndim - 2)))


class LearnedWeights(torch.nn.Module):
    """The parameter counts in each output's first bound, so that one learning rate suits all.

    It starts where it rounds to the compiler's own integers. Weights that the model has quantized
    with a zero point, or with one scale for all outputs, stay on that grid.
    """

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer, source, stored = layer, layer.node.inputs[1], layer.stored
        real = with_input_scales(source.data, layer.shares)
        self.most_steps, self.rounds = most_steps(layer.bits), bool(stored) and not layer.is_wide
        if stored is None:
            sizes = np.abs(real).reshape(*real.shape[:2], -1).max(axis=2)
            step = _by_output(np.where(sizes > 0, sizes, 1) / self.most_steps, real)
            steps, zero = real / step, np.zeros_like(step)
        else:
            highest, worth = stored.bytes[0]
            step, zero = _by_output(stored.scale * worth, real), _by_output(stored.zero, real)
            whole = highest.data - zero
            steps = (real / step).clip(whole - _FIRST_DISTANCE, whole + _FIRST_DISTANCE)
        has_own_scales = not source.grid or len(source.grid.scale) == step.size
        clips = stored is not None and has_own_scales and not zero.any()
        self.weights = torch.nn.Parameter(as_tensor(steps / self.most_steps))
        self.log_bound = torch.nn.Parameter(torch.zeros(step.shape)) if clips else None
        self.register_buffer("first_step", as_tensor(step))
        self.register_buffer("zero", as_tensor(zero.astype(float)) if zero.any() else None)
        # A model's own integers may use the one more value that lies below zero.
        self.least_steps = min(
            -self.most_steps, int(stored.bytes[0][0].data.min()) if stored else 0
        )
        # The compiler gives plain bytes the step at which the largest weight is the last level.
        self._fills_levels = layer.bits == 8 and not (stored and stored.from_source)
        self._keeps_levels = False

    def keep_levels(self) -> None:
        """Stop weights of few bits from changing level. Any bound then only scales each output."""
        if self.layer.bits < 8:
            self.weights.requires_grad_(False)
            self._keeps_levels = True

    @torch.no_grad()
    def _share_used(self, weights: Tensor, bound: Tensor) -> Tensor:
        largest = weights.abs().amax(tuple(range(2, weights.ndim)), keepdim=True)
        needed = largest * (self.most_steps / (self.most_steps - _WITHIN_A_LEVEL))
        return torch.where(largest > 0, (needed / bound).clamp(max=1), 1)

    @torch.no_grad()
    def tighten(self, growth: Tensor | None) -> None:
        """Bring each bound down to its weights. Beyond them it does nothing, and would wander."""
        if self.log_bound is not None and self._fills_levels:
            self.log_bound += self._share_used(self._for_inputs(growth), self.log_bound.exp()).log()

    @torch.no_grad()
    def clip(self, share: float) -> None:
        """Lower each output's bound until it cuts off this share of the weights' energy."""
        if self.log_bound is None or self.layer.bits < 8:  # few bits are clipped by their fit
            return
        sizes = self.weights.abs().flatten(2)
        allowed = share * sizes.square().sum(2, keepdim=True)
        bound = torch.ones_like(allowed)
        for halving in range(1, _HALVINGS + 1):
            trial = bound - 0.5**halving
            cut = (sizes - trial).relu().square().sum(2, keepdim=True)
            bound = torch.where(cut < allowed, trial, bound)
        self.log_bound.copy_(bound.log().view_as(self.log_bound))

    def _for_inputs(self, growth: Tensor | None) -> Tensor:
        weights = self.weights
        if growth is None or self._keeps_levels:
            return weights
        return weights * growth.reshape(len(weights), *(1,) * (weights.ndim - 2), -1)

    def in_steps(self, growth: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the weights in steps, clipped and with their zero point, and each output's step.

        `growth` is the factor by which each channel of an equalised input has changed its step.
        """
        weights, step = self._for_inputs(growth), self.first_step
        if self.log_bound is None:
            steps = weights * self.most_steps
            steps = steps if self.zero is None else steps + self.zero
        elif self._keeps_levels:
            steps, step = weights * self.most_steps, step * self.log_bound.exp()
        else:
            bound = self.log_bound.exp()
            bound = bound * self._share_used(weights, bound) if self._fills_levels else bound
            steps, step = weights * (self.most_steps / bound), step * bound
        if self.layer.stored is None:
            return steps, step
        # Half a step beyond the last level still rounds to it, and so keeps its gradient.
        margin = _WITHIN_A_LEVEL if self.rounds else 0
        return functional.hardtanh(steps, self.least_steps - margin, self.most_steps + margin), step

    def trained(self, growth: Tensor | None) -> tuple[Node, Array]:
        """Return the constant that the trained model has, and how each output's step has grown."""
        source = self.layer.node.inputs[1]
        steps, step = self.in_steps(growth)
        steps = steps.round() if self.rounds else steps
        real = ((steps if self.zero is None else steps - self.zero) * step).cpu().numpy()
        shares = self.layer.shares * (1 if growth is None else growth.cpu().numpy())
        grid = source.grid if self.layer.stored and self.layer.stored.from_source else None
        if grid and self.log_bound is not None:
            grid = replace(signed(grid), scale=tuple(step.flatten().tolist()))
        constant = Constant(with_input_scales(real, 1 / shares))
        return replace(source, op=constant, grid=grid), (
            step / self.first_step
        ).flatten().cpu().numpy()
