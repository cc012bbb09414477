"""Attention in blocks of queries, whose scores stay in the cores.

A block goes the whole way from the product that makes its scores to the one that uses them up. So
no result changes, and the score matrix never exists.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from math import ceil

from bitline.compiler.graph.contract import Product
from bitline.compiler.graph.expr import tables
from bitline.compiler.graph.move import Concat, Slice
from bitline.compiler.graph.nodes import Graph, Node, with_unique_names
from bitline.compiler.graph.op import Constant, Map, Op
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.hardware.chip.schema import Chip

_SHARE = 0.3  # of `shared`, for a core's part of a block's scores
_MAX_BLOCKS, _LEAST_QUERIES = 32, 8  # past these, scores go through `global`
Range = tuple[int, int]


def _along_rows(node: Node) -> list[int]:
    """Return the inputs of which each row of the result reads just its own row, if that holds for
    all.
    """
    pools = isinstance(node.op, Reduce) and set(node.op.windows[:-1]) <= {Window()}
    if not (pools or isinstance(node.op, Map | Product)) or len(node.shape) < 2:
        return []
    whole = tables(node.epilogue)
    if isinstance(node.op, Product):
        whole.add(1)  # every row reads all of the second factor
    rows = node.shape[-2:-1]
    return [i for i, x in enumerate(node.inputs) if i not in whole and x.shape[-2:-1] == rows]


def _attentions(graph: Graph) -> Iterator[set[Node]]:
    """Return the layers from one Product to another, and those that read nothing else."""
    sources = {node: [node.inputs[i] for i in _along_rows(node)] for node in graph.nodes}
    family: dict[Node, set[Node]] = {}
    for node in graph.nodes:
        known = [family[x] for x in sources[node] if x in family]
        if known or isinstance(node.op, Product):
            joined = {node}.union(*known)
            family |= dict.fromkeys(joined, joined)
    for members in {id(members): members for members in family.values()}.values():
        order = [node for node in graph.nodes if node in members]
        layers = {x for x in order if isinstance(x.op, Product) and x.inputs[0] in members}
        for node in reversed(order):
            if node in layers:
                layers.update(members.intersection(sources[node]))
        for node in order:
            if sources[node] and layers.issuperset(sources[node]):
                layers.add(node)
        if layers:
            yield layers


def _blocks(layers: set[Node], chip: Chip) -> list[Range]:
    """Return ranges of queries whose scores fit in the cores.

    Cores share out the heads, or the queries if there is one head.
    """
    scores = max(layers, key=lambda node: (node.size * node.itemsize, node.name))
    shared_out = next((length for length in scores.shape if length > 1), 1)
    queries = scores.shape[-2]
    size_bytes = scores.size * scores.itemsize * ceil(shared_out / chip.cores) / max(shared_out, 1)
    wanted = ceil(size_bytes / (_SHARE * chip.memory.shared.size))
    count = max(min(wanted, _MAX_BLOCKS, queries // _LEAST_QUERIES), 1)
    return [(queries * n // count, queries * (n + 1) // count) for n in range(count)]


def _rows(shape: tuple[int, ...], rows: Range) -> tuple[int, ...]:
    return (*shape[:-2], rows[1] - rows[0], shape[-1])


def in_blocks(graph: Graph, chip: Chip) -> Graph:
    """Return the graph with each large attention cut into blocks of queries."""
    cuts: dict[Node, list[Range]] = {}
    for layers in _attentions(graph):
        if len(blocks := _blocks(layers, chip)) > 1:
            cuts |= dict.fromkeys(layers, blocks)
    parts: dict[tuple[Node, Range], Node] = {}

    @cache
    def part(x: Node, rows: Range) -> Node:
        if (x, rows) in parts:
            return parts[x, rows]
        name = f"{x.name}/rows{rows[0]}"
        rank, shape = len(x.shape), _rows(x.shape, rows)
        if x.is_constant:
            op: Op = Constant(x.data[..., slice(*rows), :])
        else:
            op = Slice((0,) * (rank - 2) + (rows[0], 0), (1,) * rank, shape)
        return Node(name, op, (x,)[: op.arity], shape, x.dtype, grid=x.grid)

    def block(node: Node, rows: Range) -> Node:
        cut = _along_rows(node)
        inputs = tuple(part(x, rows) if i in cut else x for i, x in enumerate(node.inputs))
        name, shape = f"{node.name}/rows{rows[0]}", _rows(node.shape, rows)
        return replace(node, name=name, inputs=inputs, shape=shape, origin=None)

    def change(old: Node, node: Node) -> Node:
        if old not in cuts:
            return node
        pieces = tuple(block(node, rows) for rows in cuts[old])
        whole = replace(node, op=Concat(len(node.shape) - 2), inputs=pieces, epilogue=None)
        parts.update({(whole, rows): x for rows, x in zip(cuts[old], pieces)})
        return whole

    return with_unique_names(graph.rebuild(change)) if cuts else graph
