"""Transformers, whose tokens differ too much in size to share a scale.

The float graph is rewritten so that each product reads values that fill a known range: a dense
layer's inputs over their token's largest, and attention's powers before their division. All else
between the products stays in floats.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.evaluate import trace
from bitline.compiler.graph.expr import Expr, arg, call, head, walk
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.move import Gather, Permute, Reshape
from bitline.compiler.graph.nodes import NO_CLAMP, Graph, Node
from bitline.compiler.graph.op import Map, Normalize, Softmax
from bitline.compiler.graph.reduce import Reduce
from bitline.compiler.graph.window import Window
from bitline.compiler.quant.formats import Given
from bitline.compiler.quant.groups import is_real, multiplies, producer
from bitline.compiler.quant.samples import made_up
from bitline.compiler.quant.smoothing import TINY, balancing_gains, centred

_TOKENS = 2048  # from which the smoothing is chosen
_X = arg(0)
_NAN_GUARD = call("select", call("eq", call("eq", _X, _X), 0), 0.0, _X)  # for rows masked whole


def _last(x: Node) -> tuple[int]:
    return (len(x.shape) - 1,)


def _passed_on(node: Node) -> Node | None:
    """Return the input of which each element comes out as it is, or as 0."""
    formula = node.epilogue
    if isinstance(node.op, Reshape) or formula == _NAN_GUARD:
        return node.inputs[0]
    if not (isinstance(node.op, Map) and formula and formula.fn == "select"):
        return None
    flag, *kept = (formula.args[0], *(term for term in formula.args[1:] if term != 0))
    if len(kept) != 1 or not isinstance(leaf := kept[0], Expr) or not leaf.is_leaf:
        return None
    x = node.inputs[leaf.index]
    return (
        x if x.shape == node.shape and isinstance(flag, Expr) and leaf not in walk(flag) else None
    )


def _weighing(node: Node) -> list[Node]:
    """Return the softmax whose rows weigh a Product's other factor, and the steps between them."""
    if not isinstance(node.op, Product) or not is_real(x := node.inputs[0]) or node.epilogue:
        return []
    steps = [x]
    while x.clamp == NO_CLAMP and (earlier := _passed_on(x)):
        steps.insert(0, x := earlier)
    plain = x.op == Softmax(len(x.shape) - 1) and x.clamp == NO_CLAMP
    return steps if plain and x.shape[-1] == node.inputs[0].shape[-1] else []


def _is_lookup(node: Node) -> bool:
    return isinstance(node.op, Gather) and node.inputs[0].is_constant


def _body(graph: Graph, softmaxes: Collection[Node]) -> set[Node]:
    """Return the transformer's nodes: those around its norms and softmaxes, up to convolutions."""
    norms = (x for x in graph.nodes if isinstance(x.op, Normalize) and x.op.axes == _last(x))
    after = {*norms, *softmaxes}
    before = set(after)
    for node in graph.nodes:
        convolves = isinstance(node.op, Contract) and node.op.windows
        if not convolves and not isinstance(node.op, Host) and after.intersection(node.inputs):
            after.add(node)
    for node in reversed(graph.nodes):
        if node in before and not multiplies(node):
            before.update(filter(is_real, node.inputs))
    return {node for node in after | before if is_real(node) and not node.is_constant}


def _is_dense(node: Node) -> bool:
    if not (multiplies(node) and node.op == Contract() and node.size and node.inputs[0].size):
        return False
    weights, *bias = node.inputs[1:]
    plain = node.epilogue in (None, head() + arg(2)) and all(x.is_constant for x in node.inputs[1:])
    return plain and weights.shape[0] == 1 and all(x.shape == node.shape[-1:] for x in bias)


def _is_rectified(x: Node) -> bool:
    return x.clamp[0] == 0 or (isinstance(x.op, Reshape | Permute) and _is_rectified(x.inputs[0]))


def _is_sparse(tokens: Array) -> bool:
    used = tokens[tokens.any(axis=1)]
    return bool(2 * np.count_nonzero(used) < used.size)


