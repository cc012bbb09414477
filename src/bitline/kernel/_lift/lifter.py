"""From the values that a kernel computes to nodes that compute them for whole tensors."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.build import Builder, neutral
from bitline.compiler.graph.custom import CannotLift
from bitline.compiler.graph.nodes import Node
from bitline.compiler.graph.reduce import Reduce, Reduction
from bitline.kernel._lift import products
from bitline.kernel._lift.steps import Steps
from bitline.kernel._lift.terms import STEP_OF, Part, Terms, has_windows, reduction_of, terms_of
from bitline.kernel._lift.values import Kind, Values, hashed
from bitline.kernel._lift.views import full_view, view, without_repeats
from bitline.kernel._lift.windows import PADDING, Sliding, find_windows

MAX_STEPS = 128  # each may become a layer, and each within another takes some of Python's stack
_MAX_REGIONS = 16  # of one tensor along an axis, each computed in another way


class Placed(NamedTuple):
    """This says where some values are: in which node, and at which flat place each."""

    node: Node
    places: Array


class Lifter:
    """This makes a node for values when they are first asked for, and after those for their terms.

    A node has the layout that its operands have. Moves come only where layouts differ.
    """

    def __init__(self, b: Builder, values: Values, inputs: Sequence[tuple[Node, Array]]) -> None:
        self._b, self._values, self._steps = b, values, Steps(b)
        self._nodes: list[Node] = []
        self._homes = np.full(values.count, -1, np.int32)  # the node that has each value
        self._places = np.zeros(values.count, np.int32)
        self._count = 0
        for node, ids in inputs:
            if not node.is_constant:
                self._settle(ids, Placed(node, np.arange(node.size).reshape(ids.shape)))

    def tensor(self, ids: Array) -> Node:
        """Return a node with these values, in this shape."""
        return full_view(self._b, *self._place(ids))

    def _settle(self, ids: Array, placed: Placed) -> None:
        self._homes[ids], self._places[ids] = len(self._nodes), placed.places
        self._nodes.append(placed.node)

    def _home(self, ids: Array) -> Node | None:
        homes = self._homes[ids].ravel()
        is_made = homes.size and homes[0] >= 0 and (homes == homes[0]).all()
        return self._nodes[homes[0]] if is_made else None

    def _is_made(self, ids: Array) -> bool:
        """Tell whether one node has all the values, but for any padding."""
        return self._home(ids[~self._values.are_constant(ids)]) is not None

    def _place(self, ids: Array) -> Placed:
        """Return where some values are, after making a node for them if none has them all."""
        if home := self._home(ids):
            return Placed(home, self._places[ids])
        distinct = without_repeats(ids)
        kind = self._values.kind(distinct)
        if kind and kind.role == "constant":
            unique, which = np.unique(distinct, return_inverse=True)
            made = Placed(
                self._b.constant(self._values.data(unique)), which.reshape(distinct.shape)
            )
        else:
            self._count += 1
            if self._count > MAX_STEPS:
                raise CannotLift(f"it takes more than {MAX_STEPS} steps on whole tensors")
            made = self._make(distinct, kind) if kind else self._joined(distinct)
            if kind:
                self._settle(distinct, made)
        return Placed(made.node, np.broadcast_to(made.places, ids.shape))

    def _make(self, ids: Array, kind: Kind) -> Placed:
        if fn := reduction_of(kind):
            find = partial(terms_of, self._values, ids.ravel(), self._is_made)
            if (terms := find(with_taps=True)) and has_windows(terms):
                with suppress(CannotLift):
                    return self._total(ids, fn, kind.dtype, terms)
            terms = find(with_taps=False)
            if terms and (kind.role == "fold" or any(len(parts) > 1 for parts in terms.folds)):
                return self._total(ids, fn, kind.dtype, terms)
        if kind.role == "fold":
            raise CannotLift("it cuts a reduction or a product into too many pieces")
        operands = [self._place(self._values.args[ids, n]) for n in range(kind.arity)]
        return self._elementwise(kind.fn, kind.dtype, operands)

    def _joined(self, ids: Array) -> Placed:
        """Place values that come about in several ways, as a Concat of a region for each way."""
        kinds = self._values.kind_numbers[ids]
        slabs = (np.moveaxis(kinds, a, 0).reshape(n, -1) for a, n in enumerate(ids.shape))
        labels = [products.numbered(hashed(slab))[1] for slab in slabs]
        count, axis = min((x.max() + 1, axis) for axis, x in enumerate(labels) if x.any())
        if count > _MAX_REGIONS:
            raise CannotLift("it computes the elements of a tensor in too many different ways")
        regions = [np.flatnonzero(labels[axis] == label) for label in range(count)]
        node = self._b.concat([self.tensor(ids.take(region, axis)) for region in regions], axis)
        places = np.arange(node.size).reshape(node.shape)
        return Placed(node, places.take(np.argsort(np.concatenate(regions)), axis))

    def _layouts(self, operands: Sequence[Placed]) -> Iterator[tuple[list[Array], Array]]:
        """Yield layouts for a result: each operand's places in it, and the result's own.

        First come those of the operands whose elements each give one element of the result.
        """
        for node, places in operands:
            if node.is_constant or node.size > places.size:
                continue
            readers = np.full(node.size, -1)
            readers[places.ravel()] = np.arange(places.size)
            laid = [x.places.ravel()[readers] for x in operands]
            is_same = (np.array_equal(y[places], x.places) for x, y in zip(operands, laid))
            if readers.min() >= 0 and all(is_same):
                yield [x.reshape(node.shape) for x in laid], places
        shape = operands[0].places.shape
        yield [x.places for x in operands], np.arange(operands[0].places.size).reshape(shape)

    def _elementwise(self, fn: str, dtype: str, operands: Sequence[Placed]) -> Placed:
        for layout, places in self._layouts(operands):
            try:
                nodes = [view(self._b, x.node, index) for x, index in zip(operands, layout)]
            except CannotLift as error:
                refusal = error
            else:
                y = self._steps.apply(fn, dtype, nodes)
                return Placed(self._b.expand(y, layout[0].shape), places)
        raise refusal

    def _total(self, ids: Array, fn: Reduction, dtype: str, terms: Terms) -> Placed:
        """Place the values that are the sum, the maximum or the minimum of these terms."""
        totals = []
        for lists, needs_windows in (terms.taps, True), (terms.folds, False):
            for parts in lists:
                make = self._product if len(parts[0]) == 2 else partial(self._reduction, fn)
                node, places = make(parts, dtype, needs_windows)
                totals.append(Placed(node, places.reshape(ids.shape)))
        total, *rest = *totals, *(self._place(x.reshape(ids.shape)) for x in terms.others)
        for other in rest:
            total = self._elementwise(STEP_OF[fn], dtype, [total, other])
        return total

    def _members(self, rows: Sequence[Array], picks: Array) -> Array:
        """Return all the values that some results read, in the pieces of their rows."""
        return np.concatenate([self._values.members(x[picks]) for x in rows], -1)

    def _windows(self, ids: Array, fill: float) -> tuple[Node, Sliding] | None:
        """Return the tensor and the windows that read `ids[row, term]`, with `fill` around it."""
        is_padding = self._values.are_constant(ids)
        if not is_padding.any():
            node, places = self._place(ids)
        elif is_padding.all() or (self._values.numbers[ids[is_padding]] != fill).any():
            return None
        else:
            places = np.full(ids.shape, PADDING)
            node, places[~is_padding] = self._place(ids[~is_padding])
        sliding = find_windows(node.shape, places.reshape(-1, ids.shape[-1]))
        return (node, sliding) if sliding else None

    def _reduction(
        self, fn: Reduction, parts: list[Part], dtype: str, needs_windows: bool
    ) -> Placed:
        b, rows = self._b, [part[0] for part in parts]
        firsts, which = products.numbered(self._values.digest(np.stack(rows, -1)))
        members = self._members(rows, firsts)
        constants = self._values.numbers[members[self._values.are_constant(members)]]
        fill = constants[0].astype(dtype).item() if constants.size else neutral(fn, dtype)
        if found := self._windows(members, fill):
            x, sliding = found
            y = b.node(Reduce(fn, sliding.windows, fill), b.cast(x, dtype))
            return Placed(y, np.ravel_multi_index(tuple(sliding.positions), y.shape)[which])
        if needs_windows:
            raise CannotLift("its terms are in no windows")
        return Placed(b.reduce(fn, b.cast(self.tensor(members), dtype), [1]), which)

    def _product(self, parts: list[Part], dtype: str, needs_windows: bool) -> Placed:
        b, values = self._b, self._values
        sides = [[part[side] for part in parts] for side in (0, 1)]
        if not values.sources[sides[0][0]].any():  # the constant factor becomes the weights
            sides.reverse()
        paired = products.pairing(*(values.digest(np.stack(rows, -1)) for rows in sides))
        left, right = self._members(sides[0], paired.rows), self._members(sides[1], paired.columns)
        found = self._windows(left, 0) if values.are_constant(right).all() else None
        if found and (made := products.contraction(b, *found, values.data(right), dtype)):
            return Placed(made[0], made[1][paired.places])
        if needs_windows:
            raise CannotLift("its terms are in no windows")
        if len(left) > 1:  # heads, which follow an axis for the batch as in a model
            left, right = left[None], right[None]
        factors = self.tensor(left), self.tensor(right.swapaxes(-1, -2))
        y = b.matmul(*(products.as_real(b, x) for x in factors))
        places = np.ravel_multi_index(paired.places, y.shape[-3:])
        return Placed(products.as_sums(b, y, factors, dtype), np.asarray(places))
