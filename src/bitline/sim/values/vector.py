"""The vector unit's arithmetic, on rows of operands. `rows` points to out, a, b, c, d."""

import math
from typing import Any, get_args

import numpy as np

from bitline.hardware.isa.instructions import Function, Reduction
from bitline.sim.decode.tables import FLOAT32, INT32, INT64
from bitline.sim.native import kernel, pointer, widest_vectors

(
    CAST, ADD, SUB, MUL, DIV, REM, POW, MAX, MIN, MAD, NEG, ABS, SIGN,
    EQ, LT, LE, SELECT, AND, OR, XOR, SHL, SHR, BITS,
    FLOOR, CEIL, ROUND, SQRT, EXP, LOG, TANH, SIGMOID, ERF, SIN, COS, ATAN,
) = range(len(get_args(Function)))  # fmt: skip
SUM, LARGEST, SMALLEST = range(len(get_args(Reduction)))
Rows = tuple[int, int, int, int, int]
_SHORT_ROW = 8  # elements; a tuned guess at where a call costs more than the row


@kernel
def _on_either(fn: int, count: int, rows: Rows, work: Any) -> bool:
    """Apply a function that reads the same for integers and floats; False if it is none such."""
    widest_vectors()
    out, a = pointer(rows[0], work), pointer(rows[1], work)
    b, c = pointer(rows[2], work), pointer(rows[3], work)
    # The common ones have loops of their own, which LLVM vectorises.
    if fn == ADD:
        for i in range(count):
            out[i] = a[i] + b[i]
    elif fn == MUL:
        for i in range(count):
            out[i] = a[i] * b[i]
    elif fn == MAD:
        for i in range(count):
            out[i] = a[i] * b[i] + c[i]
    elif fn in (MAX, MIN):
        for i in range(count):
            out[i] = a[i] if (a[i] > b[i]) == (fn == MAX) else b[i]
    elif fn in (EQ, LT, LE):
        for i in range(count):
            out[i] = (fn != LT and a[i] == b[i]) or (fn != EQ and a[i] < b[i])
    elif fn == SUB:
        for i in range(count):
            out[i] = a[i] - b[i]
    elif fn in (CAST, NEG, ABS):
        for i in range(count):
            out[i] = -a[i] if fn == NEG or (fn == ABS and a[i] < 0) else a[i]
    elif fn == SIGN:
        for i in range(count):
            out[i] = 1 if a[i] > 0 else -1 if a[i] < 0 else 0
    elif fn == SELECT:
        for i in range(count):
            out[i] = b[i] if a[i] != 0 else c[i]
    else:
        return False
    return True


@kernel
def _integer(fn: int, a: int, b: int) -> int:
    """Return one of the vector unit's integer functions of two numbers."""
    if fn in (DIV, REM):
        quotient = 0 if b == 0 else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return quotient if fn == DIV or b == 0 else a - quotient * b
    if fn == POW:
        result, rest = int(b >= 0 or abs(a) == 1), abs(b)
        while rest > 0:
            if rest & 1:
                result *= a
            a, rest = a * a, rest >> 1
        return result
    if fn == SHL:
        return a << b if 0 <= b < 64 else 0
    if fn == SHR:
        return a >> (b if 0 <= b < 64 else 63)
    if fn == BITS:
        length, rest = 0, abs(a)
        while rest > 0:
            length, rest = length + 1, rest >> 1
        return length
    return a & b if fn == AND else a | b if fn == OR else a ^ b


@kernel
def _real(fn: int, a: Any, b: Any) -> Any:
    if fn == REM:
        return np.fmod(a, b)
    if fn == POW:
        return a**b
    if fn in (FLOOR, CEIL, ROUND):
        return np.floor(a) if fn == FLOOR else np.ceil(a) if fn == CEIL else np.rint(a)
    if fn in (SQRT, EXP, LOG):
        return np.sqrt(a) if fn == SQRT else np.exp(a) if fn == EXP else np.log(a)
    if fn == SIGMOID:
        return np.float32(1) / (np.float32(1) + np.exp(-a))
    if fn in (TANH, ERF):
        return np.tanh(a) if fn == TANH else math.erf(a)
    return np.sin(a) if fn == SIN else np.cos(a) if fn == COS else np.arctan(a)


