"""Between the source model's own types and the integers of the graph, as the host converts."""

from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Port, QuantParams
from bitline.export.tosa.formulas import as_floats, held_as, stored
from bitline.export.tosa.integers import binary, clip, wrapped
from bitline.export.tosa.mlir import TYPES, Function, Value, constant, limits
from bitline.export.tosa.moves import take

_SLACK_ULPS = 4  # between a half step times the scale, and the float at which rounding tips


def port_type(port: Port) -> str:
    """Return a port's type in TOSA. One that it lacks, like float64, gives way to the layer's."""
    if port.dtype in TYPES:
        return port.dtype
    return "float32" if port.node.grid else port.node.dtype


def _thresholds(grid: QuantParams) -> Array:
    """Return the least float that quantizes to each integer, with an infinity at each end."""
    low, high = limits(grid.dtype)
    steps = np.arange(low + 1, high + 1)[:, None]
    halves = ((steps - grid.zero[0] - 0.5) * grid.scale[0]).astype(np.float32)
    ulps = np.arange(-_SLACK_ULPS, _SLACK_ULPS + 1, dtype=np.int32)
    near = (halves.view(np.int32) + ulps).view(np.float32)
    least = np.where(grid.quantize(near) >= steps, near, np.inf).min(1)
    return np.concatenate([[-np.inf], least, [np.inf]])


def _quantized(f: Function, x: Value, grid: QuantParams) -> Value:
    """Quantize floats exactly as the host does.

    The host divides by the scale, and TOSA can only multiply. That is one level off next to a tie,
    so the result is checked against the floats at which the host's result changes.
    """
    low, high = limits(grid.dtype)
    zero = grid.zero[0]
    near = f.cast(f.elementwise("mul", x, 1 / grid.scale[0]), "int32")
    near = clip(f, near, low - zero, high - zero)
    if high - low >= 2**16:
        return binary(f, "add", near, zero)
    index = binary(f, "add", near, zero - low)
    edges = _thresholds(grid)
    below, above = (take(f, constant(side, "float32"), index) for side in (edges[:-1], edges[1:]))
    index = binary(f, "add", index, f.elementwise("greater_equal", x, above))
    index = binary(f, "sub", index, f.elementwise("greater", below, x))
    return clip(f, binary(f, "add", index, low), low, high)


def _dequantized(f: Function, x: Value, grid: QuantParams) -> Value:
    low, high = limits(grid.dtype)
    (scale,) = grid.scale
    if float(np.float32(scale)) != scale and high - low < 2**16:  # the host multiplies in float64
        reals = constant(grid.dequantize(np.arange(low, high + 1)), "float32")
        return take(f, reals, f.cast(binary(f, "sub", x, low), "int32"))
    centred = binary(f, "sub", x, grid.zero[0])
    return f.elementwise("mul", as_floats(f, centred), scale)


def _converted(
    f: Function, x: Value, source: QuantParams | None, target: QuantParams | None
) -> Value:
    if source and target and source.scale == target.scale:
        return clip(f, binary(f, "add", x, target.zero[0] - source.zero[0]), *limits(target.dtype))
    x = _dequantized(f, x, source) if source else x
    return _quantized(f, as_floats(f, x), target) if target else x


def entering(f: Function, port: Port, x: Value) -> Value:
    """Return what an input's layer holds, given the function's argument."""
    if x.dtype == "uint8":
        x = wrapped(f, replace(x, dtype="int8", span=limits("int8")), "uint8")
    return stored(f, _converted(f, x, port.grid, port.node.grid), port.node.dtype)


def leaving(f: Function, x: Value, dtype: str) -> Value:
    """Cast a result to exactly the type `dtype`."""
    x = held_as(f, x, dtype)
    return replace(f.cast(x, "int8"), dtype=dtype) if dtype == "uint8" else f.cast(x, dtype)


def result(f: Function, port: Port, x: Value) -> Value:
    return leaving(f, _converted(f, x, port.node.grid, port.grid), port_type(port))
