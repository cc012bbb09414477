"""Exact integer products of matrices, in the factors that this processor's dot product takes.

Where a byte has the wrong signedness for that, its top bit is flipped. The factor then differs from
the byte by an offset, whose product is added apart. Sums are int32s that wrap, as the chip's
accumulators do, so their order does not matter.
"""

import numpy as np

from bitline._base.types import Array
from bitline.sim.decode.tables import INT8, INT16
from bitline.sim.native import kernel, pointer, widest_vectors
from bitline.sim.values.access import FLIPPED
from bitline.sim.values.dots import FACTOR_BYTES, STRIP, TILE_ROWS, Input, Weight, tile_of

SIGNED_INPUTS = bool(np.issubdtype(Input, np.signedinteger))
_IN_A_WORD = 4 // FACTOR_BYTES

Rows = tuple[int, int]  # the address of a matrix, and the bytes from each row to the next
Inputs = tuple[int, int, int]  # likewise, and their offset
Sizes = tuple[int, int, int]  # the vectors, the depth and the columns

_whole_tile, _half_tile, _one_row = map(tile_of, (TILE_ROWS, TILE_ROWS // 2, 1))


@kernel
def factor_form(is_signed: bool, wants_signed: bool) -> tuple[int, int]:
    """Return the type of row that makes factors of some bytes, and the offset of those factors."""
    if FACTOR_BYTES > 1:
        return INT16, 0
    if is_signed == wants_signed:
        return INT8, 0
    return FLIPPED, -128 if is_signed else 128


def packed(weights: Array) -> Array:
    """Lay [columns, depth] weights out as words [strips, 1 + words of depth, STRIP].

    A strip's first row has the sum of each column.
    """
    columns, depth = weights.shape
    padded = np.zeros((columns + -columns % STRIP, depth + -depth % _IN_A_WORD), Weight)
    padded[:columns, :depth] = weights
    words = np.hstack([padded.sum(1, np.int32, keepdims=True), padded.view(np.int32)])
    return words.reshape(len(padded) // STRIP, STRIP, -1).swapaxes(1, 2).ravel()


@kernel
def pack(weights: int, columns: int, depth: int, to: int) -> None:
    """Do as `packed` does, for weights that are known only when the program runs."""
    widest_vectors()
    words, out = -(-depth // _IN_A_WORD), pointer(to, np.int32)
    height, unused_bits = 1 + words, 8 * FACTOR_BYTES * (-depth % _IN_A_WORD)
    for i in range(columns // STRIP * STRIP * height, (columns + -columns % STRIP) * height):
        out[i] = 0
    for column in range(columns):
        source, total = weights + FACTOR_BYTES * column * depth, np.int32(0)
        for k in range(depth):
            total = np.int32(total + pointer(source, Weight)[k])
        first = column // STRIP * STRIP * height + column % STRIP
        out[first] = total
        for word in range(words):
            out[first + (1 + word) * STRIP] = pointer(source, np.int32)[word]
        out[first + words * STRIP] &= 0xFFFFFFFF >> unused_bits  # which are the next column's


@kernel
def add_packed(x: Inputs, strips: int, sizes: Sizes, sums: Rows) -> None:
    """Add x[vectors, depth] times packed weights to int32 sums[vectors, columns].

    The padding's zeros are added to what follows a row of sums, so a strip must fit after the last.
    """
    widest_vectors()
    (vectors, depth, columns), (first, pitch, offset) = sizes, x
    words = -(-depth // _IN_A_WORD)
    for column in range(0, columns, STRIP):
        strip, row = strips + 4 * column * (1 + words), 0
        while row < vectors:
            inputs, out = first + row * pitch, sums[0] + row * sums[1] + 4 * column
            if row + TILE_ROWS <= vectors:
                _whole_tile(inputs, pitch, offset, strip, words, out, sums[1])
                row += TILE_ROWS
            elif row + TILE_ROWS // 2 <= vectors:
                _half_tile(inputs, pitch, offset, strip, words, out, sums[1])
                row += TILE_ROWS // 2
            else:
                _one_row(inputs, pitch, offset, strip, words, out, sums[1])
                row += 1


@kernel
def add_plain(x: Inputs, weights: int, sizes: Sizes, sums: Rows) -> None:
    """Do the same with weights[columns, depth], where packing them would not pay."""
    vectors, depth, columns = sizes
    for row in range(vectors):
        inputs = pointer(x[0] + row * x[1], Input)
        out = pointer(sums[0] + row * sums[1], np.int32)
        for column in range(columns):
            factors, total = pointer(weights + FACTOR_BYTES * column * depth, Weight), out[column]
            for k in range(depth):
                total = np.int32(total + np.int16(inputs[k] + x[2]) * factors[k])
            out[column] = total


@kernel
def add_constant(x: Inputs, weight: int, sizes: Sizes, sums: Rows) -> None:
    """Do the same where all weights have one value, which is the offset of some others."""
    vectors, depth, columns = sizes
    for row in range(vectors):
        inputs, total = pointer(x[0] + row * x[1], Input), np.int32(depth * x[2])
        for k in range(depth):
            total = np.int32(total + inputs[k])
        out = pointer(sums[0] + row * sums[1], np.int32)
        for column in range(columns):
            out[column] += total * weight