@kernel
def needs_int64(fn: int) -> bool:
    """Return whether `vec` computes an integer function only on int64s."""
    return DIV <= fn <= POW or fn in (SHL, BITS)


@kernel
def _on_words(fn: int, count: int, rows: Rows) -> None:
    """Apply AND, OR, XOR or SHR to int32s."""
    widest_vectors()
    out, a, b = pointer(rows[0], np.int32), pointer(rows[1], np.int32), pointer(rows[2], np.int32)
    if fn == SHR:
        for i in range(count):
            out[i] = a[i] >> (b[i] & 31 if 0 <= b[i] < 32 else 31)
    else:
        for i in range(count):
            out[i] = a[i] & b[i] if fn == AND else a[i] | b[i] if fn == OR else a[i] ^ b[i]


@kernel
def vec(fn: int, work: int, count: int, rows: Rows) -> None:
    if work == INT32:
        if not _on_either(fn, count, rows, np.int32):
            _on_words(fn, count, rows)
    elif work == INT64:
        if not _on_either(fn, count, rows, np.int64):
            whole = pointer(rows[0], np.int64)
            p, q = pointer(rows[1], np.int64), pointer(rows[2] or rows[1], np.int64)
            for i in range(count):
                whole[i] = _integer(fn, p[i], q[i])
    elif not _on_either(fn, count, rows, np.float32):
        out = pointer(rows[0], np.float32)
        a, b = pointer(rows[1], np.float32), pointer(rows[2] or rows[1], np.float32)
        if fn == DIV:
            for i in range(count):
                out[i] = a[i] / b[i]
        else:
            for i in range(count):
                out[i] = _real(fn, a[i], b[i])


@kernel
def _fold(fn: int, first: int, count: int, terms: int, rows: Rows, work: Any) -> None:
    """Fold the terms from `first` on into out, one output at a time, which suits short rows."""
    out, a = pointer(rows[0], work), pointer(rows[1], work)
    for i in range(count):
        total = out[i]
        if fn == SUM:
            for term in range(first, terms):
                total = work(a[term * count + i] + total)
        else:
            for term in range(first, terms):
                x = a[term * count + i]
                total = x if (x > total) == (fn == LARGEST) else total
        out[i] = total


@kernel
def _add_products(count: int, terms: int, rows: Rows) -> None:
    """Add `terms` rows of the products of int32s to out, in one pass over them."""
    widest_vectors()
    out = pointer(rows[0], np.int32)
    for start in range(0, 4 * count * terms, 4 * count):
        a, b = pointer(rows[1] + start, np.int32), pointer(rows[2] + start, np.int32)
        for i in range(count):
            out[i] += a[i] * b[i]


@kernel
def reduce(fn: int, work: int, keep: bool, count: int, terms: int, rows: Rows) -> None:
    """Fold `terms` rows of `count` elements, which lie one after another in a, into out.

    If there is a b, their products with it are folded, for which c has room.
    """
    out, source = rows[0], rows[1]
    if rows[2] and work == INT32 and count >= _SHORT_ROW:  # which is a sum, as in a depthwise layer
        for i in range(0 if keep else count):
            pointer(out, np.int32)[i] = 0
        _add_products(count, terms, rows)
        return
    if rows[2]:
        source = rows[3]
        vec(np.int64(MUL), work, count * terms, (source, rows[1], rows[2], 0, 0))  # type: ignore[arg-type]
    item = 8 if work == INT64 else 4
    combine = ADD if fn == SUM else MAX if fn == LARGEST else MIN
    first = min(terms, 1) if count < _SHORT_ROW else terms  # a call costs more than a short row
    for term in range(first):
        row = source + term * count * item
        vec(combine if term or keep else CAST, work, count, (out, row, out, 0, 0))
    rest = out, source, 0, 0, 0
    if first < terms and work == FLOAT32:
        _fold(fn, first, count, terms, rest, np.float32)
    elif first < terms and work == INT32:
        _fold(fn, first, count, terms, rest, np.int32)
    elif first < terms:
        _fold(fn, first, count, terms, rest, np.int64)
