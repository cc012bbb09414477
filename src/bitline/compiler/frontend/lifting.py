"""Putting ordinary layers in the place of custom operators, where their kernels allow."""

from collections.abc import Collection
from dataclasses import replace

from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.custom import CannotLift, Custom, registered
from bitline.compiler.graph.host import Result
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Op
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip


def _note(node: Node, op: Custom, chip: Chip, why: CannotLift) -> str:
    """Return the note on a kernel that keeps its own code, or refuse a chip that cannot run it."""
    note = f"{op.kind} '{node.name}' runs by its own schedule while all other layers wait, as {why}"
    dtypes = [*(x.dtype for x in node.inputs), *(dtype for _, dtype in op.results)]
    if chip.single_issue:
        raise BitlineError(f"{chip.name} has single-issue cores, which run no kernels: {note}")
    if "float32" in dtypes and not chip.vector.floats:
        raise BitlineError(f"{chip.name} has no floats, and a kernel needs them: {note}")
    return note


def lift_kernels(graph: Graph, chip: Chip, kept: Collection[Op] = ()) -> tuple[Graph, list[str]]:
    """Return the graph with what each kernel computes on this chip, and notes on those that stay.

    The operators in `kept` stay in any case.
    """
    if not any(isinstance(node.op, Custom) for node in graph.nodes):
        return graph, []
    lifted: dict[Node, dict[int, Node]] = {}
    notes = []

    def change(old: Node, node: Node) -> Node:
        if isinstance(op := node.op, Custom) and op not in kept:
            wanted = [x.op.index for x in graph.users[old] if isinstance(x.op, Result)]
            try:
                lifted[node] = registered(op.kind).lift(node, wanted, chip)
            except CannotLift as why:
                notes.append(_note(node, op, chip, why))
            except BitlineError as error:
                raise type(error)(f"in {op.kind} '{node.name}': {error}") from None
        if isinstance(op, Result) and node.inputs[0] in lifted:
            # A copy carries the origin, since the result may be another layer's tensor as well.
            b = Builder(node.inputs[0].name)
            copy = b.apply("cast", lifted[node.inputs[0]][op.index])
            return copy if copy.is_constant else replace(copy, origin=node.origin)
        return node

    return graph.rebuild(change), notes
