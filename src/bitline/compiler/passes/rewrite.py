"""Applying rules: one sweep visits each node once, after its inputs."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Graph, Node, Origin
from bitline.compiler.graph.op import Input
from bitline.compiler.graph.origins import note_origin

_SMALL_BYTES = 256  # constants up to this size are compared by value


@dataclass
class RewriteContext:
    """The context holds what a rule may know beyond its node."""

    uses: Counter[Node] = field(default_factory=Counter)
    feeds_convolution: set[Node] = field(default_factory=set)

    def has_one_use(self, node: Node) -> bool:
        return self.uses[node] <= 1  # a node that a rule has just made is not counted yet


# A rule gives a node with the very same shape and values, or None. So it need not think of origins.
Rule = Callable[[Node, RewriteContext], Node | None]


@dataclass(frozen=True)
class Draft:
    """A draft is a graph under change.

    Its nodes' origins are stale; `origins` has the true ones.
    """

    graph: Graph
    origins: dict[Node, Origin]


def sweep(
    draft: Draft,
    rules: Sequence[Rule],
    share: bool = False,
    feeds_convolution: frozenset[Node] = frozenset(),
) -> Draft:
    """Apply the rules to each node, and to whatever they make, until none applies.

    With `share`, equal nodes become one. That raises use counts behind a rule's back, so rules
    that would repeat a layer's work if it had a second user must run without it.
    """
    graph, context = draft.graph, RewriteContext()
    origins: dict[Node, Origin] = {}
    settled: dict[Node, Node] = {}
    known: dict[Hashable, Node] = {}

    def settle(node: Node) -> Node:
        if node not in settled:
            inputs = tuple(map(settle, node.inputs))
            result = node if inputs == node.inputs else replace(node, inputs=inputs)
            better = next(filter(None, (rule(result, context) for rule in rules)), None)
            if better:
                result = settle(better)
            elif share:
                result = known.setdefault(_identity(result), result)
            settled[node] = settled[result] = result
        return settled[node]

    def change(old: Node, node: Node) -> Node:
        if old in feeds_convolution:
            context.feeds_convolution.add(node)
        node = settle(node)
        context.uses[node] += len(graph.users[old]) + (old in graph.results)
        if old in draft.origins:
            note_origin(origins, node, draft.origins[old])
        return node

    changed = graph.rebuild(change)
    return draft if changed == graph else Draft(changed, origins)


def _identity(node: Node) -> Hashable:
    """Return a key that is equal for nodes that are sure to have equal values."""
    if isinstance(node.op, Input | Host):  # a host segment may draw random numbers
        return node
    if not node.is_constant:
        return node.op, node.inputs, node.shape, node.dtype, node.epilogue, node.clamp, node.grid
    # Large constants are one only if they are views of one array. Layers whose weights are equal by
    # chance, as in a model filled with ones for timing, must each keep their own.
    data = node.data
    content = data.tobytes() if data.nbytes <= _SMALL_BYTES else (data.ctypes.data, data.strides)
    return content, node.shape, data.dtype, node.grid
