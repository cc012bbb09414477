"""The NumPy meaning of formulas. The virtual chip has its own, written apart from this."""

from collections.abc import Callable, Sequence

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.expr import Expr, is_float, walk


def _divide(a: Array, b: Array) -> Array:
    """Divide elementwise. Integers round towards zero, and give 0 for a zero divisor."""
    quotient: Array = a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b
    return quotient


def _power(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return np.asarray(np.power(a, b))
    return np.where((b >= 0) | (np.abs(a) == 1), np.power(a, np.abs(b)), 0)


def _special(name: str) -> Callable[[Array], Array]:
    """Return a function of scipy.special, which is imported only when it is first called."""

    def apply(x: Array) -> Array:
        from scipy import special

        return np.asarray(getattr(special, name)(x))

    return apply


def _select(flag: Array, a: Array, b: Array) -> Array:
    return np.where(flag != 0, a, b)


FUNCTIONS: dict[str, Callable[..., Array]] = {
    # Integers and floats.
    "cast": lambda a: a,  # floats go towards zero, integers wrap, and bool is "not zero"
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,
    "rem": np.fmod,  # with the sign of the dividend
    "pow": _power,
    "max": np.maximum,
    "min": np.minimum,
    "mad": lambda a, b, c: a * b + c,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "eq": np.equal,
    "lt": np.less,
    "le": np.less_equal,
    "select": _select,
    # Integers alone.
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "bits": lambda a: np.frexp(np.abs(a))[1],  # the length of |a| in bits
    # Floats alone.
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # halves go to the even neighbour
    "sqrt": np.sqrt,
    "exp": np.exp,
    "log": np.log,
    "tanh": np.tanh,
    "sigmoid": _special("expit"),
    "erf": _special("erf"),
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
}


def _shift_half_up(x: Array, bits: Array) -> Array:
    return np.asarray((x + ((1 << bits) >> 1)) >> bits)


def _shift_half_away(x: Array, bits: Array) -> Array:
    return np.asarray(np.sign(x) * _shift_half_up(np.abs(x), bits))


def _shift_half_even(x: Array, bits: Array) -> Array:
    up = _shift_half_up(x, bits)
    return np.where((up << bits) - x == (1 << bits) / 2, up & ~1, up)


def _shift_twice(x: Array, bits: Array) -> Array:
    first = np.minimum(bits, 31)
    return _shift_half_away(_shift_half_up(x, first), bits - first)


# rescale_NAME(x, bias, multiplier, shift, zero, low, high) is
# clip(round((x + bias) * multiplier / 2**shift) + zero, low, high) with these roundings.
ROUNDINGS = {
    "rescale_up": _shift_half_up,
    "rescale_away": _shift_half_away,
    "rescale_even": _shift_half_even,
    "rescale_twice": _shift_twice,  # gemmlowp's: half up at 31 bits, then half away
}


def _rescale(expr: Expr, args: Sequence[Array]) -> Array:
    x, bias, multiplier, shift, zero, low, high = args
    scaled = (x + bias) * multiplier
    if scaled.dtype.kind != "f":
        scaled = ROUNDINGS[expr.fn](scaled, shift)
    elif not is_float(expr):  # in floats the shift is unused and halves go to even
        scaled = np.rint(np.nan_to_num(scaled))
    return np.asarray(np.clip(scaled + zero, low, high))


def _apply(expr: Expr, args: Sequence[Array]) -> Array:
    if expr.fn == "lookup":  # lookup(x, table, offset) is table[x + offset], held to its ends
        x, table, offset = args
        return np.take(table.ravel(), x.astype(np.int64) + offset, mode="clip")
    floats = is_float(expr) or any(is_float(a) for a in expr.args)
    args = [a.astype(np.float32 if floats else np.int64, copy=False) for a in args]
    return _rescale(expr, args) if expr.fn in ROUNDINGS else FUNCTIONS[expr.fn](*args)


def compute(formula: Expr, inputs: Sequence[Array], head: Array | None = None) -> Array:
    """Return a formula's value. The arrays must already broadcast against each other."""
    values: dict[Expr, Array] = {}
    with np.errstate(all="ignore"):
        for expr in walk(formula):
            if expr.fn == "arg":
                values[expr] = inputs[expr.index]
            elif expr.fn == "head":
                assert head is not None
                values[expr] = head
            else:
                args = [values[a] if isinstance(a, Expr) else np.asarray(a) for a in expr.args]
                values[expr] = np.asarray(_apply(expr, args)).astype(expr.dtype, copy=False)
    return values[formula]
