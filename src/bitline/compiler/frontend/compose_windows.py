"""Operators over sliding windows, composed from primitives for any reader to use."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.compiler.frontend.compose import resized, tile
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import call
from bitline.compiler.graph.nodes import Node, QuantParams
from bitline.compiler.graph.window import Window


def same_window(window: Window, length: int, extra_first: bool = False) -> Window:
    """Pad a window to give ceil(length / stride) outputs. An odd element goes last, or first."""
    total = max((-(-length // window.stride) - 1) * window.stride + window.reach - length, 0)
    before = total - total // 2 if extra_first else total // 2
    return replace(window, before=before, after=total - before)


def average_pool(
    b: Builder, x: Node, windows: Sequence[Window], counted: Sequence[tuple[int, int]] | None = None
) -> Node:
    """Average over windows, of which there is one for every axis.

    Padding does not count towards the average, but for `counted` elements before and after each
    axis.
    """
    counts: Array = np.ones(())
    for axis, (window, length) in enumerate(zip(windows, x.shape, strict=True)):
        low, high = counted[axis] if counted else (0, 0)
        starts = np.arange(window.outputs(length)) * window.stride - window.before
        taps = starts[:, None] + np.arange(window.size) * window.dilation
        inside = np.maximum(((taps >= -low) & (taps < length + high)).sum(1), 1)
        counts = np.multiply.outer(counts, inside[:1] if (inside == inside[:1]).all() else inside)
    return b.pool("sum", x, windows, 1 / (counts.item() if counts.size == 1 else counts))


def local_response_norm(
    b: Builder, x: Node, axis: int, size: int, bias: float, alpha: float, beta: float
) -> Node:
    """Return x / (bias + alpha * the sum of the squares of `size` neighbours) ** beta."""
    window = Window(size, before=(size - 1) // 2, after=size // 2)
    windows = [window if i == axis else Window() for i in range(len(x.shape))]
    energy = b.pool("sum", b.apply("mul", x, x), windows)
    gain = b.map(lambda v: call("pow", call("mad", v, alpha, bias), -beta), energy)
    return b.apply("mul", x, gain)


def conv_transpose(
    b: Builder,
    x: Node,
    weights: Node,
    bias: Node | None,
    windows: Sequence[Window],
    lengths: Sequence[int],
) -> Node:
    """Input i adds its product with tap t to output i * stride + t * dilation - before.

    `x` and `weights` have Contract's layouts, and `lengths` are those of the output's spatial axes,
    so `after` is not used. One convolution computes each phase of the stride as channels of its
    own, and a move interleaves them. That multiplies none of the zeros between strided inputs.
    """
    rank = len(windows)
    groups, outputs = weights.shape[:2]
    lead = len(x.shape) - rank - 1
    strides = [window.stride for window in windows]
    if min(strides + [window.dilation for window in windows] + list(lengths), default=1) < 1:
        raise ValueError("strides, dilations and the output's lengths must be positive")
    kernel = _phase_weights(b, weights, windows)
    plain = []
    for window, taps, size, length in zip(windows, kernel.shape[2:], x.shape[lead:], lengths):
        first, last = window.before // window.stride, (window.before + length - 1) // window.stride
        inner = Window(taps, 1, window.dilation if window.stride == 1 else 1)
        plain.append(replace(inner, before=inner.reach - 1 - first, after=last + 1 - size))
    if bias is not None:
        phased = tile(b, b.reshape(bias, (groups, outputs)), (1, prod(strides)))
        phased = b.reshape(phased, (phased.size,))
        bias = _regridded(phased, bias.grid, groups, prod(strides)) if bias.grid else phased
    y = b.contract(x, kernel, bias, plain)
    head, cells = y.shape[:lead], y.shape[lead:-1]
    group = lead + rank
    pairs = [axis for i in range(rank) for axis in (lead + i, group + 1 + i)]
    y = b.reshape(y, (*head, *cells, groups, *strides, outputs))
    y = b.permute(y, (*range(lead), *pairs, group, group + rank + 1))
    y = b.reshape(y, (*head, *(n * s for n, s in zip(cells, strides)), groups * outputs))
    starts = (*(0,) * lead, *(window.before % window.stride for window in windows), 0)
    return b.slice(y, starts, (*head, *lengths, groups * outputs))


def _phase_weights(b: Builder, weights: Node, windows: Sequence[Window]) -> Node:
    """Return the weights as [groups, phases * outputs, taps..., inputs], with taps reversed."""
    kernel, rank = weights, len(windows)
    for axis, window in reversed(list(enumerate(windows, 2))):
        size = kernel.shape[axis]
        spacing = window.dilation if window.stride > 1 else 1
        places = np.arange(-(-((size - 1) * spacing + 1) // window.stride) * window.stride)
        picks = np.where(places % spacing, size, np.minimum(places // spacing, size))
        padded = b.slice(kernel, [0] * len(kernel.shape), resized(kernel.shape, axis, size + 1))
        table = picks.reshape(-1, window.stride)[::-1].astype(np.int32)
        kernel = b.gather(padded, b.constant(table), axis)
    taps, phases = range(2, 2 + 2 * rank, 2), range(3, 3 + 2 * rank, 2)
    kernel = b.permute(kernel, (0, *phases, 1, *taps, 2 + 2 * rank))
    groups, count = kernel.shape[0], prod(kernel.shape[1 : rank + 1])
    kernel = b.reshape(kernel, (groups, count * weights.shape[1], *kernel.shape[rank + 2 :]))
    grid = weights.grid
    if grid and (len(grid.scale) == 1 or grid.axis < 2):
        if len(grid.scale) > 1:  # one scale for each output of each group
            span = (
                (-1, 1) if grid.axis == 0 and len(grid.scale) == groups else (-1, weights.shape[1])
            )
            scale, zero = (
                tuple(np.broadcast_to(np.reshape(v, span), weights.shape[:2]).ravel().tolist())
                for v in (grid.scale, grid.zero * (len(grid.scale) // len(grid.zero)))
            )
            grid = replace(grid, scale=scale, zero=zero, axis=1 if groups == 1 else 0)
        return _regridded(kernel, grid, groups, count)
    return kernel


def _regridded(phased: Node, grid: QuantParams, groups: int, phases: int) -> Node:
    """Give weights or biases their grid again, after each channel is repeated for each phase."""
    if not phased.is_constant:
        return phased

    def repeated(values: tuple[Any, ...]) -> tuple[Any, ...]:
        tiled = np.tile(np.reshape(values, (groups, -1)), phases) if len(values) > 1 else values
        return tuple(np.ravel(tiled).tolist())

    scale, zero = repeated(grid.scale), repeated(grid.zero)
    return replace(phased, grid=replace(grid, scale=scale, zero=zero))
