"""This processor's instruction for dot products, and a tile of a matrix product on it.

The instruction multiplies the factors in a word of 32 bits by those in another, and adds the
products to an int32. VNNI and Arm's SDOT take four bytes to a word. Other processors take two
int16s, since AVX2's own instruction for bytes saturates.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy._core._multiarray_umath import __cpu_features__

from bitline.sim.native import add_attribute, has_feature

# LLVM does not ask an Arm processor about SDOT, and NumPy does. NUMBA_CPU_NAME overrules that.
_HAS_SDOT = has_feature("dotprod") or (not numba.config.CPU_NAME and __cpu_features__["ASIMDDP"])
_HAS_WIDE_VNNI = has_feature("avx512vnni") and has_feature("avx512vl")
_HAS_VNNI = _HAS_WIDE_VNNI or has_feature("avxvnni")
_IS_WIDE = has_feature("avx512bw") and _HAS_VNNI == _HAS_WIDE_VNNI
_LANES = 4 if _HAS_SDOT else 16 if _IS_WIDE else 8  # of int32s in a register

Input: Any = np.uint8 if _HAS_VNNI else np.int8 if _HAS_SDOT else np.int16
Weight: Any = np.int8 if _HAS_VNNI or _HAS_SDOT else np.int16
FACTOR_BYTES: int = np.dtype(Weight).itemsize
STRIP = 2 * _LANES  # the columns of a tile
# A tile of so many rows, with what it loads, fills 16 registers, or the 32 of AVX-512 and Arm.
TILE_ROWS = 6 if _LANES == 8 else 12

_WORD, _ADDRESS = ir.IntType(32), ir.IntType(64)
_WORDS = ir.VectorType(_WORD, _LANES)


def _call(builder: Any, name: str, *operands: Any) -> Any:
    kind = ir.FunctionType(_WORDS, [operand.type for operand in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def _with_dots(builder: Any, sums: Any, inputs: Any, weights: Any) -> Any:
    """Emit the sums, with the dot product of each two words added."""
    if _HAS_VNNI:
        return _call(builder, f"llvm.x86.avx512.vpdpbusd.{32 * _LANES}", sums, inputs, weights)
    factors = ir.VectorType(ir.IntType(8 * FACTOR_BYTES), 4 * _LANES // FACTOR_BYTES)
    inputs, weights = builder.bitcast(inputs, factors), builder.bitcast(weights, factors)
    if _HAS_SDOT:
        add_attribute(builder, "target-features", "+neon,+dotprod")
        return _call(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", sums, inputs, weights)
    if has_feature("avx2"):
        name = "llvm.x86.avx512.pmaddw.d.512" if _LANES == 16 else "llvm.x86.avx2.pmadd.wd"
        return builder.add(sums, _call(builder, name, inputs, weights))
    wide = ir.VectorType(_WORD, 2 * _LANES)
    products = builder.mul(builder.sext(inputs, wide), builder.sext(weights, wide))
    even, odd = (
        builder.shuffle_vector(products, products, _WORDS(list(range(start, 2 * _LANES, 2))))
        for start in (0, 1)
    )
    return builder.add(sums, builder.add(even, odd))


def _spread(builder: Any, word: Any) -> Any:
    one = builder.insert_element(_WORDS(None), word, _WORD(0))
    return builder.shuffle_vector(one, one, _WORDS(None))


def _generate_tile(rows: int, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """Emit the LLVM code that adds so many rows of x, times one strip, to their sums.

    The strip's first row is the sum of each column, which gives the product of the inputs' offset.
    """
    x, x_pitch, x_offset, strip, words, out, out_pitch = args

    def at(base: Any, row: Any, pitch: Any, offset: Any, item: Any) -> Any:
        address = builder.add(builder.add(base, builder.mul(row, pitch)), offset)
        return builder.inttoptr(address, item.as_pointer())

    def strip_row(row: Any) -> list[Any]:
        places = (at(strip, row, _ADDRESS(4 * STRIP), half, _WORDS) for half in halves)
        return [builder.load(place, align=1) for place in places]

    halves = _ADDRESS(0), _ADDRESS(4 * _LANES)
    offsets = _spread(builder, builder.trunc(x_offset, _WORD))
    firsts = [builder.mul(column_sums, offsets) for column_sums in strip_row(_ADDRESS(0))]
    sums = [[cgutils.alloca_once_value(builder, first) for first in firsts] for _ in range(rows)]
    with cgutils.for_range(builder, words) as loop:
        weights = strip_row(builder.add(loop.index, _ADDRESS(1)))
        place = builder.mul(loop.index, _ADDRESS(4))
        for row, row_sums in enumerate(sums):
            word = builder.load(at(x, _ADDRESS(row), x_pitch, place, _WORD), align=1)
            inputs = _spread(builder, word)
            for total, factors in zip(row_sums, weights):
                builder.store(_with_dots(builder, builder.load(total), inputs, factors), total)
    for row, row_sums in enumerate(sums):
        for total, half in zip(row_sums, halves):
            target = at(out, _ADDRESS(row), out_pitch, half, _WORDS)
            added = builder.add(builder.load(target, align=4), builder.load(total))
            builder.store(added, target, align=4)
    return context.get_dummy_value()


def tile_of(rows: int) -> Callable[[int, int, int, int, int, int, int], None]:
    def tile(
        _: Any, x: Any, x_pitch: Any, x_offset: Any, strip: Any, words: Any, out: Any, pitch: Any
    ) -> Any:
        return numba.void(*[numba.int64] * 7), partial(_generate_tile, rows)

    return intrinsic(tile)  # type: ignore[no-any-return]
