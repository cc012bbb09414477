"""Einsum, as transposes and matrix products of two factors at a time."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from bitline.compiler.frontend.compose import drop_axes, narrow
from bitline.compiler.frontend.onnx.registry import Call, reads
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.nodes import Node


@dataclass(frozen=True)
class _Factor:
    """A factor is a tensor with a label for each axis."""

    node: Node
    labels: Sequence[str]

    def lengths(self, labels: Sequence[str]) -> list[int]:
        return [self.node.shape[self.labels.index(label)] for label in labels]

    def ordered(self, b: Builder, labels: Sequence[str]) -> Node:
        return b.permute(self.node, [self.labels.index(label) for label in labels])


def axis_labels(term: str, rank: int) -> list[str]:
    """Return a label for each axis. Those of an ellipsis count from its end, as in broadcasting."""
    head, dots, tail = term.partition("...")
    hidden = rank - len(head) - len(tail)
    if hidden < 0 or (hidden and not dots):
        raise ValueError(f"the term '{term}' does not suit a tensor of {rank} axes")
    return [*head, *(f".{index}" for index in reversed(range(hidden))), *tail]


def _diagonals(b: Builder, x: _Factor) -> _Factor:
    """Return a factor with each label once, by taking the diagonal of repeated ones."""
    while twice := [label for label, count in Counter(x.labels).items() if count > 1]:
        pair = [axis for axis, label in enumerate(x.labels) if label == twice[0]][:2]
        rest = [axis for axis in range(len(x.labels)) if axis not in pair]
        square = b.permute(x.node, rest + pair)
        length = square.shape[-1]
        flat = b.reshape(square, (*square.shape[:-2], length * length))
        labels = [x.labels[axis] for axis in rest] + twice[:1]
        x = _Factor(narrow(b, flat, len(rest), 0, length, length + 1), labels)
    return x


def _summed(b: Builder, x: _Factor, kept: Collection[str]) -> _Factor:
    """Sum a factor over all labels but those that are kept."""
    axes = [axis for axis, label in enumerate(x.labels) if label not in kept]
    node = b.reduce("sum", x.node, axes) if any(x.node.shape[a] != 1 for a in axes) else x.node
    return _Factor(drop_axes(b, node, axes), [label for label in x.labels if label in kept])


def _product(b: Builder, x: _Factor, y: _Factor, kept: set[str]) -> _Factor:
    """Multiply two factors as one batched matrix product, summing labels that are not kept."""
    # A label that is summed, and has length 1 in one factor, is the other's alone.
    paired = {k for k in x.labels if k in y.labels and x.lengths([k]) == y.lengths([k])}
    x, y = _summed(b, x, kept | paired), _summed(b, y, kept | paired)
    batch = [label for label in x.labels if label in y.labels and label in kept]
    depth = [label for label in x.labels if label not in kept]
    rows = [label for label in x.labels if label not in y.labels]
    columns = [label for label in y.labels if label not in x.labels]
    left, right = (
        b.reshape(
            z.ordered(b, batch + first + second),
            (*z.lengths(batch), prod(z.lengths(first)), prod(z.lengths(second))),
        )
        for z, first, second in ((x, rows, depth), (y, depth, columns))
    )
    result = b.matmul(left, right) if depth else b.apply("mul", left, right)
    shape = (*result.shape[:-2], *x.lengths(rows), *y.lengths(columns))
    return _Factor(b.reshape(result, shape), batch + rows + columns)


@reads("Einsum", floats=True)
def einsum(c: Call) -> Node:
    terms, arrow, result = c.attribute("equation").replace(" ", "").partition("->")
    pairs = zip(c.inputs, terms.split(","), strict=True)
    factors = [_Factor(x, axis_labels(term, len(x.shape))) for x, term in pairs]
    counts = Counter(label for x in factors for label in x.labels)
    if not arrow:
        result = "..." + "".join(sorted(k for k in counts if k.isalpha() and counts[k] == 1))
    hidden = sum(label.startswith(".") for label in counts) if "..." in result else 0
    wanted = axis_labels(result, len(result.replace("...", "")) + hidden)
    total, *rest = (_diagonals(c.b, x) for x in factors)
    for index, x in enumerate(rest, 1):
        total = _product(c.b, total, x, set(wanted).union(*(y.labels for y in rest[index:])))
    return _summed(c.b, total, wanted).ordered(c.b, wanted)
