"""Which tensor of the source model each node holds, kept in a table while a graph changes."""

from collections.abc import Mapping
from dataclasses import replace

from bitline.compiler.graph.move import Permute, Reshape, keeps_order
from bitline.compiler.graph.nodes import Graph, Node, Origin


def note_origin(origins: dict[Node, Origin], node: Node, origin: Origin) -> None:
    """Record the origin of a node and of those that it merely rearranges. The first claim holds."""
    while not node.is_constant and node not in origins:
        if origin.axes is not None and keeps_order(node.shape, origin.axes):
            origin = Origin(origin.tensor)
        origins[node] = origin
        if isinstance(node.op, Permute):
            after = origin.axes or range(len(node.shape))
            origin = Origin(origin.tensor, tuple(node.op.axes[axis] for axis in after))
        elif not isinstance(node.op, Reshape) or origin.axes is not None:
            return
        if node.grid:
            return
        node = node.inputs[0]


def with_origins(graph: Graph, origins: Mapping[Node, Origin]) -> Graph:
    """Return the graph with these origins and no others."""
    return graph.rebuild(lambda old, node: replace(node, origin=origins.get(old)))
