"""The whole compiler: from a model and a chip to the bytes of a program."""

from collections.abc import Mapping
from dataclasses import replace
from importlib.metadata import version
from typing import Any

from bitline._progress import report
from bitline._types import Array, Shape
from bitline.compiler.analog.mapping import Mapped, idle_choices, map_onto_analog
from bitline.compiler.codegen.host import signature
from bitline.compiler.debug import Facts, dump_debug
from bitline.compiler.frontend.source import open_model
from bitline.compiler.graph.fingerprint import fingerprints
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.passes import simplify
from bitline.compiler.passes.fuse_formulas import fuse_formulas
from bitline.compiler.passes.multi_point import multi_point
from bitline.compiler.plan import placement, work
from bitline.compiler.plan.aim import Aim
from bitline.compiler.plan.bound import bound_cycles, bound_interval_cycles
from bitline.compiler.quant import Quantized, quantize
from bitline.compiler.quant.check import violations
from bitline.compiler.quant.ranges import Method
from bitline.compiler.tuning import best
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.runtime.data import Folder, load_samples, opened
from bitline.runtime.images import Preparation
from bitline.runtime.samples import as_array

_TILES_TO_FUSE = 8


def _joined(calib: Any) -> Any:
    """A list of batches of one, as a data loader gives them, is that many samples."""
    shapes = [getattr(x, "shape", ()) for x in calib] if isinstance(calib, list | tuple) else []
    are_batches = shapes and all(len(shape) > 1 and shape[:1] == (1,) for shape in shapes)
    return as_array(calib, "the calibration data")[:, 0] if are_batches else calib


def _raw_arrays(calib: Any) -> dict[str, Array] | None:
    if calib is None or isinstance(calib, Folder):
        return None
    named = calib if isinstance(calib, Mapping) else {"x": calib}
    # Files often hold more than inputs, such as the names of classes.
    numeric = {k: x for k, x in named.items() if getattr(getattr(x, "dtype", 0), "kind", 0) != "U"}
    return {name: as_array(x, f"the calibration data '{name}'") for name, x in numeric.items()}


def _with_points(graph: Graph, chip: Chip, aim: Aim) -> Graph:
    # On analog arrays, the cells that shifted kernels leave empty add errors of their own.
    careful = aim.goal == "accuracy" and chip.matrix.kind == "analog"
    usual = False if aim.goal == "memory" or careful or aim.strategy != "search" else None

    def wanted(node: Node) -> bool | None:
        return aim.switches.flag("multi-point", node.name, usual)

    def is_held(own: Graph) -> bool:
        return placement.fits(work.on_matrix(own, chip), chip, share_arrays=True)

    rewrites = not chip.matrix.holds_weights or (chip.matrix.write_cycles and not is_held(graph))
    return multi_point(graph, chip, wanted, lambda own: bool(rewrites) or is_held(own))


def _for_chip(graph: Graph, chip: Chip, aim: Aim) -> Graph:
    """The integer graph in the form that suits the chip. No result changes."""
    if broken := violations(graph, chip.vector.floats):
        raise AssertionError(f"the quantizer made a bad graph: {broken[0]}")
    for node in graph.nodes:
        if not node.size and (not work.from_host(node) or not graph.has_one_use(node)):
            raise BitlineError(f"'{node.name}' has shape {list(node.shape)}, and so no elements")
    frugal = aim.goal == "memory"
    graph = _with_points(graph, chip, aim)
    # A longer formula needs temporaries, for which a small `register` would pay with small tiles.
    tile_bytes = 4 * min(chip.matrix.rows, 32) * chip.matrix.weights_per_row
    roomy = chip.memory["register"].size >= _TILES_TO_FUSE * tile_bytes
    return fuse_formulas(graph) if roomy or frugal else graph


def build(
    graph: Graph, quantized: Quantized, chip: Chip, aim: Aim, images: Preparation | None = None
) -> tuple[Binary, list[bytes]]:
    """The binary and its debug section, given the float graph and what became of it."""
    integer = _for_chip(quantized.graph, chip, aim)
    if chip.matrix.kind == "analog":
        mapped = map_onto_analog(integer, quantized.calibration, chip, aim)
    else:
        mapped = Mapped(integer, *best(integer, chip, aim), notes=idle_choices(chip, aim))
    integer, plan, generated = mapped.graph, mapped.plan, mapped.generated
    blind = bool(generated.binary.settings) and quantized.calibration.data is None
    binary = replace(generated.binary, synthetic=quantized.synthetic, blind=blind)
    hosts = [node.op for node in quantized.graph.nodes if isinstance(node.op, Host)]
    facts = Facts(
        generated.layer_names,
        generated.addresses,
        sum(node.macs for node in graph.nodes),
        sum(host.macs for host in hosts),
        tuple(dict.fromkeys(op for host in hosts for op in host.ops)),
        bound_cycles(quantized.graph, chip),
        bound_interval_cycles(quantized.graph, plan, chip),
        quantized.notes + mapped.notes,
        version("bitline"),
        fingerprints(graph),
        images,
        mapped.layers,
    )
    return binary, dump_debug(facts, plan, integer)


def compile_model(
    model: Any,
    chip: Chip,
    calib: Any,
    shapes: Mapping[str, Shape],
    precision: Mapping[str, str],
    ranges: Method,
    aim: Aim,
) -> tuple[Binary, list[bytes]]:
    calib = _joined(opened(calib))
    raw = _raw_arrays(calib)
    report("Reading the model")
    graph = simplify(open_model(model, shapes, raw).read(shapes, raw))
    aim.switches.check_layers(graph)
    ports = [signature(port) for port in graph.inputs]
    samples = None if calib is None else load_samples(ports, calib)[0].values
    report("Quantizing")
    floats = chip.vector.floats
    quantized = quantize(graph, samples, floats=floats, precision=precision, ranges=ranges)
    return build(
        graph, quantized, chip, aim, calib.preparation if isinstance(calib, Folder) else None
    )
