"""Bitline's four roundings, exactly.

tosa.rescale rounds halves up, or twice as gemmlowp does. Rounding away from zero or to even differs
from rounding up only at a tie, which shows in the input's low bits and is then mended.
"""

import numpy as np

from bitline._base.types import Array
from bitline.export.tosa import integers
from bitline.export.tosa.integers import alike, binary, clip, number, reach, select
from bitline.export.tosa.mlir import Function, Span, Value, constant, fits, limits


def _tosa_rescale(
    f: Function, x: Value, m: Array, s: Array, mode: str, dtype: str, zero: int = 0
) -> Value:
    factors = constant(m, "int32"), constant(s, "int8")
    return f.op(
        "rescale",
        [x, *factors, constant([0], "int32"), constant([zero], dtype)],
        x.shape,
        "scale32 = true, input_unsigned = false, output_unsigned = false",
        f"per_channel = {str(m.size > 1).lower()}",
        f"rounding_mode = #tosa.rounding_mode<{mode}>",
        dtype=dtype,
    )


def _known(x: Value, multiplier: Value, shift: Value) -> tuple[Array, Array] | None:
    """Return the multipliers and shifts if tosa.rescale can hold them: one, or one a channel."""
    if multiplier.data is None or shift.data is None or not fits(x.span, "int32"):
        return None
    m, s = (a.astype(np.int64) for a in np.broadcast_arrays(multiplier.data, shift.data))
    by_channel = m.size == 1 or (m.size,) == m.shape[-1:] == x.shape[-1:]
    in_range = min(m.min(), s.min()) >= 0 and m.max() < 2**31 and s.max() <= 62
    return (m.ravel(), s.ravel()) if by_channel and in_range else None


def _normalised(fn: str, m: Array, s: Array) -> tuple[Array, Array]:
    """Return the same ratio with the longest shift, which lets the most inputs through."""
    most = np.maximum(s, 31) if fn == "rescale_twice" else 62  # beyond 31 it would round again
    more = np.minimum(31 - np.frexp(m)[1], most - s)
    return m << more, s + more


def _tie_bits(x: Value, m: Array, s: Array) -> Array:
    """Return for each channel the n for which ties end in a one and n - 1 zeros; 0 if none can."""
    n = s - (np.frexp(m & -m)[1] - 1)
    return np.where((m > 0) & (n > 0) & (n <= reach(x).bit_length()), n, 0)


def _mended(f: Function, fn: str, up: Value, is_tie: Value, x: Value) -> Value:
    """Turn `up`, which has halves rounded up, into the rounding that `fn` names.

    `x` has the sign of the product.
    """
    if fn == "rescale_even":
        other = integers.bitwise(f, "and", up, number(-2))
    else:
        other = select(f, f.elementwise("greater", 0, x), binary(f, "sub", up, 1), up)
    return select(f, is_tie, other, up)


def _admitted(f: Function, x: Value, m: Array, s: Array, most: int) -> Value | None:
    """Clip `x` to the inputs for which tosa.rescale is defined, those below 2**(shift - 1).

    Return None if that could change a result, because the clipped inputs give less than `most`.
    """
    if s.min() < 2:
        return None
    bounds = (1 << np.minimum(s - 1, 31)) - 1
    cut = (bounds < reach(x)) & (s < 32)
    if (bounds * m >> s < most)[cut].any():
        return None
    if cut.any():
        bounds = bounds.reshape(x.shape[-1:] if m.size > 1 else ())
        x = binary(f, "min", x, constant(bounds, "int32"))
        x = binary(f, "max", x, constant(-bounds - 1, "int32"))
    return f.cast(x, "int32")


def _narrow(f: Function, fn: str, x: Value, m: Array, s: Array, zero: int, ends: Span) -> Value:
    """Rescale in 32 bits with tosa.rescale, and then mend the ties that it rounds differently."""
    twice = fn == "rescale_twice" and s.max() > 31
    mode = "DOUBLE_ROUND" if twice else "SINGLE_ROUND"
    ties = _tie_bits(x, m, s) if fn in ("rescale_away", "rescale_even") else np.zeros_like(s)
    if not ties.any() and fits((zero, zero), "int8") and ends == limits("int8"):
        return _tosa_rescale(f, x, m, s, mode, "int8", zero)
    largest = min(max(reach(x) * int(a) >> int(b) for a, b in zip(m, s)) + 1, 2**30 + 1)
    y = _tosa_rescale(f, x, m, s, mode, "int32").within((-largest, largest))
    if ties.any():
        ties = ties.reshape(x.shape[-1:] if m.size > 1 else ())
        mask = constant((1 << ties) - 1, "int32")
        half = np.where(ties, (1 << ties) >> 1, 1)
        is_tie = f.elementwise(
            "equal", f.elementwise("bitwise_and", x, mask), constant(half, "int32")
        )
        y = _mended(f, fn, y, is_tie, x)
    return _placed(f, y, zero, ends)


def _shifted(f: Function, fn: str, x: Value, shift: Value) -> Value:
    """Return x / 2**shift, with the rounding that `fn` names."""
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
    is_whole = f.elementwise("equal", *alike(f, binary(f, "shl", up, shift), raised))
    is_tie = f.elementwise(
        "logical_and", is_whole, f.elementwise("greater", *alike(f, half, number(0)))
    )
    return _mended(f, fn, up, is_tie, alike(f, x)[0])


def _placed(f: Function, y: Value, zero: int, ends: Span) -> Value:
    """Add the zero point, and clip to `ends`."""
    return binary(f, "add", clip(f, y, ends[0] - zero, ends[1] - zero), zero)


def rescale(
    f: Function, fn: str, x: Value, multiplier: Value, shift: Value, zero: int, ends: Span
) -> Value:
    """Return clip(round(x * multiplier / 2**shift) + zero, *ends), rounded as `fn` names."""
    known = _known(x, multiplier, shift) if shift.span != (0, 0) else None
    if known:
        m, s = _normalised(fn, *known)
        if admitted := _admitted(f, x, m, s, max(abs(end - zero) for end in ends)):
            return _narrow(f, fn, admitted, m, s, zero, ends)
    return _placed(f, _shifted(f, fn, binary(f, "mul", x, multiplier), shift), zero, ends)
