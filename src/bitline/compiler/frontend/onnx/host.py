"""Operators that ONNX Runtime runs: at compile time if their inputs are known, else on the host."""

import re
from collections.abc import Sequence
from math import prod
from typing import Any

import onnx
from onnx import ModelProto, NodeProto, TensorProto, TypeProto, helper

from bitline._types import Shape
from bitline.compiler.frontend.onnx.model import subgraphs, type_name
from bitline.compiler.frontend.onnx.segments import Segment, needed_steps
from bitline.compiler.frontend.onnx.values import (
    Pending,
    Step,
    Tensor,
    Tensors,
    Value,
    carrier,
    constant,
)
from bitline.compiler.graph.host import Host, Result
from bitline.compiler.graph.nodes import Node
from bitline.errors import BitlineError
from bitline.runtime.host import run_segment

SORTS = "it sorts, which no engine of a chip does"
DRAWS = "it draws random numbers"
VARIES = "the shape of its result depends on the data"
SAMPLES = "it reads at positions that the data gives"
REASONS = {
    **dict.fromkeys(("TopK", "NonMaxSuppression", "Unique"), SORTS),
    **dict.fromkeys(("RandomNormal", "RandomNormalLike", "RandomUniform"), DRAWS),
    **dict.fromkeys(("RandomUniformLike", "Multinomial", "Bernoulli"), DRAWS),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool", "DeformConv"), SAMPLES),
    "NonZero": VARIES,
    "MaxUnpool": "it writes at positions that the data gives",
}
NO_LOWERING = "the chip has no instructions for it"
FOLLOWS = "it reads a value whose shape depends on the data, or that only the host can hold"


def run_on_host(step: Step) -> list[Value | None]:
    """A value for each of the step's outputs that has a name."""
    names = [name for name in step.proto.output if name]
    segment = Segment()
    segment.add(step)
    model = segment.model([segment.output(step, name) for name in names])
    outputs = [Pending(step, *pair) for pair in zip(names, _output_types(step, model))]
    found: dict[str, Value] = {x.name: x for x in outputs}
    held = [x for x in outputs if x.type.HasField("tensor_type") and carrier(element_type(x))]
    if held and all(map(_is_known, step.inputs.values())) and not _is_random(step):
        found |= _computed_now(step, held)
    else:
        # Integers that come from a varying shape are arithmetic on it, and the host will want them.
        follows = any(isinstance(x, Pending) for x in step.inputs.values())
        fixed = [x for x in held if min(shape_of(x), default=1) > 0]
        ready = [x for x in fixed if not follows or "float" in element_type(x)]
        if len(ready) == len(outputs):  # else the step would run in two segments
            found |= {x.name: tensor for x, tensor in zip(ready, fetch(ready))}
    return [found.get(name) for name in step.proto.output]


def fetch(values: Sequence[Pending]) -> list[Tensor]:
    """Results of one Host node, which runs all the steps that the values wait for."""
    if not values:
        return []
    segment, model = _segment_for(values)
    ops = tuple(step.op for step in segment.steps)
    macs = sum(_macs(x) for x in values)
    host = Node(ops[-1].node, Host(model, ops, macs), tuple(segment.sources), ())
    return [
        Tensor(
            Node(x.name, Result(index), (host,), shape_of(x), str(carrier(element_type(x)))),
            element_type(x),
        )
        for index, x in enumerate(values)
    ]


def element_type(value: Pending) -> str:
    return type_name(value.type.tensor_type.elem_type)


def shape_of(value: Pending) -> Shape:
    """A length that depends on the data is -1, and so is the only one if the rank does."""
    if not value.type.tensor_type.HasField("shape"):
        return (-1,)
    dims = value.type.tensor_type.shape.dim
    return tuple(d.dim_value if d.HasField("dim_value") else -1 for d in dims)


def _segment_for(values: Sequence[Pending]) -> tuple[Segment, bytes]:
    segment = Segment()
    for step in needed_steps(values):
        segment.add(step)
    return segment, segment.model([segment.carried(x) for x in values]).SerializeToString()


def _computed_now(step: Step, values: Sequence[Pending]) -> dict[str, Value]:
    try:
        arrays = run_segment(_segment_for(values)[1], [])
    except BitlineError as error:
        raise BitlineError(f"cannot read {step.op.op} '{step.op.node}': {error}") from None
    nodes = (constant(step.op.node, data).node for data in arrays)
    return {x.name: Tensor(node, element_type(x)) for x, node in zip(values, nodes)}


def _is_known(value: Value) -> bool:
    if isinstance(value, Tensors):
        return all(map(_is_known, value.items))
    return isinstance(value, Tensor) and value.node.is_constant


def _is_random(step: Step) -> bool:
    def draws(node: NodeProto) -> bool:
        inner = (x for graph in subgraphs(node) for x in graph.node)
        return REASONS.get(node.op_type) == DRAWS or any(map(draws, inner))

    return step.op.reason == DRAWS or draws(step.proto)


def _macs(value: Pending) -> int:
    """Of a product whose shapes are known: each result takes a row of the weights."""
    proto, shape = value.step.proto, shape_of(value)
    if proto.op_type not in ("Conv", "DeformConv", "MatMul") or -1 in shape:
        return 0
    if not isinstance(weights := value.step.inputs[proto.input[1]], Tensor):
        return 0
    sizes = weights.node.shape
    return prod(shape) * (sizes[-2:][0] if proto.op_type == "MatMul" else prod(sizes[1:]))


def _output_types(step: Step, model: ModelProto) -> list[TypeProto]:
    """From ONNX Runtime, which knows its own operators too, and so proves that it can run them."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        ports = onnxruntime.InferenceSession(
            model.SerializeToString(), options, providers=["CPUExecutionProvider"]
        ).get_outputs()
    except Exception as error:  # ONNX Runtime's errors share no base class
        what = f"{step.op.op} '{step.op.node}'"
        if "is not a registered function/op" in str(error) or "No Op registered" in str(error):
            raise BitlineError(
                f"unknown operator {what}: neither Bitline nor ONNX Runtime has it, and no "
                "kernel is registered for it (--kernels)"
            ) from None
        detail = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error)).strip()
        raise BitlineError(
            f"cannot run {what} on the chip, since {step.op.reason}, "
            f"or on the host, where ONNX Runtime says: {detail}"
        ) from None
    scalars = _scalar_outputs(model) if any(not port.shape for port in ports) else set()
    return [_type(x.type, x.shape if x.shape or x.name in scalars else None) for x in ports]


def _scalar_outputs(model: ModelProto) -> set[str]:
    """ONNX Runtime shows a tensor of unknown rank as it does a scalar."""
    try:
        graph = onnx.shape_inference.infer_shapes(model).graph
    except onnx.shape_inference.InferenceError:
        return set()
    tensors = ((x.name, x.type.tensor_type) for x in (*graph.output, *graph.value_info))
    return {name for name, x in tensors if x.HasField("shape") and not x.shape.dim}


def _type(text: str, shape: Sequence[Any] | None) -> TypeProto:
    """From text such as `seq(tensor(float))`."""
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
    lengths = shape and [n if isinstance(n, int) and n >= 0 else None for n in shape]
    return helper.make_tensor_type_proto(TensorProto.DataType.Value(inner.upper()), lengths)
