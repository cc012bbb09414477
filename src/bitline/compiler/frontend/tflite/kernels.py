"""The integer arithmetic of LiteRT's reference kernels, as formulas.

A formula here takes real values to the integers of their grid, computes as the kernel does, and
returns to real values. The quantizer drops both conversions, so the chip gets the kernel alone.
"""

from math import floor, frexp, inf

import numpy as np

from bitline.compiler.graph.expr import Expr, Term, call
from bitline.compiler.graph.nodes import NO_CLAMP, QuantParams

INT32 = (-(2**31), 2**31 - 1)
# The left shifts, in bits, that LiteRT's kernels give their inputs before they rescale them.
_ADD_SHIFT, _ADD_SHIFT_INT16, _SQUARED_DIFFERENCE_SHIFT = 20, 15, 7


def scale(grid: QuantParams) -> np.float32:
    """Return a grid's one scale in float32, in which kernels work out some ratios of scales."""
    if len(grid.scale) > 1:
        raise ValueError("only the weights of a product may have a scale for each channel")
    return np.float32(grid.scale[0])


def stored(x: Expr, grid: QuantParams) -> Expr:
    """Return the integers that the source model holds, less 128 if they are unsigned bytes."""
    limits = np.iinfo(_signed_type(grid))
    ends = (zero(grid), int(limits.min), int(limits.max))
    return call("rescale_even", x, 0, 1 / float(scale(grid)), 0, *ends, dtype=limits.dtype.name)


def real(q: Expr, grid: QuantParams) -> Expr:
    """Return the inverse of `stored`."""
    return call("rescale_even", q, -zero(grid), grid.scale[0], 0, 0, -inf, inf, dtype="float32")


def _signed_type(grid: QuantParams) -> str:
    return "int8" if grid.dtype == "uint8" else grid.dtype


def excess(grid: QuantParams) -> int:
    """Return by how much `stored` is less than the source's integers."""
    return 128 if grid.dtype == "uint8" else 0


def zero(grid: QuantParams) -> int:
    return grid.zero[0] - excess(grid)


def centred(x: Expr, grid: QuantParams, factor: int = 1) -> Expr:
    """Return the steps from zero, times a whole number."""
    return call("mad", stored(x, grid), factor, -zero(grid) * factor, dtype="int32")


def fixed_point(ratio: float) -> tuple[int, int]:
    """Return a multiplier of 31 bits and a shift to the right."""
    fraction, exponent = frexp(ratio)
    multiplier = floor(fraction * 2**31 + 0.5)
    if multiplier == 2**31:
        multiplier, exponent = 2**30, exponent + 1
    if exponent > 31:  # a dead tensor's scale can be next to 0, and any step then saturates it
        return INT32[1], 0
    return (multiplier, 31 - exponent) if exponent >= -31 else (0, 31)


def scaled(x: Term, ratio: float, bias: Term = 0) -> Expr:
    """Return (x + bias) * ratio, rounded twice as gemmlowp does."""
    return call("rescale_twice", x, bias, *fixed_point(ratio), 0, *INT32, dtype="int32")


def ends(grid: QuantParams, clamp: tuple[float, float] = NO_CLAMP) -> tuple[int, int]:
    """Return the stored integers that a fused activation allows."""
    limits = np.iinfo(_signed_type(grid))
    steps = (np.asarray(clamp, np.float32) / scale(grid)).astype(float)
    low, high = np.clip(
        np.trunc(steps + np.copysign(0.5, steps)) + zero(grid), limits.min, limits.max
    )
    return int(low), int(high)


def result(
    x: Expr,
    bias: Term,
    factor: tuple[Term, Term],
    grid: QuantParams,
    clamp: tuple[float, float] = NO_CLAMP,
    rounding: str = "rescale_twice",
    offset: int | None = None,
) -> Expr:
    """Do a kernel's last step: (x + bias) times a multiplier and shift, on the output's grid."""
    offset = zero(grid) if offset is None else offset
    q = call(rounding, x, bias, *factor, offset, *ends(grid, clamp), dtype=_signed_type(grid))
    return real(q, grid)


