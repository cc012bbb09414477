"""The kernel that counts a MATMUL's activity in the values pass. Ordinary runs never load it.

Analog rows count what their DACs apply. Digital rows count the bits that differ from the vector
before. An instruction's first vector follows work that is not known here, so each of its inputs
is compared with its neighbour, as another draw from the same tensor.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.extending import intrinsic

from bitline.sim.native import kernel, pointer, subroutine, widest_vectors

# A MATMUL's record is these int64s: where its totals are among the counts, and its spans.
TOTALS, SPANS, SPAN_COUNT = range(3)
# Its totals. On arrays, WORK counts vectors and the others are not used. If its weights are
# streamed, WORK counts multiply-accumulates, and the others are sums over those.
WORK, INPUTS, PRODUCTS = range(3)
# A span is the inputs that one or more rectangles take. It has a count for each sign and row, from
# SLOT on. DRIVES is 0, or the address of an int32 table of drives, by sign and by input less ZERO.
INPUT, ROWS, SIGNS, HIGH, ZERO, DRIVES, SLOT, SPAN_WORDS = range(8)
FURTHEST = 512  # no input is as far from its zero
_LOOP_LENGTH = 512  # short rows are taken several at a time, so that loops fill vector registers


def _type_differing_bits(_: Any, first: Any, second: Any) -> Any:
    def generate(target: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = ir.IntType(32)
        difference = builder.xor(*(builder.fptosi(value, word) for value in args))
        return builder.zext(builder.ctpop(builder.trunc(difference, ir.IntType(8))), word)

    return numba.int32(numba.float32, numba.float32), generate


# Of two bytes, which the values pass holds as float32s.
_differing_bits: Callable[[Any, Any], int] = intrinsic(_type_differing_bits)


@kernel
def _cleared(sums_at: int, width: int, rows: int) -> int:
    """Clear the sums for some of so many rows side by side, and return their length."""
    sums, length = pointer(sums_at, np.int32), width * max(min(_LOOP_LENGTH // width, rows), 1)
    for i in range(length):
        sums[i] = 0
    return length


@kernel
def _fold(sums_at: int, width: int, length: int) -> None:
    """Add the sums of rows that lie side by side into those of the first."""
    sums = pointer(sums_at, np.int32)
    for start in range(width, length, width):
        others = pointer(sums_at + 4 * start, np.int32)
        for k in range(width):
            sums[k] += others[k]


@kernel
def _add_toggles(now_at: int, before_at: int, count: int, sums_at: int) -> None:
    widest_vectors()
    now, before = pointer(now_at, np.float32), pointer(before_at, np.float32)
    sums = pointer(sums_at, np.int32)
    for i in range(count):
        sums[i] += _differing_bits(now[i], before[i])


@kernel
def _toggles(x: int, lanes: int, vectors: int, inputs: int, sums_at: int) -> None:
    """Write how many bits switch at each input, over all of x[lanes, vectors, inputs]."""
    length, size = _cleared(sums_at, inputs, vectors - 1), vectors * inputs
    for first in range(x, x + 4 * lanes * size, 4 * size):
        _add_toggles(first, first + 4 * (inputs - 1), 1, sums_at)
        _add_toggles(first + 4, first, inputs - 1, sums_at + 4)
        for start in range(inputs, size, length):
            now = first + 4 * start
            _add_toggles(now, now - 4 * inputs, min(length, size - start), sums_at)
    _fold(sums_at, inputs, length)


@kernel
def _set_bits(w: int, columns: int, depth: int, sums_at: int) -> None:
    """Write how many bits are set in the weights that each input meets, of w[columns, depth]."""
    widest_vectors()
    sums, length = pointer(sums_at, np.int32), _cleared(sums_at, depth, columns // 8)
    for start in range(0, columns * depth, length):
        weights = pointer(w + 4 * start, np.float32)
        for i in range(min(length, columns * depth - start)):
            sums[i] += _differing_bits(weights[i], np.float32(0))
    _fold(sums_at, depth, length)


@kernel
def _reach(x: int, rows: int, zero: int, high: int) -> int:
    """Return the least distance from the zero that no more than `high` inputs exceed."""
    widest_vectors()
    inputs, centre = pointer(x, np.float32), np.float32(zero)
    least, most = 0, FURTHEST - 1
    while least < most:
        middle, beyond = (least + most) // 2, np.int32(0)
        for k in range(rows):
            beyond = np.int32(beyond + (abs(inputs[k] - centre) > np.float32(middle)))
        least, most = (middle + 1, most) if beyond > high else (least, middle)
    return least


@kernel
def _add_drives(span_at: int, x: int, times: int, counts: int) -> None:
    """Add what the DACs apply for one vector to the counts of a span's rows."""
    span, inputs = pointer(span_at, np.int64), pointer(x, np.float32)
    rows, zero = span[ROWS], span[ZERO]
    reach = _reach(x, rows, zero, span[HIGH]) if span[HIGH] else FURTHEST
    for sign in range(span[SIGNS]):
        drives = pointer(span[DRIVES] + 4 * (2 * sign + 1) * FURTHEST, np.int32)
        sums = pointer(counts + 8 * (span[SLOT] + sign * rows), np.int64)
        for k in range(rows):
            sums[k] += times * drives[min(max(np.int64(inputs[k]) - zero, -reach), reach)]


