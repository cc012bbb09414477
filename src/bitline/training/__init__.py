"""Training a model against a chip's errors. PyTorch is imported only once that begins."""

from __future__ import annotations

from dataclasses import replace
from math import sqrt
from pathlib import Path
from typing import TYPE_CHECKING, Any

from bitline._base.arguments import whole
from bitline._base.extras import extra
from bitline._base.files import PathLike
from bitline.compiler.analog.trial import planned_age_s
from bitline.compiler.driver.request import Request, read_request
from bitline.compiler.frontend.zoo import inputs as zoo
from bitline.compiler.llm import is_language_model
from bitline.data.loading import opened
from bitline.errors import BitlineError
from bitline.hardware.analog.checked_model import CheckedModel
from bitline.hardware.analog.device_model import DAY_S, YEAR_S
from bitline.hardware.chip.schema import Chip
from bitline.runtime.conditions import Age, conditions_of

if TYPE_CHECKING:
    from bitline.training.finetuning import Finetuned
    from bitline.training.simulated import Simulated

__all__ = ["finetune", "simulate"]
_MOST_STEPS = 10**9
_CALIBRATION_SAMPLES = 128  # that are taken from the training data, if no others are given


def _checked(model: Any, chip: Chip | PathLike, age: Age, options: Any) -> tuple[Request, float]:
    """Return the request for the first compile, and the age in seconds to train for."""
    if is_language_model(zoo.resolved(model)):
        raise BitlineError(
            "a language model cannot be trained, since it is compiled without a graph"
        )
    extra("torch", "torch")
    bound = zoo.max_error_for(model, options.get("max_error"))
    request = read_request(model, chip, **options | {"max_error": bound})
    conditions = conditions_of(request.chip, False, 0, age)
    if conditions is None:
        return request, 0.0
    return request, planned_age_s(request.chip.matrix) if age is None else conditions.age_s


def simulate(
    model: Any, chip: Chip | PathLike, *, calib: Any, age: Age = None, **options: Any
) -> Simulated:
    """Return a torch.nn.Module that computes a model as the chip does, with its errors.

    The model is compiled once, with `calib` and any other `options` of `bitline.compile`. The
    module has parameters of its own, and each call draws a new chip of that `age`, which is a day
    by default. After training, give the module to `bitline.compile`.
    """
    request, age_s = _checked(model, chip, age, options)
    from bitline.training.simulated import Simulated
    from bitline.training.start import first_compile

    return Simulated(first_compile(model, zoo.calibration_for(model, calib), request), age_s)


def finetune(
    model: Any,
    chip: Chip | PathLike,
    data: Any,
    *,
    calib: Any = None,
    steps: int | None = None,
    age: Age = None,
    seed: int = 0,
    checkpoint: PathLike | None = None,
    **options: Any,
) -> Finetuned:
    """Train a model on `data` as `bitline finetune` does. The result's `program` is compiled.

    A run saves its state in the file `checkpoint`, and goes on from there if that exists.
    """
    request, age_s = _checked(model, chip, age, options)
    if age is None:  # the middle of a chip's life, by the logarithm of time, as drift goes
        oldest_s = CheckedModel(request.chip.matrix.device).oldest_s
        age_s = sqrt(age_s * max(min(oldest_s, YEAR_S), age_s))
        age_s = age_s // DAY_S * DAY_S or age_s
    steps = None if steps is None else whole("steps", steps, 1, _MOST_STEPS)
    seed, data = whole("seed", seed, 0, 1 << 63), zoo.data_for(model, opened(data))
    card, calib = zoo.card_for(model), zoo.data_for(model, calib)
    from bitline._program import packed
    from bitline.training import finetuning
    from bitline.training.start import first_compile

    if calib is None:
        calib, request = data, replace(request, most_samples=_CALIBRATION_SAMPLES)
    start, path = first_compile(model, calib, request), Path(checkpoint) if checkpoint else None
    result = finetuning.finetune(start, data, steps, age_s, seed, path)
    kept = result.program
    return (
        replace(result, program=packed(kept._binary, kept._debug.blobs, card)) if card else result
    )
