"""Loading an ONNX file, and getting at what its messages hold."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
    external_data_helper,
    helper,
    numpy_helper,
    version_converter,
)

from bitline._base.files import read_bytes
from bitline._base.types import Array
from bitline.compiler.frontend.onnx.size import check_nodes
from bitline.compiler.graph.build import check_size
from bitline.errors import BitlineError

OLDEST_OPSET = 7
_LARGEST_FILE_BYTES = 2**31  # protobuf's own limit


def label(source: Path | ModelProto) -> str:
    return "the model" if isinstance(source, ModelProto) else str(source)


def load(source: Path | ModelProto) -> ModelProto:
    """Return the model with all its weights in memory. A model that is passed in is never
    changed.
    """
    model = source if isinstance(source, ModelProto) else _parse(source)
    if not model.graph.output or not model.opset_import:
        missing = "opset" if model.graph.output else "outputs"
        raise BitlineError(f"{label(source)} is cut short or is no ONNX model: it has no {missing}")
    check_nodes(model, label(source))
    for tensor in _external_tensors(model):
        _load_external(tensor, source)
    version = opsets(model.opset_import).get("", OLDEST_OPSET)
    if version > onnx.defs.onnx_opset_version():
        raise BitlineError(
            f"{label(source)} has opset {version}, and the installed onnx package knows those up "
            f"to {onnx.defs.onnx_opset_version()}: upgrade it, or export with an older opset"
        )
    return model if version >= OLDEST_OPSET else _upgraded(model, version, label(source))


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    bodies = (node for function in model.functions for node in function.node)
    tensors = (*_graph_tensors(model.graph), *_node_tensors(bodies))
    return [tensor for tensor in tensors if external_data_helper.uses_external_data(tensor)]


def external_files(path: Path) -> list[Path]:
    """Return the files beside a model that hold its weights."""
    return sorted({_external_file(tensor, path) for tensor in _external_tensors(_parse(path))})


def _parse(path: Path) -> ModelProto:
    content = read_bytes(path, _LARGEST_FILE_BYTES)
    if content.startswith(b"version https://git-lfs"):
        raise BitlineError(f"{path} is a Git LFS pointer: fetch the model with `git lfs pull`")
    try:
        return onnx.load_model_from_string(content)
    except (DecodeError, UnicodeDecodeError):
        raise BitlineError(f"{path} is cut short or corrupt, or is no ONNX model") from None


def _upgraded(model: ModelProto, version: int, name: str) -> ModelProto:
    try:
        return version_converter.convert_version(model, OLDEST_OPSET)
    except Exception as error:  # the converter's errors share no base class
        raise BitlineError(
            f"{name} has opset {version}, and cannot be brought up to {OLDEST_OPSET}: {error}"
        ) from None


def _external_file(tensor: TensorProto, source: Path | ModelProto) -> Path:
    location = next((entry.value for entry in tensor.external_data if entry.key == "location"), "")
    where = f"tensor '{tensor.name}' is stored in '{location}'"
    if isinstance(source, ModelProto):
        raise BitlineError(f"{where}: pass the model's path, or load it with its external data")
    try:
        folder = Path(os.path.realpath(source.parent))
        if not Path(os.path.realpath(folder / location)).is_relative_to(folder):
            raise BitlineError(f"{where}, which is outside the model's folder")
        if not (folder / location).is_file():
            raise BitlineError(f"{where}, and there is no such file beside {source}")
    except (OSError, ValueError, TypeError) as error:
        raise BitlineError(f"{where}, which cannot be read: {error}") from None
    return source.parent / location


def _load_external(tensor: TensorProto, source: Path | ModelProto) -> None:
    file = _external_file(tensor, source)
    assert isinstance(source, Path)
    try:
        external_data_helper.load_external_data_for_tensor(tensor, os.path.realpath(source.parent))
    except (onnx.checker.ValidationError, OSError, ValueError, TypeError) as error:
        raise BitlineError(
            f"tensor '{tensor.name}' is stored in '{file.name}', which cannot be read: {error}"
        ) from None
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]


def _graph_tensors(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _node_tensors(graph.node)


def _node_tensors(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for a in node.attribute:
            yield from (a.t, *a.tensors, a.sparse_tensor.values, a.sparse_tensor.indices)
        for graph in subgraphs(node):
            yield from _graph_tensors(graph)


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [a.g for a in node.attribute if a.type == AttributeProto.GRAPH]


def names_read(node: NodeProto) -> list[str]:
    """Return a node's inputs, and the tensors that its subgraphs take from around it."""
    names = list(node.input)
    for graph in subgraphs(node):
        local = {x.name for x in graph.input} | {x.name for x in graph.initializer}
        local.update(name for inner in graph.node for name in inner.output)
        names += [name for inner in graph.node for name in names_read(inner) if name not in local]
    return list(dict.fromkeys(filter(None, names)))


def domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain(entry.domain): entry.version for entry in imports}


def type_name(code: int) -> str:
    """NumPy's name for one of ONNX's element types."""
    if code not in helper.get_all_tensor_dtypes():
        raise ValueError(f"{code} is no element type of ONNX's")
    return "string" if code == TensorProto.STRING else helper.tensor_dtype_to_np_dtype(code).name


def type_code(name: str) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(object if name == "string" else name)))


def array(tensor: TensorProto | SparseTensorProto) -> Array:
    if isinstance(tensor, TensorProto):
        type_name(tensor.data_type)
        return numpy_helper.to_array(tensor)
    values, indices = array(tensor.values), array(tensor.indices)
    dense = np.zeros(check_size(tensor.dims), values.dtype)
    dense[np.unravel_index(indices, dense.shape) if indices.ndim == 1 else (*indices.T,)] = values
    return dense


def attributes(node: NodeProto) -> dict[str, Any]:
    """Return a node's attributes by name, with text as str and tensors as arrays."""

    def plain(value: Any) -> Any:
        if isinstance(value, list):
            return [plain(item) for item in value]
        if isinstance(value, TensorProto | SparseTensorProto):
            return array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    return {a.name: plain(helper.get_attribute_value(a)) for a in node.attribute}
