"""The ways in which a PyTorch module may remember its calls."""

import numpy as np
import pytest
import torch
from remembering import error, normal, only

import bitline
from bitline.compiler.frontend.pytorch import from_module
from bitline.errors import BitlineWarning

FRAMES = normal(20, 1, 6)


class Remembering(torch.nn.Module):
    def __init__(self, step, first, is_buffer=True):
        super().__init__()
        torch.manual_seed(0)
        self.step, self.dense, self.is_ready = step, torch.nn.Linear(6, 3), False
        if is_buffer:
            self.register_buffer("kept", first)
        else:
            self.kept = first

    def forward(self, x):
        return self.dense(self.step(self, x))


def assigns_data(self, x):
    before = self.kept.data
    self.kept.data = 0.5 * self.kept.data + x
    return self.kept + 2 * before


def writes_data(self, x):
    self.kept.data.copy_(0.5 * self.kept + x)
    return self.kept


def replaces(self, x):
    self.kept = 0.5 * self.kept + x
    return self.kept


def fills_a_cache(self, x):
    if not self.is_ready:
        self.kept, self.is_ready = torch.arange(6.0).sin(), True
    return x + self.kept


def grows(self, x):
    self.kept = torch.cat([self.kept, x])[-4:]
    return self.kept.sum(0, keepdim=True)


def appends(self, x):
    self.kept.append(x)
    return sum(self.kept)


def only_writes(self, x):
    self.kept = x
    return x


@pytest.mark.long_cases(keep_every=3)
@pytest.mark.filterwarnings("error::bitline.errors.BitlineWarning")
@pytest.mark.parametrize(
    ("step", "shape", "is_buffer", "states"),
    [
        (assigns_data, (1, 6), True, 1),
        (writes_data, (1, 6), True, 1),
        (replaces, (6,), True, 1),
        (fills_a_cache, (6,), True, 1),
        (only_writes, (1, 6), False, 0),
    ],
)
def test_the_program_does_as_the_module(step, shape, is_buffer, states):
    module = Remembering(step, torch.ones(shape), is_buffer)
    program = bitline.compile(module, "npu-micro", calib=FRAMES[:, 0])
    assert len(program._debug.graph.states) == states
    assert torch.equal(module.kept, torch.ones(shape)) and not module.is_ready
    with torch.no_grad():
        wanted = np.stack([module(torch.from_numpy(frame)) for frame in FRAMES])
    assert error(only(program.run(FRAMES)), wanted) < 0.02


@pytest.mark.parametrize(
    ("step", "first", "is_buffer"),
    [(replaces, torch.zeros(1, 6), False), (grows, torch.zeros(0, 6), True), (appends, [], False)],
)
def test_other_memory_is_warned_of(step, first, is_buffer):
    with pytest.warns(BitlineWarning, match="remembers earlier calls in 'kept'"):
        exported = from_module(Remembering(step, first, is_buffer), {"x": (1, 6)}, None)
    assert not exported.states
