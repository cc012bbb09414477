"""A .tflite file as plain data. Every read of the flatbuffer happens here."""

import struct
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import tflite
from flatbuffers import flexbuffers

from bitline._files import read_bytes
from bitline._types import Array, Shape
from bitline.compiler.graph.build import MAX_NODES
from bitline.compiler.graph.nodes import Grid
from bitline.errors import BitlineError

MOST_ELEMENTS = 2**31 - 1  # of a tensor, in LiteRT too
_MOST_AXES = 16
_MAX_FILE_BYTES = 16 << 30
_QUANTIZED = ("int4", "int8", "uint8", "int16")
_NUMERIC = (*_QUANTIZED, "bool", "int32", "int64", "float16", "float32", "float64")


def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if isinstance(code, int)}


_OPERATORS, _OPTIONS = _names(tflite.BuiltinOperator), _names(tflite.BuiltinOptions)
_TYPES = {code: name.lower() for code, name in _names(tflite.TensorType).items()}


@dataclass(frozen=True, eq=False)
class Tensor:
    name: str  # unique in the model
    shape: Shape
    free: tuple[int, ...]  # axes whose length in `shape` is only a placeholder
    dtype: str
    grid: Grid | None
    data: Array | None  # a recurrent layer's state counts as a constant 0

    @property
    def is_numeric(self) -> bool:
        return self.dtype in _NUMERIC


@dataclass(frozen=True)
class Operator:
    kind: str  # such as CONV_2D, or a custom operator's own name
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor, ...]
    options: Mapping[str, Any]  # by the schema's names, in camel case
    custom: bytes


@dataclass(frozen=True)
class Model:
    """The first subgraph, which is the one that runs."""

    tensors: tuple[Tensor, ...]
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    operators: tuple[Operator, ...]


def load(path: Path) -> Model:
    content = read_bytes(path, _MAX_FILE_BYTES)
    if content[4:8] != b"TFL3":
        raise BitlineError(f"{path} is not a TFLite model: it lacks the mark TFL3")
    try:
        return _model(content)
    except ValueError as error:
        raise BitlineError(f"{path} is cut short or corrupt: {error}") from None
    except (struct.error, LookupError, TypeError, AttributeError, OverflowError):
        raise BitlineError(f"{path} is cut short or corrupt: it points outside itself") from None


def flex_options(custom: bytes) -> Mapping[str, Any]:
    """A custom operator's options, which are a flexbuffer map."""
    try:
        root = flexbuffers.GetRoot(custom).AsMap
        keys = [key.AsKey for key in root.Keys]
        return {key: root[key].Value for key in keys if root[key].IsNumeric or root[key].IsBool}
    except (struct.error, LookupError, TypeError, ValueError, AssertionError):
        raise ValueError("its options cannot be read") from None


def _vector(table: Any, field: str) -> Array:
    return (
        np.zeros(0, np.uint8)
        if getattr(table, f"{field}IsNone")()
        else getattr(table, f"{field}AsNumpy")()
    )


def _tables(table: Any, field: str, content: bytes) -> list[Any]:
    count = getattr(table, f"{field}Length")()
    if count > len(content) // 4:
        raise ValueError(f"it claims {count} {field.lower()}")
    return [getattr(table, field)(index) for index in range(count)]


def _union(table: Any, kind: str) -> Any:
    value = getattr(tflite, kind)()
    value.Init(table.Bytes, table.Pos)
    return value


def _model(content: bytes) -> Model:
    root = tflite.Model.GetRootAs(content)
    graph = _tables(root, "Subgraphs", content)[0]
    if MAX_NODES < (count := graph.OperatorsLength()) <= len(content) // 4:
        raise BitlineError(f"the model has {count:,} nodes, and the limit is {MAX_NODES:,}")
    buffers = [_buffer(buffer, content) for buffer in _tables(root, "Buffers", content)]
    buffers = buffers or [np.zeros(0, np.uint8)]  # the first is always empty, and may be left out
    kinds = [_kind(code) for code in _tables(root, "OperatorCodes", content)]
    tensors: dict[str, Tensor] = {}
    for index, table in enumerate(_tables(graph, "Tensors", content)):
        name = (table.Name() or b"").decode(errors="replace")
        while not name or name in tensors:
            name += f"#{index}"
        tensors[name] = _tensor(name, table, buffers[table.Buffer()], content)
    by_index = dict(enumerate(tensors.values()))

    def pick(table: Any, field: str) -> tuple[Tensor, ...]:
        return tuple(by_index[index] for index in _vector(table, field).tolist())

    operators = tuple(
        Operator(
            kinds[op.OpcodeIndex()],
            tuple(None if i == -1 else by_index[i] for i in _vector(op, "Inputs").tolist()),
            pick(op, "Outputs"),
            _options(op),
            _vector(op, "CustomOptions").tobytes(),
        )
        for op in _tables(graph, "Operators", content)
    )
    return Model(tuple(tensors.values()), pick(graph, "Inputs"), pick(graph, "Outputs"), operators)


def _buffer(table: Any, content: bytes) -> Array:
    if table.Offset() > 1:  # the data follows the flatbuffer, which cannot pass 2 GiB
        return np.frombuffer(content, np.uint8, table.Size(), table.Offset())
    return _vector(table, "Data")


