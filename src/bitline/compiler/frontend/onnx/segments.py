"""Steps for the host, written out as one ONNX model."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bitline.compiler.frontend.onnx.model import (
    OLDEST_OPSET,
    domain,
    subgraphs,
    type_code,
    type_name,
)
from bitline.compiler.frontend.onnx.values import HostStep, Pending, Tensors, Value, carrier
from bitline.compiler.graph.nodes import Node

_OLDEST_IR = 8


@dataclass
class HostSegment:
    """A segment collects steps into one ONNX model.

    Nodes hold some of the model's types in others, so casts stand at both ends.
    """

    steps: dict[HostStep, int] = field(default_factory=dict)
    sources: list[Node] = field(default_factory=list)  # one for each input, but for pending ones
    _names: dict[Value, str] = field(default_factory=dict)
    _inputs: list[ValueInfoProto] = field(default_factory=list)
    _weights: list[TensorProto] = field(default_factory=list)
    _nodes: list[NodeProto] = field(default_factory=list)

    def add(self, step: HostStep) -> None:
        """Append a step. What it reads from a step that is not here becomes an input."""
        given = {name: self._name(value) for name, value in step.inputs.items()}
        number = self.steps[step] = len(self.steps)
        node = NodeProto()
        node.CopyFrom(step.proto)
        _rename(node, lambda name: given.get(name, f"{number}/{name}") if name else "")
        node.name = f"{step.op.node}#{number}"
        self._nodes.append(node)

    def output(self, step: HostStep, name: str) -> str:
        return f"{self.steps[step]}/{name}"

    def carried(self, value: Pending) -> str:
        """Return the name of a tensor in the type that its node has."""
        dtype = type_name(value.type.tensor_type.elem_type)
        return self._cast(self._name(value), dtype, carrier(dtype) or dtype)

    def model(self, outputs: Sequence[str]) -> ModelProto:
        ports = [ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(self._nodes, "host", self._inputs, ports, self._weights)
        imports = [helper.make_opsetid(*entry) for entry in self._opsets().items()]
        version = max(helper.find_min_ir_version_for(imports, ignore_unknown=True), _OLDEST_IR)
        return helper.make_model(graph, opset_imports=imports, ir_version=version)

    def _opsets(self) -> dict[str, int]:
        """Return the oldest opsets that give each operator its meaning, as ONNX Runtime
        lags ONNX.
        """
        versions: dict[str, int] = {}
        for step in self.steps:
            versions |= {name: version for name, version in step.opsets.items() if name}
        newest = max(step.opsets.get("", OLDEST_OPSET) for step in self.steps)
        return versions | {"": max(_first_opsets(self._nodes, newest), default=OLDEST_OPSET)}

    def _cast(self, name: str, source: str, dtype: str) -> str:
        if source == dtype:
            return name
        result = f"cast{len(self._nodes)}"
        self._nodes.append(helper.make_node("Cast", [name], [result], to=type_code(dtype)))
        return result

    def _name(self, value: Value) -> str:
        if isinstance(value, Pending) and value.step in self.steps:
            return self.output(value.step, value.name)
        if value not in self._names:
            self._names[value] = f"input{len(self._names)}"
            self._names[value] = self._bring(value, self._names[value])
        return self._names[value]

    def _bring(self, value: Value, name: str) -> str:
        """Add a value from outside as an input, a weight or a sequence, and return its name."""
        if isinstance(value, Pending):
            self._inputs.append(helper.make_value_info(name, value.type))
        elif isinstance(value, Tensors) and value.items:
            items = [self._name(item) for item in value.items]
            self._nodes.append(helper.make_node("SequenceConstruct", items, [name]))
        elif isinstance(value, Tensors):
            kind = type_code(value.dtype)
            self._nodes.append(helper.make_node("SequenceEmpty", [], [name], dtype=kind))
        elif (node := value.stored()).is_constant:
            data = node.data.astype(object if value.dtype == "string" else value.dtype)
            self._weights.append(numpy_helper.from_array(np.asarray(data), name))
        else:
            self.sources.append(node)
            kind = type_code(node.dtype)
            self._inputs.append(helper.make_tensor_value_info(name, kind, node.shape))
            return self._cast(name, node.dtype, value.dtype)
        return name


def operators(content: bytes) -> list[tuple[str, str]]:
    """Return the name and the kind of each of the source model's operators in a stored segment.

    Only those nodes have names. A segment with none was composed to stand for one operator.
    """
    graph = onnx.load_model_from_string(content).graph
    named = [(node.name.rsplit("#", 1)[0], node.op_type) for node in graph.node if node.name]
    return named or [(graph.name, graph.name)]


def _first_opsets(nodes: Sequence[NodeProto], opset: int) -> Iterator[int]:
    for node in nodes:
        if not domain(node.domain):
            known = onnx.defs.has(node.op_type, opset)
            since = onnx.defs.get_schema(node.op_type, opset).since_version if known else opset
            yield max(since, OLDEST_OPSET)
        for graph in subgraphs(node):
            yield from _first_opsets(graph.node, opset)


def _rename(node: NodeProto, new: Callable[[str], str]) -> None:
    node.input[:] = [new(name) for name in node.input]
    node.output[:] = [new(name) for name in node.output]
    for graph in subgraphs(node):
        del graph.value_info[:]  # they may give the shapes that the model was exported with
        for x in (*graph.input, *graph.output):
            x.name = new(x.name)
        for weights in graph.initializer:
            weights.name = new(weights.name)
        for inner in graph.node:
            _rename(inner, new)


def needed_steps(values: Sequence[Pending]) -> list[HostStep]:
    """Return the steps that the values need, each after those that it reads.

    The search does not recurse, since chains can be long.
    """
    order: dict[HostStep, None] = {}
    stack = [value.step for value in reversed(values)]
    while stack:
        inputs: Mapping[str, Value] = stack[-1].inputs
        missing = [
            x.step for x in inputs.values() if isinstance(x, Pending) and x.step not in order
        ]
        if missing:
            stack += missing
        else:
            order[stack.pop()] = None
    return list(order)
