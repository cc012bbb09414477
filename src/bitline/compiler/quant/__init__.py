"""Calibration and quantization: from the float graph to the integer graph."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from threadpoolctl import threadpool_limits

from bitline._types import Array
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.quant.audit import Audit
from bitline.compiler.quant.formats import Given, Group, lay_out
from bitline.compiler.quant.groups import is_real, multiplies
from bitline.compiler.quant.lower import lower
from bitline.compiler.quant.lowering import Lowering
from bitline.compiler.quant.precision import pinned_layers, pinned_widths, widen, wider_still
from bitline.compiler.quant.ranges import METHODS, Method
from bitline.compiler.quant.samples import states
from bitline.compiler.quant.sensitivity import rounding_noise
from bitline.compiler.quant.statistics import Calibration
from bitline.compiler.quant.tokens import by_token
from bitline.errors import BitlineError, BitlineWarning, nearest

_GOOD, _POOR = 0.1, 0.25  # relative errors of the results


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    synthetic: bool  # some range came from made-up data
    notes: tuple[str, ...]  # what was chosen and why, for the user
    calibration: Calibration


def quantize(
    graph: Graph,
    calib: Mapping[str, Array] | None,
    *,
    floats: bool,
    precision: Mapping[str, str] | None = None,
    ranges: Method = "least-error",
) -> Quantized:
    """The integer graph for a simplified float graph.

    `calib` holds real samples by port name, `floats` says whether the vector unit has floats, and
    `precision` gives "int8", "int16" or "float" by layer name.
    """
    if ranges not in METHODS:
        raise BitlineError(f"unknown way to choose ranges, '{ranges}': {nearest(ranges, METHODS)}")
    _refuse_non_finite_weights(graph)
    named = {node.name for node in pinned_layers(graph, precision or {}, floats)}
    # Threads would change the order of float sums, and with it a rounding here and there.
    with threadpool_limits(1):
        graph, given = by_token(graph, calib, named) if floats else (graph, Given())
        pinned = pinned_layers(graph, precision or {}, floats)
        calibration = Calibration(graph, calib, frozenset(() if pinned else given.floats))
        layout = lay_out(graph, calibration, floats, ranges, pinned.keys(), given)
        widths = fixed = pinned_widths(layout, pinned)
        notes: list[str] = []

        def lowered(chosen: Mapping[Group, str]) -> Graph:
            return lower(graph, Lowering(floats, layout.formats(chosen), pinned, calibration))

        if calib is not None and any(group.width == "int8" for group in layout.groups.values()):
            widths, notes = widen(graph, rounding_noise(graph, layout, calibration), fixed, floats)
        integer, error = lowered(widths), 0.0
        if calib is not None and calibration.has_run:
            audit = Audit(graph, calibration.samples)
            error = first = audit.error(integer)
            resorts = wider_still(graph, layout, widths, fixed, floats) if first > _POOR else ()
            for wider, what in resorts:
                if error > _GOOD and (less := audit.error(other := lowered(wider))) < error / 2:
                    integer, error = other, less
                    notes = [
                        f"widened {what}: results were off by {first:.0%}, and now by {error:.1%}"
                    ]
            notes += _notes_on_zeros(graph, calib)
    if error > _POOR:
        warnings.warn(
            f"quantized, the model's results are off by {error:.0%} on its calibration data: "
            "`bitline verify` shows the layer where that starts, and --layers can give it floats",
            BitlineWarning,
            stacklevel=2,
        )
    return Quantized(integer, calib is None and calibration.has_run, tuple(notes), calibration)


def _refuse_non_finite_weights(graph: Graph) -> None:
    for node in filter(multiplies, graph.nodes):
        if not all(np.isfinite(x.data).all() for x in node.inputs if x.is_constant):
            raise BitlineError(f"layer '{node.name}' has NaN or infinity in its weights or bias")


def _notes_on_zeros(graph: Graph, calib: Mapping[str, Array]) -> list[str]:
    fed = {state.name: source.name for state, source in states(graph).items()}
    return [
        f"input '{port.name}' is all zeros in the calibration data, so "
        + (
            f"it was fed from output '{fed[port.name]}'"
            if port.name in fed
            else "its range is a guess"
        )
        for port in graph.inputs
        if is_real(port.node) and not port.node.grid and not calib[port.name].any()
    ]
