"""Cutting a layer with large weights into slices of columns, each of which is a group.

Memory is taken and freed between groups. In slices, weights can come in as room appears, and give
it up as they are used.
"""

from dataclasses import replace
from math import ceil

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.nest import box_shape, region
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.common.split import cut
from bitline.compiler.mappers.streamed.grouping import Group
from bitline.compiler.mappers.streamed.passing import Inner
from bitline.compiler.mappers.streamed.rough import HELD_SHARE, SLICE_SHARE
from bitline.compiler.plan.plan import Buffer, Stage
from bitline.hardware.chip.schema import Chip

_MOST_SLICES = 16  # a tuned guess; larger weights stream through slots, which needs less code


def slice_count(graph: Graph, group: Group, chip: Chip) -> int:
    """Return the slices that a group is best cut into."""
    (node, _, _, needs), *others = group.fusion.pieces
    if others or not needs.units.matrix or group.cost.far_cycles:
        return 1
    weights, size = node.inputs[1], chip.memory.shared.size
    is_plain = type(node.op) is Contract and weights.is_constant and weights.shape[0] == 1
    if not is_plain or not graph.has_one_use(weights):
        return 1
    (axis,) = node.nests[0].axes("column")
    shares = [box_shape(stage.box)[axis] for stage in group.fusion.pieces[0].stages()]
    strips = ceil(min(shares) / chip.matrix.weights_per_row)
    count = min(ceil(needs.reads[1].size_bytes / (SLICE_SHARE * size)), strips)
    widest = ceil(ceil(max(shares) / chip.matrix.weights_per_row) / count)
    slice_bytes = needs.reads[1].size_bytes * widest * chip.matrix.weights_per_row / max(shares)
    return count if count <= _MOST_SLICES and slice_bytes <= HELD_SHARE * size else 1


def sliced(
    graph: Graph, stages: tuple[Stage, ...], part: int, count: int, chip: Chip
) -> tuple[Stage, ...]:
    """Return one of so many slices of a layer's stages."""
    (axis,) = graph.by_name[stages[0].layer].nests[0].axes("column")

    def narrowed(stage: Stage) -> Stage:
        start, stop = stage.box[axis]
        low, high = cut(stop - start, count, chip.matrix.weights_per_row)[part]
        box = (*stage.box[:axis], (start + low, start + high), *stage.box[axis + 1 :])
        return replace(stage, box=box, tile=box_shape(box))

    return tuple(map(narrowed, stages))


def slice_weights(graph: Graph, stages: tuple[Stage, ...], number: int, context: int) -> Inner:
    """Return the buffers for the weights of the slice that is the group of this number."""
    node = graph.by_name[stages[0].layer]
    weights, indices = node.inputs[1], node.nests[0].operands[1].indices
    return {
        (weights, s.core): Buffer(
            weights.name,
            "shared",
            s.core,
            region(indices, s.box),
            loaded_from=number,
            context=context,
        )
        for s in stages
    }
