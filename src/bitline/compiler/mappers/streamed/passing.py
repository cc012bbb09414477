"""A group's stages, and the buffers through which its layers pass their results to each other."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from bitline.compiler.graph.nest import box_shape, intersect, region, whole_box
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.common import wiring
from bitline.compiler.mappers.common.rings import with_rings
from bitline.compiler.mappers.common.split import spread
from bitline.compiler.mappers.streamed.fusions import Fusion
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import block_counts
from bitline.compiler.plan.check_chains import follows_blocks
from bitline.compiler.plan.plan import Buffer, Stage
from bitline.hardware.chip.schema import Chip

Inner = dict[wiring.Place, Buffer]


def stages_of(fusion: Fusion, cores: Sequence[int], chip: Chip) -> tuple[Stage, ...]:
    """Return a group's stages on the first of these cores. Their tiles are still whole steps."""
    if len((node := fusion.pieces[0].node).nests) > 1:
        return tuple(replace(s, core=cores[s.core]) for s in spread(node, chip, len(cores)))
    stages = []
    for piece, context in zip(fusion.pieces, fusion.contexts(chip)):
        nest, fixed = piece.node.nests[0], dict(piece.pinned)
        order = tuple(dict.fromkeys([*fixed, *nest.axes("row", "group", "column", "depth")]))
        for stage in piece.stages():
            sizes = box_shape(stage.box)
            tile = tuple(min(fixed.get(axis, size), size) for axis, size in enumerate(sizes))
            joined = sum(tile[axis] < sizes[axis] for axis in fixed) * (fusion.kind == "chain")
            placed = replace(stage, core=cores[stage.core], context=context, joined=joined)
            stages.append(replace(placed, tile=tile, order=order))
    return tuple(stages)


def _of_pipeline(graph: Graph, stages: tuple[Stage, ...]) -> Inner:
    wanted = wiring.needs(graph, (stages,))
    plan = with_rings(graph, wiring.wire(graph, (stages,), wanted, wanted.keys()), "overlapped")
    made = {stage.layer for stage in stages}
    read = (
        plan.buffers[number] for s in plan.groups[0] for number in s.sources if number is not None
    )
    return {(graph.by_name[x.tensor], x.core): x for x in read if x.tensor in made}


def _in_blocks(tensor: Node, buffer: Buffer, blocks: int) -> Buffer:
    """Return a buffer that keeps so many blocks. Those that cut only rows need just a ring."""
    counts, axis = block_counts(buffer), work.row_axis(tensor.shape)
    if not counts or (list(counts) == [axis] and blocks >= counts[axis]):
        return replace(buffer, block=())
    if list(counts) == [axis]:
        return replace(buffer, block=(), ring=blocks * buffer.block[axis])
    return replace(buffer, ring=blocks)


def _of_chain(graph: Graph, stages: tuple[Stage, ...]) -> Inner:
    """Give each tensor a block for each context from its writer's to its last reader's."""
    writers = {(graph.by_name[stage.layer], stage.core): stage for stage in stages}
    inner = {}
    for stage in stages:
        for tensor in map(work.holder, graph.by_name[stage.layer].inputs):
            if writer := writers.get((tensor, stage.core)):
                output = tensor.nests[0].output
                block = tuple(int(index.extent(writer.tile)) for index in output)
                buffer = Buffer(tensor.name, "shared", stage.core, region(output, writer.box))
                blocks = 1 + stage.context - writer.context
                inner[tensor, stage.core] = _in_blocks(tensor, replace(buffer, block=block), blocks)
    return inner


def common_operands(graph: Graph, stages: tuple[Stage, ...], number: int) -> Inner:
    """Return a buffer of one block for each operand of which a chain reads each block again.

    If that lies in `global`, it need then come in only once: the weights for both passes of a
    product in 16 bits, say, or a head's keys for all its blocks of queries.
    """
    made = {stage.layer for stage in stages}
    found: dict[wiring.Place, list[Buffer | None]] = defaultdict(list)
    repeated = set()
    for stage in stages:
        node = graph.by_name[stage.layer]
        for access in node.nests[0].operands:
            tensor = work.holder(source := node.inputs[access.input])
            if tensor.name in made or not access.indices:
                continue
            box = intersect(region(access.indices, stage.box), whole_box(source.shape)) or ()
            pairs = zip(access.indices, box_shape(box))
            block = tuple(min(int(index.extent(stage.tile)), length) for index, length in pairs)
            buffer = Buffer(tensor.name, "shared", stage.core, box, 1, False, None, block, number)
            is_in_step = source is tensor and 0 < len(block_counts(buffer)) <= stage.joined
            fits = is_in_step and follows_blocks(stage, access.indices, buffer)
            found[tensor, stage.core].append(buffer if fits else None)
            if len(block_counts(buffer)) < stage.joined:
                repeated.add((tensor, stage.core))
    # What is read most often comes first, since there may not be room or queues for all.
    return {
        place: first
        for place, (first, *others) in sorted(found.items(), key=lambda x: x[0] not in repeated)
        if first and (others or place in repeated) and all(other == first for other in others)
    }


def inner_buffers(graph: Graph, fusion: Fusion, stages: tuple[Stage, ...]) -> Inner:
    """Return the buffers for what a group both makes and reads."""
    if fusion.kind == "chain":
        return _of_chain(graph, stages)
    return _of_pipeline(graph, stages) if fusion.kind == "pipeline" else {}
