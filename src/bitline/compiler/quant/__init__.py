"""Calibration and quantization: from the float graph to the integer graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from bitline._types import Array
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.quant.formats import lay_out
from bitline.compiler.quant.lower import lower
from bitline.compiler.quant.lowering import Lowering
from bitline.compiler.quant.ranges import Method
from bitline.compiler.quant.statistics import Calibration


@dataclass(frozen=True)
class Quantized:
    graph: Graph
    synthetic: bool  # some range came from made-up data
    notes: tuple[str, ...]  # what was chosen and why, for the user


def quantize(
    graph: Graph,
    calib: Mapping[str, Array] | None,
    *,
    floats: bool,
    precision: Mapping[str, str] | None = None,
    ranges: Method = "least-error",
) -> Quantized:
    calibration = Calibration(graph, calib)
    layout = lay_out(graph, calibration, floats, ranges)
    integer = lower(graph, Lowering(floats, layout.formats({}), {}, calibration))
    return Quantized(integer, calib is None and calibration.has_run, ())
