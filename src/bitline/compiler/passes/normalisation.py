"""Layer norms that an exporter wrote out step by step become one Normalize again.

As steps, the squares and their mean would each be rounded to 8 bits, which they do not survive.
"""

from math import isclose, prod

from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import Expr, arg, call, head
from bitline.compiler.graph.nodes import NO_CLAMP, Node
from bitline.compiler.graph.op import Map
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.compiler.passes.rewrite import RewriteContext

_X, _Y = arg(0), arg(1)


def _is_bare(node: Node) -> bool:
    return not node.grid and node.clamp == NO_CLAMP


def _operands(node: Node, formula: Expr) -> tuple[Node, ...]:
    """Return the inputs of a Map that is this formula and no more."""
    is_it = isinstance(node.op, Map) and node.epilogue == formula and _is_bare(node)
    return node.inputs if is_it else ()


def _mean(node: Node) -> tuple[Node, list[int]] | None:
    """Return the input and the axes of a mean over whole axes."""
    op = node.op
    if not (isinstance(op, Reduce) and op.fn == "sum" and node.epilogue == head() * _Y):
        return None
    x, gain = node.inputs
    axes = [axis for axis, window in enumerate(op.windows) if window != Window()]
    if any(op.windows[axis] != Window(x.shape[axis]) for axis in axes) or not _is_bare(node):
        return None
    count = prod(x.shape[axis] for axis in axes)
    is_mean = gain.is_constant and not gain.shape and isclose(gain.data * count, 1, rel_tol=1e-6)
    return (x, axes) if is_mean else None


def _quotient(node: Node) -> tuple[Node, ...]:
    """Return the dividend and the divisor if the node is a division, and else nothing."""
    factors = _operands(node, _X * _Y)
    for x, other in zip(factors, factors[::-1]):
        if divisor := _operands(other, 1.0 / _X):
            return x, *divisor
    return _operands(node, _X / _Y)


def _shifted(node: Node) -> tuple[Node, float]:
    """Return a tensor and a number whose sum the node is."""
    numbers = [a for a in node.epilogue.args if isinstance(a, float)] if node.epilogue else []
    for number in numbers:
        if operands := _operands(node, _X + number) or _operands(node, call("add", number, _X)):
            return operands[0], number
    return node, 0.0


def recognise_normalisation(node: Node, context: RewriteContext) -> Node | None:
    """Replace x / sqrt(mean(x * x) + epsilon), where x may be a tensor less its mean."""
    if not (pair := _quotient(node)) or not (root := _operands(pair[1], call("sqrt", _X))):
        return None
    x = pair[0]
    variance, epsilon = _shifted(root[0])
    if not (mean := _mean(variance)) or _operands(mean[0], _X * _X) != (x,):
        return None
    axes, parts = mean[1], _operands(x, _X - _Y)
    centre = bool(parts) and _mean(parts[1]) == (parts[0], axes)
    return Builder(node.name).normalize(parts[0] if centre else x, axes, epsilon, centre)
