"""SoftmaxCustom: along the last axis, or the one that the attribute `axis` names."""

from math import prod
from typing import Any

import numpy as np

from bitline._base.arguments import whole
from bitline._base.types import Array
from bitline.kernel._build.builder import Kernel
from bitline.kernel._library import rows
from bitline.kernel._library.common import known_attrs, need, padded

TUNABLE = rows.TUNABLE
_NAME = "SoftmaxCustom"


def _axis(attrs: dict[str, Any], rank: int) -> int:
    names = "axis", "axes", "dim"
    known_attrs(_NAME, attrs, names)
    axis = next((attrs[name] for name in names if name in attrs), -1)
    axis = axis[0] if isinstance(axis, list) and len(axis) == 1 else axis
    return whole(f"{_NAME}'s axis", axis, -rank, rank - 1) % rank


def _sizes(inputs: Any, outputs: Any, attrs: dict[str, Any]) -> tuple[int, int, int]:
    """Check the operands, and return the elements before the axis, along it and after it."""
    (x,) = padded(_NAME, "input", inputs, 1, 1)
    (y,) = padded(_NAME, "output", outputs, 1, 1)
    need(x.shape == y.shape, f"{_NAME}'s output needs the shape of its input, {list(x.shape)}")
    rows.check_results(_NAME, y)
    shape = x.shape or (1,)
    axis = _axis(attrs, len(shape))
    return prod(shape[:axis]), shape[axis], prod(shape[axis + 1 :])


def tiling(context: Any) -> dict[str, Any]:
    before, cols, after = _sizes(context.inputs, context.outputs, context.attrs)
    return rows.tiling(context, before * after, cols)


def kernel(k: Kernel, *operands: Any) -> None:
    sizes = _sizes(operands[:-1], operands[-1:], k.attrs)
    order = (0, 2, 1) if sizes[2] > 1 else (2, 0, 1)
    for band in rows.bands(k, *(x.reshape(sizes).transpose(*order) for x in operands)):
        top, total = band.column("max"), band.column("sum")
        for part in band.parts:
            work = band.load(part)
            k.reduce("max", top, work, accumulate=part.start > 0)
        for part in band.parts:
            work = work if band.fits else band.load(part)
            k.vector("sub", work, work, top)
            k.vector("exp", work, work)
            band.add(total, work, part)
        for part in band.parts:
            if not band.fits:
                work = band.load(part)
                k.vector("sub", work, work, top)
                k.vector("exp", work, work)
            band.store(part, "div", work, total)


def reference(x: Array, **attrs: Any) -> Array:
    wide = np.atleast_1d(x).astype(np.float64)
    axis = _axis(attrs, wide.ndim)
    powers = np.exp(wide - wide.max(axis, keepdims=True))
    return np.asarray(powers / powers.sum(axis, keepdims=True))
