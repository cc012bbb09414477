"""Pooling, and the attributes that describe any operator's windows."""

from collections.abc import Sequence
from dataclasses import replace

from bitline.compiler.frontend.compose_windows import average_pool, local_response_norm, same_window
from bitline.compiler.frontend.onnx.ops_reductions import p_norm
from bitline.compiler.frontend.onnx.registry import Call, OnHost, reads
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.window import Window


def declared_windows(c: Call, sizes: Sequence[int]) -> list[Window]:
    count, mode = len(sizes), c.attribute("auto_pad", "NOTSET") or "NOTSET"
    if mode not in ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"):
        raise ValueError(f"unknown auto_pad '{mode}'")
    strides, dilations = (c.attribute(name, []) or [1] * count for name in ("strides", "dilations"))
    pads = c.attribute("pads", []) if mode == "NOTSET" else []
    pads = pads or [0] * 2 * count
    if not len(strides) == len(dilations) == len(pads) / 2 == c.rank - 2 == count:
        raise ValueError(f"its kernel, strides, dilations and pads do not suit shape {c.x.shape}")
    if min(*sizes, *strides, *dilations) < 1:
        raise ValueError("window sizes, strides and dilations must be positive")
    return [Window(*row) for row in zip(sizes, strides, dilations, pads, pads[count:])]


def padded_windows(c: Call, sizes: Sequence[int]) -> list[Window]:
    windows, mode = declared_windows(c, sizes), c.attribute("auto_pad", "NOTSET")
    if not mode.startswith("SAME"):
        return windows
    return [same_window(*pair, mode == "SAME_LOWER") for pair in zip(windows, c.x.shape[2:])]


def _ceiling(window: Window, length: int) -> Window:
    """Pad for one more output if part of a window is left over, and it starts in the input."""
    span = length + window.before + window.after - window.reach
    steps = -(-span // window.stride)
    if steps * window.stride >= length + window.before:
        steps -= 1
    return replace(window, after=window.after + max(steps * window.stride - span, 0))


def _check_same_pool(window: Window, length: int, mode: str) -> None:
    """Refuse SAME padding where ONNX Runtime departs from ONNX.

    It pads as if there were no dilation, and crops the start if there is to spare.
    """
    spare = length - (window.outputs(length) - 1) * window.stride - window.reach
    cropped = spare // 2 if mode == "SAME_UPPER" else (spare - 1) // 2
    if window.reach > window.size or cropped > 0:
        raise ValueError(
            f"ONNX and ONNX Runtime disagree on auto_pad {mode} with dilations, or with a stride "
            "far longer than the kernel: give pads instead"
        )


def _pool_windows(c: Call) -> tuple[list[Window], list[tuple[int, int]]]:
    """Return a window for every axis, and the padding that the model itself asks for."""
    if c.kind.startswith("Global"):
        spatial = [Window(length) for length in c.x.shape[2:]]
    else:
        spatial = padded_windows(c, c.attribute("kernel_shape"))
        if (mode := c.attribute("auto_pad", "NOTSET")).startswith("SAME"):
            for window, length in zip(spatial, c.x.shape[2:]):
                _check_same_pool(window, length, mode)
    windows = [Window(), Window(), *spatial]
    pads = [(window.before, window.after) for window in windows]
    # ONNX Runtime also rounds up for a window that is longer than its input, as old models have.
    return [
        _ceiling(window, length)
        if c.attribute("ceil_mode", 0) or window.reach > length + sum(pad)
        else window
        for window, length, pad in zip(windows, c.x.shape, pads)
    ], pads


@reads("MaxPool", "GlobalMaxPool", moves=True)
def max_pool(c: Call) -> Node:
    if c.outputs > 1:
        raise OnHost("it gives the position of each maximum")
    return c.b.pool("max", c.x, _pool_windows(c)[0])


@reads("AveragePool", "GlobalAveragePool", floats=True)
def mean_pool(c: Call) -> Node:
    windows, pads = _pool_windows(c)
    counted = pads if c.attribute("count_include_pad", 0) else None
    if counted and any(w.dilation > 1 and w.after > after for w, (_, after) in zip(windows, pads)):
        raise ValueError(
            "ONNX and ONNX Runtime disagree on the divisor of a dilated window "
            "with both ceil_mode and count_include_pad: pad the input instead"
        )
    return average_pool(c.b, c.x, windows, counted)


@reads("LpPool", "GlobalLpPool", floats=True)
def norm_pool(c: Call) -> Node:
    return p_norm(c.b, c.x, c.attribute("p", 2), _pool_windows(c)[0])


@reads("LRN", floats=True)
def response_norm(c: Call) -> Node:
    size, alpha = c.attribute("size"), c.attribute("alpha", 1e-4)
    bias, beta = c.attribute("bias", 1.0), c.attribute("beta", 0.75)
    return local_response_norm(c.b, c.x, 1, size, bias, alpha / size, beta)
