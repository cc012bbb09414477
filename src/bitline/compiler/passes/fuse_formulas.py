"""Merging an elementwise layer of the integer graph into the layer that feeds it.

The value between them keeps its type and rounding, so no result changes. It just never leaves the
vector unit, which can then do a residual sum while the matrix unit works.
"""

from dataclasses import replace

from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.expr import Expr, arg, substitute, walk
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.graph.op import Map
from bitline.compiler.graph.reduce import Reduce

_MAX_OPERATIONS = 12  # longer formulas need many temporaries, and so get small tiles


def _operations(node: Node) -> int:
    return sum(not expr.is_leaf for expr in walk(node.epilogue)) if node.epilogue else 0


def _merged(node: Node, source: Node) -> Node:
    """Return `source` with the elementwise `node` appended to its epilogue."""
    assert node.epilogue and source.epilogue
    inner = source.epilogue
    others = [x for x in dict.fromkeys(node.inputs) if x is not source]

    def leaf(old: Expr) -> Expr:
        x = node.inputs[old.index]
        return inner if x is source else arg(len(source.inputs) + others.index(x), x.dtype)

    return replace(
        node,
        name=node.name if isinstance(source.op, Map) else source.name,
        op=source.op,
        inputs=(*source.inputs, *others),
        epilogue=substitute(node.epilogue, leaf),
    )


def fuse_formulas(graph: Graph) -> Graph:
    """Merge each elementwise layer into the one that feeds it, where the formula stays short.

    A merged layer has the name of its product or reduction, and the origin of its result.
    """

    def change(old: Node, node: Node) -> Node:
        if not isinstance(node.op, Map):
            return node
        sources = [
            new
            for before, new in zip(old.inputs, node.inputs)
            if isinstance(new.op, Contract | Product | Reduce | Map)
            and new.epilogue is not None
            and new.shape == node.shape
            and graph.has_one_use(before)
            and _operations(new) + _operations(node) <= _MAX_OPERATIONS
        ]
        return _merged(node, max(sources, key=lambda x: x.macs)) if sources else node

    return graph.rebuild(change)
