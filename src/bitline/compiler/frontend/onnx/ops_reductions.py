"""Reductions over whole axes, and the normalisations that are built on them."""

from collections.abc import Sequence
from math import prod

import numpy as np

from bitline.compiler.frontend import compose
from bitline.compiler.frontend.onnx.registry import Call, OnHost, reads
from bitline.compiler.graph.build import Builder, neutral
from bitline.compiler.graph.expr import Expr, call
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.reduce import Reduction
from bitline.compiler.graph.window import Window

_FINITE = float(np.finfo(np.float32).max)


def p_norm(b: Builder, x: Node, p: float, windows: Sequence[Window]) -> Node:
    def raised(v: Expr) -> Expr:
        return v * v if p == 2 else call("abs", v) if p == 1 else call("pow", call("abs", v), p)

    total = b.pool("sum", b.map(raised, x), windows)
    if p == 1:
        return total
    return b.map(lambda v: call("sqrt", v) if p == 2 else call("pow", v, 1 / p), total)


def _whole(x: Node, axes: Sequence[int]) -> list[Window]:
    return [Window(size if axis in axes else 1) for axis, size in enumerate(x.shape)]


def _product(b: Builder, x: Node, axes: Sequence[int]) -> Node:
    """Multiply along axes by halves, since no unit multiplies along an axis."""
    for axis in axes:
        while (length := x.shape[axis]) > 1:
            half = compose.resized(x.shape, axis, -(-length // 2))
            starts = compose.resized((0,) * len(half), axis, half[axis])
            x = b.apply("mul", b.slice(x, [0] * len(half), half), b.slice(x, starts, half, fill=1))
    return x


def _reduced(b: Builder, kind: str, x: Node, axes: Sequence[int]) -> Node:
    """Compose one of ONNX's reductions from sums, maxima and elementwise functions."""
    plain: dict[str, Reduction] = {"Sum": "sum", "Max": "max", "Min": "min"}
    if kind in plain:
        if not x.size:
            shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
            return b.constant(np.full(shape, neutral(plain[kind], x.dtype), x.dtype))
        return b.reduce(plain[kind], x, axes) if axes else x
    if not x.size:
        raise OnHost("its input has no elements")
    if kind == "Prod":
        return _product(b, x, axes)
    if kind == "SumSquare":
        return b.reduce("sum", b.map(lambda v: v * v, x), axes)
    if kind == "L1":
        return p_norm(b, x, 1, _whole(x, axes))
    if x.dtype != "float32":
        raise OnHost(f"the chip computes it in floats, and its input is {x.dtype}")
    if kind == "L2":
        return p_norm(b, x, 2, _whole(x, axes))
    if kind == "Mean":
        return b.mean(x, axes)
    if kind == "LogSum":
        return b.apply("log", b.reduce("sum", x, axes))
    top = b.clamp(b.reduce("max", x, axes), -_FINITE, _FINITE)
    total = b.reduce("sum", b.map(lambda v, m: call("exp", v - m), x, top), axes)
    return b.map(lambda v, m: call("log", v) + m, total, top)


_REDUCTIONS = ("Sum", "Max", "Min", "Mean", "Prod", "SumSquare", "L1", "L2", "LogSum", "LogSumExp")


@reads(*(f"Reduce{kind}" for kind in _REDUCTIONS))
def reduction(c: Call) -> Node:
    axes = sorted({c.axis(axis) for axis in c.listed("axes", 1, [])})
    if not axes and not c.attribute("noop_with_empty_axes", 0):
        axes = list(range(c.rank))
    y = _reduced(c.b, c.kind.removeprefix("Reduce"), c.x, axes)
    return y if c.attribute("keepdims", 1) else compose.drop_axes(c.b, y, axes)


@reads("ArgMax", "ArgMin")
def arg_extreme(c: Call) -> Node:
    axis, last = c.axis(c.attribute("axis", 0)), bool(c.attribute("select_last_index", 0))
    y = c.b.cast(compose.arg_extreme(c.b, c.x, axis, c.kind == "ArgMax", last), "int64")
    return y if c.attribute("keepdims", 1) else compose.drop_axes(c.b, y, [axis])


@reads("CumSum")
def cumulative_sum(c: Call) -> Node:
    flags = (bool(c.attribute(name, 0)) for name in ("exclusive", "reverse"))
    return compose.cumulative_sum(c.b, c.x, c.axis(c.ints(1)[0]), *flags)


@reads("Softmax", "LogSoftmax", "Hardmax", floats=True)
def softmax(c: Call) -> Node:
    x, axis = c.x, c.axis(c.attribute("axis", -1 if c.opset >= 13 else 1))
    if c.opset < 13 and prod(x.shape[axis + 1 :]) > 1:  # all axes from this one on count as one
        x = c.b.reshape(x, (*x.shape[:axis], prod(x.shape[axis:])))
    if c.kind != "Hardmax":
        return c.b.reshape(c.b.softmax(x, axis, c.kind == "LogSoftmax"), c.x.shape)
    first = compose.drop_axes(c.b, compose.arg_extreme(c.b, x, axis), [axis])
    y = compose.one_hot(c.b, first, x.shape[axis], axis, c.b.constant(0.0), c.b.constant(1.0))
    return c.b.reshape(y, c.x.shape)


def _affine(b: Builder, x: Node, scale: Node, shift: Node | None) -> Node:
    return b.apply("mad", x, scale, shift) if shift else b.apply("mul", x, scale)


def _by_channel(c: Call, index: int) -> Node:
    x = c.input(index)
    return c.b.reshape(x, x.shape + (1,) * (c.rank - 1 - len(x.shape)))


@reads("BatchNormalization", floats=True)
def batch_norm(c: Call) -> Node:
    if c.attribute("training_mode", 0) or c.outputs > 1:
        raise OnHost("it is in training mode: export the model in evaluation mode")
    scale, shift, mean, variance = (_by_channel(c, index) for index in range(1, 5))
    epsilon = c.attribute("epsilon", 1e-5)
    gain = c.b.map(lambda s, v: s / call("sqrt", v + epsilon), scale, variance)
    return _affine(c.b, c.x, gain, c.b.map(lambda t, m, g: t - m * g, shift, mean, gain))


@reads("InstanceNormalization", floats=True)
def instance_norm(c: Call) -> Node:
    y = c.b.normalize(c.x, range(2, c.rank), c.attribute("epsilon", 1e-5))
    return _affine(c.b, y, _by_channel(c, 1), _by_channel(c, 2))


@reads("GroupNormalization", floats=True)
def group_norm(c: Call) -> Node:
    batch, channels, *rest = c.x.shape
    groups = c.attribute("num_groups")
    last = compose.channels_last(c.b, c.x)
    grouped = c.b.reshape(last, (batch, prod(rest), groups, channels // groups))
    y = c.b.normalize(grouped, (1, 3), c.attribute("epsilon", 1e-5))
    # Up to opset 20, the scale and the shift have a value for each group and not for each channel.
    scale, shift = (
        compose.repeat(c.b, x, (channels // x.size, *x.shape[1:]))
        for x in (_by_channel(c, 1), _by_channel(c, 2))
    )
    return _affine(c.b, compose.channels_first(c.b, c.b.reshape(y, last.shape)), scale, shift)


@reads("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", floats=True)
def layer_norm(c: Call) -> list[Node]:
    axes, epsilon = range(c.axis(c.attribute("axis", -1)), c.rank), c.attribute("epsilon", 1e-5)
    centre = c.kind == "LayerNormalization"
    y = _affine(c.b, c.b.normalize(c.x, axes, epsilon, centre), c.input(1), c.optional(2))
    if c.outputs == 1:
        return [y]
    mean = c.b.mean(c.x, axes) if centre else c.b.constant(0.0)
    variance = c.b.mean(c.b.map(lambda v, m: (v - m) * (v - m), c.x, mean), axes)
    inverse = c.b.map(lambda v: 1.0 / call("sqrt", v + epsilon), variance)
    return [y, mean, inverse] if centre else [y, inverse]


@reads("LpNormalization", floats=True)
def unit_norm(c: Call) -> Node:
    norm = p_norm(c.b, c.x, c.attribute("p", 2), _whole(c.x, [c.axis(c.attribute("axis", -1))]))
    return c.b.map(lambda v, n: v / call("select", call("eq", n, 0.0), 1.0, n), c.x, norm)
