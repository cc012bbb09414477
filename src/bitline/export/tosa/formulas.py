"""A node's formula, function by function."""

from collections.abc import Sequence

import numpy as np

from bitline.compiler.graph.arithmetic import ROUNDINGS
from bitline.compiler.graph.expr import COMPARISONS, Expr, is_float, walk
from bitline.export.tosa import integers
from bitline.export.tosa.integers import alike, binary, clip, number
from bitline.export.tosa.mlir import Function, Unsupported, Value, constant, fits
from bitline.export.tosa.moves import take
from bitline.export.tosa.rescale import rescale

_SAME_IN_FLOATS = {"max": "maximum", "min": "minimum"} | {
    name: name
    for name in (
        "add", "sub", "mul", "abs", "floor", "ceil", "exp", "log", "tanh", "sigmoid", "erf", "sin",
        "cos",
    )
}  # fmt: skip
_WHOLE = 2.0**23  # floats from here on have no fraction


def _compare(f: Function, fn: str, a: Value, b: Value) -> Value:
    return f.elementwise({"eq": "equal", "lt": "greater", "le": "greater_equal"}[fn], b, a)


def _lookup(f: Function, x: Value, table: Value, offset: int) -> Value:
    """Look values up with a gather.

    tosa.table holds only 256 bytes, and IREE's VMVX back end reads past its end.
    """
    index = binary(f, "add", clip(f, x, -offset, table.shape[0] - 1 - offset), offset)
    return take(f, table, f.cast(index, "int32"))


def _on_integers(f: Function, expr: Expr, args: Sequence[Value]) -> Value:
    """Write one function of a formula as TOSA operators on integers."""
    fn = expr.fn
    x = args[0]
    wraps = expr.dtype not in ("int64", "bool")
    if fn in ROUNDINGS:
        zero, low, high = (end.span[0] for end in args[4:])
        return rescale(f, fn, binary(f, "add", x, args[1]), args[2], args[3], zero, (low, high))
    if fn in COMPARISONS:
        return _compare(f, fn, *alike(f, *args))
    match fn:
        case "cast":
            return x
        case "add" | "sub" | "mul" | "max" | "min" | "shl" | "shr":
            return binary(f, fn, x, args[1], wraps=wraps)
        case "mad":
            return binary(f, "add", binary(f, "mul", x, args[1], wraps=wraps), args[2], wraps=wraps)
        case "neg":
            return binary(f, "sub", number(0), x, wraps=wraps)
        case "abs":
            return integers.magnitude(f, x)
        case "sign":
            return clip(f, x, -1, 1)
        case "bits":
            return integers.bit_length(f, x)
        case "div":
            return integers.divide(f, *args)
        case "rem":
            return integers.remainder(f, *args)
        case "and" | "or" | "xor":
            return integers.bitwise(f, fn, *args)
        case "select":
            return integers.select(f, f.cast(integers.wrapped(f, x, "bool"), "bool"), *args[1:])
    raise Unsupported(f"computes '{fn}' on integers, which TOSA lacks")


def _rounded(f: Function, x: Value) -> Value:
    near = f.cast(f.cast(x, "int32"), "float32")
    return f.elementwise(
        "select", f.elementwise("greater", _WHOLE, f.elementwise("abs", x)), near, x
    )


def _truncated(f: Function, x: Value) -> Value:
    return f.elementwise(
        "select",
        f.elementwise("greater", 0, x),
        f.elementwise("ceil", x),
        f.elementwise("floor", x),
    )


def _float_rescale(f: Function, expr: Expr, args: Sequence[Value]) -> Value:
    x, bias, multiplier, _, zero, low, high = args
    y = f.elementwise("mul", f.elementwise("add", x, bias) if expr.args[1] != 0 else x, multiplier)
    if not is_float(expr):
        y = _rounded(f, y)
    y = f.elementwise("add", y, zero) if expr.args[4] != 0 else y
    y = f.elementwise("maximum", y, low) if expr.args[5] != -np.inf else y
    return f.elementwise("minimum", y, high) if expr.args[6] != np.inf else y


