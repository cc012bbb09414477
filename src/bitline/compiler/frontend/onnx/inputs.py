"""The model's inputs: their types, and a length for each free axis."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import GraphProto, ValueInfoProto

from bitline._base.types import Array, Shape
from bitline.compiler.frontend.onnx.model import type_name
from bitline.compiler.graph.nodes import DTYPES
from bitline.errors import BitlineError, nearest

Dims = tuple[int | str, ...]  # a free axis has a name
_TIME = re.compile("seq|time|len|frame|step|token|^t$", re.IGNORECASE)
_PORT_TYPES = (*DTYPES, "float16", "float64", "uint16", "uint32", "uint64")


@dataclass(frozen=True)
class Declared:
    """This is an input of the model, once all its lengths are known."""

    name: str
    dtype: str
    shape: Shape
    sample: Array | None

    @property
    def only_value(self) -> int | None:
        """Return the value of a lone integer that is the same in every sample, or else None."""
        if self.sample is None or "float" in self.dtype or set(self.shape) - {1}:
            return None
        seen = np.unique(self.sample)
        return int(seen[0]) if len(seen) == 1 and np.isfinite(seen[0]) else None


def true_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs without the weights, which older exporters list among them."""
    weights = {x.name for x in graph.initializer}
    weights.update(x.values.name for x in graph.sparse_initializer)
    return [x for x in graph.input if x.name not in weights]


def check_port_type(role: str, name: str, dtype: str) -> str:
    if dtype not in _PORT_TYPES:
        raise BitlineError(f"{role} '{name}' has the unsupported type {dtype}")
    return dtype


def port_type(role: str, x: ValueInfoProto) -> str:
    if (kind := x.type.WhichOneof("value")) != "tensor_type":
        kind_name = (kind or "unknown").removesuffix("_type")
        raise BitlineError(f"{role} '{x.name}' has the type {kind_name}, and must be a tensor")
    try:
        return check_port_type(role, x.name, type_name(x.type.tensor_type.elem_type))
    except ValueError as error:
        raise BitlineError(f"{role} '{x.name}' is corrupt: {error}") from None


def declare(
    graph: GraphProto, shapes: Mapping[str, Shape], samples: Mapping[str, Array]
) -> list[Declared]:
    """Return the model's inputs, with free lengths taken from `shapes` or from the samples."""
    inputs = true_inputs(graph)
    types = {x.name: port_type("input", x) for x in inputs}
    for name in shapes:
        if name not in types:
            raise BitlineError(f"the model has no input '{name}': {nearest(name, types)}")
    if len(inputs) == 1 and "x" in samples:
        samples = {inputs[0].name: samples["x"], **samples}
    dims = {x.name: _dims(x, shapes.get(x.name), samples.get(x.name)) for x in inputs}
    batches = _batch_axes(graph, dims)
    known = {
        name: _given(name, axes, shapes[name])
        if name in shapes
        else _sampled(name, axes, samples.get(name), batches)
        for name, axes in dims.items()
    }
    shared = dict.fromkeys(batches, 1)
    for name, axes in dims.items():
        shared |= {d: n for d, n in zip(axes, known[name]) if isinstance(d, str) and n is not None}
    declared = []
    for name, axes in dims.items():
        lengths = [shared.get(str(d)) if n is None else n for d, n in zip(axes, known[name])]
        if None in lengths:
            shown = ",".join("?" if n is None else str(n) for n in lengths)
            raise BitlineError(
                f"input '{name}' has free axes: give calibration arrays, or --shape {name}={shown}"
            )
        if 0 in lengths:
            raise BitlineError(f"input '{name}' has no elements: its shape is {tuple(lengths)}")
        shape = tuple(n for n in lengths if n is not None)
        declared.append(Declared(name, types[name], shape, samples.get(name)))
    return declared


def _dims(x: ValueInfoProto, shape: Shape | None, sample: Array | None) -> Dims:
    """Return each axis of an input as its length, or as a name if it is free."""
    tensor = x.type.tensor_type
    if not tensor.HasField("shape"):
        if shape is None and sample is None:
            raise BitlineError(
                f"input '{x.name}' declares no shape: give calibration arrays or --shape"
            )
        rank = len(shape) if shape is not None else np.ndim(np.asarray(sample))
        return tuple(f"{x.name}[{axis}]" for axis in range(rank))
    dims: list[int | str] = []
    for axis, dim in enumerate(tensor.shape.dim):
        if dim.dim_value > 0:
            dims.append(dim.dim_value)
        elif dim.dim_param not in ("", "?", "None", "-1"):
            dims.append(dim.dim_param)
        else:  # exporters also write a free axis as 0, -1 or "?", which ties it to no other
            dims.append(f"{x.name}[{axis}]")
    return tuple(dims)


def _batch_axes(graph: GraphProto, inputs: Mapping[str, Dims]) -> set[str]:
    """Return the names of batch axes: one that is called so, or else the first that is not time."""
    time_first = {
        node.input[0]
        for node in graph.node
        if node.op_type in ("RNN", "GRU", "LSTM")
        and node.input
        and not any(a.name == "layout" and a.i for a in node.attribute)
    }
    batches: set[str] = set()
    for name, axes in inputs.items():
        called = [d for d in axes if isinstance(d, str) and "batch" in d.lower()]
        # An unnamed axis is known by its input's name, which says nothing about the axis.
        named = axes[:1] and not str(axes[0]).startswith(f"{name}[")
        timed = name in time_first or (named and _TIME.search(str(axes[0])))
        after_time = axes[1:2] if len(axes) > 2 else ()
        likely = after_time if timed else axes[:1]
        batches.update(called[:1] or (d for d in likely if isinstance(d, str)))
    return batches


def _given(name: str, axes: Dims, shape: Shape) -> list[int | None]:
    if len(shape) != len(axes) or min(shape, default=1) < 0:
        raise BitlineError(f"input '{name}' of shape {list(axes)} cannot take the shape {shape}")
    return list(shape)


def _sampled(name: str, axes: Dims, sample: Array | None, batches: set[str]) -> list[int | None]:
    """Return an input's lengths with free ones taken from the data, and None where it has none."""
    lengths = [d if isinstance(d, int) else None for d in axes]
    if sample is None or None not in lengths:
        return lengths
    seen: list[int | None] = [None, *sample.shape][-len(axes) :]
    if sample.ndim <= len(axes) and axes[0] in (1, *batches):
        seen[0] = None  # it counts the samples
    fits = len(seen) == len(axes) and all(None in p or p[0] == p[1] for p in zip(lengths, seen))
    if fits:
        return [in_data if length is None else length for length, in_data in zip(lengths, seen)]
    if all(isinstance(d, int) or d in batches for d in axes):
        return lengths  # nothing is needed from the data, and whoever reads it will judge it
    hint = ""
    if len(axes) == len(seen) == 4 and seen[1] == axes[3]:
        hint = ": the data is channels-first, and the model takes channels last"
    elif len(axes) == len(seen) == 4 and seen[3] == axes[1]:
        hint = ": the data is channels-last, and the model takes channels first"
    raise BitlineError(
        f"data of shape {sample.shape} does not suit input '{name}' of shape {list(axes)}{hint}"
    )
