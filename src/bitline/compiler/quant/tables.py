"""Functions of one integer as look-up tables."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.expr import Expr, call
from bitline.compiler.quant.affine import NodeOperands, Part, RoundingTarget, bits, int_type

DIRECT_ENTRIES = 512  # enough for the difference of two bytes
_KEPT_BITS = 7  # of a wide input, which gives 64 straight pieces for each doubling
_FRACTION_BITS = 8  # of knots, so that only the interpolated value is rounded
_PIECES = 1 << (_KEPT_BITS - 1)


def is_direct(x: Part) -> bool:
    return x.high - x.low < DIRECT_ENTRIES


def tabulate(
    function: Callable[[Array], Array],
    x: Part,
    target: RoundingTarget | None,
    operands: NodeOperands,
) -> Part:
    """Return `function` of the integers of `x` as a table, on the target or else on a fine step.

    A wide input is interpolated between knots that crowd towards 0, as floats do, so that roots
    and logarithms keep their relative precision.
    """
    first, last = (x.low, x.high) if is_direct(x) else (_piece(x.low), _piece(x.high) + 1)
    indices = np.arange(first, last + 1)
    with np.errstate(all="ignore"):
        values = function(indices if is_direct(x) else _knots(indices))
    fraction = 0
    if values.dtype.kind == "f":
        target = target or _fitted(values)
        if not is_direct(x) and target.dtype != "int32":
            fraction = _FRACTION_BITS
        values = _finer(target, fraction).steps(values)
    # A look-up holds to the ends of its table, so runs there need not be stored.
    changes = np.flatnonzero(values[1:] != values[:-1])
    start, stop = (int(changes[0]), int(changes[-1]) + 2) if len(changes) else (0, 1)
    table, offset = operands.array(values[start:stop], "table"), -(first + start)
    if is_direct(x):
        expr = call("lookup", x.expr, table, offset, dtype=table.dtype)
    else:
        assert target is not None
        ends = (0, target.low, target.high)
        left, rise = _interpolated(x, table, offset)
        expr = call("rescale_up", left, rise, 1, fraction, *ends, dtype=target.dtype)
    part = Part(expr, int(values.min()) >> fraction, -(-int(values.max()) >> fraction))
    return replace(part, gain=target.scale) if target else part


def _fitted(values: Array) -> RoundingTarget:
    limit = 2**30
    largest = float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
    return RoundingTarget(np.asarray(2.0 ** bits(largest) / limit), 0, -limit, limit, "int32")


def _finer(target: RoundingTarget, fraction: int) -> RoundingTarget:
    if not fraction:
        return target
    zero, low, high = (end << fraction for end in (target.zero, target.low, target.high))
    return RoundingTarget(target.scale / 2**fraction, zero, low, high, "int32")


def _piece(x: int) -> int:
    dropped = max(bits(abs(x)) - _KEPT_BITS, 0)
    return (x >> dropped) + (dropped if x > 0 else -dropped) * _PIECES


def _knots(pieces: Array) -> Array:
    """Return where each piece of a table starts. This is the inverse of `_piece`."""
    dropped = np.maximum(np.abs(pieces) // _PIECES - 1, 0)
    return np.asarray(np.sign(pieces) * ((np.abs(pieces) - dropped * _PIECES) << dropped))


def _interpolated(x: Part, table: Expr, offset: int) -> tuple[Expr, Expr]:
    """Return the value at the knot before `x`, and the rise from there."""

    def fn(name: str, *args: Expr | int) -> Expr:
        return call(name, *args, dtype=int_type(2 * x.reach))

    dropped = fn("max", fn("sub", fn("bits", x.expr), _KEPT_BITS), 0)
    top = fn("shr", x.expr, dropped)
    octave = dropped if x.low >= 0 else fn("mul", dropped, fn("sign", x.expr))
    piece = fn("mad", octave, _PIECES, top)
    left, right = (call("lookup", piece, table, offset + i, dtype=table.dtype) for i in (0, 1))
    along = fn("sub", x.expr, fn("shl", top, dropped))
    rise = call("mul", call("sub", right, left, dtype="int64"), along, dtype="int64")
    return left, call("shr", rise, dropped, dtype="int64")
