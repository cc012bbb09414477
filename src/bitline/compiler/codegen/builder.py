"""Writing instructions by hand, for programs that have no Plan. Waits and addresses are still
derived.

Operands name each of their dims with a letter, and broadcast against each other by those names. A
buffer's readers wait for all its writers, so no other queue may read it between two writes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.codegen.link import link
from bitline.compiler.codegen.pending import (
    Allocation,
    MemoryAccess,
    PendingChoice,
    PendingInstruction,
    Progress,
    QueueId,
)
from bitline.compiler.codegen.views import whole
from bitline.compiler.graph.nest import whole_box
from bitline.hardware.chip.schema import Chip, Scope
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Segment, State
from bitline.hardware.isa.operands import Affine, Between, Dim, View
from bitline.hardware.isa.packed import pack_weights

Size = int | Affine  # one that varies has a cap
FOREVER = 1 << 30


def affine(value: Size) -> Affine:
    return value if isinstance(value, Affine) else Affine(value)


def most(size: Size) -> int:
    """Return the largest value that a size can take."""
    return size if isinstance(size, int) else size.cap or size.constant


def moved(start: Affine, by: Size, times: int) -> Affine:
    """Return `start + by * times`, where both may depend on the launch's arguments."""
    other = affine(by)
    launch = (a + times * b for a, b in zip_longest(start.launch, other.launch, fillvalue=0))
    return Affine(start.constant + times * other.constant, launch=tuple(launch))


@dataclass(frozen=True)
class Tile:
    """A tile is some elements of an allocation, with a letter to name each of its dims."""

    allocation: Allocation
    names: str
    view: View

    @property
    def core(self) -> int:
        return self.allocation.core

    @property
    def sizes(self) -> dict[str, Affine]:
        return {name: dim.size for name, dim in zip(self.names, self.view.dims)}

    def _with(self, name: str, names: str, dims: Sequence[Dim], skipped: Size = 0) -> Tile:
        """Return the tile with other dims in place of one, from its element `skipped` on."""
        place, view = self.names.index(name), self.view
        old, start = view.dims[place], list(view.start)
        if skipped:
            start[old.axis] = moved(start[old.axis], skipped, old.step)
        new_dims = (*view.dims[:place], *dims, *view.dims[place + 1 :])
        view = replace(view, start=tuple(start), dims=new_dims)
        return Tile(self.allocation, self.names.replace(name, names), view)

    def cut(self, name: str, start: Size, size: Size, step: int = 1) -> Tile:
        """Return the tile with one dim narrowed to `size` elements from `start`."""
        old = self.view.dims[self.names.index(name)]
        return self._with(name, name, [Dim(affine(size), old.axis, old.step * step)], start)

    def at(self, name: str, index: Size) -> Tile:
        """Return the tile at one index of a dim, which it then lacks."""
        return self._with(name, "", [], index)

    def split(self, name: str, **sizes: int) -> Tile:
        """Return the tile with one dim split into several, the outermost first."""
        old, lengths = self.view.dims[self.names.index(name)], [*sizes.values()]
        steps = (old.step * prod(lengths[place + 1 :]) for place in range(len(lengths)))
        dims = [Dim(Affine(size), old.axis, step) for size, step in zip(lengths, steps)]
        return self._with(name, "".join(sizes), dims)

    def ordered(self, names: str) -> Tile:
        """Return the tile with its dims in another order."""
        dims = tuple(self.view.dims[self.names.index(name)] for name in names)
        return Tile(self.allocation, names, replace(self.view, dims=dims))

    def named(self, names: str) -> Tile:
        return Tile(self.allocation, names, self.view)

    def changed(self, **fields: Any) -> Tile:
        """Return the tile with other fields in its view, such as a `fill` or a `dtype`."""
        return Tile(self.allocation, self.names, replace(self.view, **fields))

    def use(self, sizes: Mapping[str, Affine] | None = None) -> MemoryAccess:
        """Return the tile as an operand with these dims. It repeats along those that it lacks."""
        view, allocation = self.view, self.allocation
        if sizes is not None and "".join(sizes) != self.names:
            by_name = dict(zip(self.names, view.dims))
            view = replace(view, dims=tuple(by_name.get(n) or Dim(s) for n, s in sizes.items()))
        return MemoryAccess(
            allocation, view, Progress(whole_box(allocation.shape), Affine(allocation.rows))
        )


