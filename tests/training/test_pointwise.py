"""A 1x1 convolution with a stride, whose backward pass in PyTorch corrupts the heap."""

import numpy as np
import pytest
import torch

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.window import Window
from bitline.training.primitives import contract


@pytest.mark.parametrize("channels", [1, 3, 16])
def test_its_values_and_gradients_are_numpy_s(channels):
    random = np.random.default_rng(0)
    x = random.normal(size=(8, 33, 32, channels)).astype(np.float32)
    weights = random.normal(size=(1, 16, 1, 1, channels)).astype(np.float32)
    op = Contract((Window(1, stride=2, before=2), Window(1, stride=2)))
    learned = torch.tensor(weights, requires_grad=True)
    y = contract(op, torch.tensor(x, requires_grad=True), learned)
    y.sum().backward()
    np.testing.assert_allclose(y.detach(), op.evaluate([x, weights[None]]), atol=1e-4)
    wanted = np.broadcast_to(x[:, ::2, ::2].sum((0, 1, 2)), weights.shape)
    np.testing.assert_allclose(learned.grad, wanted, atol=1e-2)
