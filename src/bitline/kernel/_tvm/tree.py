"""A lowered TVM function, in the few forms that the back end runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from bitline._base.types import Shape
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Scope
from bitline.kernel._build.tensor import ITEM_BYTES, Tensor, aligned
from bitline.kernel._tvm.index import LoopIndex


def refusal(what: str) -> BitlineError:
    return BitlineError(
        f"the TVM back end does not support {what}: it handles elementwise, reduction (sum, max, "
        "min) and matmul loop nests"
    )


@dataclass(frozen=True, eq=False)
class TvmBuffer:
    name: str
    scope: Scope
    shape: Shape
    dtype: str

    @property
    def size_bytes(self) -> int:
        return aligned(prod(self.shape) * ITEM_BYTES[self.dtype])


@dataclass(frozen=True)
class BufferLoad:
    array: TvmBuffer
    offset: LoopIndex

    @property
    def dtype(self) -> str:
        return self.array.dtype


@dataclass(frozen=True)
class VectorCall:
    """A call applies a function of the vector unit."""

    fn: str
    dtype: str
    args: tuple[Value, ...]


# Within a box, loads become tensors and indices become numbers.
Value = BufferLoad | VectorCall | LoopIndex | Tensor | int | float


@dataclass(frozen=True)
class BufferStore:
    """A store writes a value. With a `fold` it takes the sum, max or min with what is there."""

    dst: BufferLoad
    value: Value
    fold: str = ""
    guards: tuple[LoopIndex, ...] = ()


@dataclass(frozen=True)
class Range:
    variable: int
    start: LoopIndex
    extent: LoopIndex


@dataclass(frozen=True)
class ForLoop:
    range: Range
    body: Body
    parallel: bool = False


@dataclass(frozen=True)
class Branch:
    test: LoopIndex
    then: Body
    otherwise: Body


@dataclass(frozen=True)
class NestBlock:
    """A block is one store, or a reduction's start and its step, each within its loops."""

    parts: tuple[tuple[tuple[Range, ...], BufferStore], ...]


# A TvmBuffer stands for its allocation.
Body = tuple[TvmBuffer | BufferStore | ForLoop | Branch | NestBlock, ...]


def values(value: Value) -> Iterator[Value]:
    yield value
    for arg in value.args if isinstance(value, VectorCall) else ():
        yield from values(arg)


def loads(value: Value) -> list[BufferLoad]:
    return [x for x in values(value) if isinstance(x, BufferLoad)]


def walk(body: Body) -> Iterator[TvmBuffer | BufferStore]:
    for x in body:
        match x:
            case ForLoop():
                yield from walk(x.body)
            case Branch():
                yield from walk(x.then + x.otherwise)
            case NestBlock():
                yield from (store for _, store in x.parts)
            case _:
                yield x


def written(body: Body) -> set[TvmBuffer]:
    return {x.dst.array for x in walk(body) if isinstance(x, BufferStore)}
