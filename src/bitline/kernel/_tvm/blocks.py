"""Which loops become the dims of an instruction, and which stay loops."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise, permutations

from bitline.kernel._tvm.index import Index
from bitline.kernel._tvm.tree import Block, Body, Branch, Call, Loop, Range, Store, loads, values

_PRODUCT_DIMS = 3


def _is_product(store: Store) -> bool:
    return store.fold == "sum" and isinstance(store.value, Call) and store.value.fn == "mul"


def _sums(stores: Sequence[Store]) -> list[dict[object, int]]:
    indices: list[Index] = []
    for store in stores:
        indices += [store.dst.offset, *store.guards, *(x.offset for x in loads(store.value))]
        indices += [x for x in values(store.value) if isinstance(x, Index)]
    return [dict(own.terms) for index in indices for own in index.sums()]


def _merged(ranges: Sequence[Range], stores: Sequence[Store], adjacent: bool) -> tuple[Range, ...]:
    """Two loops that only ever appear as outer * extent + inner are one, with the outer at 0."""
    own, sums = list(ranges), _sums(stores)
    for outer, inner in pairwise(ranges) if adjacent else permutations(ranges, 2):
        length = inner.extent.constant
        plain = not inner.extent.terms and inner.start == Index()
        if plain and all(
            x.get(outer.variable, 0) == length * x.get(inner.variable, 0) for x in sums
        ):
            own[own.index(inner)] = Range(
                inner.variable, outer.start * length, outer.extent * length
            )
            own.remove(outer)
            return _merged(own, stores, adjacent)
    return tuple(own)


def _perfect(body: Body) -> tuple[list[Range], list[Store]] | None:
    """The loops and the stores, if the body is loops and tests around one stage."""
    match body:
        case (Store() as store,):
            return [], [store]
        case (Branch(test, then, ()),) if found := _perfect(then):
            return found[0], [replace(x, guards=(test, *x.guards)) for x in found[1]]
        case (Loop(own, inner),) if found := _perfect(inner):
            bounds = (bound for x in found[0] for bound in (x.start, x.extent))
            if not any(bound.uses(own.variable) for bound in bounds):
                return [own, *found[0]], found[1]
        case (first, Store() as step) if step.fold and (found := _perfect((first,))):
            start = found[1][-1]
            if found == ([], [start]) and start.dst == step.dst and not loads(start.value):
                return [], [start, step]
    return None


def _block(ranges: Sequence[Range], stores: Sequence[Store]) -> Body:
    ranges, inside = _merged(ranges, stores, adjacent=True), len(ranges)
    # Only a cache gives reuse, so a product of what is in global fetches it for each block anew.
    is_remote = any(x.array.scope == "global" for x in loads(stores[-1].value))
    if _is_product(stores[-1]) and is_remote and len(ranges) >= _PRODUCT_DIMS:
        inside = min(_PRODUCT_DIMS, len(ranges) - 1)
    outside = max(len(ranges) - inside, 0)
    body: Body = (Block(tuple((_merged(ranges[outside:], [x], False), x) for x in stores)),)
    for own in reversed(ranges[:outside]):
        body = (Loop(own, body),)
    return body


def in_blocks(body: Body) -> Body:
    if nest := _perfect(body):
        return _block(*nest)
    found: Body = ()
    for x in body:
        if nest := _perfect((x,)):
            found += _block(*nest)
        elif isinstance(x, Loop):
            found += (replace(x, body=in_blocks(x.body)),)
        elif isinstance(x, Branch):
            found += (Branch(x.test, in_blocks(x.then), in_blocks(x.otherwise)),)
        else:
            found += (x,)
    return found
