"""Nodes for which a kernel is registered. Its reference gives their results' shapes and types."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from bitline.compiler.frontend.onnx.model import attributes, domain
from bitline.compiler.frontend.onnx.values import Tensor, Value, carrier, constant
from bitline.compiler.graph.custom import Custom, registered_name
from bitline.compiler.graph.host import Result
from bitline.compiler.graph.nodes import Node


def custom_op(node: NodeProto) -> Custom | None:
    """Return the primitive for a node if a kernel is registered for it, and else None."""
    if (kind := registered_name(domain(node.domain), node.op_type)) is None:
        return None
    text = json.dumps(attributes(node), default=lambda array: array.tolist(), sort_keys=True)
    absent = tuple(place for place, name in enumerate(node.input) if not name)
    return Custom(b"", (), kind=kind, attributes=text, absent=absent)


def read_custom(
    op: Custom, node: NodeProto, name: str, values: Sequence[Value | None]
) -> list[Value]:
    """Return a custom node's outputs, whose shapes and types come from running its reference."""
    tensors = [x for x in values if isinstance(x, Tensor) and carrier(x.dtype)]
    if not tensors or len(tensors) + len(op.absent) < len(values):
        raise ValueError("a kernel takes one or more tensors of numbers, whose shapes are fixed")
    inputs = tuple(x.stored() for x in tensors)
    outputs = op.run([x.data if x.is_constant else np.ones(x.shape, x.dtype) for x in inputs])
    if all(x.is_constant for x in inputs):
        return [constant(name, x) for x in outputs]
    results = tuple((x.shape, carrier(x.dtype.name) or x.dtype.name) for x in outputs)
    layer = f"{name}/{node.op_type}" if name in node.output else name
    kernel = Node(layer, replace(op, results=results), inputs, ())
    return [
        Tensor(
            Node(output or name, Result(index), (kernel,), shape, dtype),
            next((x.dtype for x in tensors if carrier(x.dtype) == dtype), dtype),
        )
        for index, (output, (shape, dtype)) in enumerate(zip(node.output, results))
    ]
