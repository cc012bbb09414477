"""The least and the greatest value that each tensor can take, whatever the inputs are."""

from collections.abc import Collection, Mapping, Sequence
from math import inf, pi, prod

import numpy as np

from bitline.compiler.graph.arithmetic import FUNCTIONS
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.expr import COMPARISONS, Expr, Term, is_float, walk
from bitline.compiler.graph.move import Concat, Slice
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Softmax
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.quant.groups import MOVES, is_real

Interval = tuple[float, float]
ANY: Interval = (-inf, inf)

_RISING = ("exp", "tanh", "sigmoid", "erf", "floor", "ceil", "round", "sign")
_BOUNDED = {"sin": (-1.0, 1.0), "cos": (-1.0, 1.0), "atan": (-pi / 2, pi / 2)}


def node_intervals(graph: Graph, rounded: Collection[Node] = ()) -> dict[Node, Interval]:
    """Return an interval for each node of a float graph.

    The nodes in `rounded` are stored as integers. Rounding keeps a value's sign, but may take it
    to zero. A product of rounded factors may even change its sign, since its weights are moved.
    """
    found: dict[Node, Interval] = {}
    for node in graph.nodes:
        inputs = [found[x] for x in node.inputs]
        is_inexact = node in rounded and isinstance(node.op, Contract | Product)
        result = ANY if is_inexact else _of_primitive(node, inputs)
        if node.epilogue:
            result = formula_intervals(node.epilogue, inputs, result)[node.epilogue]
        low, high = np.clip(result, *node.clamp).tolist()
        is_stored = node in rounded or (node.grid is not None and not node.is_constant)
        if is_stored and is_real(node):
            low, high = (-inf if low < 0 else 0.0), (inf if high > 0 else 0.0)
        found[node] = low, high
    return found


def formula_intervals(
    formula: Expr, inputs: Sequence[Interval], head: Interval = ANY
) -> dict[Expr, Interval]:
    """Return an interval for each part of a formula, given those of its leaves."""
    found: dict[Expr, Interval] = {}
    for expr in walk(formula):
        if expr.is_leaf:
            found[expr] = head if expr.fn == "head" else inputs[expr.index]
        else:
            with np.errstate(all="ignore"):
                low, high = _of_function(expr, [interval_of(term, found) for term in expr.args])
            found[expr] = (-inf if np.isnan(low) else low, inf if np.isnan(high) else high)
    return found


def interval_of(term: Term, found: Mapping[Expr, Interval]) -> Interval:
    return found[term] if isinstance(term, Expr) else (float(term), float(term))


def _hull(*intervals: Interval) -> Interval:
    return min(low for low, _ in intervals), max(high for _, high in intervals)


def _of_primitive(node: Node, inputs: Sequence[Interval]) -> Interval:
    """Return the interval of a node's primitive, before its epilogue, given those of its inputs."""
    op = node.op
    if node.is_constant:
        if not node.size or node.data.dtype.kind not in "biuf":
            return ANY
        low, high = float(node.data.min()), float(node.data.max())
        return (low, high) if low <= high else ANY  # a NaN makes the comparison false
    if isinstance(op, Concat):
        return _hull(*inputs)
    if isinstance(op, Slice):
        return _hull(inputs[0], (op.fill, op.fill)) if _pads(node, op) else inputs[0]
    if isinstance(op, MOVES):
        return inputs[0]
    if isinstance(op, Softmax):
        return (-inf, 0.0) if op.log else (0.0, 1.0)
    if isinstance(op, Reduce):
        padded = any(window.before > 0 or window.after > 0 for window in op.windows)
        terms = _hull(inputs[0], (op.fill, op.fill)) if padded else inputs[0]
        count = prod(window.size for window in op.windows) if op.fn == "sum" else 1
        return _product(terms, (count, count))
    if isinstance(op, Contract | Product) and inputs[0][0] >= 0 and inputs[1][0] >= 0:
        return 0.0, inf
    return (0.0, 1.0) if node.dtype == "bool" else ANY


def _pads(node: Node, op: Slice) -> bool:
    for start, step, count, length in zip(op.starts, op.steps, op.to, node.inputs[0].shape):
        if not (0 <= start < length and 0 <= start + step * (count - 1) < length):
            return True
    return False


def _product(a: Interval, b: Interval) -> Interval:
    corners = [x * y if x and y else 0.0 for x in a for y in b]  # zero times infinity is zero here
    return min(corners), max(corners)


def _magnitude(x: Interval) -> Interval:
    return max(x[0], -x[1], 0.0), max(-x[0], x[1])


def _inverse(x: Interval) -> Interval:
    low, high = x
    if low >= 0 and high > 0:
        return 1 / high, 1 / low if low else inf
    return (1 / high, 1 / low) if high < 0 else ANY


def _power(base: Interval, exponent: Interval) -> Interval:
    if exponent[0] != exponent[1]:
        return (0.0, inf) if base[0] >= 0 else ANY
    power = exponent[0]
    if power % 2 == 0:
        base = _magnitude(base)
    elif power % 2 != 1:  # a negative base gives NaN
        base = max(base[0], 0.0), max(base[1], 0.0)
    elif base[0] < 0:
        return ANY
    ends = np.power(base, power)
    return float(ends.min()), float(ends.max())


def _of_function(expr: Expr, args: Sequence[Interval]) -> Interval:
    """Return the interval of one function of a formula, given those of its arguments."""
    if expr.fn in COMPARISONS or expr.dtype == "bool":
        return 0.0, 1.0
    if not is_float(expr):
        return ANY  # integers may wrap around
    x, y = args[0], args[-1]
    match expr.fn:
        case "cast":
            return x
        case "add":
            return x[0] + y[0], x[1] + y[1]
        case "sub":
            return x[0] - y[1], x[1] - y[0]
        case "neg":
            return -x[1], -x[0]
        case "abs":
            return _magnitude(x)
        case "mul" if expr.args[0] == expr.args[1]:
            return _product(_magnitude(x), _magnitude(x))
        case "mul":
            return _product(x, y)
        case "mad":
            low, high = _product(x, args[1])
            return low + y[0], high + y[1]
        case "div":
            return _product(x, _inverse(y))
        case "pow":
            return _power(x, y)
        case "max" | "min":
            low, high = FUNCTIONS[expr.fn](x, y).tolist()
            return low, high
        case "select":
            return _hull(args[1], args[2])
        case "sqrt" | "log":
            low, high = FUNCTIONS[expr.fn](np.maximum(x, 0.0)).tolist()
            return low, high
        case name if name in _RISING:
            low, high = FUNCTIONS[name](np.asarray(x)).tolist()
            return low, high
    return _BOUNDED.get(expr.fn, ANY)
