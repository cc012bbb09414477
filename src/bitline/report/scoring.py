"""A program's scores on data, over several manufactured chips and ages."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bitline._base.types import Array
from bitline.data.samples import Samples
from bitline.explore.evaluate import Score, class_labels, mean_and_spread, sample_scores, score
from bitline.sim.analog import Conditions

if TYPE_CHECKING:
    from bitline._program import Program

Chips = Sequence[Conditions | None]


@dataclass(frozen=True)
class Scorer:
    """A scorer holds data. `output` runs it on one chip, and `judge` scores several results."""

    samples: Samples | None  # None for a language model
    output: Callable[[Conditions | None], Any]
    judge: Callable[[Sequence[Any]], Score]
    by_sample: Callable[[Sequence[Any]], dict[str, Array]]  # scores [results, samples], by metric

    def __call__(self, chips: Chips) -> Score:
        return self.judge([*map(self.output, chips)])


def trial_chips(first: Conditions | None, trials: int) -> Chips:
    """Return the conditions of `trials` chips, with seeds in turn. None is an ideal chip."""
    return [replace(first, seed=first.seed + n) if first else None for n in range(trials)]


def scorer(program: "Program", data: Any, limit: int | None, threads: int = 1) -> Scorer:
    """Return the scorer that suits a program: perplexity for a language model, else its labels'."""
    binary = program._binary
    once = lru_cache(maxsize=1)  # an ideal chip's trials are all alike
    if binary.language:
        from bitline.runtime.generation.scores import perplexity, window_losses, windows_of

        windows = windows_of(program._chip, data, limit)

        def judge(losses: Sequence[Array]) -> Score:
            mean, spread = mean_and_spread([*map(perplexity, losses)])
            return Score(len(windows), len(losses), perplexity=mean, perplexity_std=spread)

        run = partial(window_losses, program._chip, windows, threads=threads)
        return Scorer(None, once(run), judge, lambda losses: {"perplexity": np.array(losses)})
    samples, y = program._samples(data, limit)
    labels = class_labels(binary, y, samples.count, limit)

    def output(chip: Conditions | None) -> Array:
        return program._run(samples, chip, threads)[binary.outputs[0].name]

    given = binary, samples, labels
    return Scorer(samples, once(output), partial(score, *given), partial(sample_scores, *given))
