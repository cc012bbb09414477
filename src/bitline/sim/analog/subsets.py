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

from bitline.sim.analog.product import LANES, STRIP, TILE_ROWS
from bitline.sim.native import kernel, pointer

_ROW_BYTES = 4 * STRIP
_QUARTETS_AT_ONCE = 16  # whose sums stay in the processor's nearest cache
_TABLE_BYTES = _QUARTETS_AT_ONCE * 16 * _ROW_BYTES
_ADDRESS, _VECTOR = ir.IntType(64), ir.VectorType(ir.FloatType(), LANES)
_HALVES = 0, 4 * LANES  # of a strip's row, in bytes
Place = tuple[int, int]  # of a tile: its address, and the bytes from each row to the next


def scratch_bytes(rows: int, depth: int) -> int:
    return 64 + _TABLE_BYTES + (rows + TILE_ROWS) * (_ROW_BYTES + 2 * (depth // 4 + 1))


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

        def tile(place: Any) -> list[list[Any]]:
            first, pitch = cgutils.unpack_tuple(builder, place)
            rows = (builder.add(first, builder.mul(pitch, _ADDRESS(n))) for n in range(TILE_ROWS))
            return [[_at(builder, row, half) for half in _HALVES] for row in rows]

        sums = [
            [cgutils.alloca_once_value(builder, builder.load(half, align=4)) for half in row]
            for row in tile(begun)
        ]
        with cgutils.for_range(builder, quartets) as loop:
            first = builder.add(picks, builder.mul(loop.index, _ADDRESS(2 * TILE_ROWS)))
            for row, row_sums in enumerate(sums):
                pick = builder.load(_at(builder, first, 2 * row, ir.IntType(16)))
                entry = builder.add(table, builder.zext(pick, _ADDRESS))
                for total, half in zip(row_sums, _HALVES):
                    picked = builder.load(_at(builder, entry, half), align=4)
                    builder.store(builder.fadd(builder.load(total), picked), total)
        for row_sums, row_targets in zip(sums, tile(to)):
            for total, target in zip(row_sums, row_targets):
                builder.store(builder.load(total), target, align=4)
        return context.get_dummy_value()

    place = numba.types.UniTuple(numba.int64, 2)
    return numba.void(*[numba.int64] * 3, place, place), generate


_tabulate: Callable[[int, int], None] = intrinsic(_type_tabulate)
_add_picked: Callable[[int, int, int, Place, Place], None] = intrinsic(_type_add_picked)


@kernel
def _write_picks(x: int, rows: int, depth: int, to: int) -> None:
    """Write the place in the table that each four inputs pick, as [tiles, quartets, TILE_ROWS]."""
    quartets = (depth + 3) // 4
    for row in range(rows):
        bits = pointer(x + 4 * row * depth, np.float32)
        first = row // TILE_ROWS * quartets * TILE_ROWS + row % TILE_ROWS
        picks = pointer(to + 2 * first, np.uint16)
        for quartet in range(quartets):
            k, subset = 4 * quartet, np.float32(0)
            if k + 4 <= depth:
                subset = bits[k] + 2 * bits[k + 1] + 4 * bits[k + 2] + 8 * bits[k + 3]
            else:
                for rest in range(depth - k):
                    subset += bits[k + rest] * (1 << rest)
            entry = quartet % _QUARTETS_AT_ONCE * 16 + np.int32(subset)
            picks[quartet * TILE_ROWS] = entry * _ROW_BYTES


@kernel
def multiply_bits(
    x: int, rows: int, depth: int, strips: int, pitch: int, out: int, scratch: int
) -> None:
    """Do as `multiply` does, for an x that has only zeros and ones."""
    table = scratch + -scratch % 64
    rows += -rows % TILE_ROWS
    # Unfinished sums lie side by side, since rows of `out` would drive the table from the cache.
    unfinished, quartets = table + _TABLE_BYTES, (depth + 3) // 4
    picks = unfinished + rows * _ROW_BYTES
    _write_picks(x, rows, depth, picks)
    for column in range(0, pitch, STRIP):
        for first in range(0, quartets, _QUARTETS_AT_ONCE):
            count = min(_QUARTETS_AT_ONCE, quartets - first)
            source = strips + 4 * column * depth + 4 * first * _ROW_BYTES
            for quartet in range(count):
                _tabulate(source + 4 * quartet * _ROW_BYTES, table + 16 * quartet * _ROW_BYTES)
            for row in range(0, rows, TILE_ROWS):
                kept = unfinished + row * _ROW_BYTES, _ROW_BYTES
                final = out + 4 * (row * pitch + column), 4 * pitch
                begun = kept if first else (table, 0)  # the empty subset's sum is zero
                own = picks + 2 * (row * quartets + first * TILE_ROWS)
                _add_picked(own, count, table, begun, kept if first + count < quartets else final)
