"""What each source of analog error, and each layer's errors, would cost if it were the only one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from bitline._base.types import Array
from bitline.explore.evaluate import Score
from bitline.hardware.analog.devices import Source, sources_of
from bitline.hardware.isa.binary import Binary
from bitline.sim.analog import Conditions


@dataclass(frozen=True)
class Cost:
    name: str
    top1_loss: float | None  # against the ideal chip; None without labels
    output_error: float  # the distance from the ideal outputs, over their own from their mean


@dataclass(frozen=True)
class Explanation:
    """An explanation ranks error sources and layers, with the most costly first."""

    ideal_top1: float | None
    sources: list[Cost]
    layers: list[Cost]


def _output_error(trials: Sequence[Array], ideal: Array) -> float:
    """Return the RMS distance from the ideal outputs, relative to their deviation over samples."""
    variance = ideal.var(axis=0, dtype=np.float64).mean() or np.square(ideal, dtype=float).mean()
    apart = np.mean([np.square(y - ideal.astype(np.float64)).mean() for y in trials])
    return float(np.sqrt(apart / (variance or 1)))


def explain(
    binary: Binary,
    layer_names: Sequence[str],
    chips: Sequence[Conditions],
    output: Callable[[Conditions | None], Array],
    score: Callable[[Sequence[Array]], Score],
) -> Explanation:
    """Measure the cost of each error source and each layer, by running with only its errors.

    `output` runs the samples on one chip, and `score` judges its results on several.
    """
    ideal = output(None)
    names = dict(enumerate(layer_names))
    best = score([ideal]).top1

    def cost(name: str, confined: Callable[[Conditions], Conditions]) -> Cost:
        trials = [output(confined(chip)) for chip in chips]
        top1 = score(trials).top1
        loss = None if top1 is None or best is None else round(best - top1, 12)
        return Cost(name, loss, _output_error(trials, ideal))

    def of_source(source: Source) -> Cost:
        return cost(source, lambda chip: replace(chip, sources=frozenset([source])))

    def of_layer(tag: int) -> Cost:
        name = names.get(tag, f"layer {tag}")
        return cost(name, lambda chip: replace(chip, layers=frozenset([tag])))

    def ranked(costs: list[Cost]) -> list[Cost]:
        return sorted(costs, key=lambda c: (-max(c.top1_loss or 0, 0), -c.output_error))

    sources: list[Source] = [*sources_of(binary.chip.matrix.device, chips[0].age_s), "converters"]
    steps = (step for queue in binary.code.queues for step in queue.body)
    tags = sorted({step.layer for step in steps if getattr(step, "rects", ())})
    return Explanation(best, ranked([*map(of_source, sources)]), ranked([*map(of_layer, tags)]))
