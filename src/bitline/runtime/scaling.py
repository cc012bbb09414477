"""The host's quantizing and dequantizing, each in one pass over the data."""

import numpy as np

from bitline._base.types import Array
from bitline.sim.native import entry, widest_vectors


@entry
def _quantize(reals: Array, scale: float, zero: int, low: int, high: int, out: Array) -> None:
    widest_vectors()
    far = np.float32(2**62)
    for i in range(len(reals)):
        steps = np.rint(reals[i] / np.float32(scale))
        steps = min(max(steps, -far), far) if steps == steps else np.float32(0)
        out[i] = min(max(np.int64(steps) + zero, low), high)


@entry
def _dequantize(steps: Array, scale: float, zero: int, out: Array) -> None:
    for i in range(len(steps)):
        out[i] = (np.float64(steps[i]) - zero) * scale


def _read_only(values: Array) -> Array:
    """Return a flat, read-only view.

    Numba would compile a kernel again for arrays that may be written.
    """
    flat = values.ravel().view()
    flat.flags.writeable = False
    return flat


def quantized(values: Array, dtype: str, scale: float, zero: int) -> Array:
    """Return the values as flat integers of `dtype`. NaN counts as 0."""
    with np.errstate(over="ignore"):
        reals = _read_only(np.asarray(values, np.float32))
    limits, out = np.iinfo(dtype), np.empty(reals.size, dtype)
    _quantize(reals, float(scale), zero, limits.min, limits.max, out)
    return out


def dequantized(steps: Array, scale: float, zero: int) -> Array:
    out = np.empty(steps.shape, np.float32)
    _dequantize(_read_only(steps), float(scale), zero, out.ravel())
    return out
