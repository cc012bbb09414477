"""The multiply-accumulates of a host segment, counted from the bytes of its ONNX model.

A length or a number of loop steps that depends on the data counts as 1, and a choice between two
branches as the larger one.
"""

from collections.abc import Mapping
from math import prod

import onnx
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, helper

from bitline.compiler.frontend.onnx.inference import Rejected, output_types, shape_in
from bitline.compiler.frontend.onnx.mac_formulas import FORMULAS, Shapes
from bitline.compiler.frontend.onnx.model import array, attributes, names_read, subgraphs

Types = Mapping[str, TypeProto]
Constants = Mapping[str, TensorProto]

# Exporters write a `while` loop as one with the largest integer for its number of steps.
_NO_LIMIT_STEPS = 2**31 - 1


def segment_macs(content: bytes) -> int:
    """Return the multiply-accumulates of one run of the model, those of its subgraphs included."""
    model = onnx.load_model_from_string(content)
    return _graph_macs(model, model.graph, {x.name: x.type for x in model.graph.input}, {})


def _has_products(graph: GraphProto) -> bool:
    return any(
        node.op_type in FORMULAS or any(map(_has_products, subgraphs(node))) for node in graph.node
    )


def _graph_macs(model: ModelProto, graph: GraphProto, given: Types, outer: Constants) -> int:
    """Return a graph's MACs. `given` and `outer` describe its inputs and the constants
    around it.
    """
    if not _has_products(graph):
        return 0
    constants = {**outer, **{x.name: x for x in graph.initializer}}
    types = {**given, **_inferred_types(model, graph, given, constants)}
    for node in graph.node:
        if node.op_type == "Constant" and node.attribute[0].name == "value":
            constants[node.output[0]] = node.attribute[0].t
    for name, tensor in constants.items():
        types[name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
    return sum(_node_macs(model, node, types, constants) for node in graph.node)


def _inferred_types(
    model: ModelProto, graph: GraphProto, given: Types, constants: Constants
) -> Types:
    """Return the type of each tensor that the graph's nodes write."""
    written = [name for node in graph.node for name in node.output if name]
    read = {name for node in graph.node for name in names_read(node)} - set(written)
    alone = helper.make_graph(
        graph.node,
        "alone",
        [helper.make_value_info(x, given[x]) for x in read - constants.keys() if x in given],
        [onnx.ValueInfoProto(name=name) for name in written],
    )
    for name in read & constants.keys():
        alone.initializer.append(constants[name])
        alone.initializer[-1].name = name
    whole = helper.make_model(alone, opset_imports=model.opset_import, ir_version=model.ir_version)
    try:
        return dict(zip(written, output_types(whole)))
    except Rejected:  # a branch need only be valid for the shapes that reach it
        return {}


def _node_macs(model: ModelProto, node: NodeProto, types: Types, constants: Constants) -> int:
    def body_macs(body: GraphProto, arguments: Types) -> int:
        declared = {x.name: x.type for x in body.input}
        return _graph_macs(model, body, {**types, **declared, **arguments}, constants)

    if node.op_type in FORMULAS:
        inputs, outputs = (
            [shape_in(types.get(name, TypeProto())) if name else () for name in names]
            for names in (node.input, node.output)
        )
        return FORMULAS[node.op_type](Shapes(node.op_type, inputs, outputs, attributes(node)))
    if node.op_type in ("Loop", "Scan"):
        (body,) = subgraphs(node)
        if node.op_type == "Loop":
            steps, arguments = _loop_steps(node, body, types, constants)
        else:
            steps, arguments = _scan_steps(node, body, types)
        return steps * body_macs(body, arguments)
    return max((body_macs(body, {}) for body in subgraphs(node)), default=0)


def _loop_steps(
    node: NodeProto, body: GraphProto, types: Types, constants: Constants
) -> tuple[int, Types]:
    """Return the number of steps, and the types of the body's inputs in the first of them."""
    state = zip(body.input[2:], node.input[2:])
    arguments = {port.name: types[name] for port, name in state if name in types}
    if node.input[0] not in constants:
        return 1, arguments
    limit = int(array(constants[node.input[0]]).item())
    return (max(limit, 0) if limit < _NO_LIMIT_STEPS else 1), arguments


def _scan_steps(node: NodeProto, body: GraphProto, types: Types) -> tuple[int, Types]:
    """Return the number of steps, and the types of the body's inputs."""
    options = attributes(node)
    names = node.input[-len(body.input) :]
    is_batched = len(node.input) > len(body.input)  # opset 8 has the sequences' lengths first
    scanned_axes = options.get("scan_input_axes", [0] * options["num_scan_inputs"])
    first_scanned = len(names) - len(scanned_axes)
    steps = 1
    arguments = {}
    for index, (port, name) in enumerate(zip(body.input, names)):
        if name not in types or not types[name].tensor_type.HasField("shape"):
            continue
        lengths = list(shape_in(types[name]))
        removed = [lengths.pop(0)] if is_batched else []
        if index >= first_scanned:
            removed.append(lengths.pop(scanned_axes[index - first_scanned]))
            steps = prod(map(abs, removed))
        arguments[port.name] = helper.make_tensor_type_proto(
            types[name].tensor_type.elem_type, [None if n < 0 else n for n in lengths]
        )
    return steps, arguments
