"""Exact integer products, on the processor's instruction that multiplies int16s in pairs.

Bytes are widened to 16 bits first. AVX2's own instruction for bytes is quicker, but it saturates.
Sums are int32s that wrap, as the chip's accumulators do, so their order does not matter.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitline._base.types import Array
from bitline.sim.native import has_feature, kernel, pointer, widest_vectors

_LANES = 16 if has_feature("avx512bw") else 8  # of int32s in a register
STRIP = 2 * _LANES
# A tile of so many rows by 2 vectors, with what it loads, fills 16 registers, or AVX-512's 32.
_TILE_ROWS = 12 if _LANES == 16 else 6
_WORD, _ADDRESS = ir.IntType(32), ir.IntType(64)
_SUMS, _PAIRS = ir.VectorType(_WORD, _LANES), ir.VectorType(ir.IntType(16), 2 * _LANES)

Rows = tuple[int, int]  # the address of a matrix, and the bytes from each row to the next


def packed(weights: Array) -> Array:
    """Lay [columns, depth] weights out as int16s [strips, pairs of depth, STRIP, 2]."""
    columns, depth = weights.shape
    padded = np.zeros((columns + -columns % STRIP, depth + depth % 2), np.int16)
    padded[:columns, :depth] = weights
    pairs = padded.view(np.int32).reshape(len(padded) // STRIP, STRIP, -1)
    return pairs.swapaxes(1, 2).ravel().view(np.int16)


@kernel
def pack(weights: int, columns: int, depth: int, to: int) -> None:
    """Do as `packed` does, for int16 weights that are known only when the program runs."""
    pairs, out = (depth + 1) // 2, pointer(to, np.int32)
    for i in range(columns // STRIP * STRIP * pairs, (columns + -columns % STRIP) * pairs):
        out[i] = 0
    for column in range(columns):
        source = pointer(weights + 2 * column * depth, np.int32)
        first = column // STRIP * STRIP * pairs + column % STRIP
        for pair in range(pairs):
            out[first + pair * STRIP] = source[pair]
        if depth % 2:
            pointer(to + 4 * (first + (pairs - 1) * STRIP), np.int16)[1] = 0


def _paired_products(builder: Any, first: Any, second: Any) -> Any:
    """Emit the products of two vectors of int16s, with each two neighbours added."""
    if has_feature("avx2"):
        # Where the processor has VNNI, LLVM may join this and the addition after it.
        name = "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        kind = ir.FunctionType(_SUMS, [_PAIRS, _PAIRS])
        instruction = cgutils.get_or_insert_function(builder.module, kind, name)
        return builder.call(instruction, [first, second])
    wide = ir.VectorType(_WORD, 2 * _LANES)
    products = builder.mul(builder.sext(first, wide), builder.sext(second, wide))
    even, odd = (
        builder.shuffle_vector(products, products, _SUMS(list(range(start, 2 * _LANES, 2))))
        for start in (0, 1)
    )
    return builder.add(even, odd)


def _generate_tile(rows: int, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the LLVM code that adds so many rows of x, times one strip, to their sums."""
    x, x_pitch, strip, pairs, out, out_pitch = args

    def at(base: Any, row: Any, pitch: Any, offset: Any, item: Any) -> Any:
        address = builder.add(builder.add(base, builder.mul(row, pitch)), offset)
        return builder.inttoptr(address, item.as_pointer())

    halves = _ADDRESS(0), _ADDRESS(4 * _LANES)
    sums = [[cgutils.alloca_once_value(builder, _SUMS(None)) for _ in halves] for _ in range(rows)]
    with cgutils.for_range(builder, pairs) as loop:
        weights = [
            builder.load(at(strip, loop.index, _ADDRESS(4 * STRIP), half, _PAIRS), align=2)
            for half in halves
        ]
        place = builder.mul(loop.index, _ADDRESS(4))
        for row, row_sums in enumerate(sums):
            pair = builder.load(at(x, _ADDRESS(row), x_pitch, place, _WORD), align=2)
            one = builder.insert_element(_SUMS(None), pair, _WORD(0))
            spread = builder.bitcast(builder.shuffle_vector(one, one, _SUMS(None)), _PAIRS)
            for total, factor in zip(row_sums, weights):
                product = _paired_products(builder, spread, factor)
                builder.store(builder.add(builder.load(total), product), total)
    for row, row_sums in enumerate(sums):
        for total, half in zip(row_sums, halves):
            target = at(out, _ADDRESS(row), out_pitch, half, _SUMS)
            added = builder.add(builder.load(target, align=4), builder.load(total))
            builder.store(added, target, align=4)
    return context.get_dummy_value()


def _tile_of(rows: int) -> Callable[[int, int, int, int, int, int], None]:
    def tile(_: Any, x: Any, x_pitch: Any, strip: Any, pairs: Any, out: Any, pitch: Any) -> Any:
        return numba.void(*[numba.int64] * 6), partial(_generate_tile, rows)

    return intrinsic(tile)  # type: ignore[no-any-return]


_whole_tile, _half_tile, _one_row = map(_tile_of, (_TILE_ROWS, _TILE_ROWS // 2, 1))


@kernel
def add_packed(x: Rows, strips: int, sizes: tuple[int, int, int], sums: Rows) -> None:
    """Add int16 x[vectors, depth] times packed weights to int32 sums[vectors, columns].

    The padding's zeros are added to what follows a row of sums, so a strip must fit after the last.
    """
    widest_vectors()
    vectors, depth, columns = sizes
    pairs = (depth + 1) // 2
    for column in range(0, columns, STRIP):
        strip, row = strips + 4 * column * pairs, 0
        while row < vectors:
            inputs, out = x[0] + row * x[1], sums[0] + row * sums[1] + 4 * column
            if row + _TILE_ROWS <= vectors:
                _whole_tile(inputs, x[1], strip, pairs, out, sums[1])
                row += _TILE_ROWS
            elif row + _TILE_ROWS // 2 <= vectors:
                _half_tile(inputs, x[1], strip, pairs, out, sums[1])
                row += _TILE_ROWS // 2
            else:
                _one_row(inputs, x[1], strip, pairs, out, sums[1])
                row += 1


@kernel
def add_plain(x: Rows, weights: int, sizes: tuple[int, int, int], sums: Rows) -> None:
    """Do the same with int16 weights[columns, depth], where packing them would not pay."""
    vectors, depth, columns = sizes
    for row in range(vectors):
        inputs = pointer(x[0] + row * x[1], np.int16)
        out = pointer(sums[0] + row * sums[1], np.int32)
        for column in range(columns):
            factors, total = pointer(weights + 2 * column * depth, np.int16), out[column]
            for k in range(depth):
                total = np.int32(total + inputs[k] * factors[k])
            out[column] = total
