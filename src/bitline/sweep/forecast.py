"""Which of some candidates are likely to add most to a Pareto front.

A Gaussian process predicts each cost from the points that have run. A candidate's promise is
its expected hypervolume improvement: the volume of costs that it would beat, and no point yet does.
All costs here are logarithms, and less is better.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.optimize import minimize
from scipy.special import ndtr
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import ConstantKernel, DotProduct, Matern, WhiteKernel

from bitline._base.types import Array

_TUNING_POINTS = 80  # at most, since tuning a kernel takes the cube of their number
_TUNING_STEPS = 6
_USUAL_LENGTH = 1.25  # over which a cost bends, where a key's whole range is 1
_PRIOR_SIGMA = 0.75  # of the logarithm of each of a kernel's parameters
_CAUTION = 1.5  # widens a forecast, since a mapper's choices make costs jump
_DRAWS = 30_000  # of costs, by which a volume is estimated
_MAX_PROBES = 1_000  # of those draws that no point beats
_REACH = 0.1  # of the box of costs beyond the worst point, as a share of its width
_LEAST_DEVIATION = 1e-6

Misfit = Callable[[Array], tuple[float, Array]]  # gives its value and its gradient


@dataclass(frozen=True)
class Forecast:
    mean: Array  # [candidates, costs]
    deviation: Array

    def chance_below(self, column: int, bounds: Array | float) -> Array:
        """Return the chance [candidates, bounds] that one cost is within each bound."""
        return np.asarray(ndtr((bounds - self.mean[:, [column]]) / self.deviation[:, [column]]))


def _likeliest(misfit: Misfit, usual: Array, bounds: Array) -> tuple[Array, float]:
    """Tune a kernel's logarithmic parameters, with a pull towards their usual values.

    Without that, a dozen points could persuade it that a key has no effect, and the search
    would never try that key again.
    """

    def pulled(parameters: Array) -> tuple[float, Array]:
        value, gradient = misfit(parameters)
        away = (parameters - usual) / _PRIOR_SIGMA
        return value + away @ away / 2, gradient + away / _PRIOR_SIGMA

    found = minimize(pulled, usual, jac=True, bounds=bounds, options={"maxiter": _TUNING_STEPS})
    return found.x, found.fun


def _predict(known: Array, costs: Array, candidates: Array) -> tuple[Array, Array]:
    # Most costs are near a power of each key, which is a plane here. Matern's term bends it.
    plane = ConstantKernel(1) * DotProduct(1, "fixed")
    bends = ConstantKernel(0.5) * Matern(np.full(known.shape[1], _USUAL_LENGTH), nu=1.5)
    kernel = plane + bends + WhiteKernel(1e-3)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)  # of a parameter near its bound
        tuned = GaussianProcessRegressor(kernel, optimizer=_likeliest, normalize_y=True)
        tuned.fit(known[-_TUNING_POINTS:], costs[-_TUNING_POINTS:])
    process = GaussianProcessRegressor(tuned.kernel_, optimizer=None, normalize_y=True)
    mean, deviation = process.fit(known, costs).predict(candidates, return_std=True)
    return mean, _CAUTION * deviation


def forecast(known: Array, costs: Array, candidates: Array) -> Forecast:
    """Predict the candidates' costs. Points are given as coordinates [points, axes]."""
    mean = np.tile(costs[0], (len(candidates), 1))
    deviation = np.full(mean.shape, _LEAST_DEVIATION)
    for column in np.flatnonzero(np.ptp(costs, axis=0)):
        mean[:, column], deviation[:, column] = _predict(known, costs[:, column], candidates)
    return Forecast(mean, np.maximum(deviation, _LEAST_DEVIATION))


def _unbeaten(costs: Array) -> Array:
    beaten = [((costs <= row).all(axis=1) & (costs < row).any(axis=1)).any() for row in costs]
    return np.asarray(costs[~np.array(beaten, bool)])


def _probes(costs: Array, is_allowed: Array, hoped: Array, random: np.random.Generator) -> Array:
    """Draw costs that no allowed point beats, from the best that is hoped for to the worst.

    Nobody has said which trade-offs matter. So half the draws span the front and half all points,
    and along each axis half are even in the cost and half in its logarithm.
    """
    front = _unbeaten(costs[is_allowed])
    low = np.minimum(costs.min(axis=0), hoped)
    worst = (front if len(front) else costs).max(axis=0)
    high = np.where(random.random((_DRAWS, 1)) < 0.5, worst, costs.max(axis=0))
    width = np.maximum(high - low, 0.01)  # so that a cost which never varies has a volume too
    share = random.uniform(0, 1 + _REACH, high.shape)
    is_even_in_cost = random.random(high.shape) < 0.5
    probes = low + np.where(is_even_in_cost, np.log1p(share * np.expm1(width)), share * width)
    for point in front:
        probes = probes[(probes < point).any(axis=1)]
    return np.asarray(probes[:_MAX_PROBES])


def chances_to_beat(
    predicted: Forecast, costs: Array, is_allowed: Array, random: np.random.Generator
) -> Array:
    """Return the chance [candidates, probes] that each beats each of some unbeaten costs."""
    hoped = (predicted.mean - predicted.deviation).min(axis=0)[: costs.shape[1]]
    probes = _probes(costs, is_allowed, hoped, random)
    chances = np.ones((len(predicted.mean), len(probes)))
    for column, bounds in enumerate(probes.T):
        chances *= predicted.chance_below(column, bounds)
    return chances
