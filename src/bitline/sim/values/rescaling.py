"""RESCALE's arithmetic. `rows` points to out, x, bias, multiplier and shift."""

from collections.abc import Callable
from typing import Any, get_args

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitline.hardware.isa.instructions import Rounding
from bitline.sim.decode.tables import INT32
from bitline.sim.native import has_feature, kernel, pointer, widest_vectors
from bitline.sim.values.vector import Rows

UP, AWAY, EVEN, TWICE = range(len(get_args(Rounding)))
_LANES = 16 if has_feature("avx512f") else 8
_WORDS, _PRODUCTS = (
    ir.VectorType(ir.IntType(32), _LANES),
    ir.VectorType(ir.IntType(64), _LANES // 2),
)
# Within these, a result that the limits do not clip has all its bits in one int32.
_LARGEST_LIMIT, _FAR, _LEAST_SHIFT = 1 << 15, 1 << 18, 21


def _all(value: int) -> Any:
    return _WORDS([value] * _LANES)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed(">", a, b), a, b)


def _smaller(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.icmp_signed("<", a, b), a, b)


def _multiplied(builder: Any, a: Any, b: Any) -> tuple[Any, Any]:
    """Emit the products of int32s, and return their upper and their lower words."""
    half = _PRODUCTS([32] * (_LANES // 2))
    pairs = [builder.bitcast(x, _PRODUCTS) for x in (a, b)]
    even = builder.mul(*(builder.ashr(builder.shl(x, half), half) for x in pairs))
    odd = builder.mul(*(builder.ashr(x, half) for x in pairs))
    words = builder.bitcast(even, _WORDS), builder.bitcast(odd, _WORDS)
    lowers = [lane // 2 * 2 + lane % 2 * _LANES for lane in range(_LANES)]
    uppers = [place + 1 for place in lowers]
    return builder.shuffle_vector(*words, _WORDS(uppers)), builder.shuffle_vector(
        *words, _WORDS(lowers)
    )


def _shifted(builder: Any, upper: Any, lower: Any, bits: Any) -> Any:
    """Emit a right shift of two words as one. A result that is far beyond any limit stays so."""
    beyond = builder.sub(bits, _all(32))
    upper = builder.ashr(upper, _larger(builder, beyond, _all(0)))
    upper = _smaller(builder, _larger(builder, upper, _all(-_FAR)), _all(_FAR - 1))
    upper = builder.shl(upper, _larger(builder, builder.neg(beyond), _all(0)))
    has_lower = builder.icmp_signed("<", bits, _all(32))
    return builder.or_(upper, builder.select(has_lower, builder.lshr(lower, bits), _all(0)))


def _has_no_sign(builder: Any, words: Any) -> Any:
    flags = builder.bitcast(builder.icmp_signed("<", words, _all(0)), ir.IntType(_LANES))
    return builder.icmp_unsigned("==", flags, flags.type(0))


def _generate_usual(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a loop that rescales int32s with ties going up, and tells whether it was exact.

    From Python, LLVM would widen every step to 64 bits, and take four times as long.
    """
    vectors, rows, limits = args

    def spread(number: Any) -> Any:
        word = builder.trunc(number, ir.IntType(32))
        one = builder.insert_element(_WORDS(None), word, ir.IntType(32)(0))
        return builder.shuffle_vector(one, one, _WORDS(None))

    zero, low, high = map(spread, cgutils.unpack_tuple(builder, limits))
    faults = cgutils.alloca_once_value(builder, _WORDS(None))  # each in a sign bit
    halves = cgutils.alloca_once(builder, _WORDS)
    with cgutils.for_range(builder, vectors) as loop:
        out, *sources = (
            builder.gep(builder.inttoptr(row, _WORDS.as_pointer()), [loop.index])
            for row in cgutils.unpack_tuple(builder, rows)
        )
        x, bias, multiplier, shift = (builder.load(source, align=4) for source in sources)
        total = builder.add(x, bias)
        overflow = builder.and_(builder.xor(total, x), builder.xor(total, bias))
        builder.store(builder.or_(builder.load(faults), overflow), faults)
        upper, lower = _multiplied(builder, total, multiplier)
        bits = builder.sub(_smaller(builder, _larger(builder, shift, _all(0)), _all(62)), _all(1))
        beyond = builder.sub(bits, _all(32))
        with builder.if_else(_has_no_sign(builder, beyond)) as (upper_alone, both_words):
            with upper_alone:  # as for most results in bytes
                builder.store(builder.ashr(upper, beyond), halves)
            with both_words:
                too_short = builder.sub(bits, _all(_LEAST_SHIFT - 1))
                builder.store(builder.or_(builder.load(faults), too_short), faults)
                bits = _larger(builder, bits, _all(_LEAST_SHIFT - 1))
                builder.store(_shifted(builder, upper, lower, bits), halves)
        rounded = builder.ashr(builder.add(builder.load(halves), _all(1)), _all(1))
        whole = builder.add(rounded, zero)
        builder.store(_smaller(builder, _larger(builder, whole, low), high), out, align=4)
    return _has_no_sign(builder, builder.load(faults))


def _type_usual(_: Any, vectors: Any, rows: Any, limits: Any) -> Any:
    return numba.boolean(numba.int64, rows, limits), _generate_usual


_usual: Callable[[int, Rows, tuple[int, ...]], bool] = intrinsic(_type_usual)


@kernel
def _rescale(rounding: int, count: int, rows: Rows, limits: tuple[int, ...], work: Any) -> None:
    widest_vectors()
    out, (zero, low, high) = pointer(rows[0], work), limits
    x, bias = pointer(rows[1], work), pointer(rows[2], work)
    multiplier, shift = pointer(rows[3], work), pointer(rows[4], work)
    for i in range(count):
        value, bits = (x[i] + bias[i]) * multiplier[i], min(max(shift[i], 0), 62)
        if rounding == TWICE:
            early = min(bits, 31)
            value, bits = (value + (1 << early >> 1)) >> early, bits - early
        # A tie goes up, unless one is first taken from the value.
        down = (value >> bits) & 1 == 0 if rounding == EVEN else value < 0 and rounding != UP
        nudge = max((1 << bits >> 1) - down, 0)
        out[i] = min(max(((value + nudge) >> bits) + zero, low), high)


@kernel
def rescale_integers(
    rounding: int, work: int, count: int, rows: Rows, limits: tuple[int, ...]
) -> None:
    """Compute (x + bias) * multiplier, shift it right with rounding, add a zero, and clip.

    `limits` are the zero, the low and the high.
    """
    widest_vectors()
    if work != INT32:
        _rescale(rounding, count, rows, limits, np.int64)
        return
    is_narrow = max(abs(limits[0]), max(abs(limits[1]), abs(limits[2]))) <= _LARGEST_LIMIT
    is_usual = rounding == UP and is_narrow and _usual(count // _LANES, rows, limits)
    done = count - count % _LANES if is_usual else 0
    out, x, bias, multiplier, shift = rows
    skip = 4 * done
    rest = out + skip, x + skip, bias + skip, multiplier + skip, shift + skip
    _rescale(rounding, count - done, rest, limits, np.int32)


@kernel
def rescale_floats(rounds: bool, count: int, rows: Rows, zero: Any, low: Any, high: Any) -> None:
    out, x = pointer(rows[0], np.float32), pointer(rows[1], np.float32)
    bias, multiplier = pointer(rows[2], np.float32), pointer(rows[3], np.float32)
    for i in range(count):
        value = (x[i] + bias[i]) * multiplier[i]
        if rounds:
            value = np.rint(value) if value == value else np.float32(0)
        value += zero
        out[i] = low if value < low else high if value > high else value
