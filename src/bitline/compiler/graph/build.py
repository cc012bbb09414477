"""Making nodes: shapes are inferred, and a node of constants alone becomes a constant."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.evaluate import evaluate_node
from bitline.compiler.graph.expr import Expr, arg, call, head, substitute, tables, walk
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.move import Concat, Gather, Permute, Reshape, Slice
from bitline.compiler.graph.nodes import Node, QuantParams
from bitline.compiler.graph.op import Constant, Input, Map, Normalize, Op, Softmax
from bitline.compiler.graph.reduce import Reduce, Reduction
from bitline.compiler.graph.window import Window
from bitline.errors import BitlineError

MAX_NODES = 1 << 19  # of a source model
MAX_ELEMENTS = 1 << 32  # of a tensor
MAX_AXES = 32  # as many as NumPy broadcasts


def check_size(shape: Sequence[int]) -> Shape:
    """Return the shape as a tuple, or raise ValueError if no tensor may be that large."""
    if len(shape) > MAX_AXES:
        raise ValueError(f"a tensor has {len(shape):,} axes, and the limit is {MAX_AXES}")
    lengths = tuple(map(int, shape))
    if prod(max(length, 1) for length in lengths) > MAX_ELEMENTS:
        raise ValueError(
            f"a tensor of shape {lengths} is over the limit of {MAX_ELEMENTS:,} elements"
        )
    return lengths


def folded(node: Node) -> Node:
    """Return the node as a constant, if all its inputs are constants."""
    if not node.inputs or isinstance(node.op, Host) or not all(x.is_constant for x in node.inputs):
        return node
    if isinstance(node.op, Reshape | Permute) and not node.grid:
        return _rearranged(node, node.inputs[0])
    data = evaluate_node(node, [evaluate_node(x, []) for x in node.inputs])[0, ...]
    constant = Constant(data)
    return Node(node.name, constant, (), node.shape, node.dtype, grid=node.grid, origin=node.origin)


def _rearranged(node: Node, source: Node) -> Node:
    """Reshape or transpose constant weights, keeping their quantization where that is possible."""
    grid = source.grid
    if grid and len(grid.scale) > 1:
        if isinstance(node.op, Permute):
            grid = _permuted_grid(grid, source.shape, node.op.axes)
        else:
            grid = _reshaped_grid(grid, source.shape, node.shape)
    data = node.op.evaluate([source.data[None]])[0, ...]
    return Node(
        node.name, Constant(data), (), node.shape, node.dtype, grid=grid, origin=node.origin
    )


def _permuted_grid(grid: QuantParams, old: Shape, axes: tuple[int, ...]) -> QuantParams | None:
    """Return the grid after a transpose, or None if that parts the axes that have scales."""
    places = [axes.index(axis) for axis in grid.axes(old)]
    together = places == list(range(places[0], places[0] + len(places)))
    return replace(grid, axis=places[0]) if together else None


def _reshaped_grid(grid: QuantParams, old: Shape, new: Shape) -> QuantParams | None:
    """Return the grid after a reshape, or None if the scales no longer follow whole axes."""
    lead = prod(old[: grid.axis])
    ends = [prod(new[:axis]) for axis in range(len(new) + 1)]
    if lead not in ends or lead * len(grid.scale) not in ends:
        return None
    return replace(grid, axis=max(axis for axis, end in enumerate(ends) if end == lead))


@dataclass(frozen=True)
class Builder:
    """A builder makes nodes that carry the name of one source layer. Axes are counted from 0.

    Methods raise ValueError for shapes that do not suit each other.
    """

    name: str

    def node(self, op: Op, *inputs: Node, epilogue: Expr | None = None) -> Node:
        """Return a node of any primitive, with its shape and type inferred."""
        shapes = [x.shape for x in inputs]
        if isinstance(op, Map):
            whole = tables(epilogue)
            shape = np.broadcast_shapes(*(s for i, s in enumerate(shapes) if i not in whole))
        else:
            shape = op.shape(shapes[: op.arity])
        dtype = epilogue.dtype if epilogue else inputs[0].dtype
        return folded(Node(self.name, op, inputs, check_size(shape), dtype, epilogue))

    def input(self, shape: Shape, dtype: str = "float32", grid: QuantParams | None = None) -> Node:
        try:
            return Node(self.name, Input(), (), check_size(shape), dtype, grid=grid)
        except ValueError as error:
            raise BitlineError(f"input '{self.name}': {error}") from None

    def constant(self, data: Any, grid: QuantParams | None = None) -> Node:
        """Return a constant, with floats as float32. With a grid, `data` holds its integers."""
        array = np.asarray(data)
        if grid:  # float32 cannot tell every pair of 32-bit biases apart
            array = grid.dequantize(array, "float64" if grid.dtype == "int32" else "float32")
        elif array.dtype.kind == "f":
            array = array.astype(np.float32, copy=False)
        dtype = "float32" if array.dtype.kind == "f" else array.dtype.name
        return Node(self.name, Constant(array), (), array.shape, dtype, grid=grid)

    def map(self, formula: Callable[..., Expr], *inputs: Node) -> Node:
        """Return an elementwise function of the inputs, which `formula` receives as leaves.

        Lone numbers among the inputs become part of the formula.
        """
        expr = formula(*(arg(i, x.dtype) for i, x in enumerate(inputs)))
        shape = np.broadcast_shapes(*(x.shape for x in inputs))
        if expr.is_leaf:
            expr = call("cast", expr)
        used = [inputs[e.index] for e in walk(expr) if e.fn == "arg"]
        kept = [x for x in dict.fromkeys(inputs) if x in used and not _is_number(x)] or used[:1]

        def leaf(old: Expr) -> Expr | float:
            x = inputs[old.index]
            return arg(kept.index(x), x.dtype) if x in kept else _number(x)

        return self.expand(self.node(Map(), *kept, epilogue=substitute(expr, leaf)), shape)

    def apply(self, fn: str, *inputs: Node) -> Node:
        """Apply one function of `arithmetic.FUNCTIONS`, with broadcasting."""
        return self.map(lambda *leaves: call(fn, *leaves), *inputs)

    def cast(self, x: Node, dtype: str) -> Node:
        return x if x.dtype == dtype else self.map(lambda v: call("cast", v, dtype=dtype), x)

    def clamp(self, x: Node, low: float, high: float) -> Node:
        """Limit `x` to a range, as ReLU does, in the form that fuses into the layer before."""
        return folded(replace(self._same(x), clamp=(float(low), float(high))))

    def snap(self, x: Node, grid: QuantParams) -> Node:
        """Round `x` to a grid of the source model, which the compiler then keeps."""
        return x if x.grid == grid else folded(replace(self._same(x), grid=grid))

    def _same(self, x: Node) -> Node:
        return Node(self.name, Map(), (x,), x.shape, x.dtype, call("cast", arg(0, x.dtype)))

    def contract(
        self, x: Node, weights: Node, bias: Node | None = None, windows: Sequence[Window] = ()
    ) -> Node:
        """Return a convolution or dense layer. See `Contract` for the layouts.

        The bias has one value for each output channel.
        """
        op = Contract(tuple(windows))
        if bias is None:
            return self.node(op, x, weights)
        channels = weights.shape[0] * weights.shape[1]
        if bias.shape != (channels,):
            raise ValueError(f"a bias of shape {bias.shape} does not suit {channels} channels")
        return self.node(op, x, weights, bias, epilogue=head() + arg(2))

    def matmul(self, a: Node, b: Node) -> Node:
        """Multiply as np.matmul does. A constant matrix on either side becomes weights."""
        if len(a.shape) == 1 or len(b.shape) == 1:
            left = self.reshape(a, (1, *a.shape)) if len(a.shape) == 1 else a
            right = self.reshape(b, (*b.shape, 1)) if len(b.shape) == 1 else b
            y = self.matmul(left, right)
            rows = y.shape[-2:-1] if left is a else ()
            return self.reshape(y, y.shape[:-2] + rows + (y.shape[-1:] if right is b else ()))
        rank = max(len(a.shape), len(b.shape))
        a, b = (self.reshape(x, (1,) * (rank - len(x.shape)) + x.shape) for x in (a, b))
        swap = (*range(rank - 2), rank - 1, rank - 2)
        if a.dtype == "float32" and b.is_constant and set(b.shape[:-2]) <= {1}:
            return self.contract(a, self.reshape(self.permute(b, swap), (1, *b.shape[:-3:-1])))
        if a.dtype == "float32" and a.is_constant and set(a.shape[:-2]) <= {1}:
            weights = self.reshape(a, (1, *a.shape[-2:]))
            return self.permute(self.contract(self.permute(b, swap), weights), swap)
        return self.node(Product(), a, b)

    def pool(
        self, fn: Reduction, x: Node, windows: Sequence[Window], gain: Array | float | None = None
    ) -> Node:
        """Reduce over windows, ignoring padding. An average is a sum times a `gain`."""
        op = Reduce(fn, tuple(windows), neutral(fn, x.dtype))
        if gain is None:
            return self.node(op, x)
        return self.node(op, x, self.constant(np.asarray(gain, float)), epilogue=head() * arg(1))

    def reduce(
        self, fn: Reduction, x: Node, axes: Sequence[int], gain: float | None = None
    ) -> Node:
        """Reduce over whole axes, which stay with length 1."""
        windows = [Window(size if axis in axes else 1) for axis, size in enumerate(x.shape)]
        return self.pool(fn, x, windows, gain)

    def mean(self, x: Node, axes: Sequence[int]) -> Node:
        return self.reduce("sum", x, axes, 1 / float(np.prod([x.shape[axis] for axis in axes])))

    def softmax(self, x: Node, axis: int, log: bool = False) -> Node:
        return self.node(Softmax(axis, log), x)

    def normalize(self, x: Node, axes: Sequence[int], epsilon: float, centre: bool = True) -> Node:
        return self.node(Normalize(tuple(axes), float(epsilon), centre), x)

    def reshape(self, x: Node, shape: Sequence[int]) -> Node:
        to = tuple(map(int, shape))
        return x if to == x.shape else self.node(Reshape(to), x)

    def permute(self, x: Node, axes: Sequence[int]) -> Node:
        order = tuple(map(int, axes))
        return x if order == tuple(range(len(x.shape))) else self.node(Permute(order), x)

    def slice(
        self,
        x: Node,
        starts: Sequence[int],
        shape: Sequence[int],
        steps: Sequence[int] | None = None,
        fill: float = 0,
    ) -> Node:
        """Crop, pad, reverse or stretch `x`, as `Slice` describes."""
        first, to = tuple(map(int, starts)), tuple(map(int, shape))
        strides = (1,) * len(to) if steps is None else tuple(map(int, steps))
        if to == x.shape and not any(first) and all(s == 1 or n == 1 for s, n in zip(strides, to)):
            return x
        return self.node(Slice(first, strides, to, fill), x)

    def expand(self, x: Node, shape: Sequence[int]) -> Node:
        """Broadcast `x` to a shape, as np.broadcast_to does."""
        x = self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape)
        if any(size not in (1, wanted) for size, wanted in zip(x.shape, shape)):
            raise ValueError(f"cannot broadcast shape {x.shape} to {tuple(shape)}")
        steps = [int(size == wanted) for size, wanted in zip(x.shape, shape)]
        return self.slice(x, [0] * len(shape), shape, steps)

    def concat(self, parts: Sequence[Node], axis: int) -> Node:
        parts = [x for x in parts if x.shape[axis]] or parts[:1]
        return parts[0] if len(parts) == 1 else self.node(Concat(axis), *parts)

    def gather(self, data: Node, indices: Node, axis: int) -> Node:
        return self.node(Gather(axis), data, indices)


def _is_number(node: Node) -> bool:
    return node.is_constant and node.size == 1 and node.grid is None


def _number(node: Node) -> float:
    value: float = node.data.astype(np.int64 if node.dtype == "bool" else node.dtype).item()
    return value


def neutral(fn: Reduction, dtype: str) -> float:
    """Return the value that changes no result of a reduction."""
    if fn == "sum":
        return 0
    if dtype == "float32":
        return -np.inf if fn == "max" else np.inf
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    return int(low if fn == "max" else high)
