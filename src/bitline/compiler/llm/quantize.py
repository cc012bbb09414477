"""One matrix as whole numbers, for inputs that get a scale of their own for each token.

The inputs' channels are smoothed first. They may then be rotated, which spreads each over many, so
that neither the inputs nor the weights have outliers. That is the idea of QuIP (Chee et al.).
"""

import zlib
from dataclasses import dataclass

import numpy as np
from scipy.linalg import hadamard
from scipy.special import softmax

from bitline._base.types import Array
from bitline.compiler.llm.forms import Form
from bitline.compiler.llm.weights import Dense
from bitline.compiler.quant.rounding import Rounder, most_steps
from bitline.compiler.quant.smoothing import TINY, token_shares

LOW_BYTE_STEPS = 254  # in one step of the high byte
# The values to try, and the sizes of the trials, are tuned guesses.
_STRENGTHS = (0.0, 0.25, 0.4, 0.5, 0.6, 0.75, 0.9)
_RANGES = np.geomspace(0.9, 4.0, 13, dtype=np.float32)  # of a row's levels, in `_spreads`
_TRIAL_TOKENS, _TRIAL_ROWS, _RANGE_ROWS = 256, 256, 24
_KEPT_TOKENS = 256
_ROWS_AT_ONCE = 4096
_MOST_MIXED = 128  # channels in one rotation; each doubling is another pass of the vector unit
_CLIPPED_ONE_IN = 128  # of a row's weights, on noisy cells
_DAMPING, _DOUBT = 0.005, 0.6  # of the mean variance, and for each input for a token


@dataclass(frozen=True)
class QuantizedMatrix:
    """A matrix in whole numbers, with the smoothing of its inputs.

    outputs = (bytes of (inputs * gains + shifts)) @ weights.T * token's scale * scales + bias
    """

    weights: Array
    scales: Array
    bias: Array
    gains: Array
    shifts: Array
    strength: float  # of the smoothing
    seen: Array  # the bytes of a few tokens' inputs
    common: Array | None  # a row of floats, whose product with the smoothed inputs all outputs gain

    def applied(self, x: Array, form: Form) -> Array:
        """Return what an ideal chip gives for inputs [..., inputs], but for float32's rounding."""
        rows = x.reshape(-1, x.shape[-1]) * self.gains + self.shifts
        common = 0 if self.common is None else rows @ self.common[:, None]
        rows = rotated(rows) if form.rotates else rows
        rows = rows if form.passes > 1 else np.multiply(*to_steps(rows))
        y = rows @ self.weights.T.astype(np.float32) * self.scales + self.bias + common
        return np.asarray(y.reshape(*x.shape[:-1], -1))


def to_steps(x: Array, limit: int = 127) -> tuple[Array, Array]:
    """Quantize each row symmetrically. Returns whole numbers as floats, and each row's scale."""
    scales = np.maximum(np.abs(x).max(axis=-1, keepdims=True), TINY) / np.float32(limit)
    return np.rint(x / scales), scales


def mixed_channels(inputs: int) -> int:
    """Return how many channels a rotation mixes: the largest power of 2 that divides them."""
    return min(inputs & -inputs, _MOST_MIXED)


def rotated(x: Array) -> Array:
    """Return rows after a Hadamard transform of channels that lie far apart.

    Its factors are 1 and -1, so it multiplies the square of a row's length by `mixed_channels`.
    """
    count = mixed_channels(x.shape[1])
    apart = x.reshape(len(x), count, -1).swapaxes(1, 2).reshape(-1, count)
    return np.asarray((apart @ hadamard(count, np.float32)).reshape(x.shape))


def _sizes(rows: Array) -> Array:
    sizes = np.sqrt(np.einsum("nk,nk->k", rows, rows) / len(rows))
    return np.asarray(np.maximum(sizes, max(sizes.mean() / 100, TINY)))


