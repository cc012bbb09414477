"""One node of a float graph as an ONNX model, so that the host can compute it in floats."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from bitline.compiler.frontend.onnx.model import type_code
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.expr import Expr, is_float, walk
from bitline.compiler.graph.move import Concat, Gather, Permute, Reshape, Slice
from bitline.compiler.graph.nodes import NO_CLAMP, Node
from bitline.compiler.graph.op import Map, Normalize, Softmax
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window

_OPSET, _IR_VERSION = 18, 8
_SAME_NAME = (
    "add", "sub", "mul", "div", "pow", "max", "min", "neg", "abs", "sign", "floor", "ceil", "round",
    "sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "atan",
)  # fmt: skip
_OPERATORS = {name: name.capitalize() for name in _SAME_NAME} | {
    "cast": "Identity",
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
}
_COMPOSED = ("mad", "rem", "select", "sigmoid")
_REDUCTIONS = {"sum": "ReduceSum", "max": "ReduceMax", "min": "ReduceMin"}


class _Model:
    """This collects the operators of an ONNX model. A tensor is known by its name."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"tensor{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, dtype: str) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def cast(self, x: str, dtype: str) -> str:
        return self.op("Cast", x, to=type_code(dtype))

    def reshape(self, x: str, shape: Sequence[int]) -> str:
        return self.op("Reshape", x, self.constant(shape, "int64"))


def host_model(node: Node) -> bytes | None:
    """Return a model whose inputs are the node's inputs that are no constants, in their order.

    Returns None if the node's formula has a function that is only for integers.
    """
    functions = (
        [expr.fn for expr in walk(node.epilogue) if not expr.is_leaf] if node.epilogue else []
    )
    if not all(name in _OPERATORS or name in _COMPOSED for name in functions):
        return None
    model = _Model()
    names = []
    ports: list[ValueInfoProto] = []
    for x in node.inputs:
        names.append(model.constant(x.data, x.dtype) if x.is_constant else f"input{len(ports)}")
        if not x.is_constant:
            ports.append(helper.make_tensor_value_info(names[-1], type_code(x.dtype), x.shape))
    result = "" if isinstance(node.op, Map) else _primitive(model, node, names)
    if node.epilogue:
        result = _formula(model, node.epilogue, names, result)
    if node.clamp != NO_CLAMP:
        low, high = (model.constant(end, "float32") for end in node.clamp)
        result = model.op("Min", model.op("Max", model.cast(result, "float32"), low), high)
    result = model.op("Expand", model.cast(result, node.dtype), model.constant(node.shape, "int64"))
    output = helper.make_tensor_value_info(result, type_code(node.dtype), node.shape)
    graph = helper.make_graph(model.nodes, "layer", ports, [output], model.constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION)
    return bytes(proto.SerializeToString())


def _formula(model: _Model, formula: Expr, inputs: Sequence[str], head: str) -> str:
    names: dict[Expr, str] = {}
    for expr in walk(formula):
        if expr.is_leaf:
            names[expr] = head if expr.fn == "head" else inputs[expr.index]
            continue
        dtype = "float32" if is_float(expr) or any(map(is_float, expr.args)) else "int64"
        args = [
            model.cast(names[term], dtype)
            if isinstance(term, Expr)
            else model.constant(term, dtype)
            for term in expr.args
        ]
        names[expr] = model.cast(_function(model, expr.fn, args), expr.dtype)
    return names[formula]


def _function(model: _Model, name: str, args: Sequence[str]) -> str:
    if name == "mad":
        return model.op("Add", model.op("Mul", *args[:2]), args[2])
    if name == "rem":
        return model.op("Mod", *args, fmod=1)
    if name == "select":
        return model.op("Where", model.cast(args[0], "bool"), *args[1:])
    if name == "sigmoid":  # ONNX Runtime's own loses the small values that a logarithm may follow
        one = model.constant(1, "float32")
        return model.op("Div", one, model.op("Add", one, model.op("Exp", model.op("Neg", *args))))
    return model.op(_OPERATORS[name], *args)


