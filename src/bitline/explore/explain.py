"""What each source of analog error, and each layer's errors, would cost if it were the only one."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np

from bitline._base.types import Array
from bitline._base.units import show_figure
from bitline.errors import BitlineError
from bitline.explore.jobs import Run, Solos
from bitline.explore.scoring import Scorer, joined
from bitline.hardware.analog.devices import Source, sources_of
from bitline.hardware.isa.binary import Binary
from bitline.metrics.measures import Measure
from bitline.metrics.task import Outputs, Part
from bitline.sim.analog import Conditions

_HELD_BYTES = 256 << 20  # of the outputs of the layers' runs that go together
Cause = Source | int  # a source of error, or a layer's tag


@dataclass(frozen=True)
class Cost:
    name: str
    score_loss: float  # by how much the score is worse than the ideal chip's
    output_error: float  # the distance from the ideal outputs, over their own from their mean


@dataclass(frozen=True)
class Explanation:
    """An explanation ranks error sources and layers, with the most costly first."""

    ideal_score: float
    sources: list[Cost]
    layers: list[Cost]


def loss_heading(measure: Measure) -> str:
    return {"share": "points lost", "decibels": "dB lost"}.get(measure.unit, "rise")


def loss_text(measure: Measure, loss: float) -> str:
    if measure.unit == "amount":
        return show_figure(loss)
    return f"{100 * loss:.2f}" if measure.unit == "share" else f"{loss:.2f}"


def check_explainable(binary: Binary, ideal: bool) -> None:
    if ideal or not binary.chip.matrix.is_analog:
        why = "--ideal bypasses them" if ideal else f"{binary.chip.name} has none"
        raise BitlineError(f"--explain ranks analog errors, and {why}")


def _variance(ideal: Array) -> float:
    """Return how much an output varies over the samples or, if it does not, its mean square."""
    return float(ideal.var(axis=0).mean() or np.square(ideal).mean() or 1)


def _sources(binary: Binary, chip: Conditions) -> list[Source]:
    device, states = binary.chip.matrix.device, (chip, chip.at_trim)
    present = {source for x in states for source in sources_of(device, x.age_s, x.celsius)}
    return [x for x in get_args(Source) if x in present or x == "converters"]


def _tags(binary: Binary) -> list[int]:
    """Return the tags of the layers that use the arrays."""
    steps = (step for queue in binary.code.queues for step in queue.body)
    return sorted({step.layer for step in steps if getattr(step, "rects", ())})


def _layer_runs(binary: Binary, chip: Conditions, ideal: Outputs) -> list[Run]:
    """Return the runs in which each layer errs alone."""
    tags = _tags(binary)
    if binary.is_stream or binary.language:  # an error in one step reaches all of the next
        return [replace(chip, layers=frozenset([tag])) for tag in tags]
    size_bytes = sum(sample.nbytes for x in ideal.values() for sample in x)
    together = max(_HELD_BYTES // max(size_bytes, 1), 1)
    return [Solos(chip, tuple(tags[n : n + together])) for n in range(0, len(tags), together)]


def runs_to_explain(binary: Binary, chip: Conditions) -> int:
    """Return about how many runs with all errors take as long as explaining one chip."""
    # Each layer's run is ideal but for that layer, so together they do the analog work once.
    return len(_sources(binary, chip)) + 1


def _causes(run: Run, parts: Iterable[Part]) -> Iterator[tuple[Cause, Outputs]]:
    """Yield each source or layer that errs alone in a run, with the outputs that it leads to."""
    assert run is not None
    outputs = [part.outputs for part in parts]
    if isinstance(run, Solos):
        for tag in run.layers:
            yield tag, joined(Solos.of_layer(tag, part) for part in outputs)
    else:
        causes: frozenset[Cause] = run.layers or run.sources
        yield next(iter(causes)), joined(outputs)


def explain(
    binary: Binary, layer_names: Sequence[str], chips: Sequence[Conditions], scorer: Scorer
) -> Explanation:
    """Measure the cost of each error source and each layer, by running with only its errors.

    The layers' runs use each chip as it is programmed, so the scorer gets that chip's own run too.
    """
    judge, names, exact = scorer.judges[0], dict(enumerate(layer_names)), scorer.output(None)
    best = judge.verdict(exact).score
    ideal = {
        name: values.astype(np.float64)
        for name, values in exact.items()
        if name in judge.outputs and values.dtype != object
    }
    variances, sources = np.array([*map(_variance, ideal.values())]), _sources(binary, chips[0])
    runs: list[Run] = []
    for chip in chips:
        runs += [chip, *_layer_runs(binary, chip, exact)]
        runs += [replace(chip, sources=frozenset([source])) for source in sources]
    scores, squares = defaultdict[Cause, list[float]](list), defaultdict[Cause, list[Any]](list)
    for number, parts in enumerate(scorer.passes(runs)):
        if isinstance(run := runs[number], Conditions) and run in chips:
            scorer.judge(run, parts)
            continue
        for cause, outputs in _causes(run, parts):
            scores[cause].append(judge.verdict(outputs).score)
            squares[cause].append([np.square(outputs[x] - ideal[x]).mean() for x in ideal])

    def cost(name: str, cause: Cause) -> Cost:
        # Adding 0 turns the negative zero that a sign can leave into a plain one.
        loss = round(judge.measure.sign * (float(np.mean(scores[cause])) - best), 12) + 0.0
        errors = np.sqrt(np.mean(squares[cause], axis=0) / variances)
        return Cost(name, loss, float(errors.max(initial=0)))

    def ranked(costs: list[Cost]) -> list[Cost]:
        return sorted(costs, key=lambda c: (-max(c.score_loss, 0), -c.output_error))

    by_source = [cost(source, source) for source in sources]
    by_layer = [cost(names.get(tag, f"layer {tag}"), tag) for tag in _tags(binary)]
    return Explanation(best, ranked(by_source), ranked(by_layer))
