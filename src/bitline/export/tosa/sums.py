"""Products and reductions."""

from collections.abc import Sequence
from functools import reduce
from math import prod

import numpy as np

from bitline._base.types import Shape
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.export.tosa import moves
from bitline.export.tosa.integers import reach, width_for
from bitline.export.tosa.mlir import (
    NANS,
    TYPES,
    Function,
    Span,
    Unsupported,
    Value,
    constant,
    fits,
    integers,
    limits,
)

_COMBINE = {"sum": "add", "max": "maximum", "min": "minimum"}


def _factors(f: Function, a: Value, b: Value) -> tuple[Value, Value, str]:
    """Return both factors in a type that TOSA multiplies, and the type of their sums."""
    if a.is_float or b.is_float:
        return f.cast(a, "float32"), f.cast(b, "float32"), "float32"
    if not (fits(a.span, "int8") and fits(b.span, "int8")):
        raise Unsupported("is a matrix product of integers wider than int8")
    return f.cast(a, "int8"), f.cast(b, "int8"), "int32"


def _sum_span(most: int) -> Span:
    return (-most, most) if most < 2**31 else limits("int32")


def _padded(f: Function, x: Value, axis: int, window: Window, fill: float) -> Value:
    """Cut and pad an axis to just what the windows read, as TOSA's strides must come out even."""
    length = (window.outputs(x.shape[axis]) - 1) * window.stride + window.reach
    return moves.stretch(f, x, axis, -window.before, length, fill)


def _convolve(
    f: Function, name: str, x: Value, w: Value, windows: Sequence[Window], channels: int
) -> Value:
    dtype = "float32" if x.is_float else "int32"
    zero = constant([0], x.dtype)
    sizes = ((n - window.reach) // window.stride + 1 for n, window in zip(x.shape[1:], windows))
    return f.op(
        name,
        [x, w, constant(np.zeros(channels), dtype), zero, zero],
        (x.shape[0], *sizes, channels),
        integers("pad", [0, 0] * len(windows)),
        integers("stride", [window.stride for window in windows]),
        integers("dilation", [window.dilation for window in windows]),
        f"acc_type = {TYPES[dtype]}",
        dtype=dtype,
    )


def contract(f: Function, op: Contract, x: Value, w: Value, shape: Shape) -> Value:
    """Write a convolution or a dense layer as TOSA operators, and return its sums."""
    if len(op.windows) > 3:
        raise Unsupported(f"is a convolution over {len(op.windows)} axes, and TOSA allows 3")
    x, w, _ = _factors(f, x, w)
    groups, outputs, inputs = *w.shape[:2], w.shape[-1]
    lead = len(x.shape) - len(op.windows) - 1
    missing = max(2 - len(op.windows), 0)
    windows = (Window(),) * missing + op.windows
    taps = [window.size for window in windows]
    x = f.reshape(x, (prod(x.shape[:lead]), *(1,) * missing, *x.shape[lead:]))
    for axis, window in enumerate(windows, 1):
        x = _padded(f, x, axis, window, op.fill)
    if inputs == 1 and groups > 1 and len(windows) == 2:
        kernel = moves.transpose(f, f.reshape(w, (groups, outputs, *taps)), (2, 3, 0, 1))
        y = _convolve(f, "depthwise_conv2d", x, kernel, windows, groups * outputs)
    else:  # TOSA has no groups
        kernels = f.reshape(w, (groups * outputs, *taps, inputs))
        last = len(windows) + 1
        parts = []
        for group in range(groups):
            group_input = moves.stretch(f, x, last, group * inputs, inputs)
            kernel = moves.stretch(f, kernels, 0, group * outputs, outputs)
            parts.append(
                _convolve(f, f"conv{len(windows)}d", group_input, kernel, windows, outputs)
            )
        y = moves.concat(f, parts, last)
    weight = reach(w) * prod(w.shape[2:])
    if w.data is not None and not w.is_float:
        weight = int(np.abs(w.data.reshape(groups * outputs, -1).astype(np.int16)).sum(1).max())
    return f.reshape(y, shape).within(_sum_span(weight * reach(x)))


def product(f: Function, a: Value, b: Value, shape: Shape) -> Value:
    a, b, dtype = _factors(f, a, b)
    lead = shape[:-2]
    zero = constant([0], a.dtype)
    a, b = (
        f.reshape(moves.broadcast(f, x, (*lead, *x.shape[-2:])), (prod(lead), *x.shape[-2:]))
        for x in (a, b)
    )
    span = _sum_span(reach(a) * reach(b) * a.shape[-1])
    y = f.op("matmul", [a, b, zero, zero], (prod(lead), *shape[-2:]), dtype=dtype, span=span)
    return f.reshape(y, shape)


def _along(f: Function, fn: str, x: Value, axis: int, window: Window, fill: float) -> Value:
    """Reduce the windows along one axis."""
    count = window.outputs(x.shape[axis])
    if window.size > 1 and window.dilation == 1 and (count == 1 or window.stride == window.size):
        runs = moves.in_runs(f, _padded(f, x, axis, window, fill), axis, window.size)
        attributes = ["axis = 2 : i32"]
        if fn != "sum":
            attributes.append(NANS)
        y = f.op(f"reduce_{fn}", [runs], moves.with_length(runs.shape, 2, 1), *attributes)
        return f.reshape(y, moves.with_length(x.shape, axis, count))
    starts = (tap * window.dilation - window.before for tap in range(window.size))
    taps = [moves.stepped(f, x, axis, start, window.stride, count, fill) for start in starts]
    return reduce(lambda a, b: f.elementwise(_COMBINE[fn], a, b), taps)


def pool(f: Function, op: Reduce, x: Value, wraps: bool) -> Value:
    """Reduce windows, an axis at a time. With `wraps`, only the low 32 bits of a sum are wanted."""
    fill, span = op.fill, x.span
    if not x.is_float:
        if any(max(window.before, window.after) > 0 for window in op.windows):
            span = min(span[0], int(fill)), max(span[1], int(fill))
        count = prod(window.size for window in op.windows) if op.fn == "sum" else 1
        span = span[0] * count, span[1] * count
        x = f.cast(x, width_for(x.span) if wraps else width_for(span, x.span))
        fill = int(np.clip(fill, *limits(x.dtype)))
    for axis, window in enumerate(op.windows):
        if window != Window():
            x = _along(f, op.fn, x, axis, window, fill)
            if op.fn == "sum":  # padding on a later axis stands for a whole window of this one
                fill *= window.size
    return x.within(span if fits(span, x.dtype) else limits(x.dtype))
