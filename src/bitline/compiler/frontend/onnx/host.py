"""Operators that ONNX Runtime runs: at compile time if their inputs are known, else on the host."""

import re
from collections.abc import Sequence

from onnx import ModelProto, NodeProto, TypeProto

from bitline.compiler.frontend.onnx.inference import Rejected, output_types, shape_in
from bitline.compiler.frontend.onnx.macs import segment_macs
from bitline.compiler.frontend.onnx.model import subgraphs, type_name
from bitline.compiler.frontend.onnx.segments import HostSegment, needed_steps
from bitline.compiler.frontend.onnx.values import (
    HostStep,
    Pending,
    Tensor,
    Tensors,
    Value,
    carrier,
    constant,
)
from bitline.compiler.graph.host import Host, Result
from bitline.compiler.graph.nodes import Node
from bitline.data.host import run_segment
from bitline.errors import BitlineError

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


def run_on_host(step: HostStep) -> list[Value | None]:
    """Return a value for each of the step's outputs that has a name."""
    names = [name for name in step.proto.output if name]
    segment = HostSegment()
    segment.add(step)
    model = segment.model([segment.output(step, name) for name in names])
    outputs = [Pending(step, *pair) for pair in zip(names, _output_types(step, model))]
    by_name: dict[str, Value] = {x.name: x for x in outputs}
    held = [x for x in outputs if x.type.HasField("tensor_type") and carrier(element_type(x))]
    if held and all(map(_is_known, step.inputs.values())) and not _is_random(step):
        by_name |= _computed_now(step, held)
    else:
        # Integers that come from a varying shape are arithmetic on it, and the host will want them.
        follows = any(isinstance(x, Pending) for x in step.inputs.values())
        fixed = [x for x in held if min(shape_in(x.type), default=1) > 0]
        ready = [x for x in fixed if not follows or "float" in element_type(x)]
        if len(ready) == len(outputs):  # else the step would run in two segments
            by_name |= {x.name: tensor for x, tensor in zip(ready, fetch(ready))}
    return [by_name.get(name) for name in step.proto.output]


def fetch(values: Sequence[Pending]) -> list[Tensor]:
    """Return results of one Host node, which runs all the steps that the values wait for."""
    if not values:
        return []
    segment, model = _segment_for(values)
    ops = tuple(step.op for step in segment.steps)
    host = Node(ops[-1].node, Host(model, ops, segment_macs(model)), tuple(segment.sources), ())
    return [
        Tensor(
            Node(x.name, Result(index), (host,), shape_in(x.type), str(carrier(element_type(x)))),
            element_type(x),
        )
        for index, x in enumerate(values)
    ]


def element_type(value: Pending) -> str:
    return type_name(value.type.tensor_type.elem_type)


def _segment_for(values: Sequence[Pending]) -> tuple[HostSegment, bytes]:
    segment = HostSegment()
    for step in needed_steps(values):
        segment.add(step)
    return segment, segment.model([segment.carried(x) for x in values]).SerializeToString()


def _computed_now(step: HostStep, values: Sequence[Pending]) -> dict[str, Value]:
    """Run a step whose inputs are all constants, and return its outputs as constants."""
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


def _is_random(step: HostStep) -> bool:
    def draws(node: NodeProto) -> bool:
        inner = (x for graph in subgraphs(node) for x in graph.node)
        return REASONS.get(node.op_type) == DRAWS or any(map(draws, inner))

    return step.op.reason == DRAWS or draws(step.proto)


def _output_types(step: HostStep, model: ModelProto) -> list[TypeProto]:
    """Return the types that ONNX Runtime infers, which also proves that it can run the step."""
    try:
        return output_types(model)
    except Rejected as error:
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