def _primitive(model: _Model, node: Node, inputs: Sequence[str]) -> str:
    """Write the operators for a node's primitive, and return the name of their result."""
    op, x = node.op, inputs[0]
    match op:
        case Reshape():
            return model.reshape(x, op.to)
        case Permute():
            return model.op("Transpose", x, perm=op.axes)
        case Concat():
            return model.op("Concat", *inputs, axis=op.axis)
        case Gather():
            return model.op("Gather", x, model.cast(inputs[1], "int64"), axis=op.axis)
        case Slice():
            for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, op.to)):
                picks = start + step * np.arange(count)
                x = _take(model, x, axis, node.inputs[0].shape[axis], picks, op.fill)
            return x
        case Softmax():
            return model.op("LogSoftmax" if op.log else "Softmax", x, axis=op.axis)
        case Normalize():
            return _normalize(model, op, x)
        case Reduce():
            return _reduce(model, op, x, node.inputs[0].shape)
        case Contract():
            return _contract(model, node, op, x, inputs[1])
    assert isinstance(op, Product)
    return model.op("MatMul", x, inputs[1])


def _take(model: _Model, x: str, axis: int, length: int, picks: Any, fill: float) -> str:
    """Gather along an axis, where a position outside the tensor gives `fill`."""
    outside = (picks < 0) | (picks >= length)
    if outside.any():
        pads, axes = model.constant([0, 1], "int64"), model.constant([axis], "int64")
        x = model.op("Pad", x, pads, model.constant(fill, "float32"), axes)
    positions = model.constant(np.where(outside, length, picks), "int64")
    return model.op("Gather", x, positions, axis=axis)


def _taps(model: _Model, x: str, axis: int, length: int, window: Window, fill: float) -> str:
    """Replace an axis by two: the window's positions, and its taps."""
    starts = np.arange(window.outputs(length)) * window.stride - window.before
    picks = starts[:, None] + np.arange(window.size) * window.dilation
    return _take(model, x, axis, length, picks, fill)


def _reduce(model: _Model, op: Reduce, x: str, shape: Sequence[int]) -> str:
    fill = op.fill
    for axis, window in enumerate(op.windows):
        if window != Window():
            taps = _taps(model, x, axis, shape[axis], window, fill)
            x = model.op(_REDUCTIONS[op.fn], taps, model.constant([axis + 1], "int64"), keepdims=0)
            if op.fn == "sum":  # padding on a later axis stands for a whole window of this one
                fill *= window.size
    return x


def _normalize(model: _Model, op: Normalize, x: str) -> str:
    axes = model.constant(op.axes, "int64")
    if op.centre:
        x = model.op("Sub", x, model.op("ReduceMean", x, axes))
    variance = model.op("ReduceMean", model.op("Mul", x, x), axes)
    epsilon = model.constant(op.epsilon, "float32")
    return model.op("Div", x, model.op("Sqrt", model.op("Add", variance, epsilon)))


def _contract(model: _Model, node: Node, op: Contract, x: str, weights: str) -> str:
    """Gather each window into a row, and multiply each group's rows by its weights."""
    shape, (groups, outputs, *taps, inputs) = node.inputs[0].shape, node.inputs[1].shape
    spatial, lead = len(op.windows), len(shape) - len(op.windows) - 1
    for index, window in enumerate(op.windows):
        x = _taps(model, x, lead + 2 * index, shape[lead + index], window, op.fill)
    positions = range(lead, lead + 2 * spatial, 2)
    order = [*range(lead), *positions, *(axis + 1 for axis in positions), lead + 2 * spatial]
    x = model.reshape(model.op("Transpose", x, perm=order), (-1, prod(taps), groups, inputs))
    rows = model.reshape(
        model.op("Transpose", x, perm=(2, 0, 1, 3)), (groups, -1, prod(taps) * inputs)
    )
    matrices = model.op("Transpose", model.reshape(weights, (groups, outputs, -1)), perm=(0, 2, 1))
    y = model.op("Transpose", model.op("MatMul", rows, matrices), perm=(1, 0, 2))
    return model.reshape(y, node.shape)
