"""How many nodes a model stands for. A few functions that call each other can make billions."""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto

from bitline.compiler.graph.build import MAX_NODES
from bitline.errors import BitlineError

MAX_DEPTH = 48  # of functions and subgraphs within each other


def check_nodes(model: ModelProto, name: str) -> None:
    """Refuse a model with too many nodes, counting a function at each call and a subgraph once."""
    functions = {(f.domain, f.name, f.overload): f for f in model.functions}
    sizes: dict[tuple[str, str, str], int] = {}

    def size(nodes: Sequence[NodeProto], depth: int) -> int:
        total = len(nodes)
        if depth > MAX_DEPTH:  # reading refuses this, if it gets here
            return total
        for node in nodes:
            if total > MAX_NODES:
                break
            total += sum(size(a.g.node, depth + 1) for a in node.attribute if a.HasField("g"))
            if (key := (node.domain, node.op_type, node.overload)) in functions:
                if key not in sizes:
                    sizes[key] = size(functions[key].node, depth + 1)
                total += sizes[key]
        return total

    if size(model.graph.node, 0) > MAX_NODES:
        raise BitlineError(
            f"{name} has more than the limit of {MAX_NODES:,} nodes, with those of its functions"
        )
