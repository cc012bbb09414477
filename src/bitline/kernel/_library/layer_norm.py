"""LayerNormCustom: (x - mean) / sqrt(variance + epsilon) * gamma + beta, over the last axes."""

from itertools import accumulate
from math import prod
from operator import mul
from typing import Any

import numpy as np

from bitline._base.arguments import whole
from bitline._base.types import Array
from bitline.kernel._build.builder import Kernel
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._library import rows
from bitline.kernel._library.common import known_attrs, need, padded

TUNABLE = rows.TUNABLE
_NAME = "LayerNormCustom"
_EPSILON = 1e-5


def _epsilon(attrs: dict[str, Any]) -> float:
    value = attrs.get("epsilon", attrs.get("eps", _EPSILON))
    need(isinstance(value, int | float) and value >= 0, f"{_NAME}'s epsilon cannot be {value!r}")
    return float(value)


def _cols(x: Any, scales: list[Any], attrs: dict[str, Any]) -> int:
    """Return how many elements are normalised together: from `axis` on, or as many as gamma's."""
    known_attrs(_NAME, attrs, ("epsilon", "eps", "axis", "begin_norm_axis", "begin_params_axis"))
    shape = x.shape or (1,)
    sizes = [scale.size for scale in scales if scale is not None]
    axis = attrs.get("axis", attrs.get("begin_norm_axis"))
    cols = sizes[0] if sizes else shape[-1]
    if axis is not None:
        cols = prod(shape[whole(f"{_NAME}'s axis", axis, -len(shape), len(shape) - 1) :])
    suits = cols in accumulate(shape[::-1], mul) and set(sizes) <= {cols}
    need(suits, f"{_NAME}'s gamma and beta need the shape of the last axes of {list(shape)}")
    return int(cols)


def _checked(inputs: Any, outputs: Any, attrs: dict[str, Any]) -> tuple[list[Any], int]:
    """Check the operands. Return x, gamma, beta, y, mean and variance, and the length of a row."""
    x, *scales = padded(_NAME, "input", inputs, 1, 3)
    y, *moments = padded(_NAME, "output", outputs, 1, 3)
    rows.check_results(_NAME, y, *moments)
    cols = _cols(x, scales, attrs)
    _epsilon(attrs)  # which refuses a bad one
    need(x.shape == y.shape, f"{_NAME}'s output needs the shape of its input, {list(x.shape)}")
    suit = all(moment is None or moment.size == x.size // cols for moment in moments)
    need(suit, f"{_NAME}'s mean and variance need an element for each of {x.size // cols} rows")
    return [x, *scales, y, *moments], cols


def tiling(context: Any) -> dict[str, Any]:
    (x, gamma, beta, *_), cols = _checked(context.inputs, context.outputs, context.attrs)
    kept_bytes = sum(4 + scale.item_bytes for scale in (gamma, beta) if scale)
    return rows.tiling(context, x.size // cols, cols, kept_bytes)


def _scale(
    k: Kernel, name: str, scale: Tensor | None, part: slice, default: float
) -> Tensor | float:
    """Load a part of gamma or beta as float32, or return `default` if it is left out."""
    if scale is None:
        return default
    source = scale.reshape(-1)[part]
    tile = k.alloc(f"{name} tile", "shared", source.shape, source.dtype)
    wide = k.alloc(name, "shared", source.shape, "float32")
    k.copy(tile, source)
    k.vector("cast", wide, tile)
    return wide


def _send(band: rows.RowBand, name: str, moment: Tensor, out: Tensor | None) -> None:
    """Store a band's mean or variance, if the operator has an output for it."""
    if out is not None:
        tile = band.k.alloc(f"{name} tile", "shared", moment.shape, out.dtype, buffering=rows.SLOTS)
        band.k.vector("cast", tile, moment)
        band.k.copy(out.reshape(-1, 1)[band.rows], tile)


def kernel(k: Kernel, *operands: Any) -> None:
    """Normalise this core's share of the rows, a band of them at a time."""
    first = next(
        i for i, x in enumerate(operands) if isinstance(x, Tensor) and not x._buffer.read_only
    )
    (x, gamma, beta, y, means, variances), cols = _checked(
        operands[:first], operands[first:], k.attrs
    )
    scales: list[Tensor | float] = []
    for band in rows.bands(k, x.reshape(1, -1, cols), y.reshape(1, -1, cols)):
        mean, spread = band.column("mean"), band.column("variance")
        for part in band.parts:
            work = band.load(part)
            band.add(mean, work, part)
        k.vector("div", mean, mean, cols)
        for part in band.parts:
            work = work if band.fits else band.load(part)
            squares = k.alloc("squares", "shared", work.shape, "float32")
            k.vector("sub", work, work, mean)
            k.vector("mul", squares, work, work)
            band.add(spread, squares, part)
        k.vector("div", spread, spread, cols)
        _send(band, "mean", mean, means)
        _send(band, "variance", spread, variances)
        k.vector("add", spread, spread, _epsilon(k.attrs))
        k.vector("sqrt", spread, spread)
        for part in band.parts:
            if not band.fits:
                work = band.load(part)
                k.vector("sub", work, work, mean)
            if not (band.fits and scales):
                scales = [_scale(k, "gamma", gamma, part, 1.0), _scale(k, "beta", beta, part, 0.0)]
            k.vector("div", work, work, spread)
            band.store(part, "mad", work, *scales)


def reference(
    x: Array, gamma: Array | None = None, beta: Array | None = None, **attrs: Any
) -> tuple[Array, Array, Array]:
    wide = x.astype(np.float64).reshape(-1, _cols(x, [gamma, beta], attrs))
    mean = wide.mean(1, keepdims=True)
    variance = wide.var(1, keepdims=True)
    y = (wide - mean) / np.sqrt(variance + _epsilon(attrs))
    y = y * (1 if gamma is None else gamma.ravel()) + (0 if beta is None else beta.ravel())
    return y.reshape(x.shape), mean, variance
