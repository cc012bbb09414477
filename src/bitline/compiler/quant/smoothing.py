"""Evening out a product's inputs, before each token gets a scale of its own.

A few channels are far larger than the rest, and would set every token's scale. So each channel
loses its mean, which joins the bias, and part of its size, which joins the weights. It is the idea
of SmoothQuant (Xiao et al.).
"""

import numpy as np

from bitline._base.types import Array

TINY = 1e-20  # in place of a largest magnitude of 0


def token_shares(x: Array) -> Array:
    """Return how much each of the inputs [tokens, channels] counts, as [tokens, 1].

    A few tokens, such as a text's first, are huge. With their own scales, they count as others.
    """
    sizes = np.maximum(np.linalg.norm(x, axis=1, keepdims=True), TINY)
    return np.asarray(np.minimum(np.median(sizes) / sizes, 1))


def centred(x: Array) -> tuple[Array, Array]:
    """Return the mean of inputs [tokens, channels], and the rest."""
    shares = token_shares(x)
    mean = (x * shares).sum(axis=0) / shares.sum()
    return mean, (x - mean) * shares


def balancing_gains(w: Array, x: Array) -> Array:
    """Return a gain for each channel that leaves its centred inputs and its weights equally far
    out.

    Sizes are taken from fourth powers: a largest value is chance, and a deviation misses the peaks.
    """
    sizes = (np.mean(np.square(np.square(z, dtype=np.float64)), axis=0) ** 0.25 for z in (x, w))
    inputs, columns = (np.maximum(size, max(size.mean() / 100, TINY)) for size in sizes)
    gains = np.sqrt(columns / inputs)
    return np.asarray(gains / np.median(gains), np.float32)
