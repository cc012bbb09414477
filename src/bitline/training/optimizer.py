"""How gradients become steps: Muon for a layer's weights, and Adam for the other parameters.

Muon (Jordan and others, 2024) moves a matrix equally far in all the directions that its gradients
have. The few strong directions then no longer set the pace of the rest.
"""

from math import prod, sqrt

import torch
from torch import Tensor

from bitline.training.simulated import Simulated

_BETAS = 0.9, 0.99
_BOUND_RATE = 2  # times that of the weights
_USUAL_DEPTH = 256  # an output with more weights would move too fast at the full rate
_MOMENTUM = 0.93
_MUON_STEP = 0.35  # how far a weight moves, in learning rates. Adam's moves are of that size too
# This odd polynomial takes every singular value to near 1 in so many rounds.
_POLYNOMIAL, _ROUNDS = (3.4445, -4.775, 2.0315), 5


def _orthogonal(matrices: Tensor) -> Tensor:
    """Return matrices with the same singular vectors, and singular values near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return _orthogonal(matrices.mT).mT
    linear, cubic, quintic = _POLYNOMIAL
    x = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-20)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = linear * x + (cubic * gram + quintic * gram @ gram) @ x
    return x


def _for_muon(module: Simulated, batch_size: int) -> set[Tensor]:
    """Return the weights whose rounds cost at most what their layer's share of a step does."""
    found = set()
    for layer in module.layers:
        weights = layer.weights.weights
        vectors = batch_size * prod(layer.node.shape[:-1])
        if _ROUNDS * min(weights.flatten(2).shape[1:]) <= vectors:
            found.add(weights)
    return found


class Optimizer(torch.optim.Adam):
    """Each parameter has its own share of the learning rate that `advance` is given."""

    def __init__(self, module: Simulated, batch_size: int) -> None:
        groups, for_muon = [], _for_muon(module, batch_size)
        for name, parameter in module.named_parameters():
            share = _BOUND_RATE if name.endswith("log_bound") else 1.0
            if name.endswith("weights"):
                share = min(sqrt(_USUAL_DEPTH / prod(parameter.shape[2:])), 1)
            groups.append({"params": [parameter], "share": share, "muon": parameter in for_muon})
        super().__init__(groups, betas=_BETAS, fused=True)

    @torch.no_grad()
    def advance(self, rate: float) -> None:
        """Take one step, and use up the gradients."""
        for group in self.param_groups:
            (parameter,), group["lr"] = group["params"], rate * group["share"]
            if parameter.grad is None:
                continue
            parameter.grad.nan_to_num_(0, 0, 0)  # since noise may take a formula out of its domain
            if group["muon"]:
                self._muon_step(parameter, group["lr"])
                parameter.grad = None  # so that Adam leaves it alone
        self.step()
        self.zero_grad()

    def _muon_step(self, weights: Tensor, rate: float) -> None:
        gradient, state = weights.grad.flatten(2), self.state[weights]
        if not state:  # Adam wants a count of steps in every state that it loads
            state |= {"step": torch.zeros(()), "momentum": torch.zeros_like(gradient)}
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        direction = _orthogonal(gradient.lerp(momentum, _MOMENTUM))
        length = rate * _MUON_STEP * sqrt(max(gradient.shape[1:]))
        weights.sub_(direction.reshape_as(weights), alpha=length)