def _power(f: Function, a: Value, b: Value) -> Value:
    """Raise `a` to the power `b`, also for a negative base, which tosa.pow does not take."""
    size = f.elementwise("pow", f.elementwise("abs", a), b)
    half = f.elementwise("mul", b, 0.5)
    is_odd = f.elementwise("greater", half, f.elementwise("floor", half))
    flips = f.elementwise("logical_and", f.elementwise("greater", 0, a), is_odd)
    return f.elementwise("select", flips, f.elementwise("mul", size, -1), size)


def _on_floats(f: Function, expr: Expr, args: Sequence[Value]) -> Value:
    """Write one function of a formula as TOSA operators on floats."""
    fn = expr.fn
    x = args[0]
    if fn in _SAME_IN_FLOATS:
        return f.elementwise(_SAME_IN_FLOATS[fn], *args)
    if fn in ROUNDINGS:
        return _float_rescale(f, expr, args)
    if fn in COMPARISONS:
        return _compare(f, fn, *args)
    match fn:
        case "cast":
            return x
        case "mad":
            return f.elementwise("add", f.elementwise("mul", x, args[1]), args[2])
        case "neg":
            return f.elementwise("mul", x, -1)
        case "div":
            return f.elementwise("mul", x, f.elementwise("reciprocal", args[1]))
        case "sqrt":
            return f.elementwise("reciprocal", f.elementwise("rsqrt", x))
        case "pow":
            return _power(f, *args)
        case "round":
            return _rounded(f, x)
        case "sign":
            rest = f.elementwise("select", f.elementwise("greater", 0, x), -1, x)
            return f.elementwise("select", f.elementwise("greater", x, 0), 1, rest)
        case "select":
            return f.elementwise("select", f.elementwise("equal", x, 0), args[2], args[1])
    raise Unsupported(f"computes '{fn}' on floats, which TOSA lacks")


def as_floats(f: Function, x: Value) -> Value:
    if x.dtype != "int64" or x.data is not None or fits(x.span, "int32"):
        return f.cast(x, "float32")
    # TOSA has no cast from 64 bits to floats. These parts are exact, below 2**48.
    low = f.cast(integers.bitwise(f, "and", x, number(2**24 - 1)), "float32")
    return f.elementwise(
        "add", f.elementwise("mul", as_floats(f, binary(f, "shr", x, 24)), 2.0**24), low
    )


def held_as(f: Function, x: Value, dtype: str, is_whole: bool = False) -> Value:
    """Convert values as NumPy's astype does. Integers may stay in another type that holds them."""
    if dtype == "float32":
        return as_floats(f, x)
    if x.is_float and dtype == "bool":
        return f.elementwise("logical_not", f.elementwise("equal", x, 0))
    if x.is_float:
        x = f.cast(x if is_whole else _truncated(f, x), "int32")
    return integers.wrapped(f, x, dtype)


def _apply(f: Function, expr: Expr, known: dict[Expr, Value]) -> Value:
    """Write one function of a formula, whose arguments are in `known`."""
    floats = expr.fn != "lookup" and (is_float(expr) or any(map(is_float, expr.args)))
    args = [
        known[a] if isinstance(a, Expr) else constant(a, "float32") if floats else number(int(a))
        for a in expr.args
    ]
    if expr.fn == "lookup":
        y = _lookup(f, args[0], args[1], args[2].span[0])
    elif floats:
        y = _on_floats(f, expr, [as_floats(f, x) for x in args])
    else:
        y = _on_integers(f, expr, args)
    return held_as(f, y, expr.dtype, expr.fn in ROUNDINGS)


def compute(f: Function, formula: Expr, inputs: Sequence[Value], head: Value | None) -> Value:
    """Write a whole formula. `head` is the result of the node's primitive."""
    known: dict[Expr, Value] = {}
    for expr in walk(formula):
        if expr.fn == "head":
            assert head is not None
            known[expr] = head
        else:
            known[expr] = inputs[expr.index] if expr.is_leaf else _apply(f, expr, known)
    return known[formula]


def stored(f: Function, x: Value, dtype: str) -> Value:
    """Cast to the type in which a layer of `dtype` is kept. TOSA moves no unsigned bytes."""
    x = held_as(f, x, dtype)
    wide = dtype == "int64" and not fits(x.span, "int32")
    return f.cast(x, dtype if wide or dtype not in ("uint8", "int64") else "int32")
