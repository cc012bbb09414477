"""How sure a point's accuracy is, and whether it is surely better than another's.

A score depends on which samples were drawn and on which chips were made. Every chip runs every
sample, so the two are told apart as in a two-way analysis of variance with random effects.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import ndtri, stdtrit

from bitline._base.stored import stored_as
from bitline._base.types import Array

# Each with the sign that makes less better.
METRICS = {"top1": -1, "mse": 1, "perplexity": 1}
_QUANTILE = 0.975  # of the upper end of a 95% interval
_MAX_GROUPS = 256  # of samples, so that a result stays small however large the data is


@stored_as("sweep scatter")
@dataclass(frozen=True)
class Scatter:
    """This is how a score scatters about its mean. For perplexity, that is of its logarithm."""

    samples: int
    by_group: tuple[float, ...]  # what each group of samples adds to the mean, less its fair share
    chip_variance: float  # of the mean, from the choice of chips


def _chip_variance(scores: Array) -> float:
    """Return the variance that the choice of chips gives the mean of scores [chips, samples].

    Chips' means also differ by chance on single samples. The samples' variance already has that.
    """
    chips, samples = scores.shape
    if chips == 1:
        return 0.0
    offsets = scores - scores.mean(axis=0)
    by_chip = offsets.mean(axis=1, keepdims=True)
    chance = np.square(offsets - by_chip).sum() / ((chips - 1) * max(samples - 1, 1))
    return float(max(by_chip.var(ddof=1) - chance / samples, 0) / chips)


def scatter_of(scores: Array) -> Scatter:
    """Return the scatter of scores [chips, samples]."""
    samples = scores.shape[1]
    shares = (scores.mean(axis=0) - scores.mean()) / samples
    by_group = np.bincount(np.arange(samples) % _MAX_GROUPS, shares)
    return Scatter(samples, tuple(by_group.tolist()), _chip_variance(scores))


def _sample_variance(by_group: Array) -> Array:
    groups = by_group.shape[-1]
    return np.asarray(np.square(by_group).sum(axis=-1) * groups / max(groups - 1, 1))


def _wilson(share: float, count: float, quantile: float) -> tuple[float, float]:
    """Return Wilson's interval for a share, which has a width even at 0 and at 1."""
    pull = quantile**2 / count
    middle = (share + pull / 2) / (1 + pull)
    half = np.sqrt(pull * share * (1 - share) + pull**2 / 4) / (1 + pull)
    return float(np.clip(middle - half, 0, share)), float(np.clip(middle + half, share, 1))


def interval(metric: str, value: float, scores: Array) -> tuple[float, float] | None:
    """Return the 95% interval of a figure, from its scores [chips, samples].

    One sample says nothing of the others, and gives None.
    """
    chips, samples = scores.shape
    if samples == 1:
        return None
    of_samples = float(scores.mean(axis=0).var(ddof=1)) / samples
    if metric == "top1":
        of_samples = max(of_samples, value * (1 - value) / samples)
    of_chips = _chip_variance(scores)
    variance = of_samples + of_chips
    if not variance:
        is_share = metric == "top1"
        return _wilson(value, samples, ndtri(_QUANTILE)) if is_share else (value, value)
    # Satterthwaite's degrees of freedom, which are few if a few chips cause most of the variance.
    parts = (of_samples, samples - 1), (of_chips, max(chips - 1, 1))
    freedom = 1 / sum((part / variance) ** 2 / count for part, count in parts)
    quantile = float(stdtrit(freedom, _QUANTILE))
    if metric == "top1":  # over as many independent samples as would give this variance
        return _wilson(value, value * (1 - value) / variance, quantile)
    half = quantile * variance**0.5
    if metric == "perplexity":
        return max(value * float(np.exp(-half)), 1.0), value * float(np.exp(half))
    return max(value - half, 0.0), value + half


def margins(metric: str, point: Scatter, rivals: Sequence[Scatter]) -> Array:
    """Return by how much a point's score must differ from each rival's for that to count.

    All ran the same samples, so only those on which two points differ add to the margin. The
    chips' variance is taken as measured. With Student's factor of 12.7 for two chips, a poor
    point whose chips disagree would pass for as good as any.
    """
    mine = np.array(point.by_group)
    of_samples = [
        _sample_variance(np.subtract(rival.by_group, mine))
        if rival.samples == point.samples
        # Language models with different contexts cut a text into different windows.
        else _sample_variance(np.array(rival.by_group)) + _sample_variance(mine)
        for rival in rivals
    ]
    of_chips = [point.chip_variance + rival.chip_variance for rival in rivals]
    variance = np.add(of_samples, of_chips)
    if metric == "top1":
        # Half a disagreement more each way (Agresti and Min, 2005), as a few say little.
        variance += 1 / point.samples**2
    return np.asarray(ndtri(_QUANTILE) * np.sqrt(variance))
