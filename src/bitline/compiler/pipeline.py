"""The whole compiler: from a model and a chip to the bytes of a program."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bitline._progress import report
from bitline._types import Array, Shape
from bitline.compiler.codegen import Generated, generate
from bitline.compiler.codegen.host import signature
from bitline.compiler.debug import Facts, dump_debug
from bitline.compiler.frontend.source import open_model
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.passes import simplify
from bitline.compiler.plan import plans, work
from bitline.compiler.plan.bound import bound_cycles
from bitline.compiler.plan.check import problems
from bitline.compiler.plan.plan import Plan
from bitline.compiler.quant import Quantized, quantize
from bitline.compiler.quant.check import violations
from bitline.compiler.quant.ranges import Method
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.validate import validate
from bitline.runtime.data import Folder, load_samples, opened
from bitline.runtime.samples import as_array


def _raw_arrays(calib: Any) -> dict[str, Array] | None:
    if calib is None or isinstance(calib, Folder):
        return None
    named = calib if isinstance(calib, Mapping) else {"x": calib}
    # Files often hold more than inputs, such as the names of classes.
    numeric = {k: x for k, x in named.items() if getattr(getattr(x, "dtype", 0), "kind", 0) != "U"}
    return {name: as_array(x, f"the calibration data '{name}'") for name, x in numeric.items()}


def lower(graph: Graph, chip: Chip) -> tuple[Plan, Generated]:
    """The best Plan for an integer graph that finds room on the chip, and its binary."""
    if broken := violations(graph, chip.vector.floats):
        raise AssertionError(f"the quantizer made a bad graph: {broken[0]}")
    for node in graph.nodes:
        if not node.size and (not work.from_host(node) or not graph.has_one_use(node)):
            raise BitlineError(f"'{node.name}' has shape {list(node.shape)}, and so no elements")
    failure = None
    report("Planning")
    for plan in plans(graph, chip):
        if wrong := problems(graph, plan, chip):
            raise AssertionError(f"the planner made a bad plan: {wrong[0]}")
        report("Generating code")
        try:
            return plan, generate(graph, plan, chip)
        except DoesNotFit as error:
            failure = error
    assert failure is not None
    raise failure


def build(graph: Graph, quantized: Quantized, chip: Chip) -> tuple[Binary, list[bytes]]:
    """The binary and its debug section, given the float graph and what became of it."""
    plan, generated = lower(quantized.graph, chip)
    binary = replace(generated.binary, synthetic=quantized.synthetic)
    validate(binary)
    hosts = [node.op for node in quantized.graph.nodes if isinstance(node.op, Host)]
    facts = Facts(
        generated.layer_names,
        generated.addresses,
        sum(node.macs for node in graph.nodes),
        sum(host.macs for host in hosts),
        tuple(op for host in hosts for op in host.ops),
        bound_cycles(quantized.graph, chip),
        quantized.notes,
    )
    return binary, dump_debug(facts, plan, quantized.graph)


def compile_model(
    model: Any,
    chip: Chip,
    calib: Any,
    shapes: Mapping[str, Shape],
    precision: Mapping[str, str],
    ranges: Method,
) -> tuple[Binary, list[bytes]]:
    calib = opened(calib)
    raw = _raw_arrays(calib)
    report("Reading the model")
    graph = simplify(open_model(model, shapes, raw).read(shapes, raw))
    ports = [signature(port) for port in graph.inputs]
    samples = None if calib is None else load_samples(ports, calib)[0].values
    report("Quantizing")
    floats = chip.vector.floats
    quantized = quantize(graph, samples, floats=floats, precision=precision, ranges=ranges)
    return build(graph, quantized, chip)
