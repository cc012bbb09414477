"""A stored host segment as plain data, for tools that translate it and do not import ONNX."""

from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper, numpy_helper

from bitline._base.types import Array, Shape
from bitline.compiler.frontend.onnx.model import domain, type_name


@dataclass(frozen=True)
class ListedOperator:
    """One operator. An input that is left out has an empty name."""

    name: str  # in the source model, or empty if Bitline composed it
    kind: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]


@dataclass(frozen=True)
class Listing:
    """A segment's operators in order. `types` has each tensor whose shape is fixed."""

    opset: int
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    operators: tuple[ListedOperator, ...]
    constants: dict[str, Array]
    types: dict[str, tuple[str, Shape]]


def list_segment(content: bytes) -> Listing:
    model = onnx.shape_inference.infer_shapes(onnx.load_model_from_string(content))
    graph = model.graph
    constants = {x.name: numpy_helper.to_array(x) for x in graph.initializer}
    operators = []
    for node in graph.node:
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}
        if node.op_type == "Constant" and "value" in attributes:
            constants[node.output[0]] = numpy_helper.to_array(attributes["value"])
            continue
        kind = f"{node.domain}.{node.op_type}" if domain(node.domain) else node.op_type
        name = node.name.rsplit("#", 1)[0]
        operators.append(
            ListedOperator(name, kind, tuple(node.input), tuple(node.output), attributes)
        )
    types = {name: (x.dtype.name, x.shape) for name, x in constants.items()}
    for value in (*graph.input, *graph.value_info, *graph.output):
        tensor = value.type.tensor_type
        if tensor.HasField("shape") and all(dim.HasField("dim_value") for dim in tensor.shape.dim):
            shape = tuple(dim.dim_value for dim in tensor.shape.dim)
            types[value.name] = type_name(tensor.elem_type), shape
    return Listing(
        max(entry.version for entry in model.opset_import if not domain(entry.domain)),
        tuple(x.name for x in graph.input),
        tuple(x.name for x in graph.output),
        tuple(operators),
        constants,
        types,
    )
