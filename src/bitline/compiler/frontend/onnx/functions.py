"""Operators that are defined by others: the model's own functions, and those of ONNX."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import onnx
from onnx import AttributeProto, FunctionProto, NodeProto, TypeProto, helper
from onnx.defs import OpSchema

from bitline.compiler.frontend.onnx.model import domain, subgraphs, type_code
from bitline.compiler.frontend.onnx.values import Tensor, Value


@cache
def schema(kind: str, space: str, opset: int) -> OpSchema | None:
    return onnx.defs.get_schema(kind, opset, space) if onnx.defs.has(kind, opset, space) else None


def standard_function(
    node: NodeProto, opset: int, values: Sequence[Value | None]
) -> FunctionProto | None:
    """Return the expansion that the specification gives for this use of an operator, if it gives
    one.
    """
    definition = schema(node.op_type, domain(node.domain), opset)
    if definition is None or not all(x is None or isinstance(x, Tensor) for x in values):
        return None
    if versions := definition.context_dependent_function_opset_versions:  # type: ignore[attr-defined]
        types = [_type(x).SerializeToString() for x in values]
        body = definition.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            _nearest(versions, opset), node.SerializeToString(), types
        )
    elif versions := definition.function_opset_versions:  # type: ignore[attr-defined]
        body = definition.get_function_with_opset_version(_nearest(versions, opset))  # type: ignore[attr-defined]
    else:
        return None
    function = FunctionProto.FromString(body)
    defaults = (a.default_value for a in definition.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.name)
    return function if function.node else None


def _nearest(versions: Sequence[int], opset: int) -> int:
    return max((version for version in versions if version <= opset), default=min(versions))


def _type(value: Value | None) -> TypeProto:
    if not isinstance(value, Tensor):
        return TypeProto()
    return helper.make_tensor_type_proto(type_code(value.dtype), value.node.shape)


def bound_body(function: FunctionProto, caller: NodeProto) -> Sequence[NodeProto]:
    """Return the function's nodes, with the caller's attributes in place of the
    references to them.
    """
    copy = FunctionProto()
    copy.CopyFrom(function)
    _bind(copy.node, {a.name: a for a in (*function.attribute_proto, *caller.attribute)})
    return list(copy.node)


def _bind(nodes: Iterable[NodeProto], given: Mapping[str, AttributeProto]) -> None:
    for node in nodes:
        for graph in subgraphs(node):
            _bind(graph.node, given)
        for attribute in [a for a in node.attribute if a.ref_attr_name]:
            if (name := attribute.name) and attribute.ref_attr_name in given:
                attribute.CopyFrom(given[attribute.ref_attr_name])
                attribute.name = name
            else:
                node.attribute.remove(attribute)
