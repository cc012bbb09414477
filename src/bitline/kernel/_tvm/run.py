"""A function's statements as a kernel: the loops around its blocks run as the kernel is built."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from bitline.errors import BitlineError
from bitline.hardware.chip.schema import SCOPES, Chip, Scope
from bitline.kernel._build.builder import Kernel
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._build.trace import MAX_OPERATIONS
from bitline.kernel._tvm import blocks
from bitline.kernel._tvm.index import Box, LoopIndex, in_boxes, of
from bitline.kernel._tvm.staging import TiledStore, part_of
from bitline.kernel._tvm.tree import (
    Body,
    Branch,
    BufferLoad,
    BufferStore,
    ForLoop,
    NestBlock,
    Range,
    TvmBuffer,
    Value,
    VectorCall,
    loads,
    refusal,
    values,
    walk,
    written,
)

_FIRST, _COUNT = -1, -2  # the variables for a core's share of a parallel loop


@dataclass(frozen=True)
class Phase:
    """A phase is a statement at the top of the function. Cores meet between two phases."""

    body: Body
    rounds: int  # that the cores share out, if it is a parallel loop
    everywhere: bool  # it only fills caches, so each core needs it


def _operations(body: Body) -> int:
    """Return about how many blocks run. Tests may skip some."""
    total = 0
    for statement in body:
        if isinstance(statement, ForLoop):
            total += max(statement.range.extent.constant, 1) * _operations(statement.body)
        elif isinstance(statement, Branch):
            total += _operations(statement.then)
        elif isinstance(statement, NestBlock):
            total += 1
    return total


def phases(body: Body) -> list[Phase]:
    """Split a function into phases, and decide which of them the cores share out.

    Cores have separate caches, so loops are spread only if no core fills one for another.
    """
    kept = {x for x in body if isinstance(x, TvmBuffer) and x.scope != "global"}
    writes = [written((x,)) for x in body]
    rounds = [
        x.range.extent.constant
        if isinstance(x, ForLoop) and x.parallel and not x.range.extent.terms
        else 0
        for x in body
    ]
    remote = [any(x.scope == "global" for x in arrays) for arrays in writes]
    if any(arrays & kept and (count or far) for arrays, count, far in zip(writes, rounds, remote)):
        rounds = [0] * len(body)
    parts = []
    for x, count, far in zip(body, rounds, remote):
        if isinstance(x, ForLoop) and count:
            x = replace(x, range=Range(x.range.variable, of(_FIRST), of(_COUNT)))
        parts.append(Phase(blocks.in_blocks((x,)), count, not far))
    if (total := sum(_operations(x.body) for x in parts)) > MAX_OPERATIONS:
        raise BitlineError(
            f"the schedule runs about {total:,} blocks, and the limit is {MAX_OPERATIONS:,}: use "
            "larger tiles, or compute its caches at an outer loop"
        )
    return parts


def _region(x: Tensor) -> object:
    """Return a key that is equal for views of the same elements, in whatever dims."""
    dims: list[tuple[int, int]] = []
    for stride, length in sorted(pair for pair in zip(x._strides, x.shape) if pair[0]):
        if dims and dims[-1][0] * dims[-1][1] == stride:
            dims[-1] = dims[-1][0], dims[-1][1] * length
        else:
            dims.append((stride, length))
    return x._offset, *dims


def _is_neutral(value: Value, fn: str, dtype: str) -> bool:
    """Tell whether a value is the identity of the reduction `fn`, such as 0 for a sum."""
    if not isinstance(value, int | float) or fn == "sum" or dtype == "bool":
        return value == (1 if fn == "min" else 0)
    limits = np.finfo(dtype) if "float" in dtype else np.iinfo(dtype)
    return bool(value <= limits.min if fn == "max" else value >= limits.max)


@dataclass
class _CoreBuilder:
    """This runs one core's statements, and so calls its kernel builder for each block."""

    k: Kernel
    tensors: dict[TvmBuffer, Tensor]
    slots: dict[TvmBuffer, int]
    stages: dict[int, TiledStore]  # by the id of the store
    private: set[TvmBuffer]  # in global, and yet each core's own
    variables: dict[int, int] = field(default_factory=dict)

    def run(self, body: Body) -> None:
        here = Box((), {}, self.variables)
        for x in body:
            if isinstance(x, NestBlock):
                self._block(x)
            elif isinstance(x, TvmBuffer):
                name = f"{x.name} of core {self.k.core}" if x in self.private else x.name
                self.tensors[x] = self.k.alloc(
                    name, x.scope, x.shape, x.dtype, buffering=self.slots[x]
                )
            elif isinstance(x, Branch):
                self.run(x.then if here.holds(x.test) else x.otherwise)
            elif isinstance(x, ForLoop):
                (start,) = here.line(x.range.start)
                (extent,) = here.line(x.range.extent)
                for value in range(start, start + extent):
                    self.variables[x.range.variable] = value
                    self.run(x.body)

    def _view(self, load: BufferLoad, box: Box) -> Tensor:
        whole = self.tensors[load.array]
        offset, *steps = box.line(load.offset)
        strides = tuple(step for step, length in zip(steps, box.shape) if length > 1)
        return whole._view(offset, tuple(n for n in box.shape if n > 1), strides)

    def _value(self, value: Value, box: Box) -> Value:
        if isinstance(value, BufferLoad):
            return self._view(value, box)
        if isinstance(value, LoopIndex):
            if not box.is_fixed(line := box.line(value)):
                raise refusal("a loop index that is used as a value")
            return line[0]
        if not isinstance(value, VectorCall):
            return value
        if value.fn == "select" and isinstance(test := value.args[0], LoopIndex):
            return self._value(value.args[1 if box.holds(test) else 2], box)
        return VectorCall(value.fn, value.dtype, tuple(self._value(x, box) for x in value.args))

    def _on_box(self, store: BufferStore, box: Box) -> tuple[Tensor, Value] | None:
        if not all(map(box.holds, store.guards)):
            return None
        dst = self._view(store.dst, box)
        value = self._value(store.value, box)
        for x in (x for x in (dst, *values(value)) if isinstance(x, Tensor)):
            if (span := x._span())[0] < 0 or span[1] > x._buffer.elements:
                raise BitlineError(f"the function reaches outside '{x._buffer.name}'")
        return dst, value

    def _pieces(self, ranges: Sequence[Range], store: BufferStore) -> list[tuple[Tensor, Value]]:
        """Return a store's destination and value on each box of its loops where they are affine."""
        here = Box((), {}, self.variables)
        shape = tuple(here.line(x.extent)[0] for x in ranges)
        inner = {
            x.variable: here.line(x.start) + [int(x is other) for other in ranges] for x in ranges
        }
        if min(shape, default=1) < 1:
            return []
        return list(in_boxes(Box(shape, inner, self.variables), partial(self._on_box, store)))

    def _assign(self, store: BufferStore, dst: Tensor, value: Value) -> None:
        if 0 in dst._strides:  # the same element is written again and again
            if store.dst in loads(store.value):
                name = store.dst.array.name
                raise refusal(f"the reduction of '{name}', which is no sum, max or min")
            key = tuple(slice(None if stride else -1, None) for stride in dst._strides)
            dst = dst[key]
            value = part_of(value, key)
        self.stages[id(store)].assign(dst, value)

    def _block(self, block: NestBlock) -> None:
        *starts, (ranges, store) = block.parts
        pieces = self._pieces(ranges, store)
        fresh = set()
        for start_ranges, start in starts:
            begun = self._pieces(start_ranges, start)
            # The first part of a sum can start it, if it has the very elements that are to be 0.
            neutral = all(_is_neutral(value, store.fold, x.dtype) for x, value in begun)
            fresh = {_region(x) for x, _ in begun}
            if not neutral or fresh != {_region(x) for x, _ in pieces}:
                fresh = set()
                for piece in begun:
                    self._assign(start, *piece)
        for dst, value in pieces:
            if not store.fold:
                self._assign(store, dst, value)
                continue
            self.stages[id(store)].fold(store.fold, dst, value, _region(dst) not in fresh)
            fresh.discard(_region(dst))