Term = Tile | int | float


def _operand(term: Term, sizes: Mapping[str, Affine]) -> MemoryAccess | int | float:
    return term.use(sizes) if isinstance(term, Tile) else term


class ProgramBuilder:
    """A builder collects instructions, in an order in which they could run one after another."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.instructions: list[PendingInstruction] = []
        self.allocations: list[Allocation] = []
        self._state: list[Allocation] = []
        self._tags: dict[str, int] = {}
        self.layer = ""  # to which the next instructions and allocations belong
        self.conditions: tuple[Between, ...] = ()  # under which they run
        self._choice: tuple[int, Callable[[int], Tile]] | None = None
        self._stated: list[int] = []

    @contextmanager
    def only_if(self, condition: Between) -> Iterator[None]:
        """Let the instructions of a block run only in launches that meet a condition."""
        outer = self.conditions
        self.conditions = *outer, condition
        yield
        self.conditions = outer

    @contextmanager
    def chosen_by(self, flag_in: Callable[[int], Tile], is_stated: bool) -> Iterator[None]:
        """Let the instructions of a block run only if a flag is set, as profiles may state it is.

        `flag_in` gives a core's copy of the flag. What it emits to fetch one runs in any case.
        """
        self._choice = len(self._stated), flag_in
        self._stated.append(int(is_stated))
        yield
        self._choice = None

    def _when(self, core: int) -> tuple[Between | PendingChoice, ...]:
        if not (choice := self._choice):
            return self.conditions
        self._choice = None
        flag = choice[1](core)
        self._choice = choice
        return *self.conditions, PendingChoice(choice[0], flag.use())

    @property
    def layer_names(self) -> tuple[str, ...]:
        return tuple(self._tags)

    def buffer(self, scope: Scope, core: int, dtype: str, **sizes: Size) -> Tile:
        """Return a new buffer, whose dims have the names and sizes given."""
        shape = tuple(map(most, sizes.values()))
        allocation = Allocation(self.layer, scope, 0 if scope == "global" else core, dtype, shape)
        self.allocations.append(allocation)
        dims = tuple(Dim(affine(size), axis, 1) for axis, size in enumerate(sizes.values()))
        return Tile(allocation, "".join(sizes), allocation.view((Affine(),) * len(shape), dims))

    def like(self, tile: Tile, core: int | None = None, dtype: str = "", names: str = "") -> Tile:
        """Return a new buffer in `shared` for a tile's elements, or for some of its dims."""
        sizes = {name: tile.sizes[name] for name in names or tile.names}
        return self.buffer(
            "shared", tile.core if core is None else core, dtype or tile.view.dtype, **sizes
        )

    def state(self, scope: Scope, core: int, dtype: str, **sizes: Size) -> Tile:
        """Return a new buffer that keeps its contents from one launch to the next."""
        tile = self.buffer(scope, core, dtype, **sizes)
        tile.allocation.first_group, tile.allocation.last_group = 0, FOREVER
        self._state.append(tile.allocation)
        return tile

    def constant(
        self,
        scope: Scope,
        core: int,
        dtype: str,
        names: str,
        shape: Shape,
        data: Array | None,
        bits: int = 8,
    ) -> Tile:
        """Return a new constant. Without `data`, it takes its room and the program leaves
        it out. Weights of fewer `bits` are packed.
        """
        tile = self.buffer(scope, core, dtype, **dict(zip(names, shape)))
        tile.allocation.data, tile.allocation.bits = b"", bits
        if data is not None:
            values = np.asarray(data, dtype)
            tile.allocation.data = values.tobytes() if bits == 8 else pack_weights(values, bits)
        return tile.changed(bits=bits)

    def emit(
        self,
        queue_id: tuple[int, int, isa.Engine],
        kind: type[isa.Instruction],
        cells: Allocation | None = None,
        **fields: Any,
    ) -> None:
        """Add an instruction to the queue with this core, context and engine."""
        tag = self._tags.setdefault(self.layer, len(self._tags))
        if when := self._when(queue_id[0]):
            fields["when"] = when
        written = whole(cells) if cells else None
        self.instructions.append(
            PendingInstruction(QueueId(*queue_id), None, (), tag, kind, fields, written)
        )
        self.instructions[-1].keep_alive(len(self.instructions))

    def send(self, dst: Tile, src: Tile) -> None:
        self.emit((src.core, 0, "store"), isa.Copy, dst=dst.use(), src=src.use(dst.sizes))

    def fetch(self, src: Tile, core: int, context: int = 0) -> Tile:
        """Return the tile in a core's memory: a copy, unless it is there already."""
        if src.allocation.scope != "global" and src.core == core:
            return src
        dst = self.like(src, core)
        self.emit((core, context, "load"), isa.Copy, dst=dst.use(), src=src.use())
        return dst

    def vec(self, fn: str, *args: Term, to: Tile | None = None, dtype: str = "") -> Tile:
        """Apply a vector function, into `to` or a new buffer like the operand with most dims."""
        tiles = (term for term in args if isinstance(term, Tile))
        to = to or self.like(max(tiles, key=lambda tile: len(tile.names)), dtype=dtype)
        sizes = to.sizes
        operands = tuple(_operand(term, sizes) for term in args)
        self.emit((to.core, 0, "vector"), isa.Vec, dst=to.use(), fn=fn, args=operands)
        return to

    def update(self, tile: Tile, fn: str, *args: Term) -> Tile:
        """Apply a vector function to a tile in place."""
        return self.vec(fn, tile, *args, to=tile)

    def reduce(
        self, fn: str, to: Tile | str, src: Tile, times: Tile | None = None, share: float = 1.0
    ) -> Tile:
        """Reduce over the dims that `to` lacks. Names in its place make a new buffer of floats.

        `share` is 0 for products that do not count among the model's multiply-accumulates.
        """
        sizes = src.sizes | (times.sizes if times else {})
        if isinstance(to, str):
            to = self.buffer("shared", src.core, "float32", **{name: sizes[name] for name in to})
        sizes = to.sizes | sizes
        operands = {"src": src.use(sizes), "times": times.use(sizes) if times else None}
        self.emit(
            (to.core, 0, "vector"), isa.Reduce, None, dst=to.use(), fn=fn, share=share, **operands
        )
        return to

    def to_bytes(self, src: Tile, multiplier: Term, to: Tile | None = None) -> Tile:
        """Return floats times a multiplier, rounded to int8."""
        to = to or self.like(src, dtype="int8")
        operands = {"src": src.use(to.sizes), "multiplier": _operand(multiplier, to.sizes)}
        limits = {"bias": 0.0, "shift": 0, "zero": 0, "low": -127, "high": 127, "rounding": "even"}
        self.emit((to.core, 0, "vector"), isa.Rescale, None, dst=to.use(), **operands, **limits)
        return to

    def finish(self, launch: Shape) -> tuple[isa.Code, tuple[Segment, ...], tuple[State, ...]]:
        """Link all that was added, and return the code, the constants and the state."""
        code, constants = link(self.allocations, self.instructions, self.chip, launch=launch)
        state = tuple(State(s.scope, s.core, s.address, s.size_bytes) for s in self._state)
        return replace(code, choices=tuple(self._stated)), constants, state
