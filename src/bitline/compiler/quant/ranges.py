"""From the values that a tensor took to the grid that will hold it."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import QuantParams
from bitline.compiler.quant.affine import bits
from bitline.compiler.quant.statistics import TensorStats

Method = Literal["min-max", "percentile", "least-error"]
Range = tuple[float, float]

_CLIPPED_SHARE = 1e-5  # at each end, for "percentile"
_CLIPPING_WEIGHT = 2  # clipped values are neighbours that err the same way, so their errors add up
_FRACTIONS = 2.0 ** -np.linspace(0, 4, 49)  # of each end, which "least-error" tries
_HEADROOM = {"int16": 2, "int32": 16}  # at least: steps are then rounded up to a power of two
_SMALLEST = 1e-30  # a range whose step and its inverse are still float32


def _min_max(seen: TensorStats) -> Range:
    return seen.low, seen.high


def _percentile(seen: TensorStats) -> Range:
    values, counts = seen.histogram()
    shares = np.cumsum(counts) / counts.sum()
    first, last = np.searchsorted(shares, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
    low = min(values[first], 0) if first else seen.low
    high = max(values[last], 0) if last < len(values) - 1 else seen.high
    return (float(low), float(high)) if low < high else _min_max(seen)


def _least_error(seen: TensorStats) -> Range:
    """Return the range with the least sum of squared errors, from rounding and from clipping."""
    values, counts = seen.histogram()
    # New data goes further than calibration did, so one value beyond each end is counted too.
    ends = [2 * seen.low - seen.lows[1].min(), 2 * seen.high - seen.highs[1].max()]
    values, counts = np.append(values, ends), np.append(counts * _CLIPPING_WEIGHT, [1, 1])
    lows, highs = (float(end) * _FRACTIONS for end in ends)

    def clipping(excess: Array) -> Array:
        return np.asarray((np.maximum(excess, 0) ** 2 * counts).sum(1))

    below, above = clipping(lows[:, None] - values), clipping(values - highs[:, None])
    rounding = seen.nonzero * ((highs - lows[:, None]) / 255) ** 2 / 12
    i, j = np.unravel_index(np.argmin(rounding + below[:, None] + above), rounding.shape)
    return float(lows[i]), float(highs[j])


METHODS: dict[str, Callable[[TensorStats], Range]] = {
    "min-max": _min_max,
    "percentile": _percentile,
    "least-error": _least_error,
}


def grid_for(low: float, high: float, dtype: str) -> QuantParams:
    """Return the grid for a range.

    Bytes span it exactly. Wider types have bits to spare for values beyond it, and steps that are
    powers of two, on which whole numbers stay whole.
    """
    if high - low < _SMALLEST:
        low, high = -1.0, 1.0
    if dtype == "int8":
        scale = float(np.float32((high - low) / 255))
        return QuantParams((scale,), (min(round(-low / scale), 255) - 128,))
    step = max(-low, high) * _HEADROOM[dtype] / (np.iinfo(dtype).max + 2)
    return QuantParams((2.0 ** bits(step),), (0,), dtype)
