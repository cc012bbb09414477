"""Formulas: what a node does to each element, as a tree of vector-unit functions."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from bitline._base.stored import stored_as

COMPARISONS = ("eq", "lt", "le")


@stored_as("Expr")
@dataclass(frozen=True)
class Expr:
    """An expression applies a function of `arithmetic.FUNCTIONS` to terms, or is a leaf.

    The leaves are `arg(i)`, the node's input i, and `head()`, the result of the node's primitive. A
    function computes in float32 if its result or an argument is a float, and else in int64.
    """

    fn: str
    args: tuple[Term, ...]
    dtype: str

    @cached_property
    def _hash(self) -> int:
        return hash((self.fn, self.args, self.dtype))

    def __hash__(self) -> int:
        return self._hash  # formulas share subtrees, so hashing afresh would be exponential

    @property
    def is_leaf(self) -> bool:
        return self.fn in ("arg", "head")

    @property
    def index(self) -> int:
        """Return which input an `arg` leaf reads."""
        assert self.fn == "arg" and isinstance(self.args[0], int)
        return self.args[0]

    def __str__(self) -> str:
        if self.is_leaf:
            return f"x{self.index}" if self.fn == "arg" else "acc"
        return f"{self.fn}({', '.join(str(a) for a in self.args)})"

    def __add__(self, other: Term) -> Expr:
        return call("add", self, other)

    def __sub__(self, other: Term) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: Term) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Term) -> Expr:
        return call("mul", self, other)

    def __truediv__(self, other: Term) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: Term) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("neg", self)

    __radd__ = __add__
    __rmul__ = __mul__


Term = Expr | int | float


def arg(index: int, dtype: str = "float32") -> Expr:
    """Return the leaf that stands for one of the node's inputs."""
    return Expr("arg", (index,), dtype)


def head(dtype: str = "float32") -> Expr:
    """Return the leaf that stands for the result of the node's primitive, the accumulator."""
    return Expr("head", (), dtype)


def is_float(term: Term) -> bool:
    return term.dtype == "float32" if isinstance(term, Expr) else isinstance(term, float)


def call(fn: str, *args: Term, dtype: str | None = None) -> Expr:
    """Apply a function. The result's type follows its arguments unless `dtype` says otherwise."""
    terms = tuple(a.item() if isinstance(a, np.generic) else a for a in args)
    terms = tuple(int(a) if isinstance(a, bool) else a for a in terms)
    if dtype is None:
        values = terms[1:] if fn == "select" else terms
        types = [a.dtype for a in values if isinstance(a, Expr)]
        if fn in COMPARISONS:
            dtype = "bool"
        elif any(is_float(a) for a in values):
            dtype = "float32"
        else:
            dtype = np.result_type(*types).name if types else "int64"
    return Expr(fn, terms, dtype)


def clip(x: Expr, low: float, high: float) -> Expr:
    if low > -np.inf:
        x = call("max", x, low)
    return call("min", x, high) if high < np.inf else x


def walk(root: Expr) -> Iterator[Expr]:
    """Return each distinct part of a formula, arguments before their users."""
    seen: set[Expr] = set()

    def visit(expr: Expr) -> Iterator[Expr]:
        if expr not in seen:
            seen.add(expr)
            for part in expr.args:
                if isinstance(part, Expr):
                    yield from visit(part)
            yield expr

    return visit(root)


def substitute(root: Expr, leaf: Callable[[Expr], Term]) -> Expr:
    """Return the formula with each leaf replaced by `leaf` of it.

    A lone leaf must stay a formula.
    """
    done: dict[Expr, Term] = {}
    for expr in walk(root):
        done[expr] = leaf(expr) if expr.is_leaf else replace(expr, args=_mapped(expr.args, done))
    result = done[root]
    assert isinstance(result, Expr)
    return result


def _mapped(args: tuple[Term, ...], done: Mapping[Expr, Term]) -> tuple[Term, ...]:
    return tuple(done[a] if isinstance(a, Expr) else a for a in args)


def tables(root: Expr | None) -> set[int]:
    """Return the inputs that a formula reads as look-up tables, and so whole and not by element."""
    lookups = [e.args[1] for e in walk(root) if e.fn == "lookup"] if root else []
    return {table.index for table in lookups if isinstance(table, Expr)}
