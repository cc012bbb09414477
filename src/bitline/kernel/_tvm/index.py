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
class Index:
    """`terms` are multiples of loop variables, which are numbered, and of other atoms."""

    constant: int = 0
    terms: frozenset[tuple[int | Atom, int]] = frozenset()

    def __add__(self, other: Index) -> Index:
        total = Counter(dict(self.terms))
        total.update(dict(other.terms))
        return Index(self.constant + other.constant, frozenset(x for x in total.items() if x[1]))

    def __mul__(self, times: int) -> Index:
        terms = frozenset((atom, step * times) for atom, step in self.terms if times)
        return Index(self.constant * times, terms)

    def __sub__(self, other: Index) -> Index:
        return self + other * -1

    def __floordiv__(self, divisor: int) -> Index:
        if not self.terms:
            return Index(self.constant // divisor)
        return self if divisor == 1 else of(Atom("quotient", (self, Index(divisor))))

    def __mod__(self, divisor: int) -> Index:
        """In this form, a quotient and a remainder that address a whole row cancel."""
        return self - self // divisor * divisor

    def sums(self) -> Iterator[Index]:
        """Itself and all those inside it."""
        yield self
        for atom, _ in self.terms:
            for part in atom.args if isinstance(atom, Atom) else ():
                yield from part.sums()

    def uses(self, variable: int) -> bool:
        return any(atom == variable for own in self.sums() for atom, _ in own.terms)


@dataclass(frozen=True)
class Atom:
    """A quotient, a product, a test for a `negative`, or a `select`. A truth is 0 or 1."""

    kind: str
    args: tuple[Index, ...]


def of(atom: int | Atom) -> Index:
    return Index(0, frozenset([(atom, 1)]))


def less(a: Index, b: Index) -> Index:
    return of(Atom("negative", (a - b,)))


def select(test: Index, then: Index, otherwise: Index) -> Index:
    return of(Atom("select", (test, then, otherwise)))


class _Uneven(Exception):
    """What is being evaluated is not affine on the box, but may be on these."""

    def __init__(self, *boxes: Box) -> None:
        self.boxes = boxes


@dataclass(frozen=True)
class Box:
    shape: Shape
    inner: Mapping[int, Line]  # the variables of the nest's loops
    outer: Mapping[int, int]  # those around it; one that is in neither is 0

    def line(self, index: Index) -> Line:
        total = [index.constant] + [0] * len(self.shape)
        for atom, times in index.terms:
            if isinstance(atom, int) and atom not in self.inner:
                total[0] += times * self.outer.get(atom, 0)
            else:
                own = self.inner[atom] if isinstance(atom, int) else self._atom(atom)
                total = [a + times * b for a, b in zip(total, own)]
        return total

    def is_fixed(self, line: Line) -> bool:
        return not any(step and length > 1 for step, length in zip(line[1:], self.shape))

    def holds(self, test: Index) -> bool:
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
            low, high = low + min(step, 0) * (length - 1), high + max(step, 0) * (length - 1)
        return low, high

    def _steepest(self, line: Line) -> int:
        return max(
            range(len(self.shape)), key=lambda dim: abs(line[dim + 1]) * (self.shape[dim] > 1)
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
        """Cuts off as much as stays on one side of a level, or else one slice."""
        dim = self._steepest(line)
        step = line[dim + 1]
        low, high = self._ends([0 if place == dim + 1 else n for place, n in enumerate(line)])
        length = -((high - level) // step) if step > 0 else (low - level) // -step + 1
        return self._cut(dim, max(length, 1))

    def _cut(self, dim: int, length: int) -> _Uneven:
        before, after = self.shape[:dim], self.shape[dim + 1 :]
        moved = {v: [x[0] + length * x[dim + 1], *x[1:]] for v, x in self.inner.items()}
        return _Uneven(
            Box((*before, length, *after), self.inner, self.outer),
            Box((*before, self.shape[dim] - length, *after), moved, self.outer),
        )

    def _folded(self, dim: int, period: int) -> _Uneven:
        shape = *self.shape[:dim], self.shape[dim] // period, period, *self.shape[dim + 1 :]
        inner = {
            v: [*x[: dim + 1], period * x[dim + 1], *x[dim + 1 :]] for v, x in self.inner.items()
        }
        return _Uneven(Box(shape, inner, self.outer))


def in_boxes(whole: Box, evaluate: Callable[[Box], Found | None]) -> Iterator[Found]:
    """What `evaluate` makes of each part, once the parts are small enough for it."""
    pending = [whole]
    while pending:
        try:
            found = evaluate(pending.pop())
        except _Uneven as uneven:
            pending += uneven.boxes[::-1]
            continue
        if found is not None:
            yield found
