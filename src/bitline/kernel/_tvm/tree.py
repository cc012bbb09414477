"""A lowered TVM function, in the few forms that the back end runs."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

from bitline._base.types import Shape
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Scope
from bitline.kernel._build.tensor import ITEM_BYTES, Tensor, aligned
from bitline.kernel._tvm.index import Index


def refusal(what: str) -> BitlineError:
    return BitlineError(
        f"the TVM back end does not support {what}: it handles elementwise, reduction (sum, max, "
        "min) and matmul loop nests"
    )


@dataclass(frozen=True, eq=False)
class Array:
    name: str
    scope: Scope
    shape: Shape
    dtype: str

    @property
    def size_bytes(self) -> int:
        return aligned(prod(self.shape) * ITEM_BYTES[self.dtype])


@dataclass(frozen=True)
class Load:
    array: Array
    offset: Index

    @property
    def dtype(self) -> str:
        return self.array.dtype


@dataclass(frozen=True)
class Call:
    """A function of the vector unit."""

    fn: str
    dtype: str
    args: tuple[Value, ...]


# Within a box, loads become tensors and indices become numbers.
Value = Load | Call | Index | Tensor | int | float


@dataclass(frozen=True)
class Store:
    """With a `fold`, the value is added to what is there, or its max or min is taken."""

    dst: Load
    value: Value
    fold: str = ""
    guards: tuple[Index, ...] = ()


@dataclass(frozen=True)
class Range:
    variable: int
    start: Index
    extent: Index


@dataclass(frozen=True)
class Loop:
    range: Range
    body: Body
    parallel: bool = False


@dataclass(frozen=True)
class Branch:
    test: Index
    then: Body
    otherwise: Body


@dataclass(frozen=True)
class Block:
    """Loops around one store, or around the start of a reduction and its step; each has its own."""

    parts: tuple[tuple[tuple[Range, ...], Store], ...]


# An Array stands for its allocation.
Body = tuple[Array | Store | Loop | Branch | Block, ...]


def values(value: Value) -> Iterator[Value]:
    yield value
    for arg in value.args if isinstance(value, Call) else ():
        yield from values(arg)


def loads(value: Value) -> list[Load]:
    return [x for x in values(value) if isinstance(x, Load)]


def walk(body: Body) -> Iterator[Array | Store]:
    for x in body:
        match x:
            case Loop():
                yield from walk(x.body)
            case Branch():
                yield from walk(x.then + x.otherwise)
            case Block():
                yield from (store for _, store in x.parts)
            case _:
                yield x


def written(body: Body) -> set[Array]:
    return {x.dst.array for x in walk(body) if isinstance(x, Store)}
