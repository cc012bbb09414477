"""What each source of analog error, and each layer's errors, would cost if it were the only one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from bitline._base.progress import track, watching
from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.explore.scoring import Scorer
from bitline.hardware.analog.devices import Source, sources_of
from bitline.hardware.isa.binary import Binary
from bitline.sim.analog import Conditions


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


def check_explainable(binary: Binary, ideal: bool) -> None:
    if ideal or not binary.chip.matrix.is_analog:
        why = "--ideal bypasses them" if ideal else f"{binary.chip.name} has none"
        raise BitlineError(f"--explain ranks analog errors, and {why}")


def _variance(ideal: Array) -> float:
    """Return how much an output varies over the samples or, if it does not, its mean square."""
    return float(ideal.var(axis=0).mean() or np.square(ideal).mean() or 1)


def explain(
    binary: Binary, layer_names: Sequence[str], chips: Sequence[Conditions], scorer: Scorer
) -> Explanation:
    """Measure the cost of each error source and each layer, by running with only its errors."""
    judge, names = scorer.judges[0], dict(enumerate(layer_names))
    exact = scorer.output(None)
    best = judge.verdict(exact).score
    ideal = {
        name: values.astype(np.float64)
        for name, values in exact.items()
        if name in judge.outputs and values.dtype != object
    }
    variances = np.array([*map(_variance, ideal.values())])

    def cost(name: str, confined: Callable[[Conditions], Conditions]) -> Cost:
        scores, squares = [], []
        for chip in chips:
            with watching(lambda *_: None):  # each run's own progress would hide that of all
                outputs = scorer.output(confined(chip))
            scores.append(judge.verdict(outputs).score)
            squares.append([np.square(outputs[x] - ideal[x]).mean() for x in ideal])
        # Adding 0 turns the negative zero that a sign can leave into a plain one.
        loss = round(judge.measure.sign * (float(np.mean(scores)) - best), 12) + 0.0
        errors = np.sqrt(np.mean(squares, axis=0) / variances)
        return Cost(name, loss, float(errors.max(initial=0)))

    def of_source(source: Source) -> Cost:
        return cost(source, lambda chip: replace(chip, sources=frozenset([source])))

    def of_layer(tag: int) -> Cost:
        name = names.get(tag, f"layer {tag}")
        return cost(name, lambda chip: replace(chip, layers=frozenset([tag])))

    def ranked(costs: list[Cost]) -> list[Cost]:
        return sorted(costs, key=lambda c: (-max(c.score_loss, 0), -c.output_error))

    device, states = binary.chip.matrix.device, (chips[0], chips[0].at_trim)
    present = {source for x in states for source in sources_of(device, x.age_s, x.celsius)}
    sources = [x for x in get_args(Source) if x in present or x == "converters"]
    steps = (step for queue in binary.code.queues for step in queue.body)
    tags = sorted({step.layer for step in steps if getattr(step, "rects", ())})
    by_source = [*map(of_source, track("Running each source of error", sources))]
    by_layer = [*map(of_layer, track("Running each layer's errors", tags))]
    return Explanation(best, ranked(by_source), ranked(by_layer))
