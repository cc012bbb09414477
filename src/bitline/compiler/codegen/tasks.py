"""Instructions before they have addresses, waits or a place in a queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, cast

from bitline._base.types import Shape
from bitline.compiler.graph.nest import Box
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa.instructions import Engine, Instruction, Setw
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Dim, DType, Signal, View, Wait

CELLS = cast(
    Scope, "arrays"
)  # a store of arrays has a byte for each, and the Plan gives its address


@dataclass(eq=False)
class Store:
    """A stretch of memory: a buffer of the Plan, or a stage's slots for tiles.

    It is filled and used up in order along `axis`, whose positions are its rows.
    """

    name: str
    scope: Scope
    core: int
    dtype: str
    shape: Shape
    axis: int = 0
    ring: int = 0
    born: int = 1 << 30  # the first and last group that need it
    dies: int = -1
    data: bytes | None = None  # of a constant
    barrier: bool = False
    overwrites: Store | None = None  # the store that it follows round one ring
    address: int = 0
    uses: list[Use] = field(default_factory=list, repr=False)

    @property
    def rows(self) -> int:
        return self.shape[self.axis]

    @property
    def ring_start(self) -> int:
        return (self.overwrites.ring_start + self.rows) % self.ring if self.overwrites else 0

    @property
    def size_bytes(self) -> int:
        return prod(self.shape) // self.rows * (self.ring or self.rows) * ITEM_BYTES[self.dtype]

    def view(
        self,
        start: tuple[Affine, ...],
        dims: tuple[Dim, ...],
        fill: float | None = None,
        shape: Shape | None = None,
        dtype: str | None = None,
    ) -> View:
        """With a `shape` or `dtype`, the same bytes are seen as another tensor."""
        shape, own = shape or self.shape, cast(DType, dtype or self.dtype)
        strides = tuple(accumulate(shape[:0:-1], mul, initial=ITEM_BYTES[own]))[::-1]
        if fill is not None:
            fill = float(fill) if own == "float32" else int(fill)
        ring = (self.ring, self.axis, self.ring_start) if self.ring else (0, 0, 0)
        return View(self.scope, self.core, own, 0, shape, strides, start, dims, fill, *ring)


@dataclass(frozen=True)
class Progress:
    """How an instruction moves through the rows of a store, in terms of its loops.

    It touches no row from `high` on. When a round is over and the loops in `last` are in their
    last, it is done with the rows below `passed`.
    """

    box: Box  # all that it ever touches
    high: Affine
    passed: Affine | None = None
    last: tuple[int, ...] = ()


@dataclass(eq=False)
class Use:
    store: Store
    view: View
    progress: Progress
    task: Task = field(init=False, repr=False)
    writes: bool = field(init=False)


Lane = tuple[int, int, Engine]  # a queue: its core, context and engine


@dataclass(eq=False)
class Task:
    lane: Lane
    owner: object  # the tasks of one owner share their outer loops
    counts: tuple[int, ...]  # of the loops around it
    layer: int
    kind: type[Instruction]
    fields: dict[str, Any]  # with a Use for each view
    cells: Use | None = None  # the arrays that it writes or reads, if they are rewritten
    waits: list[Wait] = field(default_factory=list)
    signals: list[Signal] = field(default_factory=list)
    claims: tuple[Use, ...] = ()  # stores that count as written, though no operand names them
    # Finished code that stands in its place, and is asked for once the stores have addresses.
    passage: Callable[[], Sequence[Instruction]] | None = None

    def __post_init__(self) -> None:
        for use in self.uses():
            use.task = self
            use.writes = use is self.fields.get("dst") or (use is self.cells and self.kind is Setw)
            use.writes |= use in self.claims
            use.store.uses.append(use)

    def uses(self) -> list[Use]:
        values = [self.cells, *self.fields.values(), *self.fields.get("args", ()), *self.claims]
        return [value for value in values if isinstance(value, Use)]

    def keep_alive(self, group: int) -> None:
        for store in (use.store for use in self.uses()):
            store.born, store.dies = min(store.born, group), max(store.dies, group)
