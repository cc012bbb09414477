"""The form that each convolution takes on a chip that holds its weights.

A depthwise layer may run on the vector units, and a thin one may compute a window of points in a
pass. What pays depends on the arrays that the other layers leave, so the mapper's search chooses.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Literal

from bitline.compiler.graph.nodes import Graph, Node, with_unique_names
from bitline.compiler.mappers.resident import search
from bitline.compiler.passes.for_core import is_depthwise, is_plain_convolution, on_vector_unit
from bitline.compiler.passes.multi_point import INTERLEAVED, Points, interleaved, windows_of_points
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Plan, Stage
from bitline.compiler.plan.switches import NAMES
from bitline.hardware.chip.schema import Chip

Form = Points | Literal["vector"]
Forms = Mapping[str, Form]  # by the layer's name; a layer that is left out stays as it is


def _in_form(node: Node, form: Form) -> Node:
    return on_vector_unit(node) if form == "vector" else interleaved(node, form)


def in_forms(graph: Graph, forms: Forms) -> Graph:
    def change(old: Node, node: Node) -> Node:
        return _in_form(node, forms[old.name]) if old.name in forms else node

    return with_unique_names(graph.rebuild(change)) if forms else graph


def may_leave_matrix(node: Node, options: CompileOptions) -> bool:
    """A switch says how a layer is to lie on the matrix unit, and so keeps it there."""
    return all(options.switches.choice(name, node.name) is None for name in NAMES)


def fewest_cells(graph: Graph, options: CompileOptions) -> Forms:
    """Return the forms in which no depthwise layer takes cells."""
    movable = (x for x in graph.nodes if is_depthwise(x) and may_leave_matrix(x, options))
    return {node.name: "vector" for node in movable}


def searched(graph: Graph, chip: Chip, options: CompileOptions) -> Iterator[Forms]:
    """Yield the forms of the best design for the goal, and then those of its rivals."""
    off_arrays = fewest_cells(graph, options)
    offered: dict[Node, list[Form]] = defaultdict(list)
    for node in graph.nodes:
        if node.name in off_arrays:
            offered[node].append("vector")
        if options.switches.flag("multi-point", node.name) is not False:
            offered[node] += windows_of_points(node, graph, chip)
    others = {x: [_in_form(x, form) for form in forms] for x, forms in offered.items() if forms}
    for seating in search.choices(graph, chip, options.goal, others) if others else ():
        changed = (member for member in seating.members if member.form)
        yield {x.layer.node.name: offered[x.layer.node][x.form - 1] for x in changed}


def of_plan(graph: Graph, plan: Plan) -> Forms:
    """Return the forms that a Plan was made for, as its stages show them."""
    stages: dict[str, list[Stage]] = defaultdict(list)
    for stage in (stage for group in plan.groups for stage in group):
        stages[stage.layer].append(stage)
    forms: dict[str, Form] = {}
    for node in (node for node in graph.nodes if node.name in stages):
        if is_depthwise(node) and not any(stage.rects for stage in stages[node.name]):
            forms[node.name] = "vector"
        elif is_plain_convolution(node, graph) and node.name + INTERLEAVED in stages:
            spatial = len(node.inputs[1].shape) - 3
            boxes = (stage.box[: len(node.shape) - 1] for stage in stages[node.name])
            passes = [max(1, *(stop for _, stop in spans)) for spans in zip(*boxes)]
            pairs = list(zip(node.shape, passes))[-spatial:]
            if len(passes) == len(node.shape) - 1 and not any(n % count for n, count in pairs):
                forms[node.name] = tuple(length // count for length, count in pairs)
    return forms
