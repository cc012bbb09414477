"""Which points of a sweep beat which.

Latency and energy count the chip's work and not the host's. So they compare only between points
that leave the same operators to the host, and a point that leaves more is the worse in both.

Accuracy is measured on some samples and some chips, so it counts only beyond a margin. Small
losses within that margin could add up along a chain of points. So only a point that is itself on
the front can keep another off it.
"""

from collections.abc import Iterable, Mapping, Sequence
from math import log

import numpy as np

from bitline._base.types import Array
from bitline.metrics.measures import measure_of
from bitline.sweep.accuracy import margins
from bitline.sweep.results import OK, PointResult

OF_THE_CHIP_ALONE = "latency_us", "energy_uj"
_EXACT = *OF_THE_CHIP_ALONE, "area_mm2"
OF_LANGUAGE_MODELS = "first_token_ms", "tokens_per_s", "energy_per_token_uj"


def measured(results: Iterable[PointResult]) -> list[str]:
    """Return the kinds of accuracy for which these results have figures, the main one first."""
    keys = dict.fromkeys(key for result in results for key in result.figures)
    return [key for key in keys if measure_of(key)]


def of_language_models(results: Mapping[int, PointResult]) -> list[str]:
    """Return the figures of a language model's speed, if all points that ran have them."""
    good = [result.figures for result in results.values() if result.status == OK]
    return [key for key in OF_LANGUAGE_MODELS if good and all(key in x for x in good)]


def objectives(results: Mapping[int, PointResult]) -> list[str]:
    """Return the objectives for which these results have figures."""
    exact = [key for key in _EXACT if any(key in result.figures for result in results.values())]
    return exact + measured(results.values())


def _sign(objective: str) -> int:
    """Return the sign that makes less better."""
    if objective == "tokens_per_s":
        return -1
    measure = measure_of(objective)
    return measure.sign if measure else 1


def _host_work(result: PointResult) -> tuple[float, int]:
    return result.figures.get("host_macs", 0), len(result.on_host)


def _error(result: PointResult, metric: str) -> float:
    """Return a figure of accuracy on the scale of its scatter, and so that less is better."""
    value = result.figures.get(metric, 1)
    return log(value) if metric == "perplexity" else _sign(metric) * value


def _leads(point: PointResult, rivals: Sequence[PointResult], metric: str) -> Array:
    """Return for each rival 1 if the point is surely more accurate, -1 if surely less, or 0."""
    gains = np.array([_error(rival, metric) for rival in rivals]) - _error(point, metric)
    if all(metric in result.scatter for result in (point, *rivals)):
        scatters = [rival.scatter[metric] for rival in rivals]
        gains[abs(gains) <= margins(metric, point.scatter[metric], scatters)] = 0
    return np.asarray(np.sign(gains))


def _is_beaten(point: PointResult, rivals: Sequence[PointResult], is_cheaper: Array) -> bool:
    """Tell whether any rival beats a point. None of them costs more, and some cost less."""
    metrics = measured([point])
    leads = np.reshape([_leads(point, rivals, x) for x in metrics], (len(metrics), len(rivals)))
    return bool(((leads <= 0).all(axis=0) & (is_cheaper | (leads < 0).any(axis=0))).any())


def pareto_front(results: Mapping[int, PointResult]) -> set[int]:
    """Return the numbers of the points that no point of the front beats.

    Points are judged from the cheapest on. Whatever beats one has come before it, so there is
    just one such front, and the first point is on it.
    """

    # A launch of a larger batch takes longer and costs more, and yet each token may be cheaper.
    keys = [*_EXACT, *of_language_models(results)]

    def costs(number: int) -> list[float]:
        return [_sign(key) * results[number].figures[key] for key in keys]

    def place(number: int) -> tuple[object, ...]:
        result = results[number]
        errors = [_error(result, metric) for metric in measured([result])]
        return len(result.on_host), costs(number), errors

    front: list[int] = []
    front_costs = np.empty((0, len(keys)))
    front_hosts: list[frozenset[str]] = []
    is_whole = np.array([key not in OF_THE_CHIP_ALONE for key in keys])
    for number in sorted((n for n in results if results[n].status == OK), key=place):
        on_host = frozenset(results[number].on_host)
        is_leaner = np.array([other < on_host for other in front_hosts], bool)
        is_alike = np.array([other == on_host for other in front_hosts], bool)
        no_dearer = front_costs <= costs(number)
        is_rival = is_alike & no_dearer.all(axis=1) | is_leaner & no_dearer[:, is_whole].all(axis=1)
        is_cheaper = is_leaner | (front_costs < costs(number)).any(axis=1)
        rivals = [results[front[n]] for n in np.flatnonzero(is_rival)]
        if not _is_beaten(results[number], rivals, is_cheaper[is_rival]):
            front.append(number)
            front_costs = np.vstack([front_costs, costs(number)])
            front_hosts.append(on_host)
    return set(front)


def ranked(results: Mapping[int, PointResult], numbers: set[int], key: str) -> list[int]:
    """Return those points from the best in one objective to the worst."""

    def cost(number: int) -> tuple[float, ...]:
        result = results[number]
        host_work = _host_work(result) if key in OF_THE_CHIP_ALONE else ()
        return *host_work, _sign(key) * result.figures[key], number

    return sorted(numbers, key=cost)


def leaning_on_the_host(results: Mapping[int, PointResult]) -> set[int]:
    """Return the points that leave more work to the host than some other does."""
    work = {n: _host_work(result) for n, result in results.items() if result.status == OK}
    least = min(work.values(), default=(0, 0))
    return {number for number in work if work[number] > least}
