"""What ONNX Runtime makes of a model, for comparisons."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np
from google.protobuf.message import EncodeError  # type: ignore[import-untyped]
from onnx import ModelProto, ValueInfoProto, helper

from bitline._base.progress import track
from bitline._base.types import Array
from bitline.compiler.frontend.onnx.custom import custom_op
from bitline.compiler.frontend.onnx.inputs import port_type, true_inputs
from bitline.compiler.frontend.onnx.model import label, load
from bitline.compiler.frontend.onnx.reader import read_with_grids
from bitline.compiler.frontend.onnx.scope import in_order
from bitline.data.host import run_segment, stack_samples
from bitline.errors import BitlineError

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4  # before it, weights had to be listed as inputs


def source_values(
    model: Path | ModelProto, inputs: Mapping[str, Array], tensors: Collection[str]
) -> dict[str, Array]:
    """Return the real values of the named tensors, for inputs in the model's own types.

    Inputs and results have a leading axis of samples.
    """
    proto = load(model)
    given = {x.name: inputs[x.name].astype(port_type("input", x)) for x in true_inputs(proto.graph)}
    written = {name for node in proto.graph.node for name in node.output}
    if unknown := sorted(set(tensors) - written - given.keys()):
        raise BitlineError(f"{label(model)} has no tensor '{unknown[0]}'")
    values = {name: given[name] for name in tensors if name in given}
    if inner := [name for name in dict.fromkeys(tensors) if name not in given]:
        try:
            values |= _run(proto, _with_custom_results(proto, given, inner), inner)
        except (EncodeError, ValueError):
            raise BitlineError(f"{label(model)} is too large to compare: over 2 GiB") from None
    if any(x.dtype.kind in "iu" for x in values.values()):
        grids = read_with_grids(proto, {k: x.shape[1:] for k, x in given.items()}, given)[1]
        values |= {k: grids[k].dequantize(x) for k, x in values.items() if k in grids}
    return {name: values[name] for name in tensors}


def _run(model: ModelProto, known: Mapping[str, Array], names: list[str]) -> dict[str, Array]:
    """Return the named tensors, running ONNX Runtime for those that are not known."""
    by_name = dict(known)
    if wanted := [name for name in dict.fromkeys(names) if name not in known]:
        exposed = _exposing(model, known, wanted).SerializeToString()
        count = max((len(x) for x in known.values()), default=1)
        results = [
            run_segment(exposed, [x[sample, ...] for x in known.values()])
            for sample in track("running the source model", range(count))
        ]
        by_name |= {name: stack_samples(values) for name, values in zip(wanted, zip(*results))}
    return {name: by_name[name] for name in names}


def _with_custom_results(
    model: ModelProto, inputs: Mapping[str, Array], names: list[str]
) -> dict[str, Array]:
    """Return the inputs, and the results of registered operators, which ONNX Runtime lacks."""
    known = dict(inputs)
    for node in in_order(model.graph.node, names):
        if op := custom_op(node):
            sources = [name for name in node.input if name]
            given = _run(model, known, sources)
            results = [op.run([*sample]) for sample in zip(*(given[name] for name in sources))]
            real = next((x.dtype for x in given.values() if x.dtype.kind == "f"), np.float32)
            stacked = (
                (name, np.stack(samples)) for name, samples in zip(node.output, zip(*results))
            )
            known |= {k: x.astype(real) if x.dtype.kind == "f" else x for k, x in stacked if k}
    return known


def _exposing(model: ModelProto, inputs: Mapping[str, Array], outputs: list[str]) -> ModelProto:
    """Return a copy with other outputs, and with the shapes that it was compiled for."""
    copy = ModelProto()
    copy.CopyFrom(model)
    graph = copy.graph
    del graph.input[:], graph.output[:], graph.value_info[:]
    if any(map(custom_op, model.graph.node)):
        del graph.node[:]
        unknown = [node for node in model.graph.node if inputs.keys().isdisjoint(node.output)]
        graph.node.extend(in_order(unknown, outputs))
    for name, x in inputs.items():
        kind = helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, x.shape[1:]))
    graph.output.extend(ValueInfoProto(name=name) for name in outputs)
    needed = helper.find_min_ir_version_for(copy.opset_import, ignore_unknown=True)
    copy.ir_version = max(copy.ir_version, needed, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    return copy
