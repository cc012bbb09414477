"""Bitline's four roundings, exactly.

tosa.rescale rounds halves up, or twice as gemmlowp does. Rounding away from zero or to even differs
from rounding up only at a tie, which shows in the input's low bits and is then mended.
"""

import numpy as np

from bitline._types import Array
from bitline.export.tosa import integers
from bitline.export.tosa.integers import alike, binary, clip, number, reach, select
from bitline.export.tosa.mlir import NANS, Function, Span, Value, constant, fits, limits


def tosa_rescale(
    f: Function,
    x: Value,
    dtype: str,
    multiplier: Array,
    shift: Array,
    zeros: tuple[int, int] = (0, 0),
    mode: str = "SINGLE_ROUND",
) -> Value:
    """`zeros` are the zero points of the input and of the output."""
    flags = {
        "scale32": True,
        "per_channel": multiplier.size > 1,
        "input_unsigned": x.dtype == "uint8",
        "output_unsigned": dtype == "uint8",
    }
    operands = [x, constant(multiplier.ravel(), "int32"), constant(shift.ravel(), "int8")]
    operands += [constant([zero], own) for zero, own in zip(zeros, (x.dtype, dtype))]
    attributes = [f"{key} = {str(flag).lower()}" for key, flag in flags.items()]
    attributes.append(f"rounding_mode = #tosa.rounding_mode<{mode}>")
    return f.op("rescale", operands, x.shape, *attributes, dtype=dtype)


def _known(x: Value, multiplier: Value, shift: Value) -> tuple[Array, Array] | None:
    """The multipliers and shifts, if tosa.rescale could hold them: one, or one for each channel."""
    if multiplier.data is None or shift.data is None or not fits(x.span, "int32"):
        return None
    m, s = (a.astype(np.int64) for a in np.broadcast_arrays(multiplier.data, shift.data))
    by_channel = m.size == 1 or (m.size,) == m.shape[-1:] == x.shape[-1:]
    in_range = min(m.min(), s.min()) >= 0 and m.max() < 2**31 and s.max() <= 62
    return (m.ravel(), s.ravel()) if by_channel and in_range else None


def _normalised(fn: str, m: Array, s: Array) -> tuple[Array, Array]:
    """The same ratio with the longest shift, which lets the most inputs through."""
    most = np.maximum(s, 31) if fn == "rescale_twice" else 62  # beyond 31 it would round again
    more = np.minimum(31 - np.frexp(m)[1], most - s)
    return m << more, s + more


def _tie_bits(x: Value, m: Array, s: Array) -> Array:
    """For each channel, the n for which a tie is an x that ends in a one and n - 1 zeros; or 0."""
    n = s - (np.frexp(m & -m)[1] - 1)
    return np.where((m > 0) & (n > 0) & (n <= reach(x).bit_length()), n, 0)


def _mended(f: Function, fn: str, up: Value, is_tie: Value, x: Value) -> Value:
    """`x` has the sign of the product, and `up` is the product with halves rounded up."""
    if fn == "rescale_even":
        other = integers.bitwise(f, "and", up, number(-2))
    else:
        other = select(f, f.each("greater", 0, x), binary(f, "sub", up, 1), up)
    return select(f, is_tie, other, up)


def _narrow(
    f: Function, fn: str, x: Value, m: Array, s: Array, zero: int, ends: Span
) -> Value | None:
    """With tosa.rescale, if the values that do not saturate are within what it is defined for."""
    m, s = _normalised(fn, m, s)
    allowed, most = (1 << max(int(s.min()) - 1, 0)) - 1, max(abs(end - zero) for end in ends) + 1
    if reach(x) > allowed:
        bounds = [(1 << max(int(b) - 1, 0)) - 1 for b in s]
        bounds = [min(bound, 2**31 - 1) for bound in bounds]
        if any(b < reach(x) and b * int(a) >> int(c) < most for b, a, c in zip(bounds, m, s)):
            return None
        bound = constant(bounds, "int32")
        x = binary(f, "max", binary(f, "min", x, bound), constant(-np.array(bounds), "int32"))
    x = f.cast(x, "int32")
    if s.min() < 2:
        return None
    twice = fn == "rescale_twice" and s.max() > 31
    mode = "DOUBLE_ROUND" if twice else "SINGLE_ROUND"
    ties = _tie_bits(x, m, s) * (fn in ("rescale_away", "rescale_even"))
    if not ties.any() and fits((zero, zero), "int8") and fits(ends, "int8"):
        y = tosa_rescale(f, x, "int8", m, s, (0, zero), mode)
        bounded = f"min_val = {ends[0]} : i8", f"max_val = {ends[1]} : i8", NANS
        return y if ends == limits("int8") else f.op("clamp", [y], y.shape, *bounded, span=ends)
    largest = min(max(reach(x) * int(a) >> int(b) for a, b in zip(m, s)) + 1, 2**30 + 1)
    y = tosa_rescale(f, x, "int32", m, s, mode=mode).within((-largest, largest))
    if ties.any():
        mask, half = constant((1 << ties) - 1, "int32"), np.where(ties, (1 << ties) >> 1, 1)
        is_tie = f.each("equal", f.each("bitwise_and", x, mask), constant(half, "int32"))
        y = _mended(f, fn, y, is_tie, x)
    return _placed(f, y, zero, ends)


def _shifted(f: Function, fn: str, x: Value, shift: Value) -> Value:
    """x / 2**shift, rounded."""
    if shift.span == (0, 0):
        return x
    if fn == "rescale_twice":
        first, rest = clip(f, shift, 0, 31), clip(f, binary(f, "sub", shift, 31), 0, 63)
        return _shifted(f, "rescale_away", _shifted(f, "rescale_up", x, first), rest)
    half = binary(f, "shr", binary(f, "shl", number(1), shift), 1)
    raised = binary(f, "add", x, half)
    up = binary(f, "shr", raised, shift)
    if fn == "rescale_up":
        return up
    is_whole = f.each("equal", *alike(f, binary(f, "shl", up, shift), raised))
    is_tie = f.each("logical_and", is_whole, f.each("greater", *alike(f, half, number(0))))
    return _mended(f, fn, up, is_tie, alike(f, x)[0])


def _placed(f: Function, y: Value, zero: int, ends: Span) -> Value:
    return binary(f, "add", clip(f, y, ends[0] - zero, ends[1] - zero), zero)


def rescale(
    f: Function, fn: str, x: Value, multiplier: Value, shift: Value, zero: int, ends: Span
) -> Value:
    """clip(round(x * multiplier / 2**shift) + zero, *ends), with the rounding that `fn` names."""
    known = _known(x, multiplier, shift) if shift.span != (0, 0) else None
    if known and (y := _narrow(f, fn, x, *known, zero, ends)):
        return y
    return _placed(f, _shifted(f, fn, binary(f, "mul", x, multiplier), shift), zero, ends)
