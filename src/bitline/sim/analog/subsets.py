"""The product for inputs that are all 0 or 1, as a DAC of one bit applies them.

The 16 sums of each four rows of conductances are made once for a block of inputs. Four inputs then
pick one of them, so one addition does the work of four multiply-adds. Each sum runs in one fixed
order, as in `product`, whose packed strips this reads.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitline.sim.analog.product import LANES, STRIP, TILE_ROWS, emit_prefetch
from bitline.sim.native import kernel, pointer, widest_vectors

_ROW_BYTES = 4 * STRIP
_QUARTETS_AT_ONCE = 16  # whose sums stay in the processor's nearest cache
_TABLE_BYTES = _QUARTETS_AT_ONCE * 16 * _ROW_BYTES
_ADDRESS, _VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_HALVES = 0, 4 * LANES  # of a strip's row, in bytes
# Products with these take the lowest bits of four bytes to the top: summed, or side by side.
_LOW_BITS, _GATHERING = np.uint32(0x01010101), np.uint32(0x10204080)
Place = tuple[int, int]  # of a tile: its address, and the bytes from each row to the next


def scratch_bytes(rows: int, depth: int) -> int:
    return 64 + _TABLE_BYTES + (rows + TILE_ROWS) * (_ROW_BYTES + 2 * (depth // 4 + 1)) + depth + 4


def _at(builder: Any, base: Any, offset: int, item: Any = _VECTOR) -> Any:
    return builder.inttoptr(builder.add(base, _ADDRESS(offset)), item.as_pointer())


def _type_tabulate(_: Any, rows: Any, table: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit the code that writes the sums of all subsets of four rows of a strip."""
        for half in _HALVES:
            sums = [_VECTOR(None)]
            for row in range(4):
                added = builder.load(_at(builder, args[0], row * _ROW_BYTES + half), align=4)
                sums += [builder.fadd(total, added) for total in sums]
            for subset, total in enumerate(sums):
                builder.store(total, _at(builder, args[1], subset * _ROW_BYTES + half), align=4)
        return context.get_dummy_value()

    return numba.void(numba.int64, numba.int64), generate


def _type_add_picked(_: Any, picks: Any, quartets: Any, table: Any, begun: Any, to: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        """Emit the code that adds the sums which TILE_ROWS rows of inputs pick to those begun."""
        picks, quartets, table, begun, to = args
        first_pick, picks_pitch = cgutils.unpack_tuple(builder, picks)

        def tile(place: Any) -> list[list[Any]]:
            first, pitch = cgutils.unpack_tuple(builder, place)
            rows = (builder.add(first, builder.mul(pitch, _ADDRESS(n))) for n in range(TILE_ROWS))
            return [[_at(builder, row, half) for half in _HALVES] for row in rows]

        sums = [
            [cgutils.alloca_once_value(builder, builder.load(half, align=4)) for half in row]
            for row in tile(begun)
        ]
        with cgutils.for_range(builder, quartets) as loop:
            first = builder.add(first_pick, builder.mul(loop.index, _ADDRESS(2)))
            for row, row_sums in enumerate(sums):
                own = builder.add(first, builder.mul(picks_pitch, _ADDRESS(row)))
                pick = builder.load(_at(builder, own, 0, ir.IntType(16)))
                entry = builder.add(table, builder.zext(pick, _ADDRESS))
                for total, half in zip(row_sums, _HALVES):
                    picked = builder.load(_at(builder, entry, half), align=4)
                    builder.store(builder.fadd(builder.load(total), picked), total)
        for row_sums, row_targets in zip(sums, tile(to)):
            for total, target in zip(row_sums, row_targets):
                builder.store(builder.load(total), target, align=4)
        return context.get_dummy_value()

    place = numba.types.UniTuple(numba.int64, 2)
    return numba.void(place, numba.int64, numba.int64, place, place), generate


def _type_prefetch(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        emit_prefetch(builder, builder.inttoptr(args[0], ir.IntType(8).as_pointer()))
        return context.get_dummy_value()

    return numba.void(numba.int64), generate


_prefetch: Callable[[int], None] = intrinsic(_type_prefetch)
_tabulate: Callable[[int, int], None] = intrinsic(_type_tabulate)
_add_picked: Callable[[Place, int, int, Place, Place], None] = intrinsic(_type_add_picked)


@kernel
def write_picks(x: int, depth: int, bits: int, row: int, powers: int, scratch: int) -> None:
    """Note what each of the low `bits` of a float32 vector of bytes picks, from `row` on.

    Each bit's count of ones goes to `powers`.
    """
    widest_vectors()
    quartets, inputs = (depth + 3) // 4, pointer(x, np.float32)
    codes, words = pointer(scratch, np.uint8), pointer(scratch, np.uint32)
    words[quartets - 1] = 0
    for k in range(depth):
        codes[k] = np.int32(inputs[k])
    for bit in range(bits):
        picks, ones = (
            pointer(scratch + 4 * quartets + 2 * (row + bit) * quartets, np.uint16),
            np.uint32(0),
        )
        for quartet in range(quartets):
            four = np.uint32(np.uint32(words[quartet] >> np.uint32(bit)) & _LOW_BITS)
            subset = np.uint32(four * _GATHERING) >> np.uint32(28)
            first = np.uint32(np.uint32(quartet) & np.uint32(_QUARTETS_AT_ONCE - 1)) * np.uint32(16)
            picks[quartet] = np.uint32(first + subset) * np.uint32(_ROW_BYTES)
            ones = np.uint32(ones + (np.uint32(four * _LOW_BITS) >> np.uint32(24)))
        pointer(powers, np.float32)[bit] = np.int32(ones)


@kernel
def multiply_bits(rows: int, depth: int, strips: int, pitch: int, out: int, scratch: int) -> None:
    """Do as `multiply` does, for the rows that `write_picks` has noted in `scratch`."""
    quartets, whole_tiles = (depth + 3) // 4, rows + -rows % TILE_ROWS
    picks = scratch + 4 * quartets
    for n in range(rows * quartets, whole_tiles * quartets):
        pointer(picks, np.uint16)[n] = 0
    rows, table = whole_tiles, picks + 2 * whole_tiles * quartets
    table += -table % 64
    # Unfinished sums lie side by side, since rows of `out` would drive the table from the cache.
    unfinished = table + _TABLE_BYTES
    for column in range(0, pitch, STRIP):
        for first in range(0, quartets, _QUARTETS_AT_ONCE):
            count = min(_QUARTETS_AT_ONCE, quartets - first)
            source = strips + 4 * column * depth + 4 * first * _ROW_BYTES
            for quartet in range(count):
                _tabulate(source + 4 * quartet * _ROW_BYTES, table + 16 * quartet * _ROW_BYTES)
            for row in range(0, rows, TILE_ROWS):
                # Conductances come from far, so each tile asks for a quartet of the next table's.
                ahead = source + 4 * _ROW_BYTES * (count + row // TILE_ROWS)
                for line in range(0, 4 * _ROW_BYTES, 64):
                    _prefetch(ahead + line)
                kept = unfinished + row * _ROW_BYTES, _ROW_BYTES
                final = out + 4 * (row * pitch + column), 4 * pitch
                begun = kept if first else (table, 0)  # the empty subset's sum is zero
                own = picks + 2 * (row * quartets + first), 2 * quartets
                _add_picked(own, count, table, begun, kept if first + count < quartets else final)
