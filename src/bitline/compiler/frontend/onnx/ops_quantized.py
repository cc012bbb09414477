"""Operators on quantized tensors. The graph keeps real values, and marks them with their grids."""

from dataclasses import replace

import numpy as np

from bitline.compiler.frontend.compose import take
from bitline.compiler.frontend.onnx.model import type_name
from bitline.compiler.frontend.onnx.registry import Call, OnHost, reads
from bitline.compiler.frontend.onnx.values import Tensor, to_steps
from bitline.compiler.graph.expr import call
from bitline.compiler.graph.nodes import Node, QuantParams
from bitline.compiler.graph.op import Input

_ACTIVATION_TYPES = ("int8", "uint8", "int16", "uint16")
_WEIGHT_TYPES = {"int4": "int8", "uint4": "uint8", "int2": "int8", "uint2": "uint8"}
_WEIGHT_TYPES |= {dtype: dtype for dtype in (*_ACTIVATION_TYPES, "int32")}
_COUNTS = QuantParams((1.0,), (0,), "int32", style="onnx")


class QuantizedInput(Exception):
    """An integer input of the model turns out to lie on a grid."""

    def __init__(self, name: str, grid: QuantParams) -> None:
        self.name, self.grid = name, grid


def _grid(
    c: Call, scale: Node, zero: Node | None, dtype: str, x: Node, axis: int
) -> QuantParams | None:
    """Return a grid if the scales are known, positive, and one for all or along one axis."""
    if not scale.is_constant or (zero and not zero.is_constant) or c.attribute("block_size", 0):
        return None
    scales, zeros = np.broadcast_arrays(scale.data.ravel(), zero.data.ravel() if zero else 0)
    if not (np.isfinite(scales) & (scales > 0)).all():
        return None
    if len(set(scales.tolist())) == len(set(zeros.tolist())) == 1:
        return QuantParams((scales[0].item(),), (int(zeros[0]),), dtype, style="onnx")
    axis = c.axis(axis, len(x.shape))
    if len(scales) != x.shape[axis] or len(scale.shape) > 1:
        return None
    return QuantParams(tuple(scales.tolist()), tuple(zeros.tolist()), dtype, axis, "onnx")


def _spread(c: Call, values: Node, x: Node, axis: int) -> Node:
    """Return scales or zero points as floats that broadcast against `x`."""
    values, rank = c.b.cast(values, "float32"), len(x.shape)
    if values.size == 1:
        return c.b.reshape(values, ())
    axis = c.axis(axis, rank)
    if block := c.attribute("block_size", 0):
        return take(c.b, values, np.arange(x.shape[axis]) // block, axis)
    if len(values.shape) > 1:
        return values
    return c.b.reshape(values, (values.size, *(1,) * (rank - axis - 1)))


def dequantized(c: Call, x: Tensor, scale: Node, zero: Node | None, axis: int = 1) -> Node:
    """Return the real values, on their grid wherever the compiler can keep it."""
    dtype = _WEIGHT_TYPES.get(x.dtype)
    grid = _grid(c, scale, zero, dtype, x.node, axis) if dtype else None
    if grid and grid == x.grid:
        return x.node
    steps = x.stored()
    if grid and steps.is_constant:
        return replace(c.b.constant(steps.data, grid), name=steps.name)
    if grid and (len(grid.scale) > 1 or x.dtype not in _ACTIVATION_TYPES):
        grid = None
    if grid and isinstance(steps.op, Input):
        raise QuantizedInput(steps.name, grid)
    zero = _spread(c, zero or c.b.constant(0.0), steps, axis)
    y = c.b.map(
        lambda q, z, s: (call("cast", q, dtype="float32") - z) * s,
        steps,
        zero,
        _spread(c, scale, steps, axis),
    )
    return c.b.snap(y, grid) if grid else y


def quantized(
    c: Call, x: Node, scale: Node, zero: Node | None, dtype: str, axis: int = 1
) -> Tensor:
    """Round real values to integers: as a grid on the node if it can be one, else as a formula."""
    if "int" not in dtype:
        raise OnHost(f"the chip does not round to {dtype}")
    x = c.b.cast(x, "float32")
    grid = _grid(c, scale, zero, dtype, x, axis) if dtype in _ACTIVATION_TYPES else None
    if grid and len(grid.scale) == 1 and not x.is_constant:
        return Tensor(c.b.snap(x, grid), dtype, grid)
    spread = (_spread(c, values, x, axis) for values in (scale, zero or c.b.constant(0.0)))
    return Tensor(c.b.map(lambda v, s, z: to_steps(v, s, z, dtype), x, *spread), dtype)


def real_input(c: Call, first: int, axis: int = 1) -> Node:
    """Return the real values of three inputs in a row: integers, their scale and zero point."""
    return dequantized(c, c.tensor(first), c.input(first + 1), c.optional(first + 2), axis)


def quantized_output(c: Call, y: Node, first: int, like: int = 0) -> Tensor:
    """Quantize `y` to the grid that two inputs in a row give: a scale and a zero point."""
    dtype = c.tensor(first + 1 if c.has(first + 1) else like).dtype
    return quantized(c, y, c.input(first), c.optional(first + 1), dtype)


def integer_bias(c: Call, index: int, scales: tuple[int, int]) -> Node | None:
    """Return the real values of a bias, whose scale is the product of the two inputs' scales."""
    if not c.has(index):
        return None
    step = c.b.apply("mul", *(c.b.reshape(x, (x.size,)) for x in map(c.input, scales)))
    return dequantized(c, c.tensor(index), step, None, -1)


@reads("QuantizeLinear", "com.microsoft.QuantizeLinear", any_type=True)
def quantize(c: Call) -> Tensor:
    declared = c.attribute("output_dtype", 0)
    dtype = c.tensor(2).dtype if c.has(2) else type_name(declared) if declared else "uint8"
    return quantized(c, c.x, c.input(1), c.optional(2), dtype, c.attribute("axis", 1))


@reads("DequantizeLinear", "com.microsoft.DequantizeLinear", any_type=True)
def dequantize(c: Call) -> Tensor:
    declared = c.attribute("output_dtype", 0)
    dtype = type_name(declared) if declared else c.tensor(1).dtype
    return Tensor(real_input(c, 0, c.attribute("axis", 1)), dtype)


@reads("QLinearConv")
def quantized_conv(c: Call) -> Tensor:
    inputs = real_input(c, 0), real_input(c, 3, 0), integer_bias(c, 8, (1, 4))
    return quantized_output(c, c.like("Conv", *inputs), 6)


@reads("QLinearMatMul")
def quantized_matmul(c: Call) -> Tensor:
    return quantized_output(c, c.b.matmul(real_input(c, 0, -2), real_input(c, 3, -1)), 6)


@reads("ConvInteger", "MatMulInteger")
def integer_product(c: Call) -> Tensor:
    axes = (1, 0) if c.kind == "ConvInteger" else (-2, -1)
    one = c.b.constant(1.0)
    factors = (dequantized(c, c.tensor(i), one, c.optional(i + 2), axes[i]) for i in range(2))
    return Tensor(c.like(c.kind.removesuffix("Integer"), *factors), "int32", _COUNTS)