def _slots(parts: Sequence[Phase], free: dict[Scope, int]) -> dict[TvmBuffer, int]:
    """Return each array's slots: two for a cache that a loop fills, if its scope has room."""
    arrays = [x for part in parts for x in walk(part.body) if isinstance(x, TvmBuffer)]
    once = {x for part in parts for x in part.body if isinstance(x, TvmBuffer)}
    slots = dict.fromkeys(arrays, 1)
    for scope, free_bytes in free.items():
        doubled = {x: 1 if x in once else 2 for x in arrays if x.scope == scope}
        # An eighth stays free for the tiles of the stores, which is a tuned guess.
        if sum(x.size_bytes * count for x, count in doubled.items()) <= free_bytes * 7 // 8:
            slots |= doubled
    return slots


def cores(parts: Sequence[Phase], chip: Chip) -> int:
    return min(max([1, *(part.rounds for part in parts)]), chip.cores)


def kernel(
    parts: Sequence[Phase], operands: Sequence[TvmBuffer], k: Kernel, *tensors: Tensor
) -> None:
    """Build one core's part of the phases. This is the kernel function of a TVM schedule."""
    free = {scope: k._trace.free_bytes(scope, k.core) for scope in SCOPES[1:]}
    slots = _slots(parts, free)
    for x, count in slots.items():
        if (scope := k._trace.memory(x.scope, k.core)[0]) in free:
            free[scope] -= x.size_bytes * count
    stores = [x for part in parts for x in walk(part.body) if isinstance(x, BufferStore)]
    computing = [x for x in stores if x.fold or not isinstance(x.value, BufferLoad)]
    shares = max(len(computing), 1), max(sum(bool(x.fold) for x in stores), 1)
    # A quarter of `shared` stays free for scratch, which is a tuned guess.
    room = free["shared"] * 3 // 4 // shares[0], free["register"] // shares[1]
    stages = {
        id(x): TiledStore(k, f"stage {n}, {x.dst.array.name}", room) for n, x in enumerate(stores)
    }
    spread = (x for part in parts if part.rounds for x in walk(part.body))
    private = {x for x in spread if isinstance(x, TvmBuffer) and x.scope == "global"}
    core = _CoreBuilder(k, dict(zip(operands, tensors)), slots, stages, private)
    for part in parts:
        first, stop = (part.rounds * number // k.cores for number in (k.core, k.core + 1))
        core.variables |= {_FIRST: first, _COUNT: stop - first}
        if part.rounds or part.everywhere or k.core == 0:
            core.run(part.body)
        if k.cores > 1 and not part.everywhere:
            k.barrier()
