"""Rounding one layer's weights to a few levels, so that its outputs change least.

The error of an output is e'He, where e is the error of its weights and H the covariance of the
inputs. Weights are rounded in turn, each making up for those before it, as in `feedback`. Here that
covers the whole layer, and is done for many scales at once, of which each output keeps its best.

Weights are [groups, blocks, inputs, outputs]. Only those of one block make up for each other.
"""

from functools import cached_property

import numpy as np

from bitline._base.types import Array

# These were chosen by trials on ResNet-18 and MobileNetV2.
_CLIPS = np.geomspace(1, 0.2, 16, dtype=np.float32)  # of an output's largest weight
# The scales to try, over the one that suits plain rounding: to clip little, or for least error.
_COARSE_SCALES, _FINE_SCALES = (1.0, 1.5), (0.85, 1.4)
_LEAST_SCALES, _MOST_SCALES = 6, 96
_WORK, _WEIGHT_WORK = 4e9, 512  # multiplications: for a layer, and for rounding one weight
_PANEL = 32  # weights rounded between two matrix products
_HELD_ELEMENTS = 1 << 24
# A dead output's scale is raised to this share of the largest, so that its bias fits 32 bits.
_LEAST_SCALE = 2.0**-12


def most_steps(bits: int) -> int:
    """Return the largest magnitude of a weight. Both signs have it, as pairs of cells need."""
    return (1 << bits - 1) - 1


def _unclipped_scales(weights: Array, limit: int) -> Array:
    largest = np.abs(weights).max(axis=(1, 2), keepdims=True)
    return np.asarray(np.maximum(largest, max(largest.max() * _LEAST_SCALE, 1e-30)) / limit)


def plain_scales(weights: Array, powers: Array, limit: int) -> tuple[Array, Array]:
    """Return each output's best scale for rounding to the nearest level, and its squared error.

    `powers` [groups, blocks, inputs] says how much each input counts.
    """
    tries = _unclipped_scales(weights, limit) * _CLIPS[:, None, None, None, None]
    errors = []
    for scales in tries:
        steps = weights / scales
        steps -= np.rint(steps).clip(-limit, limit)
        error = (powers[:, :, None] @ np.square(steps, out=steps)).sum(axis=1, keepdims=True)
        errors.append(error * np.square(scales, dtype=np.float64))
    best = np.argmin(errors, axis=0)
    return np.take_along_axis(tries, best[None], axis=0)[0], np.min(errors, axis=0)


def _with_feedback(wanted: Array, feedback: Array, costs: Array, limit: int) -> tuple[Array, Array]:
    """Return whole numbers near `wanted`, and each output's error, in steps squared.

    At [..., j, i], `feedback` has how much of weight i's error the later weight j takes on. What is
    then left of a weight's error has the price `costs`.
    """
    whole, errors = np.empty(wanted.shape, np.int8), np.empty_like(wanted)
    total = np.zeros((len(wanted), 1, 1, wanted.shape[-1]))
    for start in range(0, wanted.shape[2], _PANEL):
        panel = slice(start, start + _PANEL)
        aims = wanted[:, :, panel] + feedback[:, :, panel, :start] @ errors[:, :, :start]
        for j in range(start, start + aims.shape[2]):
            aim = aims[:, :, j - start]
            aim += (feedback[:, :, j : j + 1, start:j] @ errors[:, :, start:j])[:, :, 0]
            whole[:, :, j] = rounded = np.rint(aim).clip(-limit, limit)
            errors[:, :, j] = wanted[:, :, j] - rounded
        left = np.square(aims - whole[:, :, panel])
        total += (costs[:, :, None, panel] @ left).sum(axis=1, keepdims=True)
    return whole, total


def _best_of_scales(
    wanted: Array, tries: Array, feedback: Array, costs: Array, limit: int
) -> tuple[Array, Array]:
    """Round with each scale of `tries` [groups, 1, tries, outputs], and keep each output's best."""
    side_by_side = (wanted[:, :, :, None] / tries[:, :, None]).reshape(*wanted.shape[:3], -1)
    whole, errors = _with_feedback(side_by_side, feedback, costs, limit)
    errors = errors.reshape(tries.shape) * np.square(tries, dtype=np.float64)
    best = errors.argmin(axis=2, keepdims=True)
    whole = whole.reshape(*wanted.shape[:3], *tries.shape[2:])
    steps = np.take_along_axis(whole, best[:, :, None], axis=3)[:, :, :, 0]
    return steps, np.take_along_axis(tries, best, axis=2)