def _smoothings(
    graph: Graph,
    readers: Mapping[Node, list[Node]],
    samples: Mapping[str, Array],
    quiet: Mapping[str, Array] | None,
) -> Iterator[tuple[Node, tuple[Array, Array]]]:
    """Yield each input of dense layers, with the mean and the gains of its channels."""
    total, tokens = max(map(len, samples.values())), max(x.size // x.shape[-1] for x in readers)
    count = min(-(-_TOKENS // tokens), total)
    some = {name: x[np.arange(count) * total // count] for name, x in samples.items()}
    on_quiet = trace(graph, quiet) if quiet else ()
    silent = {x for x, value in on_quiet if x in readers and not value[0].any()}
    for x, value in trace(graph, some):
        if x in readers:
            weights = [node.inputs[1] for node in readers[x]]
            rows = np.nan_to_num(value.reshape(-1, x.shape[-1]), posinf=0, neginf=0)
            mean, rest = centred(rows)
            # Bytes hold zeros exactly. Less a mean, each would add a rounding error.
            if _is_rectified(x) or _is_sparse(rows) or x in silent:
                mean *= 0
            # Weights that the model has quantized, or that it uses twice, must stay as they are.
            free = all(not w.grid and graph.has_one_use(w) for w in weights)
            gains = balancing_gains(np.vstack([w.data[0] for w in weights]), rest) if free else 1
            yield x, (mean, np.broadcast_to(np.float32(gains), mean.shape))


class _Rewriter:
    def __init__(self) -> None:
        self.body: set[Node] = set()
        self.ranges: dict[Node, tuple[float, float]] = {}
        self._scaled: dict[Node, tuple[Node, Node]] = {}

    def _map(self, name: str, formula: Expr, *inputs: Node) -> Node:
        self.body.add(node := Builder(name).node(Map(), *inputs, epilogue=formula))
        return node

    def _by_token(self, x: Node, mean: Array, gains: Array) -> tuple[Node, Node]:
        """Return the smoothed inputs over each token's largest value, and that largest value."""
        if x not in self._scaled:
            b, axis = Builder(f"{x.name}/smoothed"), len(x.shape) - 1
            constants = b.constant(gains), b.constant(-mean * gains)
            even = self._map(b.name, call("mad", _X, arg(1), arg(2)), x, *constants)
            windows, signed = (*[Window()] * axis, Window(x.shape[-1])), not _is_rectified(x)
            scale = Builder(f"{x.name}/scale")
            if signed:
                high = Builder(f"{x.name}/highest").reduce("max", even, [axis])
                largest = call("max", call("max", -head(), arg(1)), TINY)
                peak = scale.node(Reduce("min", windows, np.inf), even, high, epilogue=largest)
            else:
                largest = call("max", head(), TINY)
                peak = scale.node(Reduce("max", windows, -np.inf), even, epilogue=largest)
            share = self._map(f"{x.name}/scaled", _X / arg(1), even, peak)
            self.body.add(peak)
            self.ranges[share] = -128 / 127 if signed else 0.0, 1.0
            self._scaled[x] = share, peak
        return self._scaled[x]

    def dense(self, node: Node, mean: Array, gains: Array) -> Node:
        (x, weights, *bias), b = node.inputs, Builder(node.name)
        share, peak = self._by_token(x, mean, gains)
        offset = weights.data[0] @ mean + sum(vector.data for vector in bias)
        if (gains != 1).any():
            weights = Builder(weights.name).constant(weights.data / gains)
        self.body.add(sums := b.contract(share, weights))
        new_bias = Builder(f"{node.name}/bias").constant(offset)
        y = self._map(f"{node.name}/result", call("mad", _X, arg(1), arg(2)), sums, peak, new_bias)
        return replace(y, clamp=node.clamp, origin=node.origin)

    def attention(self, node: Node) -> Node:
        """Return a softmax and its product, with the division moved after the product."""
        (softmax, *steps), (weights, values) = _weighing(node), node.inputs
        scores, name = softmax.inputs[0], softmax.name
        top = Builder(f"{name}/max").reduce("max", scores, _last(scores))
        # A row that is masked whole gives zeros.
        formula = call("exp", _X - call("max", arg(1), float(np.finfo(np.float32).min)))
        powers = self._map(f"{name}/exp", formula, scores, top)
        self.ranges[powers] = 0.0, 1.0
        rows = Builder(f"{name}/rows").reshape(powers, weights.shape)
        total = Builder(f"{name}/sum").reduce("sum", rows, _last(rows))
        # Weights that are zeroed after the softmax still count in its sum.
        for earlier, step in zip((softmax, *steps), steps):
            if step.epilogue and step.epilogue != _NAN_GUARD:
                kept = Builder(f"{step.name}/rows").reshape(powers, step.shape)
                inputs = (kept if x is earlier else x for x in step.inputs)
                powers = self._map(f"{step.name}/kept", step.epilogue, *inputs)
                self.ranges[powers] = 0.0, 1.0
                rows = Builder(f"{step.name}/kept/rows").reshape(powers, weights.shape)
        sums = Builder(node.name).node(Product(), rows, values)
        self.body |= {total, sums}
        y = self._map(f"{node.name}/result", _X / call("max", arg(1), 0.5), sums, total)
        return replace(y, clamp=node.clamp, origin=node.origin)


def by_token(
    graph: Graph,
    calib: Mapping[str, Array] | None,
    pinned: Collection[str],
    quiet: Mapping[str, Array] | None,
) -> tuple[Graph, Given]:
    """Give each token of a transformer its own scale, and return the formats that this settles.

    A graph with no attention, or one that the model itself quantizes, is left as it is. Where
    the first of the `quiet` samples makes a layer's input zero, that stays exact.
    """
    attentions = {node: steps[0] for node in graph.nodes if (steps := _weighing(node))}
    if not attentions or any(node.grid for node in graph.nodes if not node.is_constant):
        return graph, Given()
    body, readers = _body(graph, attentions.values()), defaultdict[Node, list[Node]](list)
    for node in graph.nodes:
        if _is_dense(node) and node.inputs[0] in body and node.name not in pinned:
            readers[node.inputs[0]].append(node)
    report("Smoothing channels")
    samples = made_up(graph) if calib is None else calib
    found, rewriter = (
        dict(_smoothings(graph, readers, samples, quiet) if readers else ()),
        _Rewriter(),
    )

    def change(old: Node, node: Node) -> Node:
        if old in attentions and not {old.name, attentions[old].name} & {*pinned}:
            node = rewriter.attention(node)
        elif old.inputs and old in readers.get(old.inputs[0], ()):
            node = rewriter.dense(node, *found[old.inputs[0]])
        if old in body:
            rewriter.body.add(node)
        return node

    graph = graph.rebuild(change)
    factors = {producer(x) for node in filter(multiplies, graph.nodes) for x in node.inputs[:2]}
    tables = {node for node in rewriter.body - factors if _is_lookup(node)}
    floats = rewriter.body - factors - tables
    return graph, Given(
        floats, rewriter.ranges, (factors & rewriter.body) - rewriter.ranges.keys(), tables
    )