def _kind(code: Any) -> str:
    number = max(code.BuiltinCode(), code.DeprecatedBuiltinCode())
    if number == tflite.BuiltinOperator.CUSTOM:
        return str((code.CustomCode() or b"CUSTOM").decode(errors="replace"))
    return _OPERATORS.get(number, f"builtin operator {number}")


def _options(op: Any) -> dict[str, Any]:
    kind = _OPTIONS.get(op.BuiltinOptionsType(), "NONE")
    if kind == "NONE" or op.BuiltinOptions() is None:
        return {}
    table = _union(op.BuiltinOptions(), kind)
    getters = {name: f for name, f in vars(type(table)).items() if hasattr(f, "__code__")}
    vectors = {name.removesuffix("AsNumpy") for name in getters if name.endswith("AsNumpy")}
    scalars = {name: f(table) for name, f in getters.items() if f.__code__.co_argcount == 1}
    return scalars | {name: _vector(table, name).tolist() for name in vectors}


def _tensor(name: str, table: Any, buffer: Array, content: bytes) -> Tensor:
    shape = tuple(_vector(table, "Shape")[: _MOST_AXES + 1].tolist())
    if len(shape) > _MOST_AXES or min(shape, default=0) < 0 or prod(shape) > MOST_ELEMENTS:
        raise ValueError(f"tensor '{name}' has the shape {shape}")
    free = tuple(np.flatnonzero(_vector(table, "ShapeSignature")[: len(shape)] < 0).tolist())
    dtype = _TYPES.get(table.Type(), f"type {table.Type()}")
    data = None
    if dtype in _NUMERIC and (len(buffer) or not prod(shape)):
        data = _values(buffer, dtype, prod(shape))
        if sparsity := table.Sparsity():
            data = _dense(data, shape, sparsity, content)
        if data.size != prod(shape):
            raise ValueError(f"tensor '{name}' of shape {shape} holds {data.size} values")
        data = data.reshape(shape)
    grid = _grid(name, table.Quantization(), dtype, shape)
    if table.IsVariable() and data is None and dtype in _NUMERIC:
        data = np.broadcast_to(np.array(grid.zero[0] if grid else 0, dtype), shape)
    return Tensor(name, shape, free, dtype, grid, data)


def _values(buffer: Array, dtype: str, count: int) -> Array:
    if dtype == "int4":  # two to a byte, the low half first
        halves = np.stack([buffer << 4, buffer], axis=1).view(np.int8) >> 4
        return np.asarray(halves.ravel()[:count])
    return buffer != 0 if dtype == "bool" else buffer.view(dtype)


def _grid(name: str, table: Any, dtype: str, shape: Shape) -> Grid | None:
    scale = _vector(table, "Scale") if table and dtype in _QUANTIZED else np.zeros(0)
    if not scale.view(np.uint8).any():
        return None
    zero = _vector(table, "ZeroPoint").tolist() or [0]
    # Old converters give a bias the axis of its weights.
    axis = table.QuantizedDimension() if len(scale) > 1 and len(shape) > 1 else 0
    limits = np.iinfo("int8" if dtype == "int4" else dtype)
    fits = len(scale) == 1 or (axis >= 0 and shape[axis : axis + 1] == (len(scale),))
    if (
        not fits
        or len(zero) not in (1, len(scale))
        or not np.all(np.isfinite(scale) & (scale >= 0))
    ):
        raise ValueError(f"tensor '{name}' has impossible scales")
    if not limits.min <= min(zero) <= max(zero) <= limits.max:
        raise ValueError(f"tensor '{name}' has a zero point outside its type")
    scale = np.maximum(scale, np.finfo(np.float32).tiny)  # a dead channel may have a scale of 0
    zeros = tuple(zero) * (len(scale) // len(zero))
    return Grid(tuple(scale.tolist()), zeros, limits.dtype.name, axis, "tflite")


def _dense(values: Array, shape: Shape, sparsity: Any, content: bytes) -> Array:
    """A sparse tensor's levels each split or list the positions of the level before."""
    order, blocked = (_vector(sparsity, name).tolist() for name in ("TraversalOrder", "BlockMap"))
    levels = _tables(sparsity, "DimMetadata", content)
    kinds = _names(tflite.SparseIndexVector)
    count = 1
    coordinates: dict[int, Array] = {}
    for axis, level in zip(order, levels, strict=True):
        if level.Format() == tflite.DimensionType.DENSE:
            if not 0 < count * level.DenseSize() <= prod(shape):
                raise ValueError("a sparse tensor is larger than its shape")
            parents, own = np.divmod(np.arange(count * level.DenseSize()), level.DenseSize())
        else:
            ends = _vector(
                _union(level.ArraySegments(), kinds[level.ArraySegmentsType()]), "Values"
            )
            own = _vector(_union(level.ArrayIndices(), kinds[level.ArrayIndicesType()]), "Values")
            parents = np.searchsorted(ends, np.arange(len(own)), "right") - 1
        coordinates = {a: c[parents] for a, c in coordinates.items()} | {axis: own.astype(np.int64)}
        count = len(own)
    for inner, axis in enumerate(blocked, len(shape)):
        size = levels[order.index(inner)].DenseSize()
        coordinates[axis] = coordinates[axis] * size + coordinates[inner]
    dense = np.zeros(shape, values.dtype)
    dense[tuple(coordinates[axis] for axis in range(len(shape)))] = values
    return dense
