"""The loop of `finetune`: its length, its learning rates and its steps."""

import time
from dataclasses import dataclass

import numpy as np
import torch

from bitline._base.progress import report
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.quant.sensitivity import sample_work
from bitline.training.batches import Batches
from bitline.training.checkpoint import Checkpoint
from bitline.training.optimizer import Optimizer
from bitline.training.simulated import Simulated
from bitline.training.teacher import labels_loss, over_frames

# Work is counted in multiplications, so that a run does not depend on the clock. This much takes
# some 14 minutes on two cores, where a call for one node is as slow as `_NODE_WORK` of them.
_WORK, _NODE_WORK = 5.6e12, 3e6
_LEAST_STEPS, _MOST_EPOCHS = 200, 150
_LEAST_BATCH, _MOST_BATCH = 4, 32

# These were chosen by trials on ResNet-8. The rate follows the error that there is to remove.
_RATE_BY_ERROR, MOST_RATE = 0.01, 0.004
_WARM_UP = 0.03  # of the steps
# Clipping pays only once the other weights have made up for it, so gradients would find it slowly.
# A long run on a noisy chip therefore starts by clipping this share of each output's energy.
_CLIPPED_ENERGY, _LARGE_ERROR, _ENOUGH_STEPS = 0.025, 0.4, 300
# Weights of few bits were rounded to make up for each other, and steps that change their levels
# double the rounding's error. That pays only where the whole error is so many times as large.
_WORTH_NEW_LEVELS = 4

_SAVING_S, _SAVING_SHARE = 5.0, 0.05  # checkpoints lie so far apart, and take at most this share


def batch_size(graph: Graph, frames: int) -> int:
    affordable = _WORK / _LEAST_STEPS / (sample_work(graph) * frames)
    return int(np.clip(affordable, _LEAST_BATCH, _MOST_BATCH))


def usual_steps(graph: Graph, batches: Batches) -> int:
    """Return fewer steps for a larger model, and for data that is soon used up."""
    calls = sum(graph.steps(node) for node in graph.nodes if not node.is_constant)
    work = (sample_work(graph) * batches.size + calls * _NODE_WORK) * batches.frames
    epochs = _MOST_EPOCHS * len(batches.firsts) / batches.size
    return max(int(min(_WORK / work, epochs)) // 100 * 100, _LEAST_STEPS)


def share_of_rate(number: int, steps: int) -> float:
    """Return the share of the learning rate that a step has. It rises soon, and then falls to 0."""
    return min((number + 1) / (_WARM_UP * steps), 1) * (1 - number / steps)


@dataclass(frozen=True)
class Run:
    module: Simulated
    batches: Batches
    steps: int
    seed: int
    first_error: float
    rounding_error: float  # of the first program, on an ideal chip

    def _step(self, number: int, optimizer: Optimizer) -> None:
        """Train on one batch and one chip, both of which follow from the step's number.

        In every second chip, the cells have the opposite random errors of the one before. Much of
        a gradient only follows those, and that part then cancels in the optimizer's momentum.
        """
        teacher, batch = self.batches.teacher, self.batches.varied(number, self.seed)
        chip = np.random.default_rng((self.seed, 2, number // 2)).integers(1 << 62)
        torch.default_generator.manual_seed(int(chip))
        with self.module.mirrored(number % 2 == 1):
            got = over_frames(self.module.frames(batch.frames, batch.states, teacher.wanted))
        loss = teacher.loss(got, teacher.targets(batch.frames, batch.states), number / self.steps)
        if batch.chances is not None:
            loss = loss + labels_loss(got[0], batch.chances)
        if loss.requires_grad:  # a model may have nothing to learn but the levels that it keeps
            loss.backward()
        rate = min(_RATE_BY_ERROR * self.first_error, MOST_RATE)
        optimizer.advance(rate * share_of_rate(number, self.steps))
        self.module.tighten_bounds()

    def train(self, checkpoint: Checkpoint | None) -> int:
        """Take the steps that the checkpoint lacks, and return how many it had."""
        if self.first_error < _WORTH_NEW_LEVELS * self.rounding_error:
            for layer in self.module.layers:
                layer.weights.keep_levels()
        optimizer = Optimizer(self.module, self.batches.size)
        first = checkpoint.restore(self.module, optimizer) if checkpoint else 0
        if not first:
            noisiness = min(self.first_error / _LARGE_ERROR, 1) ** 2
            share = _CLIPPED_ENERGY * noisiness * min(self.steps / _ENOUGH_STEPS, 1)
            for weights in {x.weights for x in self.module.layers if x.errors is not None}:
                weights.clip(share)
        title = f"Training, resumed at step {first}" if first else "Training"
        due_s = time.monotonic()
        with torch.random.fork_rng(devices=[]), torch.enable_grad():
            for number in range(first, self.steps):
                report(title, number, self.steps)
                self._step(number, optimizer)
                now_s = time.monotonic()
                if checkpoint and (now_s >= due_s or number + 1 == self.steps):
                    checkpoint.save(number + 1, self.module, optimizer)
                    due_s = now_s + max(_SAVING_S, (time.monotonic() - now_s) / _SAVING_SHARE)
        return first
