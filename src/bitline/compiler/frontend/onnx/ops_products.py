"""Convolutions and matrix products."""

from collections.abc import Sequence
from dataclasses import replace

from bitline.compiler.frontend.compose import channels_first, channels_last, move_axis
from bitline.compiler.frontend.compose_windows import conv_transpose
from bitline.compiler.frontend.onnx.ops_windows import declared_windows, padded_windows
from bitline.compiler.frontend.onnx.registry import Call, reads
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.window import Window


def _grouped(c: Call, weights: Node) -> Node:
    """Return the weights with their first axis cut into the groups."""
    groups = c.attribute("group", 1)
    if len(weights.shape) != c.rank or c.rank < 3 or groups < 1 or weights.shape[0] % groups:
        raise ValueError(
            f"weights of shape {weights.shape} in {groups} groups "
            f"do not suit an input of shape {c.x.shape}"
        )
    return c.b.reshape(weights, (groups, weights.shape[0] // groups, *weights.shape[1:]))


@reads("Conv", floats=True)
def conv(c: Call) -> Node:
    weights = c.b.permute(_grouped(c, c.input(1)), (0, 1, *range(3, c.rank + 1), 2))
    windows = padded_windows(c, weights.shape[2:-1])
    return channels_first(c.b, c.b.contract(channels_last(c.b, c.x), weights, _bias(c), windows))


def _bias(c: Call) -> Node | None:
    bias = c.optional(2)
    return c.b.reshape(bias, (bias.size,)) if bias else None


@reads("ConvTranspose", floats=True)
def transposed_conv(c: Call) -> Node:
    weights = c.b.permute(_grouped(c, c.input(1)), (0, 2, *range(3, c.rank + 1), 1))
    windows, lengths = _cropped(c, declared_windows(c, weights.shape[2:-1]))
    x = channels_last(c.b, c.x)
    return channels_first(c.b, conv_transpose(c.b, x, weights, _bias(c), windows, lengths))


def _cropped(c: Call, windows: Sequence[Window]) -> tuple[list[Window], list[int]]:
    """Return the windows with what is cut from the start of each output axis, and the axes'
    lengths.
    """
    sizes, mode = c.x.shape[2:], c.attribute("auto_pad", "NOTSET")
    extra = c.attribute("output_padding", [0] * len(sizes))
    whole = [(n - 1) * w.stride + w.reach + more for n, w, more in zip(sizes, windows, extra)]
    lengths = c.attribute("output_shape", [])[-len(sizes) :]
    if not lengths and not mode.startswith("SAME"):
        return list(windows), [n - w.before - w.after for n, w in zip(whole, windows, strict=True)]
    if not lengths:
        lengths = [n * window.stride for n, window in zip(sizes, windows)]
        if any(n < length for n, length in zip(whole, lengths)):
            raise ValueError(
                f"ONNX and ONNX Runtime disagree on auto_pad {mode} with a stride that is longer "
                "than the kernel: give output_shape instead"
            )
    cuts = [max(n - length, 0) for n, length in zip(whole, lengths, strict=True)]
    firsts = [cut // 2 if mode == "SAME_UPPER" else cut - cut // 2 for cut in cuts]
    return [replace(window, before=first) for window, first in zip(windows, firsts)], lengths


@reads("MatMul", floats=True)
def matmul(c: Call) -> Node:
    return c.b.matmul(c.x, c.input(1))


def _factor(c: Call, x: Node, side: str) -> Node:
    if (last := len(x.shape) - 1) > 1 and c.attribute(f"transBatch{side}", 0):
        x = move_axis(c.b, x, 0, last - 1)
    return move_axis(c.b, x, last, last - 1) if last and c.attribute(f"trans{side}", 0) else x


@reads("Gemm", "com.microsoft.FusedMatMul", floats=True)
def gemm(c: Call) -> Node:
    def scaled(x: Node, name: str) -> Node:
        gain = c.attribute(name, 1.0)
        return x if gain == 1 else c.b.map(lambda v: v * gain, x)

    a, b = _factor(c, c.x, "A"), _factor(c, c.input(1), "B")
    y = scaled(c.b.matmul(a, b), "alpha")
    if (bias := c.optional(2)) and bias.size and c.attribute("beta", 1.0):
        return c.b.apply("add", y, scaled(bias, "beta"))
    return y
