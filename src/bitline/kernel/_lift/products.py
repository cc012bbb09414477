"""Sums of products as layers: a convolution or a dense layer if one factor is constant."""

from dataclasses import dataclass
from math import prod

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.custom import CannotLift
from bitline.compiler.graph.expr import call
from bitline.compiler.graph.nodes import Node, QuantParams
from bitline.kernel._build.builder import BYTES
from bitline.kernel._lift.windows import Sliding


@dataclass(frozen=True)
class Pairing:
    """Sums of products as a batch of matrices: in a group, each row meets each column."""

    rows: Array  # [group, row], as the number of a sum that has it
    columns: Array  # [group, column], likewise
    places: tuple[Array, Array, Array]  # the group, the row and the column of each sum


def numbered(keys: Array) -> tuple[Array, Array]:
    """Number distinct keys as they first appear. Return where they do, and each key's number."""
    _, firsts, which = np.unique(keys, True, True)
    order = np.argsort(firsts)
    return firsts[order], np.argsort(order)[which]


def _by_group(firsts: Array, groups: Array, count: int) -> tuple[Array, Array] | None:
    """Sort rows into equal groups. Return them by group, and each one's place in its group."""
    if (np.bincount(groups, minlength=count) * count != len(firsts)).any():
        return None
    order = np.argsort(groups, kind="stable")
    return firsts[order].reshape(count, -1), np.argsort(order) % (len(firsts) // count)


def pairing(left: Array, right: Array) -> Pairing:
    """Arrange sums as matrices, given a key for the left and for the right factors of each."""
    (row_firsts, row), (column_firsts, column) = numbered(left), numbered(right)
    first_column = np.full(len(row_firsts), len(column_firsts))
    np.minimum.at(first_column, row, column)
    group_firsts, group = numbered(first_column[row])
    rows = _by_group(row_firsts, group[row_firsts], len(group_firsts))
    columns = _by_group(column_firsts, group[column_firsts], len(group_firsts))
    if not (rows and columns and np.array_equal(group[column_firsts][column], group)):
        raise CannotLift("its products do not make up whole matrices")
    return Pairing(rows[0], columns[0], (group, rows[1][row], columns[1][column]))


def as_real(b: Builder, x: Node) -> Node:
    """Return a factor as floats. Bytes lie on a grid of whole numbers, which keeps them exact."""
    if x.dtype not in BYTES:
        return b.cast(x, "float32")
    grid = QuantParams((1.0,), (0,), x.dtype)
    return b.constant(x.data, grid) if x.is_constant else b.snap(b.cast(x, "float32"), grid)


def as_sums(b: Builder, y: Node, factors: tuple[Node, Node], dtype: str) -> Node:
    """Return a product of floats in the type that the kernel gives its sums."""
    if dtype == "float32":
        return y
    if not all(x.dtype in BYTES for x in factors):
        raise CannotLift("it multiplies matrices of integers that are wider than a byte")
    whole = b.snap(y, QuantParams((1.0,), (0,), "int32"))
    return b.map(lambda v: call("cast", call("round", v), dtype=dtype), whole)


def _group_axis(x: Node, sliding: Sliding, groups: int) -> int | None:
    """Return the axis of `x` that is cut into equal parts, one for each group."""
    for axis, window in enumerate(sliding.windows):
        by_group = sliding.positions[axis].reshape(groups, -1)
        is_cut = (window.size, window.size * groups) == (window.stride, x.shape[axis])
        is_plain = (window.dilation, window.before, sliding.counts[axis]) == (1, 0, groups)
        if is_cut and is_plain and (by_group == by_group[:, :1]).all():
            return axis if len(set(by_group[:, 0])) == groups else None
    return None


def contraction(
    b: Builder, x: Node, sliding: Sliding, weights: Array, dtype: str
) -> tuple[Node, Array] | None:
    """Return the Contract of `x` with `weights[group, column, term]`, if there is one.

    With it comes the place in it of each result, by group, row and column.
    """
    groups, columns, _ = weights.shape
    grouped = [] if groups == 1 else [_group_axis(x, sliding, groups)]
    channels = [axis for axis in grouped if axis is not None]
    if channels != grouped:
        return None
    lead, spatial = [], []
    cuts = [(0, length, 1) for length in x.shape]
    for axis, (window, count) in enumerate(zip(sliding.windows, sliding.counts)):
        if axis in grouped:
            continue
        if max(window.before, window.after) > 0 or min(window.size, count) > 1:
            spatial.append(axis)
        elif window.size > 1:
            channels.append(axis)
            cuts[axis] = -window.before, window.size, window.dilation
        else:
            lead.append(axis)
            cuts[axis] = -window.before, count, window.stride
    starts, lengths, steps = zip(*cuts)
    part = b.slice(as_real(b, x), starts, lengths, steps)
    points = [part.shape[axis] for axis in lead + spatial]
    depth = prod(part.shape[axis] for axis in channels)
    moved = b.permute(part, lead + spatial + channels)
    moved = b.reshape(moved, (*([] if lead else [1]), *points, depth))

    group = (
        sliding.positions[channels[0]].reshape(groups, -1)[:, 0] if grouped else np.zeros(1, int)
    )
    term_order = np.lexsort(sliding.taps[(spatial + channels + lead)[::-1]])
    windows = [sliding.windows[axis] for axis in spatial]
    kernel = weights[np.argsort(group)][..., term_order]
    constant = b.constant(kernel.reshape(groups, columns, *(w.size for w in windows), -1))
    y = b.contract(moved, as_real(b, constant), windows=windows)

    point = np.zeros(sliding.positions.shape[1], np.int64)
    for axis in lead + spatial:
        point = point * sliding.counts[axis] + sliding.positions[axis]
    firsts = (point.reshape(groups, -1) * groups + group[:, None]) * columns
    return as_sums(b, y, (x, constant), dtype), firsts[..., None] + np.arange(columns)
