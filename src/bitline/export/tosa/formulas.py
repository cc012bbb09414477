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
    return f.each({"eq": "equal", "lt": "greater", "le": "greater_equal"}[fn], b, a)


def _lookup(f: Function, x: Value, table: Value, offset: int) -> Value:
    """tosa.table holds only 256 bytes, and IREE's VMVX back end reads past its end."""
    index = binary(f, "add", clip(f, x, -offset, table.shape[0] - 1 - offset), offset)
    return take(f, table, f.cast(index, "int32"))


def _on_integers(f: Function, expr: Expr, args: Sequence[Value]) -> Value:
    fn, x, wraps = expr.fn, args[0], expr.dtype not in ("int64", "bool")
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
    return f.each("select", f.each("greater", _WHOLE, f.each("abs", x)), near, x)


def _truncated(f: Function, x: Value) -> Value:
    return f.each("select", f.each("greater", 0, x), f.each("ceil", x), f.each("floor", x))


def _float_rescale(f: Function, expr: Expr, args: Sequence[Value]) -> Value:
    x, bias, multiplier, _, zero, low, high = args
    y = f.each("mul", f.each("add", x, bias) if expr.args[1] != 0 else x, multiplier)
    if not is_float(expr):
        y = _rounded(f, y)
    y = f.each("add", y, zero) if expr.args[4] != 0 else y
    y = f.each("maximum", y, low) if expr.args[5] != -np.inf else y
    return f.each("minimum", y, high) if expr.args[6] != np.inf else y


def _power(f: Function, a: Value, b: Value) -> Value:
    """TOSA's takes no negative base."""
    size = f.each("pow", f.each("abs", a), b)
    half = f.each("mul", b, 0.5)
    is_odd = f.each("greater", half, f.each("floor", half))
    flips = f.each("logical_and", f.each("greater", 0, a), is_odd)
    return f.each("select", flips, f.each("mul", size, -1), size)


def _on_floats(f: Function, expr: Expr, args: Sequence[Value]) -> Value:
    fn, x = expr.fn, args[0]
    if fn in _SAME_IN_FLOATS:
        return f.each(_SAME_IN_FLOATS[fn], *args)
    if fn in ROUNDINGS:
        return _float_rescale(f, expr, args)
    if fn in COMPARISONS:
        return _compare(f, fn, *args)
    match fn:
        case "cast":
            return x
        case "mad":
            return f.each("add", f.each("mul", x, args[1]), args[2])
        case "neg":
            return f.each("mul", x, -1)
        case "div":
            return f.each("mul", x, f.each("reciprocal", args[1]))
        case "sqrt":
            return f.each("reciprocal", f.each("rsqrt", x))
        case "pow":
            return _power(f, *args)
        case "round":
            return _rounded(f, x)
        case "sign":
            rest = f.each("select", f.each("greater", 0, x), -1, x)
            return f.each("select", f.each("greater", x, 0), 1, rest)
        case "select":
            return f.each("select", f.each("equal", x, 0), args[2], args[1])
    raise Unsupported(f"computes '{fn}' on floats, which TOSA lacks")


def as_floats(f: Function, x: Value) -> Value:
    if x.dtype != "int64" or x.data is not None or fits(x.span, "int32"):
        return f.cast(x, "float32")
    # TOSA has no cast from 64 bits to floats. These parts are exact, below 2**48.
    low = f.cast(integers.bitwise(f, "and", x, number(2**24 - 1)), "float32")
    return f.each("add", f.each("mul", as_floats(f, binary(f, "shr", x, 24)), 2.0**24), low)


def held_as(f: Function, x: Value, dtype: str, is_whole: bool = False) -> Value:
    """What NumPy's astype gives. Integers may stay in another type that holds them."""
    if dtype == "float32":
        return as_floats(f, x)
    if x.is_float and dtype == "bool":
        return f.each("logical_not", f.each("equal", x, 0))
    if x.is_float:
        x = f.cast(x if is_whole else _truncated(f, x), "int32")
    return integers.wrapped(f, x, dtype)


def _apply(f: Function, expr: Expr, known: dict[Expr, Value]) -> Value:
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
    known: dict[Expr, Value] = {}
    for expr in walk(formula):
        if expr.fn == "head":
            assert head is not None
            known[expr] = head
        else:
            known[expr] = inputs[expr.index] if expr.is_leaf else _apply(f, expr, known)
    return known[formula]


def stored(f: Function, x: Value, dtype: str) -> Value:
    """In the type in which a layer of `dtype` is kept. TOSA moves no unsigned bytes."""
    x = held_as(f, x, dtype)
    wide = dtype == "int64" and not fits(x.span, "int32")
    return f.cast(x, dtype if wide or dtype not in ("uint8", "int64") else "int32")
