"""A program's scores on data, over several manufactured chips."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from itertools import groupby
from typing import Any

import numpy as np

from bitline._base.progress import report
from bitline.compiler.graph.evaluate import evaluate, with_states
from bitline.compiler.graph.nodes import Graph
from bitline.data.host import stack_samples
from bitline.data.samples import Passes, Samples
from bitline.data.truth import Truth
from bitline.errors import BitlineError
from bitline.explore.crews import Crew, Done, Threads
from bitline.explore.jobs import Run, Runnable, cuts
from bitline.metrics.choice import judges_of
from bitline.metrics.measures import measure_named
from bitline.metrics.options import Scoring
from bitline.metrics.task import Judge, Outputs, Part, Task, Verdict
from bitline.runtime.conditions import refuse_uncalibrated
from bitline.sim.analog import Conditions

Chips = Sequence[Conditions | None]
_EXAMPLE_SAMPLES = 16  # which is one batch
_PERPLEXITY = measure_named("perplexity")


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


def joined(parts: Iterable[Outputs]) -> Outputs:
    """Return the outputs of all the samples, from those of their parts."""
    first, *others = parts
    if not others:
        return first
    whole = {}
    for name in first:
        arrays = [part[name] for part in (first, *others)]
        if len({x.shape[1:] for x in arrays}) == 1 and all(x.dtype != object for x in arrays):
            whole[name] = np.concatenate(arrays)
        else:
            whole[name] = stack_samples([np.asarray(sample) for x in arrays for sample in x])
    return whole


def _verdicts(judges: Sequence[Judge], parts: Iterable[Part]) -> list[Verdict]:
    """Return each judge's verdict on one run. Outputs are kept only for a judge without a tally."""
    needs_all = any(judge.tally is None for judge in judges)
    kept, counts = [], [list[Any]() for _ in judges]
    for part in parts:
        kept.append(part.outputs if needs_all else {})
        for judge, own in zip(judges, counts):
            if judge.tally:
                own.append(judge.tally.count(part))
    outputs = joined(kept)
    kept.clear()
    full = (x.tally.verdict(n) if x.tally else x.verdict(outputs) for x, n in zip(judges, counts))
    return [Verdict(each.score, details=each.details) for each in full]


@dataclass(frozen=True)
class Scorer:
    """A scorer holds data. `run` runs it on chips, and the judges score what that gives."""

    samples: Samples | None  # None for a language model
    count: int  # of samples, or of windows of text
    judges: Sequence[Judge]  # the main one first
    run: Callable[[Sequence[Run]], Done]
    floats: Callable[[], Outputs] | None = None
    known: dict[Conditions | None, list[Verdict]] = field(default_factory=dict)  # by chip

    def passes(self, runs: Sequence[Run]) -> Iterator[Iterator[Part]]:
        """Yield the parts of each run, which must be taken before the next run's."""

        def numbered() -> Iterator[tuple[int, Part]]:
            number = -1
            for job, outputs in self.run(runs):
                number += job.first == 0
                inputs, count = {}, self.count
                if isinstance(job.data, Samples):
                    inputs, count = dict(job.data.values), job.data.count
                report("Running", number * self.count + job.first + count, len(runs) * self.count)
                yield number, Part(job.first, inputs, outputs)

        for _, own in groupby(numbered(), lambda each: each[0]):
            yield (part for _, part in own)

    def output(self, chip: Conditions | None) -> Outputs:
        """Return all the outputs of one chip."""
        return joined(part.outputs for parts in self.passes([chip]) for part in parts)

    def judge(self, chip: Conditions | None, parts: Iterable[Part]) -> None:
        """Score a chip's run, which its figures then need not make again."""
        self.known[chip] = _verdicts(self.judges, parts)

    def figures(self, groups: Sequence[Chips]) -> list[list[Figure]]:
        """Return each judge's figure for each group of chips, such as the trials of one age."""
        # An ideal chip's trials are all alike, and run once.
        chips = [*dict.fromkeys(x for group in groups for x in group if x not in self.known)]
        for number, parts in enumerate(self.passes(chips) if chips else ()):
            self.judge(chips[number], parts)
        by_judge = (zip(*(self.known[chip] for chip in group)) for group in groups)
        return [[*map(figure_of, self.judges, each)] for each in by_judge]

    def __call__(self, chips: Chips) -> list[Figure]:
        """Return each judge's figure."""
        return self.figures([chips])[0]

    def float_score(self) -> float | None:
        """Return the float model's own score, unless it is absent or is itself the reference."""
        if self.floats is None or self.judges[0].against == "float model":
            return None
        return self.judges[0].verdict(self.floats()).score


