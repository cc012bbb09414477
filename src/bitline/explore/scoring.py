"""A program's scores on data, over several manufactured chips."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.debug import Debug
from bitline.compiler.graph.evaluate import evaluate, with_states
from bitline.compiler.graph.nodes import Graph
from bitline.data.samples import Samples
from bitline.data.truth import Truth
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.metrics.choice import judges_of
from bitline.metrics.measures import measure_named
from bitline.metrics.options import Scoring
from bitline.metrics.task import Judge, Outputs, Task, Verdict
from bitline.runtime.conditions import refuse_uncalibrated
from bitline.sim.analog import Conditions

if TYPE_CHECKING:  # Numba is slow to import
    from bitline.sim.chip import VirtualChip

Chips = Sequence[Conditions | None]
_EXAMPLE_SAMPLES = 16  # which is one batch
_PERPLEXITY = measure_named("perplexity")


class Runnable(Protocol):
    """This is what scoring needs of a `Program`, which lies in a layer above."""

    _binary: Binary
    _debug: Debug

    @property
    def _chip(self) -> "VirtualChip": ...

    def _opened(self, data: Any) -> Any: ...

    def _samples(self, data: Any, limit: int | None = None) -> tuple[Samples, Any]: ...

    def _run(
        self, samples: Samples, conditions: Conditions | None, threads: int
    ) -> dict[str, Array]: ...


def mean_and_spread(values: Sequence[float]) -> tuple[float, float]:
    """Return the mean and the standard deviation, which is exactly 0 for equal values."""
    return float(np.mean(values)), float(np.std(np.subtract(values, values[0])))


@dataclass(frozen=True)
class Figure:
    """A figure is one judge's score over several chips."""

    judge: Judge
    scores: tuple[float, ...]  # of each chip
    mean: float
    spread: float
    details: Mapping[str, float]  # each is the mean over the chips


def figure_of(judge: Judge, verdicts: Sequence[Verdict]) -> Figure:
    scores = tuple(verdict.score for verdict in verdicts)
    details = {}
    for name, first in verdicts[0].details.items():
        values = [verdict.details[name] for verdict in verdicts]
        details[name] = first if len(set(values)) == 1 else float(np.mean(values))
    return Figure(judge, scores, *mean_and_spread(scores), details)


@dataclass(frozen=True)
class Scorer:
    """A scorer holds data. `output` runs it on one chip, and the judges score what that gives."""

    samples: Samples | None  # None for a language model
    count: int  # of samples, or of windows of text
    judges: Sequence[Judge]  # the main one first
    output: Callable[[Conditions | None], Outputs]
    floats: Callable[[], Outputs] | None = None

    def __call__(self, chips: Chips) -> list[Figure]:
        """Return each judge's figure. Only one chip's outputs are held at a time."""
        verdicts = {}
        for chip in dict.fromkeys(chips):  # an ideal chip's trials are all alike
            outputs = self.output(chip)
            full = (judge.verdict(outputs) for judge in self.judges)
            verdicts[chip] = [Verdict(each.score, details=each.details) for each in full]
        by_judge = zip(*(verdicts[chip] for chip in chips))
        return [*map(figure_of, self.judges, by_judge)]

    def float_score(self) -> float | None:
        """Return the float model's own score, unless it is absent or is itself the reference."""
        if self.floats is None or self.judges[0].against == "float model":
            return None
        return self.judges[0].verdict(self.floats()).score


def trial_chips(first: Conditions | None, trials: int) -> Chips:
    """Return the conditions of `trials` chips, with seeds in turn. None is an ideal chip."""
    return [replace(first, seed=first.seed + n) if first else None for n in range(trials)]


def float_outputs(graph: Graph, samples: Samples) -> Callable[[], Outputs]:
    """Return a function that runs the float model when it is first called."""

    @cache
    def outputs() -> Outputs:
        report("Running the float model")
        return evaluate(graph, with_states(graph, samples.values, samples.starts))

    return outputs


def read_task(
    program: Runnable, data: Any, limit: int | None, options: Scoring, model: Any
) -> tuple[Task, Graph | None]:
    """Read the data and any float model, whose graph is returned if it has the same layers."""
    binary, data = program._binary, program._opened(data)
    samples, labels = program._samples(data, limit)
    refuse_uncalibrated(binary)
    truth = Truth(data, binary.inputs, samples, limit, labels, options.labels)
    if model is None:
        example = cache(partial(program._run, samples.first(_EXAMPLE_SAMPLES), None, 1))
        return Task(binary, samples, truth, options, None, example), None
    from bitline.explore.original import float_original
    from bitline.explore.verify import float_graph  # which imports Numba

    try:
        graph = float_graph(binary, program._debug, model, samples)[1]
        floats = float_outputs(graph, samples)
    except BitlineError:
        if not (original := float_original(binary, program._debug.optional_facts.reading, model)):
            raise
        graph, floats = None, float_outputs(original, samples)
    return Task(binary, samples, truth, options, floats, floats), graph


def network_scorer(
    program: Runnable,
    samples: Samples,
    judges: Sequence[Judge],
    threads: int = 1,
    floats: Callable[[], Outputs] | None = None,
) -> Scorer:
    output = lru_cache(maxsize=1)(partial(program._run, samples, threads=threads))
    return Scorer(samples, samples.count, judges, output, floats)


def check_for_text(options: Scoring, model: Any) -> None:
    """Refuse the options that a language model has no use for."""
    if model is not None:
        raise BitlineError("a language model takes no --model here: `verify` compares the two")
    has_more = options.labels is not None or options.output_name is not None
    if options.measure not in (None, _PERPLEXITY) or has_more:
        raise BitlineError("a language model has one metric, its perplexity, and takes no labels")


def text_scorer(program: Runnable, text: Any, limit: int | None, threads: int = 1) -> Scorer:
    from bitline.runtime.generation.scores import perplexity, window_losses, windows_of

    windows = windows_of(program._chip, text, limit)

    @lru_cache(maxsize=1)
    def output(chip: Conditions | None) -> Outputs:
        losses, scores = window_losses(program._chip, windows, chip, threads=threads)
        return {"losses": losses, "scores": scores}

    def verdict(outputs: Outputs) -> Verdict:
        return Verdict(perplexity(outputs["losses"]), by_sample=outputs["losses"])

    return Scorer(None, len(windows), [Judge(_PERPLEXITY, "labels", ("scores",), verdict)], output)


def scorer(
    program: Runnable,
    data: Any,
    limit: int | None,
    options: Scoring,
    model: Any = None,
    threads: int = 1,
) -> Scorer:
    """Return the scorer of `evaluate`."""
    if program._binary.language:
        check_for_text(options, model)
        return text_scorer(program, data, limit, threads)
    task, _ = read_task(program, data, limit, options, model)
    judges = judges_of(task, prefers_agreement=True)
    return network_scorer(program, task.samples, judges, threads, task.floats)
