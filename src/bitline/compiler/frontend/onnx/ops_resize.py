"""Resize, and Upsample before it.

Positions are worked out in float32, as ONNX Runtime does, since that decides ties.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from bitline._base.types import Array
from bitline.compiler.frontend import compose_resize
from bitline.compiler.frontend.compose import along_axis, channels_first, channels_last
from bitline.compiler.frontend.onnx.registry import Call, OnHost, reads
from bitline.compiler.frontend.onnx.values import Tensor
from bitline.compiler.graph.nodes import Node

# Dividing by a rounded scale misses an exact half, so ONNX Runtime takes all this near as one.
_TIE_WIDTH = np.float32(1e-6)


def _rounded(positions: Array, at_ties: Callable[[Array], Array]) -> Array:
    is_tie = np.abs(positions - np.floor(positions) - np.float32(0.5)) <= _TIE_WIDTH
    return np.where(is_tie, at_ties(positions), np.rint(positions))


_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": partial(_rounded, at_ties=np.floor),
    "round_prefer_ceil": partial(_rounded, at_ties=np.ceil),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    """This says how one axis is resized."""

    index: int
    length: int
    count: int  # of outputs
    scale: np.float32
    region: tuple[float, float]  # as fractions of the axis


def _axes(c: Call, mode: str) -> list[_Axis]:
    """Return the axes that ONNX Runtime resizes. It copies the others, whatever their region."""
    axes = [c.axis(axis) for axis in c.attribute("axes", range(c.rank))]
    lengths = np.array([c.x.shape[axis] for axis in axes], np.float32)
    scales = np.array(c.listed("scales", 2 if c.opset > 10 else 1, []), np.float32)
    sizes = np.array(c.listed("sizes", 3, []), np.float32)
    if len(sizes if sizes.size else scales) != len(axes):
        raise ValueError(f"it needs scales or sizes for {len(axes)} axes")
    if not sizes.size:
        sizes = np.floor(scales * lengths)
    elif (policy := c.attribute("keep_aspect_ratio_policy", "stretch")) == "stretch":
        scales = sizes / lengths
    else:
        scales = np.full_like(sizes, (min if policy == "not_larger" else max)(sizes / lengths))
        sizes = np.floor(scales * lengths + 0.5)
    if not (sizes >= 1).all():
        raise ValueError(f"it would resize shape {c.x.shape} to nothing")
    ends = c.listed("roi", 1, []) if mode == "tf_crop_and_resize" else []
    regions = zip(ends, ends[len(axes) :]) if ends else [(0.0, 1.0)] * len(axes)
    resized = [
        _Axis(axis, int(length), int(size), scale, region)
        for axis, length, size, scale, region in zip(axes, lengths, sizes, scales, regions)
    ]
    if c.attribute("antialias", 0) or all(a.count == a.length for a in resized):
        return [a for a in resized if a.count != a.length]
    return [a for a in resized if a.scale != 1]


def _positions(a: _Axis, mode: str) -> Array:
    """Return where each output lies, if input i lies at i."""
    i, last = np.arange(a.count, dtype=np.float32), a.length - 1
    centred: Array = (i + 0.5) / a.scale - 0.5
    match mode:
        case "half_pixel":
            return centred
        case "half_pixel_symmetric":
            offset = a.length / 2 * (1 - a.count / (a.scale * a.length))
            # Here ONNX Runtime sums in float64.
            return np.asarray(offset + (i.astype(float) + 0.5) / a.scale - 0.5, np.float32)
        case "pytorch_half_pixel":
            return centred if a.count > 1 else i
        case "tf_half_pixel_for_nn":
            return (i + 0.5) / a.scale
        case "asymmetric":
            return i / a.scale
        case "align_corners":
            return i * last / max(a.count - 1, 1)
        case "tf_crop_and_resize":
            start, end = np.array(a.region, np.float32)
            steps = i * (end - start) * last / max(a.count - 1, 1)
            return np.asarray(start * last + steps if a.count > 1 else i + (start + end) / 2 * last)
    raise ValueError(f"unknown coordinate_transformation_mode '{mode}'")


def _nearest(c: Call, a: _Axis, positions: Array) -> Array:
    old = "ceil" if a.scale < 1 else "floor"
    name = c.attribute("nearest_mode", "round_prefer_floor" if c.opset > 10 else old)
    if name not in _ROUNDINGS:
        raise ValueError(f"unknown nearest_mode '{name}'")
    return _ROUNDINGS[name](positions)


def _filtered(c: Call, x: Node, a: _Axis, positions: Array, method: str) -> Node:
    kernel: Callable[[Array], Array]
    if method == "cubic":
        kernel, radius = partial(compose_resize.cubic, a=c.attribute("cubic_coeff_a", -0.75)), 2
    elif method in ("linear", "bilinear"):
        kernel, radius = compose_resize.triangle, 1
    else:
        raise ValueError(f"unknown mode '{method}'")
    widen = max(1 / float(a.scale), 1.0) if c.attribute("antialias", 0) else 1.0
    exclude = bool(c.attribute("exclude_outside", 0))
    taps = compose_resize.filter_taps(positions, a.length, kernel, radius, widen, exclude)
    return compose_resize.interpolate(c.b, x, a.index, *taps)


@reads("Resize", "Upsample")
def resize(c: Call) -> Tensor:
    """Read a Resize or an Upsample, and resample one axis after another."""
    default = "half_pixel" if c.opset > 10 else "asymmetric"
    mode = c.attribute("coordinate_transformation_mode", default)
    method, source = c.attribute("mode", "nearest"), c.tensor(0)
    crops = mode == "tf_crop_and_resize"
    if "float" not in source.dtype and (method != "nearest" or crops):
        raise OnHost(f"the chip interpolates floats, and its input is {source.dtype}")
    if crops and c.attribute("antialias", 0):
        raise OnHost("it both crops and prevents aliasing")
    # Axes that shrink go first, which leaves the others less to do.
    axes = sorted(_axes(c, mode), key=lambda a: a.scale)
    y = source.node
    # Between convolutions the channels come last, and a transpose cannot sink through a repeat.
    spatial = c.rank > 2 and all(a.index > 1 for a in axes)
    if spatial:
        axes = [replace(a, index=a.index - 1) for a in axes]
        y = channels_last(c.b, y)
    positions = {a: _positions(a, mode) for a in axes}
    if method == "nearest":
        picks = {a.index: _nearest(c, a, places) for a, places in positions.items()}
        y = compose_resize.resize_nearest(c.b, y, picks)
    else:
        for a, places in positions.items():
            y = _filtered(c, y, a, places, method)
    for a, places in positions.items() if crops else ():
        if not (inside := (places >= 0) & (places <= a.length - 1)).all():
            fill = c.b.constant(c.attribute("extrapolation_value", 0.0))
            y = c.b.apply("select", along_axis(c.b, inside, a.index, c.rank), y, fill)
    return replace(source, node=channels_first(c.b, y) if spatial else y)
