"""REDUCE of products, as a depthwise layer has it, with the windows read where they lie.

Gathering them first would write each input once for each tap, and read it again.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitline.sim.decode.tables import INT8
from bitline.sim.decode.walk import COUNT, OUTSIDE, RUNS
from bitline.sim.moves import fill_with, keep_as_written, vector_at
from bitline.sim.native import Pointer, bytes_of, has_feature, kernel, pointer, widest_vectors

_LANES = 16 if has_feature("avx512f") else 8
_WORDS = ir.VectorType(ir.IntType(32), _LANES)


def _generate_vectors(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit a loop that adds so many vectors of x, times their int32 weights, to int32 sums."""
    vectors, *firsts = args
    with cgutils.for_range(builder, vectors) as loop:
        place = builder.mul(loop.index, vectors.type(_LANES))
        x, weights, sums = (vector_at(builder, first, place, _LANES) for first in firsts)
        inputs = builder.sext(builder.load(x, align=1), _WORDS)
        products = builder.mul(inputs, builder.load(weights, align=4))
        builder.store(builder.add(builder.load(sums, align=4), products), sums, align=4)
        body = builder.block
    keep_as_written(builder, body.terminator)
    return context.get_dummy_value()


def _type_vectors(_: Any, vectors: Any, x: Any, weights: Any, sums: Any) -> Any:
    return numba.void(numba.int64, x, weights, sums), _generate_vectors


_add_vectors: Callable[[int, Pointer, Pointer, Pointer], None] = intrinsic(_type_vectors)


@kernel
def _add_runs(
    runs: int, arena: int, dtype: Any, fill: int, count: int, rows: tuple[int, int, int]
) -> None:
    widest_vectors()
    listing, (out, weights, spare), place = pointer(runs, np.int64), rows, 0
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        source, left = arena + listing[run], listing[run + 1]
        if listing[run] == OUTSIDE:
            source = spare
            fill_with(left, pointer(spare, dtype), fill)
        while left:  # since a run may go on from one term's last output to the next one's first
            length = min(left, count - place)
            x, factors = pointer(source, dtype), pointer(weights, np.int32)
            sums = pointer(out + 4 * place, np.int32)
            _add_vectors(length // _LANES, x, factors, sums)
            for i in range(length - length % _LANES, length):
                sums[i] += x[i] * factors[i]
            source, weights = source + length * bytes_of(dtype), weights + 4 * length
            left, place = left - length, 0 if place + length == count else place + length


@kernel
def add_windows(
    runs: int, arena: int, kind: int, fill: int, count: int, rows: tuple[int, int, int]
) -> None:
    """Add the products of dense runs of INT8 or INT16 and a row of weights to `count` sums.

    The runs hold one term of all sums after another. `rows` are the sums, the weights and a spare.
    """
    if kind == INT8:
        _add_runs(runs, arena, np.int8, fill, count, rows)
    else:
        _add_runs(runs, arena, np.int16, fill, count, rows)
