"""Constants, arithmetic on shapes, and operators that change nothing but a shape."""

from math import ceil, prod

import numpy as np

from bitline.compiler.frontend.compose import drop_axes
from bitline.compiler.frontend.onnx.model import type_name
from bitline.compiler.frontend.onnx.registry import Call, reads
from bitline.compiler.frontend.onnx.values import Tensor, constant
from bitline.compiler.graph.build import check_size
from bitline.compiler.graph.nodes import Node


@reads("Constant")
def literal(c: Call) -> Tensor:
    if len(c.attributes) != 1:
        raise ValueError("it must have one value")
    ((name, value),) = c.attributes.items()
    dtype = "float32" if "float" in name else "int64" if "int" in name else None
    return constant(c.b.name, np.asarray(value, dtype))


@reads("ConstantOfShape")
def filled(c: Call) -> Tensor:
    value = c.attribute("value", np.zeros(1, np.float32))
    return constant(c.b.name, np.full(check_size(c.ints(0)), value.reshape(()), value.dtype))


@reads("EyeLike", any_type=True)
def eye(c: Call) -> Tensor:
    dtype = type_name(c.attribute("dtype")) if "dtype" in c.attributes else c.tensor(0).dtype
    rows, columns = c.x.shape
    return constant(c.b.name, np.eye(rows, columns, c.attribute("k", 0)).astype(dtype))


@reads("Range")
def steps(c: Call) -> Node:
    start, limit, delta = (c.data(index).item() for index in range(3))
    (count,) = check_size([max(ceil((limit - start) / delta), 0)])
    return c.b.constant((start + delta * np.arange(count)).astype(c.x.dtype))


@reads("Shape", any_type=True)
def shape(c: Call) -> Tensor:
    lengths = c.tensor(0).node.shape[c.attribute("start", 0) : c.attribute("end", c.rank)]
    return constant(c.b.name, np.array(lengths, np.int64))


@reads("Size", any_type=True)
def size(c: Call) -> Tensor:
    return constant(c.b.name, np.array(c.tensor(0).node.size, np.int64))


@reads("Reshape", moves=True)
def reshape(c: Call) -> Node:
    wanted = c.ints(1)
    if not c.attribute("allowzero", 0):
        wanted = [length or c.x.shape[axis] for axis, length in enumerate(wanted)]
    rest = -prod(wanted)
    if wanted.count(-1) == 1 and rest > 0 and c.x.size % rest == 0:
        wanted[wanted.index(-1)] = c.x.size // rest
    return c.b.reshape(c.x, wanted)


@reads("Flatten", moves=True)
def flatten(c: Call) -> Node:
    axis = c.attribute("axis", 1)
    axis = axis if axis == c.rank else c.axis(axis)
    return c.b.reshape(c.x, (prod(c.x.shape[:axis]), prod(c.x.shape[axis:])))


@reads("Squeeze", moves=True)
def squeeze(c: Call) -> Node:
    ones = [axis for axis, length in enumerate(c.x.shape) if length == 1]
    axes = [c.axis(axis) for axis in c.listed("axes", 1, [])] or ones
    if not set(axes) <= set(ones):
        raise ValueError(f"it drops axes {axes} of shape {c.x.shape}, which must have length 1")
    return drop_axes(c.b, c.x, axes)


@reads("Unsqueeze", moves=True)
def unsqueeze(c: Call) -> Node:
    axes, lengths = c.listed("axes", 1), list(c.x.shape)
    for axis in sorted(c.axis(axis, c.rank + len(axes)) for axis in axes):
        lengths.insert(axis, 1)
    return c.b.reshape(c.x, lengths)
