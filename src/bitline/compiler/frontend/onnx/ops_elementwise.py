"""Operators that work on each element alone."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from math import inf
from typing import Any

import numpy as np

from bitline.compiler.frontend import compose_activations as act
from bitline.compiler.frontend.onnx.model import type_name
from bitline.compiler.frontend.onnx.registry import Call, Made, OnHost, reads
from bitline.compiler.frontend.onnx.values import NATIVE, Tensor, carrier, constant
from bitline.compiler.graph.expr import Expr, call
from bitline.compiler.graph.nodes import Node

_LARGEST = float(np.finfo(np.float32).max)
_SAME_NAME = "Abs Neg Sign Floor Ceil Round Sqrt Exp Log Tanh Sigmoid Erf Sin Cos Atan"
_SAME_NAME += " Add Sub Mul Div And Or Xor"

FORMULAS: dict[str, Callable[..., Expr]] = {
    **{kind: partial(call, kind.lower()) for kind in _SAME_NAME.split()},
    **{f"Bitwise{kind}": partial(call, kind.lower()) for kind in ("And", "Or", "Xor")},
    "BitwiseNot": lambda x: call("xor", x, -1),
    "Not": lambda x: call("eq", x, 0),
    "Equal": partial(call, "eq"),
    "Less": partial(call, "lt"),
    "LessOrEqual": partial(call, "le"),
    "Greater": lambda a, b: call("lt", b, a),
    "GreaterOrEqual": lambda a, b: call("le", b, a),
    "Where": partial(call, "select"),
    "IsNaN": lambda x: call("eq", call("eq", x, x), 0),
    "Reciprocal": lambda x: 1.0 / x,
    "Tan": act.tan,
    "Asin": act.asin,
    "Acos": act.acos,
    "Sinh": act.sinh,
    "Cosh": act.cosh,
    "Asinh": act.asinh,
    "Acosh": act.acosh,
    "Atanh": act.atanh,
    "Log1p": act.log1p,
    "Expm1": act.expm1,
    "Softplus": act.softplus,
    "Softsign": act.softsign,
    "Mish": act.mish,
    "HardSwish": act.hard_swish,
    "PRelu": act.leaky_relu,
}


def _shrink(x: Expr, lambd: float, bias: float) -> Expr:
    above = call("select", call("lt", lambd, x), x - bias, 0.0)
    return call("select", call("lt", x, -lambd), x + bias, above)


# Functions of one value that have attributes, and the defaults of those.
TUNED: dict[str, tuple[Callable[..., Expr], Mapping[str, Any]]] = {
    "LeakyRelu": (lambda x, alpha: act.leaky_relu(x, alpha), {"alpha": 0.01}),
    "Elu": (act.elu, {"alpha": 1.0}),
    "Selu": (
        lambda x, alpha, gamma: act.elu(x, alpha) * gamma,
        {"alpha": 1.6732632423543772, "gamma": 1.0507009873554805},
    ),
    "Celu": (
        lambda x, alpha: act.where_negative(x, act.expm1(call("min", x, 0.0) / alpha) * alpha, x),
        {"alpha": 1.0},
    ),
    "HardSigmoid": (act.hard_sigmoid, {"alpha": 0.2, "beta": 0.5}),
    "ThresholdedRelu": (
        lambda x, alpha: call("select", call("lt", alpha, x), x, 0.0),
        {"alpha": 1.0},
    ),
    "Swish": (act.swish, {"alpha": 1.0}),
    "Gelu": (lambda x, approximate: act.gelu(x, approximate == "tanh"), {"approximate": "none"}),
    "Shrink": (_shrink, {"lambd": 0.5, "bias": 0.0}),
}


@reads(*FORMULAS)
def formula(c: Call) -> Node:
    return c.b.map(FORMULAS[c.kind], *c.inputs)


@reads(*TUNED, floats=True)
def tuned(c: Call) -> Node:
    function, defaults = TUNED[c.kind]
    settings = {name: c.attribute(name, default) for name, default in defaults.items()}
    return c.b.map(lambda x: function(x, **settings), c.x)


@reads("Relu")
def relu(c: Call) -> Node:
    return _limited(c, c.x, c.b.constant(np.zeros((), c.x.dtype)), None)


@reads("Clip")
def clip(c: Call) -> Node:
    low, high = (
        c.b.constant(c.attributes[name]) if name in c.attributes else c.optional(index)
        for index, name in enumerate(("min", "max"), 1)
    )
    low, high = (c.b.reshape(end, ()) if end else None for end in (low, high))
    return _limited(c, c.x, low, high)


def _limited(c: Call, x: Node, low: Node | None, high: Node | None) -> Node:
    """Limit `x` to a range: as a clamp if it can be one, since that fuses into the layer before."""
    ends = [end for end in (low, high) if end]
    if x.dtype == "float32" and all(end.is_constant and not end.shape for end in ends):
        bottom, top = low.data.item() if low else -inf, high.data.item() if high else inf
        bottom, top = -inf if bottom <= -_LARGEST else bottom, inf if top >= _LARGEST else top
        if bottom <= top:
            return c.b.clamp(x, bottom, top)
    x = c.b.apply("max", x, low) if low else x
    return c.b.apply("min", x, high) if high else x


@reads("Max", "Min")
def extreme(c: Call) -> Node:
    def pair(*two: Node) -> Node:
        x, end = sorted(two, key=lambda node: node.is_constant)
        return _limited(c, x, end, None) if c.kind == "Max" else _limited(c, x, None, end)

    return reduce(pair, c.inputs)


@reads("Sum", "Mean")
def total(c: Call) -> Node:
    y = reduce(partial(c.b.apply, "add"), c.inputs)
    return y if c.kind == "Sum" else c.b.map(lambda v: v / float(len(c.values)), y)


@reads("Pow")
def power(c: Call) -> Node:
    x, exponent = c.inputs
    if x.dtype == "float32" and exponent.is_constant and exponent.shape in ((), (1,) * c.rank):
        simple: dict[float, Callable[[Expr], Expr]] = {
            1: lambda v: v,
            2: lambda v: v * v,
            3: lambda v: v * v * v,
            0.5: partial(call, "sqrt"),
        }
        if function := simple.get(exponent.data.item()):
            return c.b.map(function, x)
    return c.b.map(lambda *two: call("pow", *two, dtype=x.dtype), x, exponent)


@reads("Mod")
def modulo(c: Call) -> Node:
    if c.attribute("fmod", 0):
        return c.b.apply("rem", *c.inputs)
    return c.b.map(act.floor_mod, *c.inputs)


@reads("BitShift")
def shift(c: Call) -> Node:
    return c.b.apply("shl" if c.attribute("direction") == "LEFT" else "shr", *c.inputs)


@reads("IsInf")
def is_infinite(c: Call) -> Node:
    rising, falling = c.attribute("detect_positive", 1), c.attribute("detect_negative", 1)
    if rising and falling:
        return c.b.map(lambda v: call("eq", call("abs", v), inf), c.x)
    if rising or falling:
        return c.b.map(lambda v: call("eq", v, inf if rising else -inf), c.x)
    return c.b.constant(np.zeros(c.x.shape, bool))


@reads("Cast", "CastLike", any_type=True)
def cast(c: Call) -> Tensor:
    source = c.tensor(0)
    dtype = type_name(c.attribute("to")) if c.kind == "Cast" else c.tensor(1).dtype
    if dtype == source.dtype:
        return source
    if dtype not in NATIVE or source.dtype == "uint64":
        raise OnHost(f"the chip does not convert {source.dtype} to {dtype}")
    if "float" in dtype and source.grid and (source.grid.scale, source.grid.zero) == ((1,), (0,)):
        return Tensor(source.node, dtype)
    if c.x.is_constant and not c.x.grid:
        with np.errstate(all="ignore"):
            return constant(c.x.name, c.x.data.astype(dtype))
    return Tensor(c.b.cast(c.x, str(carrier(dtype))), dtype)


@reads("Identity", any_type=True)
def identity(c: Call) -> Made:
    return c.value(0)


@reads("Dropout")
def dropout(c: Call) -> list[Made]:
    def may_be_set(x: Node) -> bool:
        return not x.is_constant or bool(x.data.any())

    if c.has(2) and may_be_set(c.input(2)) and (not c.has(1) or may_be_set(c.input(1))):
        c.settle(c.input(2))
        raise ValueError("it may drop values at random: export the model in evaluation mode")
    mask = np.broadcast_to(np.ones((), bool if c.opset >= 10 else c.x.dtype), c.x.shape)
    return [c.value(0), c.b.constant(mask)]
