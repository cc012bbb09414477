"""Integer arithmetic, in 32 bits wherever the operands' spans allow it, and else in 64."""

from collections.abc import Callable
from operator import add, lshift, mul, rshift, sub

from bitline.export.tosa.mlir import Function, Span, Value, constant, fits, limits

_MONOTONIC: dict[str, tuple[str, Callable[[int, int], int]]] = {
    "add": ("add", add),
    "sub": ("sub", sub),
    "mul": ("mul", mul),
    "max": ("maximum", max),
    "min": ("minimum", min),
    "shl": ("logical_left_shift", lshift),
    "shr": ("arithmetic_right_shift", rshift),
}
_WRAPPING = ("add", "sub", "mul", "shl")  # their low bits depend on low bits alone


def width_for(*spans: Span) -> str:
    return "int32" if all(fits(span, "int32") for span in spans) else "int64"


def reach(x: Value) -> int:
    """Return the largest magnitude that a tensor's integers can have."""
    return max(-x.span[0], x.span[1])


def number(value: int) -> Value:
    return constant(value, width_for((value, value)))


def alike(f: Function, *values: Value, also: Span = (0, 0)) -> list[Value]:
    """Cast values to one type that holds them all, and the span `also`."""
    dtype = width_for(also, *(x.span for x in values))
    return [f.cast(x, dtype) for x in values]


def binary(f: Function, fn: str, a: Value, b: Value | int, *, wraps: bool = False) -> Value:
    """Apply a function of `_MONOTONIC`. With `wraps`, only the result's low 32 bits are wanted."""
    b = number(b) if isinstance(b, int) else b
    name, function = _MONOTONIC[fn]
    if fn in ("shl", "shr"):
        b = clip(f, b, 0, 31 if fn == "shr" and fits(a.span, "int32") else 63)
    idle = 1 if fn == "mul" else 0
    if fn not in ("max", "min") and b.span == (idle, idle) and b.shape == ():
        return a
    corners = [function(x, y) for x in a.span for y in b.span]
    span = min(corners), max(corners)
    is_narrow = wraps and fn in _WRAPPING and (fn != "shl" or b.span[1] < 32)
    a, b = alike(f, a, b, also=(0, 0) if is_narrow else span)
    return f.elementwise(name, a, b, span=span if fits(span, a.dtype) else None)


def clip(f: Function, x: Value, low: int, high: int) -> Value:
    x = binary(f, "max", x, low) if x.span[0] < low else x
    return binary(f, "min", x, high) if x.span[1] > high else x


def select(f: Function, flag: Value, a: Value, b: Value) -> Value:
    span = min(a.span[0], b.span[0]), max(a.span[1], b.span[1])
    return f.elementwise("select", flag, *alike(f, a, b), span=span)


def bitwise(f: Function, fn: str, a: Value, b: Value) -> Value:
    top = 1 << max(reach(a), reach(b)).bit_length()
    masks = [x.span[1] for x in (a, b) if x.span[0] >= 0]
    span = (0, min(masks)) if fn == "and" and masks else (0 if len(masks) == 2 else -top, top - 1)
    a, b = alike(f, a, b)
    return f.elementwise(f"bitwise_{fn}", a, b, span=span if fits(span, a.dtype) else None)


def magnitude(f: Function, x: Value) -> Value:
    span = 0, min(reach(x), limits("int64")[1])
    return x if x.span[0] >= 0 else f.elementwise("abs", *alike(f, x, also=span), span=span)


def bit_length(f: Function, x: Value) -> Value:
    (x,) = alike(f, magnitude(f, x))
    width = 32 if x.dtype == "int32" else 64
    return f.elementwise("sub", width, f.elementwise("clz", x), span=(0, reach(x).bit_length()))


def divide(f: Function, a: Value, b: Value) -> Value:
    """Divide, rounding towards zero. A divisor of 0, which TOSA forbids, gives 0."""
    span = (0 if min(a.span[0], b.span[0]) >= 0 else -reach(a)), reach(a)
    a, b = alike(f, a, b, also=span if b.span[0] < 0 else (0, 0))
    span = span if fits(span, a.dtype) else limits(a.dtype)
    if not b.span[0] <= 0 <= b.span[1]:
        return f.elementwise("intdiv", a, b, span=span)
    is_zero = f.elementwise("equal", b, 0)
    quotient = f.elementwise("intdiv", a, f.elementwise("select", is_zero, 1, b))
    return f.elementwise("select", is_zero, 0, quotient, span=span)


def remainder(f: Function, a: Value, b: Value) -> Value:
    quotient, a, b = alike(f, divide(f, a, b), a, b)
    rest = f.elementwise("sub", a, f.elementwise("mul", quotient, b))
    span = min(a.span[0], 0), max(a.span[1], 0)
    return f.elementwise("select", f.elementwise("equal", b, 0), 0, rest, span=span)


def wrapped(f: Function, x: Value, dtype: str) -> Value:
    """Return the value that a variable of that type would hold."""
    if fits(x.span, dtype):
        return x
    if dtype == "bool":
        return f.elementwise("logical_not", f.elementwise("equal", *alike(f, x, number(0))))
    return bitwise(f, "and", x, number(255)) if dtype == "uint8" else f.cast(x, dtype)
