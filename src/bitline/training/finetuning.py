"""`finetune` from end to end: compile, train, compile again, and keep the better program."""

import warnings
from dataclasses import dataclass
from hashlib import sha256
from math import inf, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch

from bitline._base.types import Array
from bitline._program import Program
from bitline.compiler.graph.evaluate import with_states
from bitline.compiler.graph.learned import Trained
from bitline.errors import BitlineError, BitlineWarning
from bitline.training.batches import FRAMES, Batches, harmless_moves
from bitline.training.checkpoint import Checkpoint
from bitline.training.holdout import Holdout, Score, read_data
from bitline.training.loop import Run, batch_size, usual_steps
from bitline.training.simulated import Simulated
from bitline.training.start import Start
from bitline.training.teacher import Teacher


@dataclass(frozen=True)
class Finetuned:
    """This is the better of the trained program and the first one."""

    program: Program
    model: Trained  # the one that scored better
    first: Program  # without training
    before: Score
    after: Score  # of the trained program, whether that was kept or not
    refusal: str | None  # why the first program was kept, if it was
    float_top1: float | None
    age_s: float  # of the chips that it trained for, and scored on
    steps: int
    resumed_at: int
    samples: int  # that it trained on
    held_back: int
    device: str


def _digest(start: Start, holdout: Holdout, *flags: object) -> bytes:
    """Identify a run. Compiling gives the same bytes for the same model, chip and flags."""
    digest = sha256(start.program._data + repr(flags).encode())
    for array in (*holdout.samples.values.values(), holdout.classes):
        digest.update(b"" if array is None else np.ascontiguousarray(array).data)
    return digest.digest()


def _chances(holdout: Holdout, teacher: Teacher) -> Array | None:
    """Return the labels as a chance for each class, if the class scores are what is imitated."""
    count = prod(teacher.graph.outputs[0].node.shape)
    if holdout.classes is None or [node.size for node in teacher.ends] != [count]:
        return None
    return np.asarray(holdout.classes[:, None] == np.arange(count), np.float32)


def _batches(start: Start, holdout: Holdout, device: torch.device) -> Batches:
    teacher, samples = Teacher(start.graph).to(device), holdout.samples
    if not teacher.ends:
        raise BitlineError(
            "the model's outputs do not depend on its weights, so it cannot be trained"
        )
    data = with_states(start.graph, samples.values, samples.starts)
    firsts, frames = holdout.runs(FRAMES)
    moves, size = harmless_moves(teacher, data), batch_size(start.graph, frames)
    batches = Batches(teacher, data, firsts, frames, _chances(holdout, teacher), moves, size)
    plain = batches.plain()
    teacher.weigh(teacher.targets(plain.frames, plain.states))
    return batches


def _cells(program: Program) -> int:
    stages = (stage for group in program._debug.plan.groups for stage in group)
    placed = {(stage.core, rect) for stage in stages for rect in stage.rects}
    return sum(rect.height * rect.width for _, rect in placed)


def _refusal(first: Program, trained: Program, before: Score, after: Score) -> str | None:
    if not after.is_better_than(before):
        return "the trained one is no better on the held-back samples"
    if _cells(trained) > _cells(first) or trained.profile().cycles > first.profile().cycles:
        return "the trained one takes more cells or cycles"
    return None


def finetune(
    start: Start, data: Any, steps: int | None, age_s: float, seed: int, checkpoint: Path | None
) -> Finetuned:
    """Train from a first compile. The checkpoint stays, until the caller has saved the result."""
    device, threads = (
        torch.device("cuda" if torch.cuda.is_available() else "cpu"),
        torch.get_num_threads(),
    )
    holdout = Holdout(start, *read_data(start, data), age_s)
    before = holdout.score(start.program, threads)
    batches, module = _batches(start, holdout, device), Simulated(start, age_s).to(device)
    rounding = holdout.score(start.program, threads, is_ideal=True)
    steps = steps or usual_steps(start.graph, batches)
    run = Run(module, batches, steps, seed, before.output_error, rounding.output_error)
    digest = _digest(start, holdout, run.steps, age_s, seed)
    resumed_at = run.train(Checkpoint(checkpoint, digest) if checkpoint else None)
    try:
        with warnings.catch_warnings(action="ignore", category=BitlineWarning):  # given already
            program = start.compile(model := module.trained())
        after = holdout.score(program, threads)
        refusal = _refusal(start.program, program, before, after)
    except BitlineError as error:
        after, refusal = Score(inf, None), f"the trained one does not compile: {error}"
    program = start.program if refusal else program
    model = model if after.is_better_than(before) else start.untrained()
    sizes = len(holdout.used), len(holdout.held)
    scores = before, after, refusal, holdout.float_top1
    return Finetuned(
        program, model, start.program, *scores, age_s, run.steps, resumed_at, *sizes, device.type
    )
