"""Pools, reductions, normalisations and resizing."""

from math import prod

import numpy as np

from bitline._base.types import Array
from bitline.compiler.frontend import compose
from bitline.compiler.frontend.compose_resize import resize_linear, resize_nearest
from bitline.compiler.frontend.compose_windows import average_pool, local_response_norm
from bitline.compiler.frontend.tflite import kernels
from bitline.compiler.frontend.tflite.ops_products import padded
from bitline.compiler.frontend.tflite.registry import Call, reads
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import Expr, Term, call
from bitline.compiler.graph.nodes import Node, QuantParams
from bitline.compiler.graph.reduce import Reduction
from bitline.compiler.graph.window import Window

_EXTREMES: dict[str, Reduction] = {
    "REDUCE_MAX": "max",
    "REDUCE_MIN": "min",
    "REDUCE_ANY": "max",
    "REDUCE_ALL": "min",
}


def _pool_windows(c: Call) -> list[Window]:
    _, height, width, _ = c.x.shape
    rows = Window(c.option("FilterHeight"), c.option("StrideH"))
    columns = Window(c.option("FilterWidth"), c.option("StrideW"))
    if max(rows.size, columns.size) > 4 * max(height, width, 64):
        raise ValueError(f"a window of {rows.size} by {columns.size} dwarfs its input")
    return [Window(), padded(c, rows, height), padded(c, columns, width), Window()]


def _sums(c: Call, grid: QuantParams, windows: list[Window]) -> tuple[Node, QuantParams]:
    """Return sums of a quantized input, which are whole numbers of its steps."""
    b, wide = Builder(f"{c.b.name}/sum"), QuantParams(grid.scale, (0,), "int32", style="tflite")
    return b.snap(b.pool("sum", c.x, windows), wide), wide


@reads("MAX_POOL_2D")
def max_pool(c: Call) -> Node:
    return c.activated(c.b.pool("max", c.x, _pool_windows(c)))


