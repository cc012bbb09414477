"""The types and shapes that ONNX Runtime finds for a model's outputs, without running it."""

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import ModelProto, TensorProto, TypeProto, helper

from bitline._base.types import Shape


class Rejected(Exception):
    """ONNX Runtime cannot load the model. The message is ONNX Runtime's."""


def output_types(model: ModelProto) -> list[TypeProto]:
    """Ask ONNX Runtime, which also knows the operators that are not in the standard."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    content = model.SerializeToString()
    try:
        ports = onnxruntime.InferenceSession(
            content, options, providers=["CPUExecutionProvider"]
        ).get_outputs()
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise Rejected(str(error)) from None
    scalars = _scalar_outputs(model) if any(not port.shape for port in ports) else set()
    return [_type(x.type, x.shape if x.shape or x.name in scalars else None) for x in ports]


def shape_in(kind: TypeProto) -> Shape:
    """Return a type's shape, with -1 for a length that depends on the data.

    If even the rank does, the shape is (-1,).
    """
    if not kind.tensor_type.HasField("shape"):
        return (-1,)
    return tuple(d.dim_value if d.HasField("dim_value") else -1 for d in kind.tensor_type.shape.dim)


def _scalar_outputs(model: ModelProto) -> set[str]:
    """Return the names of true scalars, as ONNX Runtime shows unknown ranks the same way."""
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError:
        return set()
    tensors = ((x.name, x.type.tensor_type) for x in (*graph.output, *graph.value_info))
    return {name for name, x in tensors if x.HasField("shape") and not x.shape.dim}


def _type(text: str, shape: Sequence[Any] | None) -> TypeProto:
    """Parse a type from text such as `seq(tensor(float))`."""
    kind, _, inner = text.removesuffix(")").partition("(")
    if kind == "seq":
        return helper.make_sequence_type_proto(_type(inner, None))
    if kind == "optional":
        return helper.make_optional_type_proto(_type(inner, None))
    if kind == "map":
        key, _, item = inner.partition(",")
        return helper.make_map_type_proto(
            TensorProto.DataType.Value(key.upper()), _type(item, None)
        )
    lengths = None
    if shape is not None:
        lengths = [n if isinstance(n, int) and n >= 0 else None for n in shape]
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), lengths)
