"""Which points of a sweep beat which.

Latency and energy count the chip's work and not the host's. So they compare only between points
that leave the same operators to the host, and a point that leaves more is the worse in both.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from bitline._base.types import Array
from bitline.sweep.results import OK, PointResult

# Each with the sign that makes less better.
OBJECTIVES = {"latency_us": 1, "energy_uj": 1, "area_mm2": 1, "top1": -1, "mse": 1, "perplexity": 1}
OF_THE_CHIP_ALONE = "latency_us", "energy_uj"


def objectives(results: Mapping[int, PointResult]) -> list[str]:
    """Return the objectives for which these results have figures."""
    return [key for key in OBJECTIVES if any(key in result.figures for result in results.values())]


def _costs(result: PointResult) -> Array:
    return np.array([sign * result.figures.get(key, 0) for key, sign in OBJECTIVES.items()])


def _host_work(result: PointResult) -> tuple[float, int]:
    return result.figures.get("host_macs", 0), len(result.on_host)


def _unbeaten(costs: Mapping[int, Array]) -> list[int]:
    """Return the points than which no other is as good in every cost, and better in one."""
    numbers = list(costs)
    table = np.array(list(costs.values()))
    kept: list[int] = []
    for place in np.lexsort(table.T).tolist():  # in this order, none beats an earlier one
        others, point = table[kept], table[place]
        if not ((others <= point).all(axis=1) & (others < point).any(axis=1)).any():
            kept.append(place)
    return [numbers[place] for place in kept]


def pareto_front(results: Mapping[int, PointResult]) -> set[int]:
    """Return the numbers of the points that no other beats."""
    groups = defaultdict[frozenset[str], dict[int, Array]](dict)
    for number, result in results.items():
        if result.status == OK:
            groups[frozenset(result.on_host)][number] = _costs(result)
    is_whole = np.array([key not in OF_THE_CHIP_ALONE for key in OBJECTIVES])
    front: set[int] = set()
    for on_host, costs in groups.items():
        leaner = (group for operators, group in groups.items() if operators < on_host)
        rivals = np.array([cost[is_whole] for group in leaner for cost in group.values()])
        for number in _unbeaten(costs):
            if not (len(rivals) and (rivals <= costs[number][is_whole]).all(axis=1).any()):
                front.add(number)
    return front


def ranked(results: Mapping[int, PointResult], numbers: set[int], key: str) -> list[int]:
    """Return those points from the best in one objective to the worst."""

    def cost(number: int) -> tuple[float, ...]:
        result = results[number]
        host_work = _host_work(result) if key in OF_THE_CHIP_ALONE else ()
        return *host_work, OBJECTIVES[key] * result.figures[key], number

    return sorted(numbers, key=cost)


def leaning_on_the_host(results: Mapping[int, PointResult]) -> set[int]:
    """Return the points that leave more work to the host than some other does."""
    work = {n: _host_work(result) for n, result in results.items() if result.status == OK}
    least = min(work.values(), default=(0, 0))
    return {number for number in work if work[number] > least}
