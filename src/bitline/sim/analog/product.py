"""A float32 matrix product in which each sum runs in one fixed order.

BLAS picks its order by the size of the call. Conductances are no whole numbers, so a batch's size
would move their sums by a last bit, and now and then an ADC's reading by a step.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitline._base.types import Array
from bitline.sim.native import has_feature, kernel

LANES = 16 if has_feature("avx512f") else 8
STRIP = 2 * LANES
# A tile of so many rows by 2 vectors, with what it loads, fills 16 registers, or AVX-512's 32.
TILE_ROWS = 12 if LANES == 16 else 6


def packed(matrix: Array) -> Array:
    """Lay a [depth, columns] matrix out as contiguous strips of columns, cache-line aligned."""
    (depth, columns), strips = matrix.shape, -(-matrix.shape[1] // STRIP)
    # `subsets` reads rows in fours, and so up to three beyond the last.
    memory = np.zeros((strips * depth + 3) * STRIP + 16, np.float32)
    result = memory[-memory.ctypes.data % 64 // 4 :][: strips * depth * STRIP]
    whole, rest = divmod(columns, STRIP)
    view = result.reshape(strips, depth, STRIP).swapaxes(0, 1)
    view[:, :whole] = matrix[:, : whole * STRIP].reshape(depth, whole, STRIP)
    view[:, -1, :rest] = matrix[:, whole * STRIP :]
    return result


def packed_in_groups(matrix: Array, group_rows: int) -> Array:
    """Pack each group of so many rows, one after another. Zeros fill up the last group."""
    depth, columns = matrix.shape
    if group_rows == depth:
        return packed(matrix)
    padded = np.pad(matrix, ((0, -depth % group_rows), (0, -columns % STRIP)))
    side_by_side = padded.reshape(-1, group_rows, padded.shape[1]).swapaxes(0, 1)
    return packed(side_by_side.reshape(group_rows, -1))


def emit_prefetch(builder: Any, line: Any) -> None:
    """Emit the code that asks for a line of memory, which may lie beyond any buffer."""
    flag = ir.IntType(32)
    kind = ir.FunctionType(ir.VoidType(), [line.type, flag, flag, flag])
    prefetch = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(prefetch, [line, flag(0), flag(2), flag(1)])  # to read data, into L2


def _generate_tile(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the LLVM code that multiplies TILE_ROWS rows of x by one strip, in registers."""
    x, strip, out, depth, pitch, ahead = args
    real, whole = ir.FloatType(), ir.IntType(64)
    vector, lane = ir.VectorType(real, LANES), ir.VectorType(ir.IntType(32), LANES)
    name, kind = f"llvm.fmuladd.v{LANES}f32", ir.FunctionType(vector, [vector] * 3)
    multiply_add = cgutils.get_or_insert_function(builder.module, kind, name)

    def at(base: Any, row: Any, row_length: Any, column: Any, item: Any) -> Any:
        element = builder.add(builder.mul(row, row_length), column)
        first = builder.inttoptr(base, real.as_pointer())
        return builder.bitcast(builder.gep(first, [element]), item.as_pointer())

    halves = whole(0), whole(LANES)
    sums = [
        [cgutils.alloca_once_value(builder, vector(None)) for _ in halves] for _ in range(TILE_ROWS)
    ]
    with cgutils.for_range(builder, depth) as loop:
        line = at(ahead, loop.index, whole(LANES), whole(0), ir.IntType(8))
        emit_prefetch(builder, line)
        weights = [
            builder.load(at(strip, loop.index, whole(STRIP), h, vector), align=4) for h in halves
        ]
        for row, row_sums in enumerate(sums):
            value = builder.load(at(x, whole(row), depth, loop.index, real))
            one = builder.insert_element(vector(None), value, ir.IntType(32)(0))
            spread = builder.shuffle_vector(one, one, lane(None))
            for total, factor in zip(row_sums, weights):
                builder.store(
                    builder.call(multiply_add, [spread, factor, builder.load(total)]), total
                )
    for row, row_sums in enumerate(sums):
        for total, half in zip(row_sums, halves):
            builder.store(builder.load(total), at(out, whole(row), pitch, half, vector), align=4)
    return context.get_dummy_value()


def _type_tile(_: Any, x: Any, strip: Any, out: Any, depth: Any, pitch: Any, ahead: Any) -> Any:
    return numba.void(*[numba.int64] * 6), _generate_tile


_tile: Callable[[int, int, int, int, int, int], None] = intrinsic(_type_tile)


@kernel
def multiply(x: int, rows: int, depth: int, strips: int, pitch: int, out: int) -> None:
    """Multiply x[rows, depth] by a packed matrix, into out[rows, pitch].

    The rows are rounded up to a whole tile.
    """
    for column in range(0, pitch, STRIP):
        strip = strips + 4 * column * depth
        for row in range(0, rows, TILE_ROWS):
            target = out + 4 * (row * pitch + column)
            # Weights come from far, so each tile asks for half of the next strip.
            ahead = strip + 4 * depth * (STRIP + row // TILE_ROWS % 2 * LANES)
            _tile(x + 4 * row * depth, strip, target, depth, pitch, ahead)
