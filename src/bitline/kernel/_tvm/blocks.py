"""Which loops become the dims of an instruction, and which stay loops."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, permutations

from bitline.kernel._tvm.index import LoopIndex
from bitline.kernel._tvm.tree import (
    Body,
    Branch,
    BufferStore,
    ForLoop,
    NestBlock,
    Range,
    VectorCall,
    loads,
    values,
)

_PRODUCT_DIMS = 3


def _is_product(store: BufferStore) -> bool:
    return store.fold == "sum" and isinstance(store.value, VectorCall) and store.value.fn == "mul"


def _sums(stores: Sequence[BufferStore]) -> list[dict[object, int]]:
    """Return the terms of every sum in the stores' addresses, guards and values."""
    indices: list[LoopIndex] = []
    for store in stores:
        indices += [store.dst.offset, *store.guards, *(x.offset for x in loads(store.value))]
        indices += [x for x in values(store.value) if isinstance(x, LoopIndex)]
    return [dict(part.terms) for index in indices for part in index.sums()]


def _merged(
    ranges: Sequence[Range], stores: Sequence[BufferStore], adjacent: bool
) -> tuple[Range, ...]:
    """Merge each two loops that only appear as outer * extent + inner, with the outer at 0."""
    merged = list(ranges)
    sums = _sums(stores)
    for outer, inner in pairwise(ranges) if adjacent else permutations(ranges, 2):
        length = inner.extent.constant
        plain = not inner.extent.terms and inner.start == LoopIndex()
        if plain and all(
            x.get(outer.variable, 0) == length * x.get(inner.variable, 0) for x in sums
        ):
            merged[merged.index(inner)] = Range(
                inner.variable, outer.start * length, outer.extent * length
            )
            merged.remove(outer)
            return _merged(merged, stores, adjacent)
    return tuple(merged)


def _perfect(body: Body) -> tuple[list[Range], list[BufferStore]] | None:
    """Return the loops and the stores if the body is only loops and tests around one stage."""
    match body:
        case (BufferStore() as store,):
            return [], [store]
        case (Branch(test, then, ()),) if nest := _perfect(then):
            return nest[0], [replace(x, guards=(test, *x.guards)) for x in nest[1]]
        case (ForLoop(outer, inner),) if nest := _perfect(inner):
            bounds = (bound for x in nest[0] for bound in (x.start, x.extent))
            if not any(bound.uses(outer.variable) for bound in bounds):
                return [outer, *nest[0]], nest[1]
        case (first, BufferStore() as step) if step.fold and (nest := _perfect((first,))):
            start = nest[1][-1]
            if nest == ([], [start]) and start.dst == step.dst and not loads(start.value):
                return [], [start, step]
    return None


def _block(ranges: Sequence[Range], stores: Sequence[BufferStore]) -> Body:
    """Turn a nest's inner loops into one block, and keep its outer ones as loops."""
    inside = len(ranges)
    ranges = _merged(ranges, stores, adjacent=True)
    # Only a cache gives reuse, so a product of what is in global fetches it for each block anew.
    is_remote = any(x.array.scope == "global" for x in loads(stores[-1].value))
    if _is_product(stores[-1]) and is_remote and len(ranges) >= _PRODUCT_DIMS:
        inside = min(_PRODUCT_DIMS, len(ranges) - 1)
    outside = max(len(ranges) - inside, 0)
    body: Body = (NestBlock(tuple((_merged(ranges[outside:], [x], False), x) for x in stores)),)
    for outer in reversed(ranges[:outside]):
        body = (ForLoop(outer, body),)
    return body


def in_blocks(body: Body) -> Body:
    """Return the body with each perfect loop nest turned into a block."""
    if nest := _perfect(body):
        return _block(*nest)
    result: Body = ()
    for x in body:
        if nest := _perfect((x,)):
            result += _block(*nest)
        elif isinstance(x, ForLoop):
            result += (replace(x, body=in_blocks(x.body)),)
        elif isinstance(x, Branch):
            result += (Branch(x.test, in_blocks(x.then), in_blocks(x.otherwise)),)
        else:
            result += (x,)
    return result
