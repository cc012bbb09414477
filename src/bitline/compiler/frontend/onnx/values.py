"""What a name in an ONNX graph stands for while the graph is being read."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TypeProto

from bitline._base.types import Array
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.expr import Expr, Term, call, clip
from bitline.compiler.graph.host import HostOp
from bitline.compiler.graph.nodes import DTYPES, Node, QuantParams

# The chip computes on these. Every float is a float32 to it.
NATIVE = frozenset((*DTYPES, "float16", "bfloat16", "float64"))
_CARRIERS = {"uint16": "int32", "uint32": "int64", "uint64": "int64"}
_CARRIERS |= {"int2": "int8", "int4": "int8", "uint2": "uint8", "uint4": "uint8"}


def carrier(dtype: str) -> str | None:
    """Return the type of the nodes that hold a type of the model's, if any can."""
    if "float" in dtype:
        return "float32"
    return dtype if dtype in DTYPES else _CARRIERS.get(dtype)


@dataclass(frozen=True, eq=False)
class Tensor:
    """With a grid, the model holds integers and the node the real values that they stand for."""

    node: Node
    dtype: str  # the model's own
    grid: QuantParams | None = None

    def stored(self) -> Node:
        """Return the very numbers that the model holds."""
        if not (grid := self.grid):
            return self.node
        b = Builder(self.node.name)
        return b.map(lambda v: to_steps(v, grid.scale[0], grid.zero[0], self.dtype), self.node)


@dataclass(frozen=True, eq=False)
class HostStep:
    """A step is an operator for the host, with the values of the names that it reads."""

    proto: NodeProto
    opsets: Mapping[str, int]
    inputs: Mapping[str, Value]
    op: HostOp


@dataclass(frozen=True, eq=False)
class Pending:
    """This output of a step stays on the host, as one whose shape depends on the data must."""

    step: HostStep
    name: str
    type: TypeProto


@dataclass(frozen=True)
class Tensors:
    """This is an ONNX sequence whose length is known."""

    items: tuple[Tensor, ...]
    dtype: str


Value = Tensor | Tensors | Pending


def constant(name: str, data: Array) -> Tensor:
    dtype = "string" if data.dtype.kind in "OSU" else data.dtype.name
    with np.errstate(over="ignore"):
        held = data.astype(carrier(dtype) or data.dtype, copy=False)
    return Tensor(Builder(name).constant(held), dtype)


def limits(dtype: str) -> tuple[int, int]:
    """Return the least and the largest value of an integer type, even of one that NumPy lacks."""
    bits = int(dtype.removeprefix("u").removeprefix("int"))
    return (0, 2**bits - 1) if dtype.startswith("u") else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def to_steps(real: Expr, scale: Term, zero: Term, dtype: str) -> Expr:
    """Return the formula that quantizes real values to integers of this type."""
    steps = clip(call("round", real / scale) + zero, *map(float, limits(dtype)))
    return call("cast", steps, dtype=carrier(dtype))
