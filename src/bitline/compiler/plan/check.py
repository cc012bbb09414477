"""The checker that every Plan must pass. It shares no logic with the searches."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import combinations
from math import prod

from bitline.compiler.graph.move import Reshape
from bitline.compiler.graph.nest import Box, Nest, box_shape, intersect, region, whole_box
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan.plan import Plan, Stage
from bitline.hardware.chip.schema import Chip


def problems(graph: Graph, plan: Plan, chip: Chip) -> list[str]:
    """What is wrong with a Plan. Whether its buffers fit is for the allocator to say."""
    found = []
    boxes: dict[tuple[str, int], list[Box]] = defaultdict(list)
    cells: dict[tuple[int, int], dict[Box, tuple[object, ...]]] = defaultdict(dict)
    last = {stage.layer: (g, i) for g, own in enumerate(plan.groups) for i, stage in enumerate(own)}
    for g, group in enumerate(plan.groups):
        for i, stage in enumerate(group):
            node = graph.by_name[stage.layer]
            nest = node.nests[stage.part]
            own = [*_shape(stage, nest, chip), *_sources(stage, node, plan)]
            own += _sums(i, group, nest)
            if any(last.get(_stored(x).name, (-1, 0)) >= (g, i) for x in node.inputs):
                own.append("comes before a stage that computes its input")
            for rect in stage.rects if not stage.rewrites else ():
                area = (rect.row, rect.row + rect.rows), (rect.column, rect.column + rect.columns)
                weights = node.inputs[1]
                held = weights, stage.box[-len(weights.shape) :], rect.input, rect.output
                if cells[stage.core, rect.array].setdefault(area, held) != held:
                    own.append(f"takes the cells of other weights in array {rect.array}")
            found += [f"stage {i} of group {g} ({stage.layer}) {problem}" for problem in own]
            boxes[stage.layer, stage.part].append(stage.box)
    for (core, array), areas in cells.items():
        if any(intersect(a, b) for a, b in combinations(areas, 2)):
            found.append(f"rectangles overlap in array {array} of core {core}")
    for node in graph.nodes:
        for part, nest in enumerate(node.nests):
            if not _tile_exactly(boxes[node.name, part], nest):
                found.append(f"the stages of {node.name} do not cover it exactly once")
    return found


def _stored(node: Node) -> Node:
    return _stored(node.inputs[0]) if isinstance(node.op, Reshape) else node


def _tile_exactly(boxes: list[Box], nest: Nest) -> bool:
    apart = all(intersect(a, b) is None for a, b in combinations(boxes, 2))
    return apart and sum(prod(box_shape(box)) for box in boxes) == prod(nest.shape)


def _shape(stage: Stage, nest: Nest, chip: Chip) -> Iterator[str]:
    rank, sizes = len(nest.shape), box_shape(stage.box)
    if not (0 <= stage.core < chip.cores and 0 <= stage.context < chip.contexts):
        yield "names a core or context that the chip lacks"
    if len(stage.box) != rank or intersect(stage.box, nest.box) != stage.box:
        yield f"has a box outside {nest.shape}"
    elif len(stage.tile) != rank or not all(0 < t <= n for t, n in zip(stage.tile, sizes)):
        yield "has a tile outside its box"
    elif sorted(stage.order) != list(range(rank)):
        yield "has an order that does not name each axis once"
    else:
        sums = [nest.roles[axis] == "depth" for axis in stage.order]
        if sums != sorted(sums):
            yield "must have its loops over depth innermost"
        held = nest.axes("group", "column", "depth") if stage.rects else []
        if any(stage.tile[axis] < sizes[axis] for axis in held):
            yield "cannot tile the weights that its arrays hold"


def _sources(stage: Stage, node: Node, plan: Plan) -> Iterator[str]:
    for access, number in zip(node.nests[stage.part].operands, stage.sources):
        if number is not None:
            source, buffer = node.inputs[access.input], plan.buffers[number]
            tensor = _stored(source)
            needed: Box | None = whole_box(tensor.shape)
            if source.shape == tensor.shape and not access.whole:
                needed = intersect(region(access.indices, stage.box), whole_box(tensor.shape))
            if buffer.tensor != tensor.name or (needed and intersect(buffer.box, needed) != needed):
                yield f"reads {source.name} from buffer {number}, which does not hold what it needs"


def _sums(place: int, group: tuple[Stage, ...], nest: Nest) -> Iterator[str]:
    stage, outputs = group[place], nest.axes("row", "group", "column")
    if stage.next is None:
        return
    if not place < stage.next < len(group) or group[stage.next].layer != stage.layer:
        yield "must send its sums to a later stage of its layer"
        return
    after = group[stage.next]
    if any((stage.box[a], stage.tile[a]) != (after.box[a], after.tile[a]) for a in outputs):
        yield "sends its sums to a stage with other outputs or tiles"
    if (stage.core, stage.context) == (after.core, after.context):
        yield "shares a context with the stage that takes its sums"