def trial_chips(first: Conditions | None, trials: int) -> Chips:
    """Return the conditions of `trials` chips, with seeds in turn. None is an ideal chip."""
    return [replace(first, seed=first.seed + n) if first else None for n in range(trials)]


def float_outputs(
    graph: Graph, samples: Samples, parts: Sequence[tuple[int, int]] = ()
) -> Callable[[], Outputs]:
    """Return a function that runs the float model when it is first called.

    Samples that are not in memory need the `parts` in which to read them.
    """

    @cache
    def outputs() -> Outputs:
        report("Running the float model")
        given = (samples.part(*cut) for cut in parts or [(0, samples.count)])
        return joined(evaluate(graph, with_states(graph, x.values, x.starts)) for x in given)

    return outputs


def read_task(
    program: Runnable,
    data: Any,
    limit: int | None,
    options: Scoring,
    model: Any,
    passes: Passes = None,
) -> tuple[Task, Graph | None]:
    """Read the data and any float model, whose graph is returned if it has the same layers."""
    binary, data = program._binary, program._opened(data, passes)
    samples, labels = program._samples(data, limit, passes)
    refuse_uncalibrated(binary)
    truth = Truth(data, binary.inputs, samples, limit, labels, options.labels)
    if model is None:
        example = cache(partial(program._run, samples.first(_EXAMPLE_SAMPLES), None, 1))
        return Task(binary, samples, truth, options, None, example), None
    from bitline.explore.original import float_original
    from bitline.explore.verify import float_graph  # which imports Numba

    parts = cuts(binary, samples) if passes else ()
    try:
        graph = float_graph(binary, program._debug, model, samples.first(1))[1]
        floats = float_outputs(graph, samples, parts)
    except BitlineError:
        if not (original := float_original(binary, program._debug.optional_facts.reading, model)):
            raise
        graph, floats = None, float_outputs(original, samples, parts)
    return Task(binary, samples, truth, options, floats, floats), graph


def network_scorer(
    program: Runnable,
    samples: Samples,
    judges: Sequence[Judge],
    crew: Crew | None = None,
    floats: Callable[[], Outputs] | None = None,
) -> Scorer:
    return Scorer(
        samples, samples.count, judges, partial(crew or Threads(program), samples), floats
    )


def check_for_text(options: Scoring, model: Any) -> None:
    """Refuse the options that a language model has no use for."""
    if model is not None:
        raise BitlineError("a language model takes no --model here: `verify` compares the two")
    has_more = options.labels is not None or options.output_name is not None
    if options.measure not in (None, _PERPLEXITY) or has_more:
        raise BitlineError("a language model has one metric, its perplexity, and takes no labels")


def text_scorer(
    program: Runnable, text: Any, limit: int | None, crew: Crew | None = None
) -> Scorer:
    from bitline.runtime.generation.scores import perplexity, windows_of

    windows = windows_of(program._chip, text, limit)

    def verdict(outputs: Outputs) -> Verdict:
        return Verdict(perplexity(outputs["losses"]), by_sample=outputs["losses"])

    judge = Judge(_PERPLEXITY, "labels", ("scores",), verdict)
    return Scorer(None, len(windows), [judge], partial(crew or Threads(program), windows))


def scorer(
    program: Runnable,
    data: Any,
    limit: int | None,
    options: Scoring,
    model: Any = None,
    crew: Crew | None = None,
    runs: int = 1,
) -> Scorer:
    """Return the scorer of `evaluate`, which reads the data anew for each of about so many runs."""
    if program._binary.language:
        check_for_text(options, model)
        return text_scorer(program, data, limit, crew)
    is_repeated = model is not None or (runs > 1 and program._binary.chip.matrix.is_analog)
    task, _ = read_task(program, data, limit, options, model, "often" if is_repeated else "once")
    judges = judges_of(task, prefers_agreement=True)
    return network_scorer(program, task.samples, judges, crew, task.floats)
