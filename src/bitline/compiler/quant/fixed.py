"""Float formulas in integer arithmetic, with each step's range worked out from its inputs'."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.arithmetic import FUNCTIONS, ROUNDINGS, compute
from bitline.compiler.graph.expr import (
    COMPARISONS,
    Expr,
    Term,
    arg,
    call,
    is_float,
    substitute,
    walk,
)
from bitline.compiler.quant.affine import (
    NodeOperands,
    Part,
    RoundingTarget,
    ScaledSum,
    bits,
    centred,
    common_step,
    int_type,
    is_whole,
    number,
    rounded,
    weighted_sum,
)
from bitline.compiler.quant.tables import is_direct, tabulate

INFINITE = 1e20  # exporters write masks as infinity or as the largest float
_STAND_IN = 2.0**24  # for infinity: it saturates what it is added to, and leaves fraction bits
_CURVES = ("sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "atan", "pow")
_STAIRS = ("floor", "ceil", "round", "rem")
_LINEAR = ("add", "sub", "neg", "cast", *ROUNDINGS)

Value = ScaledSum | Expr  # a real value, or a formula of raw integers
Leaves = Mapping[Expr, Value | Array]  # an array is a constant's data


def _touches_floats(expr: Expr) -> bool:
    return is_float(expr) or any(is_float(a) for a in expr.args)


def _finite(values: Array) -> Array:
    known = np.nan_to_num(values.astype(np.float64))
    return np.where(np.abs(known) < INFINITE, known, np.sign(known) * _STAND_IN)


def _raw(expr: Expr) -> ScaledSum:
    if expr.dtype == "bool":
        return ScaledSum((Part(expr, 0, 1),))
    limits = np.iinfo("int32" if expr.dtype == "int64" else expr.dtype)
    return ScaledSum((Part(expr, limits.min, limits.max),))


@dataclass(frozen=True)
class Fixed:
    """A translator of one node's float formulas into integer arithmetic."""

    leaves: Leaves
    operands: NodeOperands
    _values: dict[Expr, Value] = field(default_factory=dict)

    def variables(self, term: Term) -> list[Expr]:
        parts = walk(term) if isinstance(term, Expr) else ()
        return [e for e in parts if e.is_leaf and not isinstance(self.leaves[e], np.ndarray)]

    def is_short(self, formula: Expr) -> bool:
        """Tell whether integers do the formula as well as floats would, and no slower."""
        if (x := self._lone_input(formula)) and is_direct(x.parts[0]):
            return True
        return all(
            self._is_linear(e) or e.fn == "mul" or not self.variables(e)
            for e in walk(formula)
            if _touches_floats(e)
        )

    def is_linear(self, formula: Expr) -> bool:
        return all(is_float(e) and self._is_linear(e) for e in walk(formula) if self.variables(e))

    def round(self, formula: Expr, target: RoundingTarget) -> Part:
        if target.scale.size == 1 and (table := self._table(formula, target)):
            return table
        if target.scale.size == 1 and formula.fn in _CURVES and formula.fn != "pow":
            return self._look_up(formula.fn, self.real(formula.args[0]), target)
        return rounded(self.real(formula), target, self.operands)

    def real(self, term: Term) -> ScaledSum:
        if not self.variables(term):
            return number(_finite(self._known(term)))
        assert isinstance(term, Expr)
        value = self.value(term)
        return value if isinstance(value, ScaledSum) else _raw(value)

    def raw(self, term: Term) -> Term:
        if not self.variables(term):
            known = self._known(term)
            return int(known.item()) if known.size == 1 else self.operands.array(known, "constant")
        assert isinstance(term, Expr)
        value = self.value(term)
        assert isinstance(value, Expr)
        return value

    def value(self, expr: Expr) -> Value:
        if expr not in self._values:
            self._values[expr] = self._translate(expr)
        return self._values[expr]

    def _known(self, term: Term, variable: Array | None = None) -> Array:
        """Return the value of a formula of constants, and of one variable if that is given."""
        if not isinstance(term, Expr):
            return np.asarray(term)
        used = [e for e in walk(term) if e.is_leaf]
        data = [x if isinstance(x := self.leaves[e], np.ndarray) else variable for e in used]
        formula = substitute(term, lambda e: arg(used.index(e), e.dtype))
        return compute(formula, [np.asarray(x) for x in data])

    def _is_linear(self, expr: Expr) -> bool:
        if expr.fn in ("mul", "mad"):
            return not all(self.variables(a) for a in expr.args[:2])
        if expr.fn == "div":
            return not self.variables(expr.args[1])
        return expr.is_leaf or expr.fn in _LINEAR

    def _lone_input(self, expr: Expr) -> ScaledSum | None:
        """Return the input of a formula that is one function of one integer at all elements."""
        tables = {e.args[1] for e in walk(expr) if e.fn == "lookup"}
        used = [self.leaves[e] for e in walk(expr) if e.is_leaf and e not in tables]
        varying = [x for x in used if not isinstance(x, np.ndarray) or x.size > 1]
        if len(varying) != 1 or isinstance(x := varying[0], np.ndarray):
            return None
        x = x if isinstance(x, ScaledSum) else _raw(x)
        return x if len(x.parts) == x.parts[0].gain.size == x.offset.size == 1 else None

    def _table(self, expr: Expr, target: RoundingTarget | None) -> Part | None:
        """Return a function of one input as a look-up table, or None if that does not suit."""
        x = self._lone_input(expr)
        steps = [e for e in walk(expr) if not e.is_leaf and self.variables(e)]
        if x is None or all(is_float(e) and self._is_linear(e) for e in steps):
            return None
        (leaf,), part = self.variables(expr), x.parts[0]
        curved = any(e.fn in (*_CURVES, "div") and not self._is_linear(e) for e in steps)
        if is_direct(part):
            if not is_float(expr) and all(e.fn in _LINEAR for e in steps if _touches_floats(e)):
                return None  # integer arithmetic already
            zero = float(-x.offset.item() / part.gain.item()) if x.offset.any() else 0
            zero = round(zero) if is_whole(np.asarray(zero)) else zero
        else:
            stepped = any(e.fn in _STAIRS or e.dtype not in ("float32", "bool") for e in steps)
            if stepped or not curved or not is_float(expr):
                return None
            part, zero = centred(x, 32, self.operands), 0

        def function(q: Array) -> Array:
            values = self._known(expr, ((q - zero) * part.gain.item()).astype(leaf.dtype)).ravel()
            # A curve is infinite only at a pole. Any other formula means it, as a mask does.
            return _finite(values) if is_float(expr) and not (curved or target) else values

        return tabulate(function, part, target, self.operands)

    def _translate(self, expr: Expr) -> Value:
        """Return one function of a formula in integers, having translated its arguments."""
        if expr.is_leaf:
            leaf = self.leaves[expr]
            assert not isinstance(leaf, np.ndarray)
            return leaf
        if not _touches_floats(expr):
            terms = [self.raw(a) for a in expr.args]
            if expr.fn == "lookup" and isinstance(terms[1], int):
                terms[1] = self.operands.array(self._known(expr.args[1]), "table")
            return replace(expr, args=tuple(terms))
        if table := self._table(expr, None):
            return ScaledSum((table,)) if is_float(expr) else table.expr
        if expr.fn == "select":
            return self._select(expr)
        args = [self.real(a) for a in expr.args]
        if expr.fn in COMPARISONS:
            a, b = self._aligned(args)[0]
            return call(expr.fn, a, b)
        if expr.fn in ROUNDINGS:
            return self._rescale(expr, args)
        result = self._apply(expr.fn, args)
        return result if is_float(expr) else self._truncated(result, expr.dtype)

    def _apply(self, fn: str, args: Sequence[ScaledSum]) -> ScaledSum:
        """Return a float function of real values, computed in integers."""
        x, y = args[0], args[-1]
        match fn:
            case "cast":
                return x
            case "add":
                return x + y
            case "sub":
                return x - y
            case "neg":
                return x.times(-1.0)
            case "mul":
                return self._multiply(x, y)
            case "mad":
                return self._multiply(x, args[1]) + y
            case "div":
                return self._divide(x, y)
            case "pow":
                return self._power(x, y)
            case "max" | "min" | "rem" | "abs" | "sign":
                return self._on_common_step(fn, args)
            case "floor" | "ceil" | "round":
                return self._whole(fn, x)
        return self._curve(fn, x)

    def _aligned(self, values: Sequence[ScaledSum], step: float = 0) -> tuple[list[Term], float]:
        step = step or common_step(values)
        scaled = [value.times(1 / step) for value in values]
        return [
            weighted_sum(x, self.operands).expr
            if x.parts
            else self.operands.whole(x.offset, "level")
            for x in scaled
        ], step

    def _on_common_step(self, fn: str, args: Sequence[ScaledSum]) -> ScaledSum:
        """Return a function that compares its arguments, which must first have the same step."""
        terms, step = self._aligned(args)
        if fn == "sign":
            return ScaledSum((Part(call(fn, *terms, dtype="int8"), -1, 1),))
        lows = [int(x.ends()[0].min() / step) - 1 for x in args]
        highs = [int(x.ends()[1].max() / step) + 1 for x in args]
        if fn in ("max", "min"):
            low, high = (int(FUNCTIONS[fn](*ends)) for ends in (lows, highs))
        else:
            high = max(-lows[-1], highs[-1])
            low = 0 if fn == "abs" else -high
        expr = call(fn, *terms, dtype=int_type(max(-low, high)))
        return ScaledSum((Part(expr, low, high, np.asarray(step)),))

    def _select(self, expr: Expr) -> Value:
        flag, *choices = expr.args
        flag = self._truncated(self.real(flag), "bool") if is_float(flag) else self.raw(flag)
        args = [self.real(choice) for choice in choices]
        terms, step = self._aligned(args)
        reach = int(max(x.magnitude for x in args) / step) + 1
        chosen = call("select", flag, *terms, dtype=int_type(reach))
        result = ScaledSum((Part(chosen, -reach, reach, np.asarray(step)),))
        return result if is_float(expr) else self._truncated(result, expr.dtype)

    def _multiply(self, x: ScaledSum, y: ScaledSum) -> ScaledSum:
        if not x.parts or not y.parts:
            return y.times(x.offset) if y.parts else x.times(y.offset)
        a = centred(x, 32, self.operands)
        b = a if y is x else centred(y, 32, self.operands)
        if bits(a.reach * b.reach) > 63:
            a, b = centred(x, 31, self.operands), centred(y, 31, self.operands)
        ends = [p * q for p in (a.low, a.high) for q in (b.low, b.high)]
        expr = call("mul", a.expr, b.expr, dtype=int_type(a.reach * b.reach))
        low = 0 if y is x else min(ends)
        return ScaledSum((Part(expr, low, max(ends), np.asarray(a.gain * b.gain)),))

    def _divide(self, x: ScaledSum, y: ScaledSum) -> ScaledSum:
        """Return a quotient.

        The dividend is shifted up first, so that the result has fraction bits.
        """
        if not y.parts:
            return x.times(np.clip(1 / np.where(y.offset, y.offset, 1 / _STAND_IN), -1e30, 1e30))
        b = centred(y, 32, self.operands)
        if x.parts:
            a = centred(x, 32, self.operands)
            shift = min(61 - bits(a.reach), bits(b.reach) + 16)
            top: Term = call("mul", a.expr, 1 << shift, dtype="int64")
            reach, gain = a.reach << shift, a.gain / 2.0**shift
        else:
            top = reach = 1 << (bits(b.reach) + 20)
            gain = x.offset / reach
        if b.low > 0:
            reach = reach // b.low + 1
        expr = call("div", top, b.expr, dtype="int64")
        return ScaledSum((Part(expr, -reach, reach, np.asarray(gain / b.gain)),))

    def _power(self, x: ScaledSum, y: ScaledSum) -> ScaledSum:
        if not y.parts and y.offset.size == 1:
            exponent = y.offset.item()
            return self._multiply(x, x) if exponent == 2 else self._curve("pow", x, exponent)
        logarithm = self._curve("log", x) if x.parts else number(np.log(np.abs(x.offset) + 1e-38))
        # Bounds on a product are loose, and their exponential would leave no bits for the rest.
        ceiling = number(np.log(2.0**16))
        return self._curve("exp", self._apply("min", [self._multiply(y, logarithm), ceiling]))

    def _curve(self, fn: str, x: ScaledSum, *others: float) -> ScaledSum:
        return ScaledSum((self._look_up(fn, x, None, *others),))

    def _look_up(
        self, fn: str, x: ScaledSum, target: RoundingTarget | None, *others: float
    ) -> Part:
        if any(part.gain.size > 1 for part in x.parts):
            (term,), step = self._aligned([x])
            assert isinstance(term, Expr)
            reach = int(x.magnitude / step) + 1
            x = ScaledSum((Part(term, -reach, reach, np.asarray(step)),))
        part = centred(x, 32, self.operands)

        def function(q: Array) -> Array:
            return FUNCTIONS[fn](q * part.gain.item(), *others)

        return tabulate(function, part, target, self.operands)

    def _fine(self, x: ScaledSum) -> tuple[Expr, int]:
        """Return the value with a number of fraction bits."""
        shift = max(min(36, 60 - bits(x.magnitude)), 0)
        fine = weighted_sum(x.times(2.0**shift), self.operands).expr
        if is_whole(x.offset * 2**16) and all(is_whole(p.gain * 2**16) for p in x.parts):
            return fine, shift
        # A gain such as 0.1 is inexact, and must not leave a whole number just below itself.
        drop = max(shift - 14, 0)
        return call("rescale_up", fine, 0, 1, drop, 0, -(2**62), 2**62, dtype="int64"), shift - drop

    def _whole(self, fn: str, x: ScaledSum) -> ScaledSum:
        reach = int(min(x.magnitude, 2**60)) + 1
        fine, shift = self._fine(x)
        half = (1 << shift) >> 1
        bias = {"floor": -half, "ceil": max(half - 1, 0), "round": 0}[fn]
        rounding = "rescale_even" if fn == "round" else "rescale_up"
        expr = call(rounding, fine, bias, 1, shift, 0, -reach, reach, dtype=int_type(reach))
        return ScaledSum((Part(expr, -reach, reach),))

    def _truncated(self, x: ScaledSum, dtype: str) -> Expr:
        """Return a real value cast to raw integers."""
        if dtype == "bool":
            return call("cast", self._aligned([x])[0][0], dtype=dtype)
        if is_whole(x.offset) and all(is_whole(p.gain) and p.gain.min() >= 1 for p in x.parts):
            return call("cast", weighted_sum(x, self.operands).expr, dtype=dtype)
        fine, shift = self._fine(x)
        return call("div", fine, 1 << shift, dtype=dtype)

    def _rescale(self, expr: Expr, args: Sequence[ScaledSum]) -> Value:
        """Translate a quantization or dequantization that the reader of the model has spelt out."""
        x = self._multiply(args[0] + args[1], args[2])
        zero, low, high = (float(self._known(a)) for a in expr.args[4:])
        if not is_float(expr):
            ends = (int(zero), int(low), int(high))
            target = RoundingTarget(np.asarray(1.0), *ends, expr.dtype, "rescale_even")
            return rounded(x, target, self.operands).expr
        x += number(zero)
        x = self._apply("max", [x, number(low)]) if low > -INFINITE else x
        return self._apply("min", [x, number(high)]) if high < INFINITE else x
