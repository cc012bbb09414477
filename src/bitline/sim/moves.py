"""Loops that move, fill or compare one run of integers, written as LLVM code.

Most runs have some tens of elements. LLVM's own vector loops are made for thousands, and spend
longer on their checks and their remainders than on such a run. These end with one more vector,
which overlaps the one before it.
"""

from collections.abc import Callable
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from bitline.sim.native import Pointer, has_feature

_REGISTER_BYTES = 64 if has_feature("avx512bw") else 32
_MOST_ELEMENTS, _FEW_ELEMENTS = 32, 4  # in a vector, and in one for the runs that are too short
_COUNT = ir.IntType(64)


def keep_as_written(builder: Any, branch: Any) -> None:
    """Tell LLVM neither to unroll nor to vectorise the loop that a branch closes."""
    module = builder.module
    names = "llvm.loop.unroll.disable", "llvm.loop.disable_nonforced"
    hints = [module.add_metadata([name]) for name in names]
    loop = ir.MDValue(module, [], name=str(len(module.metadata)))
    loop.operands = loop, *hints  # a loop's description must start with itself
    branch.set_metadata("llvm.loop", loop)


def _emit_loops(
    builder: Any, count: Any, is_dense: Any, item_bytes: int, body: Callable[[Any, int], None]
) -> None:
    """Emit `body` for places and widths that cover so many elements. Vectors need a dense run."""
    done = builder.append_basic_block()
    for width in min(_REGISTER_BYTES // item_bytes, _MOST_ELEMENTS), _FEW_ELEMENTS, 1:
        last = builder.sub(count, _COUNT(width))
        fits = builder.icmp_signed(">=", last, _COUNT(0))
        before, loop, narrower = builder.block, *(builder.append_basic_block() for _ in range(2))
        builder.cbranch(fits if width == 1 else builder.and_(fits, is_dense), loop, narrower)
        builder.position_at_end(loop)
        place = builder.phi(_COUNT)
        body(place, width)
        following = builder.add(place, _COUNT(width))
        following = builder.select(builder.icmp_signed("<", following, last), following, last)
        place.add_incoming(_COUNT(0), before)
        place.add_incoming(following, loop)
        keep_as_written(builder, builder.cbranch(builder.icmp_signed("<", place, last), loop, done))
        builder.position_at_end(narrower)
    builder.branch(done)
    builder.position_at_end(done)


def vector_at(builder: Any, first: Any, place: Any, width: int) -> Any:
    kind = ir.VectorType(first.type.pointee, width)
    return builder.bitcast(builder.gep(first, [place]), kind.as_pointer())


def _repeated(builder: Any, number: Any, item: Any, width: int) -> Any:
    lane = ir.IntType(32)
    one = builder.insert_element(
        ir.VectorType(item, width)(None), builder.trunc(number, item), lane(0)
    )
    return builder.shuffle_vector(one, one, ir.VectorType(lane, width)(None))


def _generate_move(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    count, source, source_stride, target, target_stride, flips = args
    read, written = source.type.pointee, target.type.pointee
    widen = builder.sext if signature.args[1].dtype.signed else builder.zext
    convert = widen if read.width < written.width else builder.trunc

    def body(place: Any, width: int) -> None:
        strides = (source_stride, target_stride) if width == 1 else (_COUNT(1), _COUNT(1))
        here, there = (
            vector_at(builder, first, builder.mul(place, stride), width)
            for first, stride in zip((source, target), strides)
        )
        values = convert(builder.load(here, align=1), ir.VectorType(written, width))
        if written.width == read.width == 8:
            values = builder.xor(values, _repeated(builder, flips, written, width))
        builder.store(values, there, align=1)

    are_ones = (builder.icmp_signed("==", x, _COUNT(1)) for x in (source_stride, target_stride))
    _emit_loops(builder, count, builder.and_(*are_ones), max(read.width, written.width) // 8, body)
    return context.get_dummy_value()


def _generate_fill(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    count, target, value = args

    def body(place: Any, width: int) -> None:
        values = _repeated(builder, value, target.type.pointee, width)
        builder.store(values, vector_at(builder, target, place, width), align=1)

    _emit_loops(builder, count, cgutils.true_bit, target.type.pointee.width // 8, body)
    return context.get_dummy_value()


def _generate_equal(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    count, first, value = args
    width = 8 * _REGISTER_BYTES // first.type.pointee.width
    wanted = _repeated(builder, value, first.type.pointee, width)
    equal = cgutils.alloca_once_value(builder, _COUNT(0))
    with cgutils.for_range(builder, builder.sdiv(count, _COUNT(width))) as loop:
        values = builder.load(vector_at(builder, first, builder.load(equal), width), align=1)
        flags = builder.bitcast(builder.icmp_signed("!=", values, wanted), ir.IntType(width))
        with builder.if_then(builder.icmp_unsigned("!=", flags, flags.type(0))):
            loop.do_break()
        builder.store(builder.add(builder.load(equal), _COUNT(width)), equal)
    return builder.load(equal)


def _type_equal(_: Any, count: Any, first: Any, value: Any) -> Any:
    return numba.int64(numba.int64, first, numba.int64), _generate_equal


def _type_move(
    _: Any, count: Any, source: Any, stride: Any, target: Any, target_stride: Any, flips: Any
) -> Any:
    whole = numba.int64
    return numba.void(whole, source, whole, target, whole, whole), _generate_move


def _type_fill(_: Any, count: Any, target: Any, value: Any) -> Any:
    return numba.void(numba.int64, target, numba.int64), _generate_fill


# Move so many elements, from and to places that are so many apart, and which must not overlap.
# Integers wrap. From bytes to bytes, the bits that the last argument has are flipped.
move: Callable[[int, Pointer, int, Pointer, int, int], None] = intrinsic(_type_move)
fill_with: Callable[[int, Pointer, int], None] = intrinsic(_type_fill)
# How many of the first elements have a value, counted in whole vectors.
equal_at_least: Callable[[int, Pointer, int], int] = intrinsic(_type_equal)
