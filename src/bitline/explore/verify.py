"""Comparing, layer by layer: the source model, the float graph, the integer graph, the binary."""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, get_args

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.codegen.host import signature
from bitline.compiler.debug import Debug, DebugInfo
from bitline.compiler.driver.windows import as_windows
from bitline.compiler.frontend.lifting import lift_kernels
from bitline.compiler.frontend.source import Source, open_model
from bitline.compiler.graph.custom import Custom
from bitline.compiler.graph.evaluate import (
    carried_values,
    evaluate_node,
    input_value,
    real_value,
    trace,
    with_states,
)
from bitline.compiler.graph.expr import is_float, walk
from bitline.compiler.graph.fingerprint import fingerprints
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph, Node, Tie
from bitline.compiler.graph.nodes import Port as GraphPort
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.passes import simplify
from bitline.compiler.passes.streaming import streamed
from bitline.compiler.plan.work import from_kernel
from bitline.compiler.quant.error import is_usual
from bitline.compiler.quant.masks import MASKED, may_hold_masks
from bitline.data.samples import Samples, to_real, to_steps
from bitline.errors import BitlineError, BitlineWarning
from bitline.explore.layer_values import WrittenValues, layer_values
from bitline.hardware.isa.binary import Binary, Port
from bitline.sim.chip import VirtualChip
from bitline.sim.decode.order import Order

# Errors are the norm of the difference, relative to that of the reference.
_FLOAT_ERROR = 1e-3
_HALF_ERROR = 2e-2  # where the source computes in float16
_CANCELLED = 1e-2  # of its terms' sizes: a sum is taken to be no smaller
_QUANTIZED_ERROR = 0.25  # the deepest layers of models that work in bytes are off by up to 0.15
# A model with fewer bits a weight may be further off, by the fewest that it has.
_FEW_BITS_ERROR = {6: 0.3, 5: 0.4, 4: 0.5, 3: 0.7, 2: 0.9}
_INDEX_ERROR = 0.5  # in an index or a flag, a near tie may fairly fall either way


@dataclass(frozen=True)
class LayerCheck:
    name: str
    ok: bool
    error: float


@dataclass(frozen=True)
class Check:
    name: str
    ok: bool
    first_difference: str | None
    layers: list[LayerCheck]


def checked(name: str, layers: list[LayerCheck]) -> Check:
    first = next((layer.name for layer in layers if not layer.ok), None)
    return Check(name, first is None, first, layers)


def relative_error(value: Array, reference: Array, least: float = 0) -> float:
    """Return the norm of the difference, over the larger of the two norms and a least one.

    The least is that of a tensor whose elements all have the size `least`.
    """
    if value.dtype == object or reference.dtype == object:
        return max(relative_error(a, b) for a, b in zip(value, reference))
    if value.size != reference.size:
        return 1.0
    a, b = (
        np.nan_to_num(x.astype(np.float32)).astype(np.float64).ravel() for x in (value, reference)
    )
    apart, *sizes = (float(np.linalg.norm(x)) for x in (a - b, a, b))
    return apart / max(*sizes, least * a.size**0.5, 1e-30)


def _error_where_usual(value: Array, reference: Array, least: float = 0) -> float:
    """Leave out where the reference is a mask or is not finite, since that would hide the rest."""
    if reference.dtype.kind != "f" or value.dtype == object or value.size != reference.size:
        return relative_error(value, reference, least)
    usual = is_usual(reference).ravel()
    return relative_error(value.ravel()[usual], reference.ravel()[usual], least)


def _as_source(node: Node, value: Array) -> Array:
    if node.origin is None or node.origin.axes is None:
        return value
    return value.transpose(0, *(axis + 1 for axis in node.origin.axes))


def _source_against_float(
    source: Source, graph: Graph, floats: Mapping[Node, Array], samples: Samples
) -> list[LayerCheck]:
    """Compare each layer of the float graph with what the model's usual runtime makes of it."""
    ports = {port.name: signature(port) for port in graph.inputs + graph.outputs}
    given = {
        name: x if ports[name].scale is None else to_steps(ports[name], x)
        for name, x in samples.values.items()
    }
    nodes = {node: node.origin.tensor for node in floats if node.origin}
    values = source.values(given, set(nodes.values()), samples.starts)
    # Where the model rounds, the two may round a tie apart, and the next layers spread that.
    rounds = any(node.grid for node in graph.nodes) or source.rounds()
    limit = _QUANTIZED_ERROR if rounds else _FLOAT_ERROR
    if any(value.dtype == np.float16 for value in values.values()):
        limit = max(limit, _HALF_ERROR)
    checks = []
    for node, tensor in nodes.items():
        value, port = values[tensor], ports.get(tensor)
        if port and port.scale is not None and value.dtype == port.dtype:
            value = to_real(port, value)
        elif node.grid and value.dtype.kind in "iu":
            value = node.grid.dequantize(value)
        error = _error_where_usual(_as_source(node, floats[node]), value)
        layer_limit = limit if node.dtype == "float32" else _INDEX_ERROR
        checks.append(LayerCheck(node.name, error <= layer_limit, error))
    return checks


