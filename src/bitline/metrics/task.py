"""What every metric is given, and what it gives back.

A metric first makes a `Judge` from a `Task`, and refuses there whatever it cannot score, before
the long runs. The judge then gives a `Verdict` on the outputs of each run.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import numpy as np

from bitline._base.arguments import one_of
from bitline._base.types import Array
from bitline.data.samples import Samples
from bitline.data.truth import Truth
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary, Port
from bitline.metrics.measures import Measure
from bitline.metrics.options import Scoring

Outputs = Mapping[str, Array]  # real values [samples, *shape], by name
Against = Literal["labels", "float model", "input"]
_OVERSHOOT = 0.01  # by which rounding to 8 bits may take a probability beyond 0 or 1


class Undefined(BitlineError):
    """These samples have no such score, as an AUC has none where all are of one class."""


@dataclass(frozen=True)
class Verdict:
    """A verdict is the score of one run. An interval needs `by_sample` or `of_part`."""

    score: float
    by_sample: Array | None = None  # if the score follows from their mean
    of_part: Callable[[Array], float] | None = None  # the score of the samples that a mask keeps
    details: Mapping[str, float] = field(default_factory=dict)


class Part(NamedTuple):
    """Some neighbouring samples, and what a run gave for them."""

    first: int
    inputs: Mapping[str, Array]
    outputs: Outputs

    def of(self, answers: Array) -> Array:
        """Return this part's share of what all the samples have one of."""
        return answers[self.first :][: len(next(iter(self.outputs.values())))]


@dataclass(frozen=True)
class Tally:
    """A way to the same verdict that keeps a little of each part, in place of its outputs."""

    count: Callable[[Part], Any]
    verdict: Callable[[Sequence[Any]], Verdict]


def mean_verdict(parts: Sequence[Array]) -> Verdict:
    """Return the verdict whose score is the mean of the samples' own."""
    by_sample = np.concatenate(parts)
    return Verdict(float(by_sample.mean()), by_sample=by_sample)


@dataclass(frozen=True)
class Judge:
    """A judge holds the right answers. A sweep pickles it, so `verdict` is no local function."""

    measure: Measure
    against: Against
    outputs: tuple[str, ...]  # the names of those that it scores
    verdict: Callable[[Outputs], Verdict]
    tally: Tally | None = None

    @property
    def title(self) -> str:
        endings = {"float model": " against the float model", "input": " to the input"}
        return self.measure.title + endings.get(self.against, "")


@dataclass(frozen=True)
class Task:
    binary: Binary
    samples: Samples
    truth: Truth
    options: Scoring
    floats: Callable[[], Outputs] | None  # the float model's outputs, if the model is given
    example: Callable[[], Outputs]  # outputs without analog errors, for the first samples or all

    @property
    def port(self) -> Port:
        """Return the output to score, which is the first unless another is named."""
        ports = {port.name: port for port in self.binary.outputs}
        name = self.options.output_name
        return self.binary.outputs[0] if name is None else ports[one_of("output", name, [*ports])]

    def float_outputs(self, lacking: str) -> Outputs:
        """Return the float model's outputs, to stand in for the labels that the data lacks."""
        if self.floats is None:
            raise BitlineError(
                f"the data has no {lacking}. Or give --model, to score agreement with the float "
                "model"
            )
        return self.floats()


def is_stream(binary: Binary, samples: Samples) -> bool:
    """Tell whether the samples are consecutive frames."""
    return bool(binary.state) or samples.frame_s is not None


def finite(outputs: Outputs, name: str) -> Array:
    """Return one output of a run. The libraries refuse NaN and infinity, so those are replaced."""
    if outputs[name].dtype == object:
        raise BitlineError(
            f"the shape of '{name}' differs between samples, so it has no such score"
        )
    return np.nan_to_num(outputs[name])


def rows_of(outputs: Outputs, name: str) -> Array:
    """Return one output of a run as [samples, values]."""
    values = finite(outputs, name)
    return values.reshape(len(values), -1)


def are_probabilities(scores: Array) -> bool:
    return bool(scores.min() >= -_OVERSHOOT and scores.max() <= 1 + _OVERSHOOT)


def usual_threshold(scores: Array) -> float:
    """Return the score above which the answer is yes: 0.5 for probabilities, and 0 for logits."""
    return 0.5 if are_probabilities(scores) else 0
