"""The second half of the compiler: from a network and a chip to the bytes of a program."""

from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

from bitline._base.collector import collector_paused
from bitline.compiler.analog.mapping import Mapped, idle_choices, map_onto_analog
from bitline.compiler.analog.remedies import of_plan, with_remedies
from bitline.compiler.debug import DebugInfo, dump_debug, identity
from bitline.compiler.driver.flow import with_flow
from bitline.compiler.driver.network import Network
from bitline.compiler.driver.resident import best_pipeline
from bitline.compiler.driver.shares import with_shares
from bitline.compiler.driver.streamed import best_streamed
from bitline.compiler.driver.variants import variants
from bitline.compiler.graph.fingerprint import fingerprints
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.graph.scan import Step
from bitline.compiler.passes.scans import unrolled, with_products_in_steps
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.quant import Quantized
from bitline.compiler.quant.samples import refuse_constant
from bitline.compiler.tuning import WrongPlan, best, effort, score
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary

_MOST_UNROLLED = 256  # steps, beyond which a refusal would take too long


@collector_paused()
def _mapped(quantized: Quantized, chip: Chip, options: CompileOptions) -> Mapped:
    """Map the first graph variant that fits, or the best of all if Plans are being timed."""
    mappings, failures = [], []
    if chip.matrix.is_analog and quantized.calibration.data is not None:
        refuse_constant(quantized.graph, quantized.calibration.data)  # converters are fitted to it
    if chip.matrix.is_analog:
        options = replace(options, remedies=of_plan(options.plan)) if options.plan else options
        quantized = replace(quantized, graph=with_remedies(quantized.graph, chip, options))
    if pipeline := best_pipeline(quantized, chip, options):
        return pipeline
    if streamed := best_streamed(quantized.graph, chip, options):
        return streamed
    for variant in variants(quantized.graph, chip, options):
        try:
            if chip.matrix.is_analog:
                mappings.append(map_onto_analog(variant, quantized.calibration, chip, options))
            else:
                mappings.append(
                    Mapped(
                        variant, *best(variant, chip, options), notes=idle_choices(chip, options)
                    )
                )
        except (DoesNotFit, WrongPlan) as error:
            failures.append(error)
        if mappings and (options.plan or effort(options) == 1):
            return mappings[0]
    if not mappings:  # a Plan is for the variant in which it has the fewest faults
        raise min(reversed(failures), key=lambda error: getattr(error, "faults", 0))
    if len(mappings) == 1:
        return mappings[0]
    return min(mappings, key=lambda mapped: score(mapped.generated, options.goal))


def _forms(graph: Graph, chip: Chip) -> Iterator[Graph]:
    """Yield a graph, and then forms of its scans that need less of one thing or another."""
    rows = (node for node in graph.nodes if isinstance(node.op, Step))
    sequence_bytes = max((x.inputs[0].size * x.itemsize for x in rows), default=0)
    far_bytes = 0 if chip.memory.global_.read_only else chip.memory.global_.size
    if sequence_bytes <= max(far_bytes, chip.memory.shared.size):
        yield graph
    if graph.scans:
        yield with_products_in_steps(graph)
    if 0 < sum(scan.steps for scan in graph.scans) <= _MOST_UNROLLED:
        yield unrolled(graph)


def _in_any_form(quantized: Quantized, chip: Chip, options: CompileOptions) -> Mapped:
    refusals = []
    for graph in _forms(quantized.graph, chip):
        try:
            return _mapped(replace(quantized, graph=graph), chip, options)
        except (DoesNotFit, WrongPlan) as error:
            refusals.append(error)
    raise refusals[0]


def compile_network(
    network: Network, chip: Chip, options: CompileOptions
) -> tuple[Binary, list[bytes]]:
    """Return a network's binary, and its debug section."""
    graph, quantized = network.graph, network.quantized
    options.switches.check_layers(graph)
    mapped = _in_any_form(quantized, chip, options)
    integer, plan, generated = mapped.graph, mapped.plan, mapped.generated
    uncalibrated = bool(generated.binary.settings) and quantized.calibration.data is None
    binary = replace(
        generated.binary,
        synthetic=quantized.synthetic,
        uncalibrated=uncalibrated,
        timing_only=network.timing_only,
    )
    hosts = [node.op for node in quantized.graph.nodes if isinstance(node.op, Host)]
    info = DebugInfo(
        generated.layer_names,
        generated.addresses,
        tuple(dict.fromkeys(op for host in hosts for op in host.ops)),
        quantized.notes + mapped.notes,
        version("bitline"),
        fingerprints(graph),
        network.images,
        describes=identity(binary),
        sound=network.sound,
        reading=network.reading,
        rewritten=None if quantized.ladder.graph is graph else fingerprints(quantized.ladder.graph),
    )
    binary = with_flow(binary, integer, generated.layer_names)
    return with_shares(binary, graph, generated.layer_names), dump_debug(info, plan, integer)
