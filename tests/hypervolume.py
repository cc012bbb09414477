"""The hypervolume of a Pareto front, computed exactly and with none of the search's code."""

import numpy as np

COSTS = "latency_us", "energy_uj", "area_mm2"
REFERENCE = 1.1  # in each objective, where the best point has 0 and the worst 1


def unbeaten(points):
    points = np.unique(points, axis=0)
    return points[(points[:, None] >= points).all(axis=2).sum(axis=1) == 1]


def hypervolume(points):
    """Return the volume between points and the reference, as a sum of slices of the last axis."""
    points = points[np.argsort(points[:, -1])]
    heights = np.diff(points[:, -1], append=REFERENCE)
    if points.shape[1] == 2:
        return heights @ (REFERENCE - np.minimum.accumulate(points[:, 0]))
    return sum(x * hypervolume(points[: n + 1, :-1]) for n, x in enumerate(heights) if x)


def share_of_front(found, grid, is_logarithmic, beyond_the_front):
    """Return the hypervolume of the figures that were found, over that of the whole grid's.

    The worst point, by which each objective is scaled, is that of the front or of the grid.
    """

    def objectives(results):
        results = list(results)
        costs = np.array([[x[key] for key in COSTS] for x in results])
        errors = [[-x["top1"]] if "top1" in x else [] for x in results]
        return np.hstack([np.log(costs) if is_logarithmic else costs, errors])

    whole = objectives(grid)
    spanned = unbeaten(whole) if beyond_the_front else whole
    low, width = spanned.min(axis=0), np.maximum(np.ptp(spanned, axis=0), 1e-12)

    def volume(points):
        scaled = (unbeaten(points) - low) / width
        return hypervolume(scaled[(scaled < REFERENCE).all(axis=1)])

    return volume(objectives(found)) / volume(whole)
