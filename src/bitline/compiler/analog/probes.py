"""The vectors with which a chip trims its columns at load. They are stored in the program.

So they must not give away the calibration data. They are random numbers. Where many samples have
many vectors each, as for a convolution, they have the data's mean and covariance. Elsewhere a
vector may be a whole sample. They then have one size for all elements, and their mean carries
more noise than any one sample could add to it.
"""

import hashlib

import numpy as np

from bitline._base.types import Array
from bitline.compiler.quant.privacy import ENOUGH_TO_HIDE_AMONG, distinct

PROBES = 64
# The noise on each element of a mean, over the farthest that one sample moves the whole of it. At
# 2, a sample's correlation with the mean grows by half of what chance gives an unrelated vector.
_BLUR = 2.0
_DEVIATION_PER_DISTANCE = float(np.sqrt(np.pi / 2))  # of a normal distribution, from its mean
_MANY_PLACES = 16  # vectors in each sample, so that their mean is like none of them
_MANY_VECTORS = 8 * PROBES  # different ones, so that none can be solved for from the probes
_LARGEST_QUANTILE = 0.95
_MOST_CORRELATION = 0.95
_MEASURED_VECTORS = 256
_CENTRING_ROUNDS = 8


def _blurred(patterns: Array, random: np.random.Generator) -> Array:
    """Return the mean of patterns [samples, ...] about 0, under noise that hides each of them.

    The result shrinks towards 0 as far as it is noise, so a pattern that the samples do not share
    leaves nothing.
    """
    count, mean = len(patterns), patterns.mean(axis=0)
    offsets = (patterns - mean).reshape(count, -1)
    blur = _BLUR * np.linalg.norm(offsets, axis=1).max() / count
    sampling_variance = np.square(offsets).mean() / (count - 1)
    shared_variance = np.square(mean).mean() - sampling_variance
    if shared_variance <= 0:
        return np.zeros(mean.shape)
    trust = shared_variance / (shared_variance + sampling_variance + blur**2)
    return np.asarray(trust * (mean + blur * random.standard_normal(mean.shape)))


def _hidden_mean(sample_means: Array, random: np.random.Generator) -> Array:
    """Return a mean input that shows no sample, given [samples, groups, taps..., channels]."""
    level = sample_means.mean(dtype=np.float64)
    # The taps of a channel move together from sample to sample, so they can share their noise.
    taps = tuple(range(2, sample_means.ndim - 1))
    by_channel = sample_means.mean(axis=taps, keepdims=True)
    parts = by_channel - level, sample_means - by_channel
    return np.asarray(level + sum(_blurred(part, random) for part in parts))


def _correlation(first: Array, second: Array) -> float:
    """Return one correlation for all the elements of two arrays of deviations."""
    power = np.sqrt(np.square(first).sum() * np.square(second).sum())
    return float(np.clip((first * second).sum() / max(power, 1e-9), 0, _MOST_CORRELATION))


def _noise_like(deviations: Array, random: np.random.Generator) -> Array:
    """Return noise [probes, groups, taps..., channels] as large and as smooth as the deviations.

    A column's gain is fitted to the probes, so it is best for inputs that vary as they do.
    """
    noise = random.standard_normal((PROBES, *deviations.shape[1:]))
    # Channels have no order, so any two are as alike as a channel and the next.
    alike = _correlation(deviations[..., 1:], deviations[..., :-1])
    common = random.standard_normal((*noise.shape[:-1], 1))
    noise = np.sqrt(1 - alike) * noise + np.sqrt(alike) * common
    for axis in range(2, noise.ndim - 1):
        real, taps = np.moveaxis(deviations, axis, 0), np.moveaxis(noise, axis, 0)
        alike = _correlation(real[1:], real[:-1])
        for tap in range(1, len(taps)):
            taps[tap] = alike * taps[tap - 1] + np.sqrt(1 - alike**2) * taps[tap]
    # Unlike the mean square, the mean distance is not ruled by a few outliers.
    return np.asarray(noise * _DEVIATION_PER_DISTANCE * np.abs(deviations).mean())


def _noise_with_covariance(deviations: Array, random: np.random.Generator) -> Array:
    """Return normal noise [probes, ...] with the covariance of deviations [vectors, ...].

    The largest are cut down first, since one that stood out would show in the covariance.
    """
    count = len(deviations)
    sizes = np.linalg.norm(deviations.reshape(count, -1), axis=1).clip(1e-9)
    weights = np.minimum(np.quantile(sizes, _LARGEST_QUANTILE) / sizes, 1) / np.sqrt(count)
    # BLAS would order these sums by its threads, and compiling must give the same file each time.
    return np.asarray(
        np.einsum("pv,v...->p...", weights * random.standard_normal((PROBES, count)), deviations)
    )


def _whole_numbers(probes: Array, mean: Array, low: int, high: int) -> Array:
    """Return the probes clipped and rounded, and still with that mean, where the trim is exact."""
    for _ in range(_CENTRING_ROUNDS):
        probes = (probes + mean - probes.mean(axis=0)).clip(low, high)
    # Each rounding makes up for those before it.
    return np.asarray(np.diff(np.rint(probes.cumsum(axis=0)), axis=0, prepend=0).clip(low, high))


def make_probes(vectors: Array, sample_means: Array, places: int) -> Array:
    """Return probes for a layer that meets `vectors`, as [probes, groups, taps..., channels].

    `sample_means` has the mean of each calibration sample's vectors, of which it has `places`.
    """
    # Noise from a known seed could be subtracted. The data's digest keeps compiling repeatable.
    digest = hashlib.sha256(vectors.tobytes()).digest()
    random = np.random.default_rng(int.from_bytes(digest))
    low, high = int(vectors.min()), int(vectors.max())
    mean = np.full(vectors.shape[1:], sample_means.mean(dtype=np.float64))
    has_covariance = False
    if len(different := distinct(sample_means)) >= ENOUGH_TO_HIDE_AMONG:
        has_covariance = places >= _MANY_PLACES and len(distinct(vectors)) >= _MANY_VECTORS
        mean = different.mean(axis=0) if has_covariance else _hidden_mean(different, random)
    if has_covariance:
        noise = _noise_with_covariance(vectors - mean, random)
    else:
        mean = mean.clip(low, high)
        noise = _noise_like(vectors[:_MEASURED_VECTORS] - mean.astype(np.float32), random)
    return _whole_numbers(mean + noise, mean, low, high).astype(vectors.dtype)