@subroutine
def count(
    record: int,
    counts: int,
    scratch: int,
    x: int,
    w: int,
    lanes: int,
    times: int,
    vectors: int,
    groups: int,
    depth: int,
    columns: int,
) -> None:
    """Count float32 x[lanes, vectors, groups, depth], and w[groups, columns, depth] if it streams.

    Each lane stands for `times` samples. `scratch` has room for twice the inputs, as int32s.
    """
    header, inputs = pointer(record, np.int64), groups * depth
    totals, toggles = pointer(counts + 8 * header[TOTALS], np.int64), pointer(scratch, np.int32)
    streams = not header[SPAN_COUNT]
    if streams or not pointer(header[SPANS], np.int64)[DRIVES]:
        _toggles(x, lanes, vectors, inputs, scratch)
    totals[WORK] += times * lanes * vectors * (inputs * columns if streams else 1)
    for group in range(groups if streams else 0):
        _set_bits(w + 4 * group * columns * depth, columns, depth, scratch + 4 * inputs)
        set_bits, switched, paired = pointer(scratch + 4 * inputs, np.int32), 0, 0
        for k in range(depth):
            switched += toggles[group * depth + k]
            paired += toggles[group * depth + k] * set_bits[k]
        totals[INPUTS] += times * switched * columns
        totals[PRODUCTS] += times * paired
    for number in range(header[SPAN_COUNT]):
        span_at = header[SPANS] + 8 * SPAN_WORDS * number
        span = pointer(span_at, np.int64)
        if span[DRIVES]:
            for vector in range(lanes * vectors):
                _add_drives(span_at, x + 4 * (vector * inputs + span[INPUT]), times, counts)
        else:
            sums = pointer(counts + 8 * span[SLOT], np.int64)
            for k in range(span[ROWS]):
                sums[k] += times * toggles[span[INPUT] + k]


@subroutine
def pair(table: int, rects: int, counts: int, row_levels: int, to: int) -> None:
    """Write two float64s for each rectangle: the sum of its drives, and of drives times levels.

    `table` has three int64s for each: its first count, its first level, and how many there are.
    """
    fields, out = pointer(table, np.int64), pointer(to, np.float64)
    for rect in range(rects):
        drives = pointer(counts + 8 * fields[3 * rect], np.int64)
        levels = pointer(row_levels + 4 * fields[3 * rect + 1], np.int32)
        driven, paired = 0, 0.0
        for k in range(fields[3 * rect + 2]):
            driven += drives[k]
            paired += np.float64(drives[k]) * levels[k]
        out[2 * rect], out[2 * rect + 1] = driven, paired
