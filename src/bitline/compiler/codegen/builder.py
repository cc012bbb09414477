"""Writing tasks by hand, for programs that have no Plan. Waits and addresses are still derived.

Operands name each of their dims with a letter, and broadcast against each other by those names.
A buffer's readers wait for all its writers, so no other queue may read it between two writes.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline.compiler.codegen.link import link
from bitline.compiler.codegen.tasks import Lane, Progress, Store, Task, Use
from bitline.compiler.codegen.views import whole
from bitline.compiler.graph.nest import whole_box
from bitline.hardware.chip.schema import Chip, Scope
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Segment, State
from bitline.hardware.isa.operands import Affine, Dim, View

Size = int | Affine  # one that varies has a cap
FOREVER = 1 << 30


def affine(value: Size) -> Affine:
    return value if isinstance(value, Affine) else Affine(value)


def most(size: Size) -> int:
    return size if isinstance(size, int) else size.cap or size.constant


def _moved(start: Affine, by: Size, times: int) -> Affine:
    other = affine(by)
    launch = (a + times * b for a, b in zip_longest(start.launch, other.launch, fillvalue=0))
    return Affine(start.constant + times * other.constant, launch=tuple(launch))


@dataclass(frozen=True)
class Tile:
    """Some elements of a store."""

    store: Store
    names: str
    view: View

    @property
    def core(self) -> int:
        return self.store.core

    @property
    def sizes(self) -> dict[str, Affine]:
        return {name: dim.size for name, dim in zip(self.names, self.view.dims)}

    def _with(self, name: str, names: str, dims: Sequence[Dim], skipped: Size = 0) -> Tile:
        """Other dims in place of one, from its element `skipped` on."""
        place, view = self.names.index(name), self.view
        old, start = view.dims[place], list(view.start)
        if skipped:
            start[old.axis] = _moved(start[old.axis], skipped, old.step)
        own = (*view.dims[:place], *dims, *view.dims[place + 1 :])
        view = replace(view, start=tuple(start), dims=own)
        return Tile(self.store, self.names.replace(name, names), view)

    def cut(self, name: str, start: Size, size: Size, step: int = 1) -> Tile:
        old = self.view.dims[self.names.index(name)]
        return self._with(name, name, [Dim(affine(size), old.axis, old.step * step)], start)

    def at(self, name: str, index: int) -> Tile:
        return self._with(name, "", [], index)

    def split(self, name: str, **sizes: int) -> Tile:
        """One dim as several, the outermost first."""
        old, lengths = self.view.dims[self.names.index(name)], [*sizes.values()]
        steps = (old.step * prod(lengths[place + 1 :]) for place in range(len(lengths)))
        dims = [Dim(Affine(size), old.axis, step) for size, step in zip(lengths, steps)]
        return self._with(name, "".join(sizes), dims)

    def named(self, names: str) -> Tile:
        return Tile(self.store, names, self.view)

    def changed(self, **fields: Any) -> Tile:
        """With other fields of its view, such as a `fill`, or a `dtype` of the same size."""
        return Tile(self.store, self.names, replace(self.view, **fields))

    def use(self, sizes: Mapping[str, Affine] | None = None) -> Use:
        """As an operand with these dims, along those of which it has none it repeats."""
        view, store = self.view, self.store
        if sizes is not None and "".join(sizes) != self.names:
            own = dict(zip(self.names, view.dims))
            view = replace(view, dims=tuple(own.get(n) or Dim(s) for n, s in sizes.items()))
        return Use(store, view, Progress(whole_box(store.shape), Affine(store.rows)))


Term = Tile | int | float


def _operand(term: Term, sizes: Mapping[str, Affine]) -> Use | int | float:
    return term.use(sizes) if isinstance(term, Tile) else term


class Builder:
    """Tasks must be added in an order in which they could run one after another."""

    def __init__(self, chip: Chip) -> None:
        self.chip = chip
        self.tasks: list[Task] = []
        self.stores: list[Store] = []
        self._state: list[Store] = []
        self._tags: dict[str, int] = {}
        self.layer = ""  # to which the next tasks and stores belong

    @property
    def layer_names(self) -> tuple[str, ...]:
        return tuple(self._tags)

    def buffer(self, scope: Scope, core: int, dtype: str, **sizes: Size) -> Tile:
        shape = tuple(map(most, sizes.values()))
        store = Store(self.layer, scope, 0 if scope == "global" else core, dtype, shape)
        self.stores.append(store)
        dims = tuple(Dim(affine(size), axis, 1) for axis, size in enumerate(sizes.values()))
        return Tile(store, "".join(sizes), store.view((Affine(),) * len(shape), dims))

    def like(self, tile: Tile, core: int | None = None, dtype: str = "", names: str = "") -> Tile:
        """A buffer in `shared` for a tile's elements, or for those of some of its dims."""
        sizes = {name: tile.sizes[name] for name in names or tile.names}
        return self.buffer(
            "shared", tile.core if core is None else core, dtype or tile.view.dtype, **sizes
        )

    def state(self, scope: Scope, core: int, dtype: str, **sizes: Size) -> Tile:
        tile = self.buffer(scope, core, dtype, **sizes)
        tile.store.born, tile.store.dies = 0, FOREVER
        self._state.append(tile.store)
        return tile

    def constant(
        self, scope: Scope, core: int, dtype: str, names: str, shape: Shape, data: Array | None
    ) -> Tile:
        """Without `data`, it takes its room and is left out of the program."""
        tile = self.buffer(scope, core, dtype, **dict(zip(names, shape)))
        tile.store.data = b"" if data is None else np.asarray(data, dtype).tobytes()
        return tile

    def emit(
        self, lane: Lane, kind: type[isa.Instruction], cells: Store | None = None, **fields: Any
    ) -> None:
        tag = self._tags.setdefault(self.layer, len(self._tags))
        self.tasks.append(Task(lane, None, (), tag, kind, fields, whole(cells) if cells else None))
        self.tasks[-1].keep_alive(len(self.tasks))

    def send(self, dst: Tile, src: Tile) -> None:
        self.emit((src.core, 0, "store"), isa.Copy, dst=dst.use(), src=src.use(dst.sizes))

    def fetch(self, src: Tile, core: int, context: int = 0) -> Tile:
        """The tile in a core's own memory: a copy, unless it is there already."""
        if src.store.scope != "global" and src.core == core:
            return src
        dst = self.like(src, core)
        self.emit((core, context, "load"), isa.Copy, dst=dst.use(), src=src.use())
        return dst

    def vec(self, fn: str, *args: Term, to: Tile | None = None, dtype: str = "") -> Tile:
        """Into `to`, or into a new buffer like the operand with the most dims."""
        tiles = (term for term in args if isinstance(term, Tile))
        to = to or self.like(max(tiles, key=lambda tile: len(tile.names)), dtype=dtype)
        sizes = to.sizes
        operands = tuple(_operand(term, sizes) for term in args)
        self.emit((to.core, 0, "vector"), isa.Vec, dst=to.use(), fn=fn, args=operands)
        return to

    def update(self, tile: Tile, fn: str, *args: Term) -> Tile:
        return self.vec(fn, tile, *args, to=tile)

    def reduce(
        self, fn: str, to: Tile | str, src: Tile, times: Tile | None = None, share: float = 1.0
    ) -> Tile:
        """Over the dims that `to` lacks. Names in its place make a new buffer of floats.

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

    def to_bytes(self, src: Tile, multiplier: Term) -> Tile:
        """Floats times a multiplier, rounded to int8."""
        to = self.like(src, dtype="int8")
        operands = {"src": src.use(), "multiplier": _operand(multiplier, to.sizes)}
        limits = {"bias": 0.0, "shift": 0, "zero": 0, "low": -127, "high": 127, "rounding": "even"}
        self.emit((to.core, 0, "vector"), isa.Rescale, None, dst=to.use(), **operands, **limits)
        return to

    def finish(self, launch: Shape) -> tuple[isa.Code, tuple[Segment, ...], tuple[State, ...]]:
        code, constants = link(self.stores, self.tasks, self.chip)
        state = tuple(State(s.scope, s.core, s.address, s.size_bytes) for s in self._state)
        return replace(code, launch=launch), constants, state