@reads("AVERAGE_POOL_2D")
def mean_pool(c: Call) -> Node:
    windows, grid, out = _pool_windows(c), c.grid(), c.out_grid
    if not grid or not out:
        return c.activated(average_pool(c.b, c.x, windows))
    counts = c.b.pool("sum", c.b.constant(np.ones((1, *c.x.shape[1:3], 1), np.int32)), windows).data
    counts = counts.max() if counts.min() == counts.max() else counts
    # The kernel divides the sum of the stored integers. A multiplier rounded up does so exactly.
    shift = 29 + int(counts.min()).bit_length()
    multipliers = -(-(1 << shift) // counts.astype(np.int64))
    sums, wide = _sums(c, grid, windows)

    def formula(total: Expr, bias: Expr, multiplier: Expr) -> Expr:
        steps, offset = kernels.stored(total, wide), -kernels.excess(out)
        return kernels.result(
            steps, bias, (multiplier, shift), out, c.clamp, "rescale_away", offset
        )

    constants = (np.asarray(v, np.int32) for v in (counts * grid.zero[0], multipliers))
    return c.b.map(formula, sums, *map(c.b.constant, constants))


@reads("L2_POOL_2D", agreement="")
def l2_pool(c: Call) -> Node:
    squares = c.b.map(lambda x: x * x, c.x)
    return c.activated(c.b.apply("sqrt", average_pool(c.b, squares, _pool_windows(c))))


def _axes(c: Call) -> list[int]:
    return sorted({c.axis(axis) for axis in c.ints(1)})


def _kept(c: Call, y: Node) -> Node:
    return y if c.option("KeepDims") else compose.drop_axes(c.b, y, _axes(c))


@reads("MEAN", "SUM")
def mean(c: Call) -> Node:
    axes, grid, out = _axes(c), c.grid(), c.out_grid
    count = prod(c.x.shape[axis] for axis in axes) if c.op.kind == "MEAN" else 1
    if grid and out:
        windows = [Window(size if axis in axes else 1) for axis, size in enumerate(c.x.shape)]
        sums, wide = _sums(c, grid, windows)
        multiplier, shift = kernels.fixed_point(grid.scale[0] / out.scale[0])
        extra = min(count.bit_length() - 1, 62 - shift)
        factor = ((multiplier << extra) // count, shift + extra)
        y = c.b.map(lambda total: kernels.result(kernels.stored(total, wide), 0, factor, out), sums)
        return _kept(c, c.b.snap(y, out))
    if c.x.dtype == "float32":
        return _kept(c, c.b.reduce("sum", c.x, axes, 1 / count if count > 1 else None))
    y = c.b.reduce("sum", c.x if c.x.itemsize > 2 else c.b.cast(c.x, "int32"), axes)
    return _kept(c, c.b.map(lambda total: call("div", total, count, dtype=c.x.dtype), y))


@reads(*_EXTREMES)
def extreme(c: Call) -> Node:
    return _kept(c, c.b.reduce(_EXTREMES[c.op.kind], c.x, _axes(c)))


@reads("REDUCE_PROD", agreement="")
def product(c: Call) -> Node:
    y = c.x
    for axis in _axes(c):
        while (length := y.shape[axis]) > 1:  # halving keeps the chain of products short
            half, odd = divmod(length, 2)
            left, right, rest = compose.split(c.b, y, axis, [half, half, odd])
            y = c.b.concat([c.b.apply("mul", left, right), rest], axis)
    return _kept(c, y)


@reads("ARG_MAX", "ARG_MIN")
def arg_extreme(c: Call) -> Node:
    (axis,) = _axes(c)
    y = compose.arg_extreme(c.b, c.x, axis, largest=c.op.kind == "ARG_MAX")
    return c.b.cast(compose.drop_axes(c.b, y, [axis]), c.op.outputs[0].dtype)


@reads("CUMSUM", agreement="")
def cumulative_sum(c: Call) -> Node:
    (axis,) = _axes(c)
    return compose.cumulative_sum(c.b, c.x, axis, c.option("Exclusive"), c.option("Reverse"))


@reads("SOFTMAX", "LOG_SOFTMAX", agreement="one step")
def softmax(c: Call) -> Node:
    beta = float(c.option("Beta")) if c.op.kind == "SOFTMAX" else 1.0
    x = c.x if beta == 1 else Builder(f"{c.b.name}/beta").map(lambda v: v * beta, c.x)
    return c.b.softmax(x, c.axis(-1), log=c.op.kind == "LOG_SOFTMAX")


@reads("L2_NORMALIZATION", agreement="one step")
def l2_normalization(c: Call) -> Node:
    length = c.x.shape[-1]
    y = c.b.normalize(c.x, [c.axis(-1)], 1e-12 / length, centre=False)
    return c.activated(c.b.map(lambda v: v * length**-0.5, y))


@reads("LOCAL_RESPONSE_NORMALIZATION", agreement="")
def response_norm(c: Call) -> Node:
    size = 2 * min(c.option("Radius"), c.x.shape[-1]) + 1
    terms = (float(c.option(name)) for name in ("Bias", "Alpha", "Beta"))
    return local_response_norm(c.b, c.x, c.axis(-1), size, *terms)


def _resize_steps(c: Call) -> dict[int, tuple[int, int, int]]:
    """Return for each spatial axis the output's length, and the input step as a fraction."""
    steps = {}
    for axis, wanted in zip((1, 2), c.ints(1), strict=True):
        if not 0 < wanted <= 1 << 16:
            raise ValueError(f"cannot resize to {c.ints(1)}")
        corner = 1 if c.option("AlignCorners") and wanted > 1 else 0
        steps[axis] = (wanted, c.x.shape[axis] - corner, wanted - corner)
    return steps


@reads("RESIZE_NEAREST_NEIGHBOR")
def resize_to_nearest(c: Call) -> Node:
    indices = {}
    for axis, (count, top, bottom) in _resize_steps(c).items():
        places = np.arange(count, dtype=np.float32) + np.float32(c.option("HalfPixelCenters") / 2)
        places *= np.float32(top) / np.float32(bottom)
        indices[axis] = np.floor(places.astype(float) + c.option("AlignCorners") / 2)
    return resize_nearest(c.b, c.x, indices)


@reads("RESIZE_BILINEAR", note="within one step for uint8, unless the ratio is a power of two")
def resize_bilinear(c: Call) -> Node:
    if (grid := c.grid()) and (out := c.out_grid):
        return _resize_in_integers(c, grid, out)
    return resize_linear(c.b, c.x, {axis: _positions(c, axis) for axis in (1, 2)})


def _positions(c: Call, axis: int) -> Array:
    count, top, bottom = _resize_steps(c)[axis]
    half = c.option("HalfPixelCenters") / 2
    return np.asarray(np.maximum((np.arange(count) + half) * top / bottom - half, 0))


def _resize_in_integers(c: Call, grid: QuantParams, out: QuantParams) -> Node:
    """Resize as LiteRT does: with coarse positions for signed types, and fine ones for uint8."""
    signed = grid.dtype != "uint8"
    fraction_bits = 10 if signed else 16
    one = 1 << fraction_bits

    def taps(b: Builder, x: Node, axis: int) -> list[Node]:
        count, top, bottom = _resize_steps(c)[axis]
        step = (one * top + bottom // 2) // bottom
        coarse = np.arange(count) * step
        if c.option("HalfPixelCenters"):
            coarse += step // 2 - one // 2
        places = coarse if signed else np.rint(_positions(c, axis) * one).astype(np.int64)
        left, share = np.divmod(np.maximum(places, 0), one)
        picks = (np.minimum(left + side, x.shape[axis] - 1) for side in (0, 1))
        weights = (compose.along_axis(b, w.astype(np.int32), axis, 4) for w in (one - share, share))
        return [*(compose.take(b, x, indices, axis) for indices in picks), *weights]

    def blend(a: Expr, b: Expr, p: Term, q: Term, dtype: str = "int32") -> Expr:
        return call("mad", a, p, call("mul", b, q, dtype=dtype), dtype=dtype)

    def down(a: Expr, b: Expr, p: Expr, q: Expr) -> Expr:
        return blend(kernels.stored(a, grid), kernels.stored(b, grid), p, q)

    def across(a: Expr, b: Expr, p: Expr, q: Expr) -> Expr:
        total = blend(a, b, p, q, "int32" if grid.dtype == "int8" else "int64")
        rounding = "rescale_away" if signed else "rescale_up"
        return kernels.result(total, 0, (1, 2 * fraction_bits), out, rounding=rounding, offset=0)

    b = Builder(f"{c.b.name}/rows")
    return c.b.map(across, *taps(c.b, b.map(down, *taps(b, c.x, 1)), 2))
