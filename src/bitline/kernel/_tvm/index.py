"""Loop indices as sums of multiples, and the boxes of a nest on which they are affine.

Splitting and fusing loops leaves divisions in addresses and tests around statements. A nest is cut
into boxes until every test is decided and every quotient is affine in each.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from math import gcd
from typing import TypeVar

from bitline._base.types import Shape

Found = TypeVar("Found")
Line = list[int]  # a constant, and then a step along each dim of a box


@dataclass(frozen=True)
class LoopIndex:
    """An index is a constant plus multiples of loop variables, which are numbers, and atoms."""

    constant: int = 0
    terms: frozenset[tuple[int | Atom, int]] = frozenset()

    def __add__(self, other: LoopIndex) -> LoopIndex:
        total = Counter(dict(self.terms))
        total.update(dict(other.terms))
        return LoopIndex(
            self.constant + other.constant, frozenset(x for x in total.items() if x[1])
        )

    def __mul__(self, times: int) -> LoopIndex:
        terms = frozenset((atom, step * times) for atom, step in self.terms if times)
        return LoopIndex(self.constant * times, terms)

    def __sub__(self, other: LoopIndex) -> LoopIndex:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> LoopIndex:
        if not self.terms:
            return LoopIndex(self.constant // divisor)
        return self if divisor == 1 else of(Atom("quotient", (self, LoopIndex(divisor))))

    def __mod__(self, divisor: int) -> LoopIndex:
        """Return the remainder in a form that cancels with its quotient in a row's address."""
        return self - self // divisor * divisor

    def sums(self) -> Iterator[LoopIndex]:
        """Yield this index and all those inside it."""
        yield self
        for atom, _ in self.terms:
            for part in atom.args if isinstance(atom, Atom) else ():
                yield from part.sums()

    def uses(self, variable: int) -> bool:
        return any(atom == variable for part in self.sums() for atom, _ in part.terms)


@dataclass(frozen=True)
class Atom:
    """An atom is a quotient, a product, a test for a `negative` (0 or 1), or a `select`."""

    kind: str
    args: tuple[LoopIndex, ...]


def of(atom: int | Atom) -> LoopIndex:
    return LoopIndex(0, frozenset([(atom, 1)]))


def less(a: LoopIndex, b: LoopIndex) -> LoopIndex:
    return of(Atom("negative", (a - b,)))


def select(test: LoopIndex, then: LoopIndex, otherwise: LoopIndex) -> LoopIndex:
    return of(Atom("select", (test, then, otherwise)))


class _Uneven(Exception):
    """What is being evaluated is not affine on the box, but may be on these."""

    def __init__(self, *boxes: Box) -> None:
        self.boxes = boxes


@dataclass(frozen=True)
class Box:
    """A box is a rectangular part of a loop nest's iterations."""

    shape: Shape
    inner: Mapping[int, Line]  # the variables of the nest's loops
    outer: Mapping[int, int]  # those around it; one that is in neither is 0

    def line(self, index: LoopIndex) -> Line:
        """Return an index as an affine function on this box, or raise _Uneven to have it cut."""
        total = [index.constant] + [0] * len(self.shape)
        for atom, times in index.terms:
            if isinstance(atom, int) and atom not in self.inner:
                total[0] += times * self.outer.get(atom, 0)
            else:
                term = self.inner[atom] if isinstance(atom, int) else self._atom(atom)
                total = [a + times * b for a, b in zip(total, term)]
        return total

    def is_fixed(self, line: Line) -> bool:
        return not any(step and length > 1 for step, length in zip(line[1:], self.shape))

    def holds(self, test: LoopIndex) -> bool:
        return bool(self.line(test)[0])

    def _atom(self, atom: Atom) -> Line:
        first = self.line(atom.args[0])
        if atom.kind == "quotient":
            return self._quotient(first, atom.args[1].constant)
        if atom.kind == "select":
            return self.line(atom.args[1 if first[0] else 2])
        if atom.kind == "negative":
            low, high = self._ends(first)
            if low < 0 <= high:
                raise self._crossing(first, 0)
            return [int(high < 0)] + [0] * len(self.shape)
        fixed, other = sorted([first, self.line(atom.args[1])], key=self.is_fixed, reverse=True)
        if not self.is_fixed(fixed):
            raise self._cut(self._steepest(fixed), 1)
        return [fixed[0] * step for step in other]

    def _ends(self, line: Line) -> tuple[int, int]:
        low = high = line[0]
        for step, length in zip(line[1:], self.shape):
            low += min(step, 0) * (length - 1)
            high += max(step, 0) * (length - 1)
        return low, high

    def _steepest(self, line: Line) -> int:
        return max(
            range(len(self.shape)), key=lambda dim: abs(line[dim + 1]) if self.shape[dim] > 1 else 0
        )

    def _quotient(self, line: Line, divisor: int) -> Line:
        steps = [abs(step) // divisor * (1 if step > 0 else -1) for step in line[1:]]
        rest = [line[0]] + [step - divisor * whole for step, whole in zip(line[1:], steps)]
        low, high = self._ends(rest)
        if low // divisor == high // divisor:
            return [low // divisor, *steps]
        for dim, length in enumerate(self.shape):
            if 1 < (period := divisor // gcd(rest[dim + 1], divisor)) < length:
                tail = length % period
                raise self._cut(dim, length - tail) if tail else self._folded(dim, period)
        raise self._crossing(rest, (low // divisor + 1) * divisor)

    def _crossing(self, line: Line, level: int) -> _Uneven:
        """Cut off as much of the box as stays on one side of a level, or else one slice."""
        dim = self._steepest(line)
        step = line[dim + 1]
        low, high = self._ends([0 if place == dim + 1 else n for place, n in enumerate(line)])
        length = -((high - level) // step) if step > 0 else (low - level) // -step + 1
        return self._cut(dim, max(length, 1))

    def _cut(self, dim: int, length: int) -> _Uneven:
        """Cut the box in two, after `length` iterations along a dim."""
        before, after = self.shape[:dim], self.shape[dim + 1 :]
        moved = {v: [x[0] + length * x[dim + 1], *x[1:]] for v, x in self.inner.items()}
        return _Uneven(
            Box((*before, length, *after), self.inner, self.outer),
            Box((*before, self.shape[dim] - length, *after), moved, self.outer),
        )

    def _folded(self, dim: int, period: int) -> _Uneven:
        """Split a dim into two, of which the inner one has the length `period`."""
        shape = *self.shape[:dim], self.shape[dim] // period, period, *self.shape[dim + 1 :]
        inner = {
            v: [*x[: dim + 1], period * x[dim + 1], *x[dim + 1 :]] for v, x in self.inner.items()
        }
        return _Uneven(Box(shape, inner, self.outer))


def in_boxes(whole: Box, evaluate: Callable[[Box], Found | None]) -> Iterator[Found]:
    """Yield what `evaluate` makes of each part of a box, cutting until the parts are affine."""
    pending = [whole]
    while pending:
        try:
            result = evaluate(pending.pop())
        except _Uneven as uneven:
            pending += uneven.boxes[::-1]
            continue
        if result is not None:
            yield result
