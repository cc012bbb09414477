"""A model that was trained for a chip: its float graph, and the formats that it was trained in."""

from collections.abc import Mapping
from dataclasses import dataclass

from bitline._base.stored import stored_as
from bitline._base.types import Array
from bitline.compiler.graph.nodes import Graph, QuantParams


@stored_as("learned")
@dataclass(frozen=True)
class Learned:
    """These are the quantizer's choices that training has settled, by the names of nodes."""

    floats: tuple[str, ...]  # tensors that have no range
    widths: dict[str, str]
    grids: dict[str, QuantParams]  # of the tensors in bytes
    weight_bits: dict[str, int]  # of the layers that have fewer than 8
    # Whether a layer has a shift for each channel. A Plan names those, so training must keep it.
    has_shifts: dict[str, bool]
    widenings: tuple[tuple[str, str], ...]  # each a kind, such as "exact", and its layer


@dataclass(frozen=True, eq=False)
class Trained:
    """The graph is the quantizer's own, and is not to be simplified or rewritten again."""

    graph: Graph
    learned: Learned
    calib: Mapping[str, Array] | None = None  # for a compile that is given none; no file has it
