"""A table of every number that a kernel computes, each by how it comes about.

A value is known by its id, which is its place in the table. Arrays of ids stand for tensors.
"""

from collections.abc import Sequence
from functools import cache
from hashlib import blake2b
from typing import Literal, NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.custom import CannotLift

NOTHING = 0  # the id of what unwritten memory holds
MAX_VALUES = 1 << 24  # which take about 600 MB
_MAX_MEMBERS = 1 << 26  # of all rows together
_MAX_EXACT = 1 << 53  # float64 holds every integer up to this one
_SOURCE_BITS = 16


class Kind(NamedTuple):
    """A kind is the last step by which a value comes about, and `Values.args` has its arguments.

    An `apply` is a vector function of up to three values. A `row` is a list of values. A `fold`
    reduces one row or the products of two, and its third argument is the value that it adds to.
    """

    role: Literal["nothing", "input", "constant", "apply", "row", "fold"]
    fn: str = ""  # for an input, its number
    dtype: str = ""
    arity: int = 0  # for a fold, its number of rows
    length: int = 0  # of a row, or of a fold's rows
    accumulates: bool = False


def _mixed(x: Array) -> Array:
    """Scramble 64-bit numbers, so that sums of them are equal only if their terms are."""
    x = (x ^ (x >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    x = (x ^ (x >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(x ^ (x >> np.uint64(32)))


@cache
def _seed(label: object) -> np.uint64:
    return np.uint64(int.from_bytes(blake2b(repr(label).encode(), digest_size=8).digest()))


@cache
def _weights(count: int) -> Array:
    return _mixed(np.arange(1, count + 1, dtype=np.uint64)) | np.uint64(1)


def hashed(numbers: Array) -> Array:
    """Return one number for each list along the last axis, which is equal only for equal lists."""
    return np.asarray(numbers.astype(np.uint64, copy=False) @ _weights(numbers.shape[-1]))


class Values:
    """Values that come about in the same way have one digest, and after `merge` one id."""

    def __init__(self) -> None:
        # The system gives these arrays memory only as they fill.
        self.args = np.zeros((MAX_VALUES, 3), np.int32)
        self.numbers = np.zeros(MAX_VALUES)  # a constant's value, or where a row's members start
        self.sources = np.zeros(MAX_VALUES, np.uint16)  # a bit for each input that it comes from
        self.kind_numbers = np.zeros(MAX_VALUES, np.int32)
        self._digests = np.zeros(MAX_VALUES, np.uint64)
        self._members = np.zeros(_MAX_MEMBERS, np.int32)
        self.kinds = [Kind("nothing")]
        self.count, self._member_count = 1, 0

    def _add(self, kind: Kind, digests: Array, sources: Array | int = 0) -> Array:
        first, self.count = self.count, self.count + digests.size
        if self.count > MAX_VALUES:
            raise CannotLift(f"it computes more than {MAX_VALUES:,} values")
        if kind not in self.kinds:
            self.kinds.append(kind)
        new = slice(first, self.count)
        self.kind_numbers[new], self.sources[new] = self.kinds.index(kind), sources
        self._digests[new] = _mixed(digests + _seed(kind))
        return np.arange(first, self.count, dtype=np.int32)

    def digest(self, ids: Array) -> Array:
        """Return one digest for each list of values along the last axis."""
        return hashed(self._digests[ids])

    def input(self, number: int, size: int, dtype: str) -> Array:
        places = np.arange(size, dtype=np.uint64)
        return self._add(Kind("input", str(number), dtype), places, 1 << number % _SOURCE_BITS)

    def _constants(self, data: Array, digests: Array) -> Array:
        if data.dtype == np.int64 and not ((data >= -_MAX_EXACT) & (data <= _MAX_EXACT)).all():
            raise CannotLift("it has a constant of more than 53 bits")
        ids = self._add(Kind("constant", dtype=data.dtype.name), digests)
        self.numbers[ids] = data.ravel()
        return ids

    def weights(self, number: int, data: Array) -> Array:
        """Add a constant input. Its elements stay apart even if equal, as in a model of ones."""
        return self._constants(data, np.arange(data.size, dtype=np.uint64) + _seed(number))

    def number(self, data: Array) -> Array:
        return self._constants(data, data.astype(np.float64).ravel().view(np.uint64))

    def folded(self, kind: Kind, args: Array, data: Array) -> Array:
        """Add the result of a function of constants alone."""
        return self._constants(data, self.digest(args) + _seed(kind))

    def computed(self, kind: Kind, args: Array) -> Array:
        """Add a value for each line of `args`."""
        sources = np.bitwise_or.reduce(self.sources[args], axis=1)
        ids = self._add(kind, self.digest(args), sources)
        self.args[ids[0] : self.count, : args.shape[1]] = args
        return ids

    def rows(self, members: Array) -> Array:
        """Add a row for each line of `members`."""
        first, self._member_count = self._member_count, self._member_count + members.size
        if self._member_count > _MAX_MEMBERS:
            raise CannotLift(f"its reductions and products read over {_MAX_MEMBERS:,} values")
        self._members[first : self._member_count] = members.ravel()
        length = members.shape[1]
        sources = np.bitwise_or.reduce(self.sources[members], axis=1)
        ids = self._add(Kind("row", length=length), self.digest(members), sources)
        self.numbers[ids] = np.arange(first, self._member_count, length)
        return ids

    def merge(self, tensors: Sequence[Array]) -> list[Array]:
        """Give equal values one id throughout, and return the tensors with those ids."""
        _, firsts, which = np.unique(self._digests[: self.count], True, True)
        same = firsts[which].astype(np.int32)
        for table in self.args[: self.count], self._members[: self._member_count]:
            table[...] = same[table]
        return [same[ids] for ids in tensors]

    def kind(self, ids: Array) -> Kind | None:
        """Return the kind that all these values have, if they have the same."""
        numbers = self.kind_numbers[ids].ravel()
        return self.kinds[numbers[0]] if (numbers == numbers[0]).all() else None

    def are_constant(self, ids: Array) -> Array:
        return np.asarray(
            np.array([x.role == "constant" for x in self.kinds])[self.kind_numbers[ids]]
        )

    def data(self, ids: Array) -> Array:
        """Return the numbers of constants, which all have one type."""
        return np.asarray(
            self.numbers[ids].astype(self.kinds[self.kind_numbers[ids.flat[0]]].dtype)
        )

    def members(self, ids: Array) -> Array:
        """Return the values of equally long rows on a new last axis. A lone value is a row too."""
        kind = self.kinds[self.kind_numbers[ids.flat[0]]]
        if kind.role != "row":
            return ids[..., None]
        starts = self.numbers[ids].astype(np.int64)
        return np.asarray(self._members[starts[..., None] + np.arange(kind.length)])