def _computes_in_floats(node: Node) -> bool:
    terms = (term for expr in walk(node.epilogue) for term in expr.args) if node.epilogue else ()
    computes = bool(node.nests) or from_kernel(node)
    return computes and (node.dtype == "float32" or any(map(is_float, terms)))


def _least(node: Node, inputs: list[Array]) -> float:
    """Return the least size to judge a sum of floats by, since its terms may all but cancel."""
    if not (isinstance(node.op, Reduce) and node.op.fn == "sum" and node.dtype == "float32"):
        return 0
    sizes = np.abs(evaluate_node(node, [np.abs(inputs[0]), *inputs[1:]]))
    return _CANCELLED * float(np.nan_to_num(sizes, posinf=0).mean())


def _against_binary(
    node: Node, expected: Array, seen: WrittenValues, inputs: list[Array]
) -> tuple[LayerCheck, Array]:
    """Return the verdict, and the binary's values wherever it wrote any."""
    expected = np.broadcast_to(expected, (len(seen.values), *node.shape))
    value = np.where(seen.written, seen.values, expected)
    ok, error = np.array_equal(value, expected, equal_nan=True), relative_error(value, expected)
    if not ok and _computes_in_floats(node):
        error = relative_error(value, expected, _least(node, inputs))
        steps = 0 if node.dtype == "float32" else np.abs(value - expected.astype(np.float64)).max()
        ok = error <= _FLOAT_ERROR or steps == 1
    return LayerCheck(node.name, bool(ok), error), value


def binary_against_graph(
    chip: VirtualChip, debug: Debug, samples: Samples, order: Order
) -> list[LayerCheck]:
    """Compare each layer of the binary with the integer graph, given the binary's inputs to it.

    So a fault shows in its layer, and does not spread.
    """
    graph, checks = debug.graph, []
    given = samples.values, samples.count, order
    seen, outputs = layer_values(chip, debug, *given, starts=samples.starts)
    # What a frame or a step hands on is taken from the binary too.
    known = {node: x.values for node, x in seen.items() if x.written.all()}
    real = with_states(graph, samples.values, samples.starts, known)
    ports: tuple[GraphPort | Tie, ...] = *graph.inputs, *graph.states
    values = {port.node: input_value(port.node, real[port.name]) for port in ports}
    scans = {scan.start: scan for scan in graph.scans}
    for node in graph.nodes:
        inputs = [values[x] for x in node.inputs]
        if node not in values:
            values[node] = evaluate_node(node, inputs)
        if node in scans:
            values |= carried_values(graph, scans[node], values, known)
        if node in seen:
            check, values[node] = _against_binary(node, values[node], seen[node], inputs)
            checks.append(check)
    # A kernel's result that no layer reads is compared only where it reaches an output.
    unseen = any(from_kernel(x) and x not in seen and x.dtype == "float32" for x in graph.nodes)
    for port in graph.outputs:
        expected = real_value(port.node, values[port.node])
        expected = expected.repeat(samples.count // len(expected), axis=0)
        error = relative_error(outputs[port.name], expected)
        limit = _FLOAT_ERROR if unseen else 0
        checks.append(LayerCheck(f"output {port.name}", error <= limit, error))
    return checks


def _float_against_integer(
    graph: Graph, floats: Mapping[Node, Array], integer: Graph, samples: Samples
) -> Iterator[LayerCheck]:
    """Compare each real layer.

    Indices and flags are left out, since a near tie may fall either way.
    """
    masks = may_hold_masks(graph, samples.values)
    limit = _FEW_BITS_ERROR.get(min(node.bits for node in integer.nodes), _QUANTIZED_ERROR)
    by_origin = {node.origin: (node, value) for node, value in floats.items() if node.origin}
    for node, value in trace(integer, with_states(integer, samples.values, samples.starts)):
        twin, reference = (
            by_origin.get(node.origin, (None, value)) if node.origin else (None, value)
        )
        if twin and twin.dtype == "float32" and twin.shape == node.shape and -1 not in node.shape:
            value = real_value(node, value)
            if twin in masks:  # any number this low hides a score, and integers cannot go far lower
                value, reference = np.maximum(value, -MASKED), np.maximum(reference, -MASKED)
            error = _error_where_usual(
                value, reference, 4 * max(node.grid.scale) if node.grid else 0
            )
            yield LayerCheck(node.name, error <= limit, error)


def _same_weights(graph: Graph, info: DebugInfo) -> Iterator[LayerCheck]:
    """Compare the constants with those compiled, since a small change would hide in rounding.

    A .blt file has the graph as the quantizer rewrote it, so either form may match.
    """
    forms = info.fingerprints, info.rewritten or info.fingerprints
    for name, found in fingerprints(graph).items():
        error = min(relative_error(np.array(found), np.array(x.get(name, ()))) for x in forms)
        yield LayerCheck(name, error <= _FLOAT_ERROR, error)


def _signature(ports: tuple[Port, ...]) -> str:
    return ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)