class Rounder:
    """Rounds weights for inputs of one covariance [groups, blocks, inputs, inputs]."""

    def __init__(self, covariance: Array) -> None:
        powers = np.einsum("gbii->gbi", covariance)
        self._powers = powers.astype(np.float32)
        # The strongest inputs go first, while most weights are left to make up for them.
        self._order = np.argsort(-powers, axis=2, kind="stable")[..., None]
        reordered = np.empty_like(covariance)
        for at in np.ndindex(covariance.shape[:2]):
            backwards = self._order[at][::-1, 0]
            reordered[at] = covariance[at].take(backwards, axis=0).take(backwards, axis=1)
        # Factoring the reversed covariance avoids inverting it.
        self._factor = np.linalg.cholesky(reordered)

    @property
    def noise_left(self) -> float:
        """Return the share of plain rounding's error that feedback leaves."""
        left = np.square(np.einsum("gbii->gbi", self._factor)).sum()
        return float(left / self._powers.sum(dtype=np.float64))

    def solve(self, right: Array) -> Array:
        """Return the inverse of the covariance, times `right`."""
        from scipy.linalg import cho_solve  # which takes long to import

        backwards = self._order[:, :, ::-1]
        reordered = np.take_along_axis(right, backwards, axis=2)
        solved = np.empty_like(right)
        for at in np.ndindex(right.shape[:2]):
            upper = self._factor[at].T, False
            solved[at][backwards[at][:, 0]] = cho_solve(upper, reordered[at], check_finite=False)
        return solved

    @cached_property
    def _feedback_and_costs(self) -> tuple[Array, Array]:
        upper = self._factor[:, :, ::-1, ::-1]
        roots = np.einsum("gbii->gbi", upper)
        feedback = np.ascontiguousarray((upper / roots[:, :, None]).swapaxes(2, 3), np.float32)
        return feedback, np.square(roots).astype(np.float32)

    def in_steps(self, wanted: Array, limit: int) -> tuple[Array, Array]:
        """Round one block's weights [outputs, inputs], which are counted in steps already.

        Returns whole numbers, and each output's squared error.
        """
        order = self._order[0, 0, :, 0]
        in_order = np.ascontiguousarray(wanted.T)[order][None, None]
        whole, errors = _with_feedback(in_order, *self._feedback_and_costs, limit)
        return np.ascontiguousarray(whole[0, 0, np.argsort(order)].T), errors.ravel()

    def round(self, weights: Array, bits: int, clips_little: bool = True) -> tuple[Array, Array]:
        """Return whole numbers, and each output's scale [groups, 1, 1, outputs]."""
        limit, depth = most_steps(bits), weights.shape[2]
        feedback, costs = self._feedback_and_costs
        if bits == 8:
            tries = _unclipped_scales(weights, limit)
        else:
            count = int(_WORK / weights.size / (depth + _WEIGHT_WORK))
            ends = _COARSE_SCALES if clips_little else _FINE_SCALES
            factors = np.geomspace(*ends, np.clip(count, _LEAST_SCALES, _MOST_SCALES))
            plain, _ = plain_scales(weights, self._powers, limit)
            tries = plain * factors.astype(np.float32)[:, None]
        wanted = np.take_along_axis(weights, self._order, axis=2)
        at_once = max(_HELD_ELEMENTS // (wanted[..., 0].size * tries.shape[2]), 1)
        spans = (np.s_[..., n : n + at_once] for n in range(0, weights.shape[3], at_once))
        parts = [_best_of_scales(wanted[x], tries[x], feedback, costs, limit) for x in spans]
        in_order, scales = (np.concatenate(pieces, axis=3) for pieces in zip(*parts))
        steps = np.empty_like(in_order)
        np.put_along_axis(steps, self._order, in_order, axis=2)
        return steps, scales
