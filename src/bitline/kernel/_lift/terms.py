"""Taking a long sum, maximum or minimum apart, however a kernel's tiles have cut it up."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.build import neutral
from bitline.compiler.graph.reduce import Reduction
from bitline.kernel._lift.values import Kind, Values

STEP_OF: dict[Reduction, str] = {"sum": "add", "max": "max", "min": "min"}
_MAX_PARTS = 4096
_LEAST_TAPS = 3  # fewer are an elementwise layer, and no window
# The rows that a part reduces for each result: one row, or the two whose products it adds.
Part = tuple[Array, ...]


@dataclass(frozen=True)
class Terms:
    """These together give some values. Each array has an id for each of those."""

    folds: list[list[Part]]  # from `reduce` and `matmul`; a list is one reduction in pieces
    taps: list[list[Part]]  # from vector functions: values that are read in turn, maybe weighted
    others: list[Array]


def reduction_of(kind: Kind) -> Reduction | None:
    """Return the reduction of which a value of this kind may be the last step."""
    fn = "add" if kind.fn == "mad" else kind.fn
    return next((name for name, step in STEP_OF.items() if fn in (name, step)), None)


def _alike(values: Values, parts: list[Part]) -> list[list[Part]]:
    """Sort parts by the inputs that they come from, since one tensor makes one reduction."""
    groups = defaultdict(list)
    for part in parts:
        groups[tuple(int(np.bitwise_or.reduce(values.sources[x])) for x in part)].append(part)
    return list(groups.values())


def terms_of(
    values: Values, ids: Array, is_made: Callable[[Array], bool], with_taps: bool
) -> Terms | None:
    """Return the terms of values of one kind, or None if they are too many.

    `is_made` tells whether a node has some values already, which then stay as they are.
    """
    last = values.kind(ids)
    fn = reduction_of(last) if last else None
    assert last and fn
    folds: list[Part] = []
    taps: list[Part] = []
    others: list[Array] = []
    pending = [ids]
    for _ in range(_MAX_PARTS):
        if not pending:
            return Terms(_alike(values, folds[::-1]), _alike(values, taps[::-1]), others[::-1])
        x = pending.pop()  # the latest step comes first
        kind, (first, second, third) = values.kind(x), values.args[x].T
        if kind and kind.role == "constant":
            if (values.numbers[x] != neutral(fn, last.dtype)).any():
                others.append(x)
        elif x is not ids and is_made(x):
            if with_taps:
                taps.append((x,))
            else:
                others.append(x)
        elif not kind or kind.dtype != last.dtype:
            others.append(x)
        elif kind.role == "fold" and kind.fn == fn:
            pending += [third] if kind.accumulates else []
            if kind.arity == 1 and _are_partial(values, first, kind, is_made):
                pending += list(values.members(first).T)
            else:
                folds.append((first, second)[: kind.arity])
        elif kind.fn == STEP_OF[fn]:
            pending += first, second
        elif with_taps and fn == "sum" and (tap := _weighted(values, kind, x, is_made)):
            taps.append(tap)
            pending += [third] if kind.fn == "mad" else []
        else:
            others.append(x)
    return None


def _are_partial(values: Values, rows: Array, kind: Kind, is_made: Callable[[Array], bool]) -> bool:
    """Tell whether rows hold partial results of the same reduction, as from several cores."""
    members = values.members(rows)
    inner = values.kind(members[:, 0])
    is_same = inner is not None and inner[:3] == kind[:3]
    return is_same and kind.length <= _MAX_PARTS // 4 and not is_made(members)


def _weighted(
    values: Values, kind: Kind, ids: Array, is_made: Callable[[Array], bool]
) -> Part | None:
    """Return the factors of a product of a constant with values that a node has already."""
    if kind.fn not in ("mul", "mad") or kind.dtype != "float32":
        return None
    factors = values.args[ids, 0], values.args[ids, 1]
    for x, weight in factors, factors[::-1]:
        if values.are_constant(weight).all() and is_made(x):
            return x, weight
    return None


def has_windows(terms: Terms) -> bool:
    """Tell whether the taps are enough to be windows, as in a pool that is a loop of `max`."""
    return bool(terms.taps) and all(len(parts) >= _LEAST_TAPS for parts in terms.taps)
