"""Functions of one value as formulas, for `Builder.map`. Each can become one table."""

from math import pi, sqrt

from bitline.compiler.graph.expr import Expr, Term, call, clip

_SERIES_BELOW = 0.005  # here two terms of a series and the plain form are about equally exact
_GELU_CUBIC = 0.044715  # from the tanh approximation of Hendrycks and Gimpel


def where_negative(x: Expr, negative: Term, otherwise: Term) -> Expr:
    return call("select", call("lt", x, 0), negative, otherwise)


def leaky_relu(x: Expr, slope: Term) -> Expr:
    """Return x times `slope` where x is negative, and x elsewhere. PReLU's slope is a formula."""
    return where_negative(x, x * slope, x)


def elu(x: Expr, alpha: float = 1.0) -> Expr:
    return where_negative(x, expm1(call("min", x, 0.0)) * alpha, x)


def hard_sigmoid(x: Expr, alpha: float = 1 / 6, beta: float = 0.5) -> Expr:
    return clip(call("mad", x, alpha, beta), 0.0, 1.0)


def hard_swish(x: Expr) -> Expr:
    return x * hard_sigmoid(x)


def swish(x: Expr, alpha: float = 1.0) -> Expr:
    return x * call("sigmoid", x if alpha == 1 else x * alpha)


def gelu(x: Expr, approximate: bool = False) -> Expr:
    if approximate:
        odd = call("tanh", x * call("mad", x * x, _GELU_CUBIC * sqrt(2 / pi), sqrt(2 / pi)))
    else:
        odd = call("erf", x * sqrt(0.5))
    return x * call("mad", odd, 0.5, 0.5)


def softplus(x: Expr) -> Expr:
    """Return log(1 + exp(x)), in the form whose exponential cannot overflow."""
    return call("max", x, 0.0) + log1p(call("exp", -call("abs", x)))


def softsign(x: Expr) -> Expr:
    return x / (call("abs", x) + 1.0)


def mish(x: Expr) -> Expr:
    return x * call("tanh", softplus(x))


def _near_zero(x: Expr, series: Expr, otherwise: Expr) -> Expr:
    """Use the series near zero, where the plain form would cancel most of its digits."""
    return call("select", call("lt", call("abs", x), _SERIES_BELOW), series, otherwise)


def log1p(x: Expr) -> Expr:
    return _near_zero(x, x * call("mad", x, -0.5, 1.0), call("log", x + 1.0))


def expm1(x: Expr) -> Expr:
    return _near_zero(x, x * call("mad", x, 0.5, 1.0), call("exp", x) - 1.0)


def tan(x: Expr) -> Expr:
    return call("sin", x) / call("cos", x)


def asin(x: Expr) -> Expr:
    return call("atan", x / call("sqrt", (1.0 - x) * (1.0 + x)))


def acos(x: Expr) -> Expr:
    return call("atan", call("sqrt", (1.0 - x) / (1.0 + x))) * 2.0


def sinh(x: Expr) -> Expr:
    return (expm1(x) - expm1(-x)) * 0.5


def cosh(x: Expr) -> Expr:
    return (call("exp", x) + call("exp", -x)) * 0.5


def asinh(x: Expr) -> Expr:
    far = call("log", call("abs", x) + call("sqrt", call("mad", x, x, 1.0)))
    return _near_zero(x, x, call("sign", x) * far)


def acosh(x: Expr) -> Expr:
    return call("log", x + call("sqrt", (x - 1.0) * (x + 1.0)))


def atanh(x: Expr) -> Expr:
    return (log1p(x) - log1p(-x)) * 0.5


def floor_mod(x: Expr, divisor: Expr) -> Expr:
    """Return the remainder that has the sign of the divisor."""
    rest = call("rem", x, divisor)
    opposed = call("lt", call("sign", rest) * call("sign", divisor), 0)
    return call("select", opposed, rest + divisor, rest)