def _read_again(binary: Binary, debug: Debug, model: Any, samples: Samples) -> tuple[Source, Graph]:
    """Return a program's model and its graph, with those kernels lifted that the program has so."""
    reading = debug.optional_facts.reading
    shapes = {port.name: port.shape for port in binary.inputs} | dict(reading.shapes)
    example = {name: x[0, ...] for name, x in samples.values.items()}
    example |= {
        name: np.zeros(shape, example.get(name, np.float32(0)).dtype)
        for name, shape in reading.shapes
        if name not in example or shape != example[name].shape
    }
    report("Reading the model")
    source = open_model(model, shapes, example, reading)
    compiled = debug.graph.nodes if debug.optional_facts.addresses else ()  # a report needs none
    kernels = [node.op for node in compiled if isinstance(node.op, Custom)]
    graph = lift_kernels(source.read(shapes, example), binary.chip, kernels)[0]
    return source, graph if source.learned else simplify(graph)


def _as_program(graph: Graph, binary: Binary, debug: Debug) -> Graph:
    """Return the graph with the program's signature, or refuse it as another model's."""
    if (reading := debug.optional_facts.reading).stream_axis is not None:
        graph = streamed(graph, reading.stream_axis, reading.stream_hop)[0]
    theirs = _signature(tuple(map(signature, graph.inputs + graph.outputs)))
    if theirs != (ours := _signature(binary.inputs + binary.outputs)):
        raise BitlineError(
            f"the program has {ours}, so it is not from this model, which has {theirs}"
        )
    return graph


def float_graph(binary: Binary, debug: Debug, model: Any, samples: Samples) -> tuple[Source, Graph]:
    """Return a program's model, and its float graph, which takes what the program takes."""
    source, graph = _read_again(binary, debug, model, samples)
    return source, _as_program(graph, binary, debug)


def _floats(graph: Graph, samples: Samples) -> dict[Node, Array]:
    traced = trace(graph, with_states(graph, samples.values, samples.starts))
    return {x: value for x, value in traced if not x.is_constant and not isinstance(x.op, Host)}


def verify(chip: VirtualChip, debug: Debug, model: Any, samples: Samples) -> list[Check]:
    """Run all the checks, from the source model down to the binary."""
    source, whole = _read_again(chip.program.binary, debug, model, samples)
    graph = _as_program(whole, chip.program.binary, debug)
    report("Evaluating the graphs")
    floats = _floats(graph, samples)
    checks = []
    if obstacle := source.obstacle():
        message = f"the float graph is not compared with the model, since {obstacle}"
        warnings.warn(message, BitlineWarning, stacklevel=2)
    else:
        # With `--stream`, the model's own runtime takes the windows that the frames make.
        is_whole = graph is whole
        given = samples if is_whole else as_windows(samples, range(samples.count), whole, graph)
        values = floats if is_whole else _floats(whole, given)
        layers = _source_against_float(source, whole, values, given)
        checks.append(checked("source ~ float graph", layers))
    layers = [*_float_against_integer(graph, floats, debug.graph, samples)]
    checks.append(checked("float graph ~ integer graph", layers))
    if debug.info.compiler == version("bitline"):  # another may fold constants in another way
        checks.append(checked("constants == those compiled", [*_same_weights(graph, debug.info)]))
    for order in get_args(Order):
        layers = binary_against_graph(chip, debug, samples, order)
        checks.append(checked(f"integer graph == binary, order {order}", layers))
    return checks