def _tried_smoothing(w: Array, x: Array, limit: int) -> tuple[float, Array]:
    """Return the strength that leaves the least error, and its gain for each centred input."""
    inputs, columns = _sizes(x), _sizes(w)
    w, x = w[:: -(-len(w) // _TRIAL_ROWS)], x[:: -(-len(x) // _TRIAL_TOKENS)]
    wanted = x @ w.T
    tries = {s: columns ** (1 - s) / inputs**s if s else np.ones_like(inputs) for s in _STRENGTHS}

    def error(strength: float) -> float:
        gains = tries[strength]
        rounded = np.multiply(*to_steps(x * gains)) @ np.multiply(*to_steps(w / gains, limit)).T
        return float(np.square(rounded - wanted).sum())

    best = min(tries, key=error)
    return best, tries[best] / np.median(tries[best])


def even_gains(w: Array, x: Array) -> Array:
    """Return the gains that leave the least error if all weights, and all inputs, err alike.

    Their signs are random, so that no pattern in the channels lines up with the rotation's.
    """
    gains = np.sqrt(_sizes(w) / _sizes(x))
    signs = np.random.default_rng(zlib.crc32(repr(w.shape).encode())).choice([-1, 1], len(gains))
    return np.asarray(signs * gains / np.median(gains), np.float32)


def rounder_for(x: Array) -> Rounder:
    """Return what rounds weights for centred inputs [tokens, inputs]."""
    covariance = (x.T @ x).astype(np.float64) / len(x)
    power = max(float(np.trace(covariance)), TINY)
    # Few tokens show likenesses that are only chance, and the damping grows to hide them.
    damping = _DAMPING + _DOUBT * x.shape[1] / len(x)
    covariance[np.diag_indices(x.shape[1])] += damping * power / x.shape[1]
    return Rounder(covariance[None, None])


def _spreads(w: Array) -> tuple[Array, Array]:
    """Return each row's spread, from fourth powers so that it follows its tails, and its peak."""
    peaks = np.maximum(np.abs(w).max(axis=1), TINY)
    squares = np.square(w / peaks[:, None])
    return peaks * (np.einsum("nk,nk->n", squares, squares) / w.shape[1]) ** 0.25 + TINY, peaks


def _best_range(w: Array, rounder: Rounder, limit: int) -> float:
    """Return the range that leaves the least error of clipping and rounding, on a few rows."""
    w = w[:: -(-len(w) // _RANGE_ROWS)]
    spreads, peaks = _spreads(w)
    ranges = np.minimum(np.outer(_RANGES, spreads), peaks)
    tries = np.tile(w, (len(_RANGES), 1)) / ranges.reshape(-1, 1) * np.float32(limit)
    errors = rounder.in_steps(tries, limit)[1].reshape(ranges.shape)
    return float(_RANGES[np.argmin((errors * np.square(ranges / spreads)).sum(axis=1))])


def _fitted(w: Array, x: Array, missed: Array | None, limit: int) -> tuple[Array, Array]:
    """Return whole weights and their scales, rounded so that their errors cancel on inputs `x`.

    They also make up for what those inputs have `missed` of the float model's, as far as they can.
    """
    rounder = rounder_for(x)
    if missed is not None:
        shared = (x.T @ missed / len(x)).astype(np.float64)
        w = w + w @ rounder.solve(shared[None, None])[0, 0].T.astype(np.float32)
    spreads, peaks = _spreads(w)
    scales = np.minimum(_best_range(w, rounder, limit) * spreads, peaks) / limit
    spans = (np.s_[n : n + _ROWS_AT_ONCE] for n in range(0, len(w), _ROWS_AT_ONCE))
    whole = [rounder.in_steps(w[span] / scales[span, None], limit)[0] for span in spans]
    return np.concatenate(whole), scales.astype(np.float32)


def _nearest(w: Array, clips: bool) -> tuple[Array, Array]:
    """Return the nearest bytes and their scales. Clipping a few lifts the rest above any noise."""
    wholes, scales, clipped = [], [], w.shape[1] // _CLIPPED_ONE_IN if clips else 0
    for part in (w[n : n + _ROWS_AT_ONCE] for n in range(0, len(w), _ROWS_AT_ONCE)):
        if clipped:
            bounds = np.partition(np.abs(part), -1 - clipped)[:, -1 - clipped, None]
            part = np.where(bounds > 0, part.clip(-bounds, bounds), part)
        steps, its_scales = to_steps(part)
        wholes.append(steps.astype(np.int8))
        scales.append(its_scales.ravel())
    return np.concatenate(wholes), np.concatenate(scales)


def common_row(dense: Dense, mean: Array) -> Array:
    """Return the row that a head's likely tokens have in common, given its mean input.

    Taken out, it leaves smaller weights, and so smaller errors, for the tokens that matter.
    """
    return np.asarray(softmax(dense(mean)) @ dense.weights, np.float32)


def quantize_matrix(
    dense: Dense, x: Array, form: Form, clips: bool = False, in_floats: Array | None = None
) -> QuantizedMatrix:
    """Smooth and quantize a matrix. `x` [tokens, inputs] is what it meets in calibration.

    If earlier matrices have erred, `in_floats` is what the float model has in its place.
    """
    limit, shares, w = most_steps(form.bits), token_shares(x), dense.weights
    mean = wanted_mean = (x * shares).sum(axis=0) / shares.sum()
    x, missed = (x - mean) * shares, None
    if in_floats is not None:
        wanted_mean = (in_floats * shares).sum(axis=0) / shares.sum()
        missed = (in_floats - wanted_mean) * shares - x
    common = common_row(dense, wanted_mean) if form.has_common else None
    w = w if common is None else w - common
    strength, gains = (0.5, even_gains(w, x)) if form.rotates else _tried_smoothing(w, x, limit)

    def as_met(inputs: Array) -> Array:
        return rotated(inputs * gains) if form.rotates else np.asarray(inputs * gains)

    x = as_met(x)
    w = rotated(w / (gains * mixed_channels(len(gains)))) if form.rotates else w / gains
    if form.bits < 8:
        whole, scales = _fitted(w, x, None if missed is None else as_met(missed), limit)
    else:
        whole, scales = _nearest(w, clips and form.rotates)
    seen = to_steps(x[:: -(-len(x) // _KEPT_TOKENS)])[0].astype(np.int8)
    bias = dense.bias + dense.weights @ wanted_mean
    common = None if common is None else common / gains
    return QuantizedMatrix(whole, scales, bias, gains, -mean * gains, strength, seen, common)


def key_smoothing(queries: Array, keys: Array, pairs: int) -> Array:
    """Return [groups, 2, heads of a group + 1, head]: gains and shifts for queries and then a key.

    The keys lose their mean, which moves all of a query's scores alike, and part of their size,
    which the queries gain. Both are [samples, groups, heads of a group, head]. The first `pairs` of
    a head turn with the position, so their mean counts as size, and each pair has one gain.
    """
    mean = keys.mean(axis=(0, 2))
    powers = [np.square(x).mean(axis=(0, 2)) for x in (queries, keys)]
    powers[1][:, 2 * pairs :] = keys[..., 2 * pairs :].var(axis=(0, 2))
    for power in powers:
        power[:, : 2 * pairs] = np.tile(power[:, :pairs] + power[:, pairs : 2 * pairs], 2) / 2
        power += power.mean(axis=1, keepdims=True) / 16 + TINY
        power /= power.mean(axis=1, keepdims=True)
    gains, group = (powers[0] / powers[1]) ** 0.25, queries.shape[2]
    factors = np.stack([*[1 / gains] * group, gains], axis=1)
    shifts = np.stack([*[np.zeros_like(mean)] * group, -mean * gains], axis=1)
    return np.stack([factors, shifts], axis=1).astype(np.float32)
