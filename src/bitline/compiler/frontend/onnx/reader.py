"""From an ONNX model to a float graph whose quantized tensors carry their grids."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, ValueInfoProto

from bitline._base.progress import track
from bitline._base.types import Array, Shape
from bitline.compiler.frontend.onnx.host import fetch
from bitline.compiler.frontend.onnx.inputs import Declared, check_port_type, declare, port_type
from bitline.compiler.frontend.onnx.model import load, opsets, type_name
from bitline.compiler.frontend.onnx.ops_quantized import QuantizedInput
from bitline.compiler.frontend.onnx.scope import Scope, in_order
from bitline.compiler.frontend.onnx.values import Pending, Tensor, carrier, constant
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.nodes import Graph, Node, Origin, Port, QuantParams, topological
from bitline.compiler.graph.op import Input
from bitline.compiler.graph.origins import note_origin, with_origins
from bitline.errors import BitlineError

# The graph, and the grid of each tensor that the model holds as quantized integers.
Reading = tuple[Graph, dict[str, QuantParams]]


class _Steering(Exception):
    """These inputs decide shapes or branches, and the samples give each of them one value."""

    def __init__(self, values: Mapping[str, int]) -> None:
        self.values = values


def read_onnx(
    model: Path | ModelProto,
    shapes: Mapping[str, Shape],
    samples: Mapping[str, Array] | None = None,
) -> Graph:
    """Return an ONNX model's float graph. `shapes` overrides those that its inputs declare.

    A free axis other than the batch that is still open takes its length from `samples`. An integer
    input that steers the model takes its value from there.
    """
    return read_with_grids(load(model), shapes, samples or {})[0]


def read_with_grids(
    proto: ModelProto, shapes: Mapping[str, Shape], samples: Mapping[str, Array]
) -> Reading:
    inputs = declare(proto.graph, shapes, samples)
    fixed: dict[str, int] = {}
    grids: dict[str, QuantParams] = {}
    while True:  # what an input is shows only where it is used, and then reading starts afresh
        try:
            return _read(proto, inputs, fixed, grids)
        except _Steering as steering:
            fixed |= steering.values
        except QuantizedInput as quantized:
            grids[quantized.name] = quantized.grid


def _read(
    model: ModelProto,
    inputs: Sequence[Declared],
    fixed: Mapping[str, int],
    grids: Mapping[str, QuantParams],
) -> Reading:
    """Read all the model's nodes, and return the graph and the grid of each quantized tensor."""

    def settle(node: Node) -> None:
        sources = {x.name for x in topological([node]) if isinstance(x.op, Input)}
        known = {x.name: v for x in inputs if x.name in sources and (v := x.only_value) is not None}
        if known and len(known) == len(sources):
            raise _Steering(known)

    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    scope = Scope({}, opsets(model.opset_import), functions, settle)
    scope.add_weights(model.graph)
    ports = [_input_port(x, grids.get(x.name), fixed.get(x.name)) for x in inputs]
    origins = {port.node: Origin(port.name) for port in ports}
    for port in ports:
        scope.values[port.name] = (
            Tensor(port.node, port.dtype, port.grid)
            if port.fixed is None
            else constant(port.name, np.full(port.node.shape, port.fixed).astype(port.dtype))
        )
    wanted = {x.name: x for x in model.graph.output}
    for node in track("reading the model", in_order(model.graph.node, list(wanted))):
        scope.read(node)
        for name in filter(None, node.output):
            if isinstance(value := scope[name], Tensor):
                note_origin(origins, value.node, Origin(name))
    graph = with_origins(Graph(tuple(ports), _output_ports(scope, wanted)), origins)
    return graph, {k: x.grid for k, x in scope.values.items() if isinstance(x, Tensor) and x.grid}


def _input_port(x: Declared, grid: QuantParams | None, fixed: int | None) -> Port:
    node = Builder(x.name).input(x.shape, "float32" if grid else str(carrier(x.dtype)), grid)
    return Port(x.name, node, x.dtype, grid, fixed)


def _output_ports(scope: Scope, wanted: Mapping[str, ValueInfoProto]) -> tuple[Port, ...]:
    values = {name: scope[name] for name in wanted}
    pending = list(dict.fromkeys(x for x in values.values() if isinstance(x, Pending)))
    for name, value in values.items():
        if isinstance(value, Pending):
            port_type("output", ValueInfoProto(name=name, type=value.type))
    fetched = dict(zip(pending, fetch(pending)))
    ports = []
    for name, value in values.items():
        tensor = fetched[value] if isinstance(value, Pending) else value
        if not isinstance(tensor, Tensor):
            raise BitlineError(
                f"output '{name}' is a sequence or is optional, and must be a tensor"
            )
        dtype = check_port_type("output", name, _declared_type(wanted[name], tensor))
        ports.append(Port(name, tensor.node, dtype, tensor.grid))
    return tuple(ports)


def _declared_type(port: ValueInfoProto, tensor: Tensor) -> str:
    """Return an output's declared type, if nodes hold it in the same type as the tensor's.

    So float16 may stand for float32, and uint16 for int32.
    """
    if not port.type.tensor_type.elem_type:
        return tensor.dtype
    declared = port_type("output", port)
    if carrier(declared) != carrier(tensor.dtype):
        raise BitlineError(f"output '{port.name}' is {tensor.dtype}, and the file says {declared}")
    return type_name(port.type.tensor_type.elem_type)