def requantized(
    x: Expr, source: QuantParams, grid: QuantParams, ratio: float, clamp: tuple[float, float]
) -> Expr:
    return result(stored(x, source), -zero(source), fixed_point(ratio), grid, clamp)


def _on_shared_step(
    a: Expr, b: Expr, grids: list[QuantParams], lift: int
) -> tuple[Expr, Expr, float]:
    """Return both inputs in steps of 2**-lift of twice the larger scale, and that scale."""
    twice = 2 * max(float(scale(grid)) for grid in grids)

    def one(x: Expr, grid: QuantParams) -> Expr:
        if 2 * grid.scale[0] == twice:  # a ratio of one half needs no rounding
            return centred(x, grid, 1 << (lift - 1))
        return scaled(centred(x, grid, 1 << lift), grid.scale[0] / twice)

    return one(a, grids[0]), one(b, grids[1]), twice


def add(
    a: Expr,
    b: Expr,
    grids: list[QuantParams],
    out: QuantParams,
    clamp: tuple[float, float],
    subtract: bool,
) -> Expr:
    lift = _ADD_SHIFT_INT16 if out.dtype == "int16" else _ADD_SHIFT
    a, b, twice = _on_shared_step(a, b, grids, lift)
    factor = fixed_point(twice / (2**lift * out.scale[0]))
    return result(a, -b if subtract else b, factor, out, clamp)


def squared_difference(a: Expr, b: Expr, grids: list[QuantParams], out: QuantParams) -> Expr:
    lift = _SQUARED_DIFFERENCE_SHIFT
    a, b, twice = _on_shared_step(a, b, grids, lift)
    return result((a - b) * (a - b), 0, fixed_point(twice**2 / (4**lift * out.scale[0])), out)


def multiply(
    a: Expr, b: Expr, grids: list[QuantParams], out: QuantParams, clamp: tuple[float, float]
) -> Expr:
    ratio = grids[0].scale[0] * grids[1].scale[0] / out.scale[0]
    return result(centred(a, grids[0]) * centred(b, grids[1]), 0, fixed_point(ratio), out, clamp)


def compared(x: Expr, grid: QuantParams) -> Expr:
    """Return `x` as a comparison sees it: with eight fraction bits, however fine its grid."""
    return scaled(centred(x, grid, 1 << 8), grid.scale[0])


def leaky(x: Expr, grid: QuantParams, out: QuantParams, slope_scale: float, slope: Term) -> Expr:
    """Return a leaky ReLU, whose slope is the integer `slope` times `slope_scale`."""
    steps = centred(x, grid)
    falling = scaled(steps * slope, grid.scale[0] * slope_scale / out.scale[0])
    rising = scaled(steps, grid.scale[0] / out.scale[0])
    return result(call("select", call("lt", steps, 0), falling, rising), 0, (1, 0), out)


def hard_swish(x: Expr, grid: QuantParams, out: QuantParams) -> Expr:
    """Return hard swish in 16-bit fractions: the input times a gate that runs from 0 to 1."""

    def short(ratio: np.float32) -> tuple[int, int]:
        multiplier, shift = fixed_point(float(ratio))
        return min((multiplier + (1 << 15)) >> 16, 2**15 - 1), shift - 31

    def shifted(rounding: str, value: Expr, multiplier: int, shift: int) -> Expr:
        return call(rounding, value, 0, multiplier, shift, 0, -(2**15), 2**15 - 1, dtype="int32")

    fine, fine_scale = centred(x, grid, 128), scale(grid) / np.float32(128)
    multiplier, shift = short(fine_scale / np.float32(3 / 32768))
    gate = shifted("rescale_up", fine, 1 << min(max(-shift - 1, 0), 16), 0)
    gate = shifted("rescale_up", gate, multiplier, 15)
    gate = shifted("rescale_away", gate, 2 if shift < 0 else 1, max(shift, 0))
    gate = call("shr", gate + (1 << 15), 1)
    multiplier, shift = short(fine_scale / scale(out))
    product = call("div", gate * shifted("rescale_up", fine, multiplier, 15), 1 << 15)
    return result(
        product, 0, (1 << min(max(-shift, 0), 16), max(shift, 0)), out, rounding="rescale_away"
    )
