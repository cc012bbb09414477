"""A kernel's vector functions as nodes, in the forms that a model's own operators have.

A ReLU is then a clamp, an activation one formula, and a softmax or a norm one primitive, so each
is fused and quantized as the stock operator is.
"""

from math import inf

from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import COMPARISONS, Expr, arg, call, clip, substitute
from bitline.compiler.graph.nodes import NO_CLAMP, Node
from bitline.compiler.graph.op import Map
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.compiler.passes.normalisation import recognise_normalisation
from bitline.compiler.passes.rewrite import RewriteContext

_X, _Y = arg(0), arg(1)


def _number(x: Node) -> float | None:
    return float(x.data.item()) if x.is_constant and x.size == 1 else None


def _is_bare(x: Node) -> bool:
    return not x.grid and x.clamp == NO_CLAMP


def _operands(x: Node, formula: Expr) -> tuple[Node, ...]:
    """Return the inputs of a Map that is this formula and no more."""
    return x.inputs if isinstance(x.op, Map) and x.epilogue == formula and _is_bare(x) else ()


def _is_reduction(x: Node, fn: str) -> bool:
    return isinstance(x.op, Reduce) and x.op.fn == fn and x.epilogue is None and _is_bare(x)


def _reduced_axis(y: Node, fn: str, x: Node) -> int | None:
    """Return the one whole axis of `x` over which `y` is a reduction, if it is."""
    if not (isinstance(y.op, Reduce) and _is_reduction(y, fn) and y.inputs == (x,)):
        return None
    axes = [axis for axis, window in enumerate(y.op.windows) if window != Window()]
    return axes[0] if len(axes) == 1 and y.op.windows[axes[0]] == Window(x.shape[axes[0]]) else None


def _softmax(b: Builder, node: Node) -> Node | None:
    """Return the Softmax for exp(x) / sum(exp(x)), where x may be less its maximum."""
    pair, factors = _operands(node, _X / _Y), _operands(node, _X * _Y)
    for powers, other in zip(factors, factors[::-1]):
        if total := _operands(other, 1.0 / _X):
            pair = powers, *total
    if not pair or not (exponent := _operands(pair[0], call("exp", _X))):
        return None
    if (axis := _reduced_axis(pair[1], "sum", pair[0])) is None:
        return None
    parts = _operands(exponent[0], _X - _Y)
    is_shifted = bool(parts) and _reduced_axis(parts[1], "max", parts[0]) == axis
    return b.softmax(parts[0] if is_shifted else exponent[0], axis)


class Steps:
    """This makes the elementwise nodes of one kernel."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._functions: dict[Node, tuple[Node, Expr]] = {}  # each as a formula of one tensor

    def apply(self, fn: str, dtype: str, operands: list[Node]) -> Node:
        """Return `fn` of operands of one rank, as the vector unit computes it into `dtype`."""
        b = self._b
        if fn == "cast":
            return self._noted(b.cast(operands[0], dtype))
        if "float32" not in (dtype, *(x.dtype for x in operands)):
            result = "bool" if fn in COMPARISONS else dtype
            y = b.map(lambda *leaves: call(fn, *leaves, dtype=result), *operands)
            return self.apply("cast", dtype, [self._noted(y)])
        reals = [
            x if fn == "select" and not place else self.apply("cast", "float32", [x])
            for place, x in enumerate(operands)
        ]
        return self.apply("cast", dtype, [self._real(fn, *reals)])

    def _real(self, fn: str, *operands: Node) -> Node:
        b = self._b
        if fn in ("add", "mul", "mad", "max", "min") and operands[0].is_constant:
            operands = operands[1], operands[0], *operands[2:]
        x, number = operands[0], _number(operands[1]) if operands[1:] else None
        if number is not None and fn in ("max", "min"):
            return self._noted(b.clamp(x, *((number, inf) if fn == "max" else (-inf, number))))
        if fn == "pow" and number == 2:
            return self._real("mul", x, x)
        if fn == "pow" and number in (0.5, -0.5):
            root = self._real("sqrt", x)
            return root if number == 0.5 else self._real("div", b.constant(1.0), root)
        if number and fn in ("mul", "div", "mad") and _is_reduction(x, "sum"):
            assert isinstance(x.op, Reduce)
            if x.op.fill == 0:
                mean = b.pool(
                    "sum", x.inputs[0], x.op.windows, 1 / number if fn == "div" else number
                )
                return self._real("add", mean, operands[2]) if fn == "mad" else mean
        y = b.apply(fn, *operands)
        return _softmax(b, y) or recognise_normalisation(y, RewriteContext()) or self._noted(y)

    def _noted(self, y: Node) -> Node:
        """Note a function of one tensor. Where its branches meet, return it as one formula."""
        if not isinstance(y.op, Map) or y.epilogue is None or y.grid or y in self._functions:
            return y
        roots, formulas = zip(*(self._functions.get(x, (x, arg(0, x.dtype))) for x in y.inputs))
        if len(set(roots)) > 1:
            return y
        formula = clip(substitute(y.epilogue, lambda leaf: formulas[leaf.index]), *y.clamp)
        if len(y.inputs) > 1:
            y = self._b.node(Map(), roots[0], epilogue=formula)
        self._functions[y] = roots[0], formula
        return y
