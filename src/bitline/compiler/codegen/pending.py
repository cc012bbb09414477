"""Instructions before they have addresses, waits or a place in a queue."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from math import prod
from operator import mul
from typing import Any, NamedTuple, cast

from bitline._base.types import Shape
from bitline.compiler.graph.nest import Box
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa.instructions import Engine, Instruction, Setw
from bitline.hardware.isa.operands import ITEM_BYTES, Affine, Dim, DType, Signal, View, Wait
from bitline.hardware.isa.packed import packed_bytes

# An allocation of arrays has a byte for each, and the Plan gives its address.
CELLS = cast(Scope, "arrays")


@dataclass(eq=False)
class Allocation:
    """An allocation is a range of memory: a buffer of the Plan, or a stage's slots for tiles.

    It is filled and used up in order along `axis`, whose positions are its rows.
    """

    name: str
    scope: Scope
    core: int
    dtype: str
    shape: Shape
    axis: int = 0
    ring: int = 0
    # Its live range, with both ends included, in groups of the Plan. It starts out empty.
    first_group: int = 1 << 30
    last_group: int = -1
    earliest_group: int = 1 << 30  # from which it is to be loaded, as far as there is room
    data: bytes | None = None  # of a constant
    bits: int = 8  # of each element of that data, if it is packed
    barrier: bool = False
    overwrites: Allocation | None = None  # the allocation that it follows round one ring
    initial: bytes | None = None  # of state, which lasts from one inference to the next
    address: int = 0
    accesses: list[MemoryAccess] = field(default_factory=list, repr=False)

    @property
    def rows(self) -> int:
        return self.shape[self.axis]

    @property
    def ring_start(self) -> int:
        return (self.overwrites.ring_start + self.rows) % self.ring if self.overwrites else 0

    @property
    def size_bytes(self) -> int:
        if self.initial is not None:  # a history's ring may have rows to spare
            return len(self.initial)
        if self.bits < 8:
            return packed_bytes(prod(self.shape), self.bits)
        return prod(self.shape) // self.rows * (self.ring or self.rows) * ITEM_BYTES[self.dtype]

    def view(
        self,
        start: tuple[Affine, ...],
        dims: tuple[Dim, ...],
        fill: float | None = None,
        shape: Shape | None = None,
        dtype: str | None = None,
    ) -> View:
        """Return a view. With a `shape` or `dtype`, the same bytes are seen as another tensor."""
        shape = shape or self.shape
        item_type = cast(DType, dtype or self.dtype)
        strides = tuple(accumulate(shape[:0:-1], mul, initial=ITEM_BYTES[item_type]))[::-1]
        if fill is not None:
            fill = float(fill) if item_type == "float32" else int(fill)
        ring = (self.ring, self.axis, self.ring_start) if self.ring else (0, 0, 0)
        place = self.scope, self.core, item_type, 0
        return View(*place, shape, strides, start, dims, fill, *ring, self.bits)


@dataclass(frozen=True)
class Progress:
    """Progress says how an instruction's loops move through the rows of an allocation.

    It touches no row from `high` on. When a round is over and the loops in `last` are in their
    last, it is done with the rows below `passed`.
    """

    box: Box  # all that it ever touches
    high: Affine
    passed: Affine | None = None
    last: tuple[int, ...] = ()
    is_for_next: bool = False  # it writes what the next frame or step is to read


@dataclass(eq=False)
class MemoryAccess:
    """This is one operand of an instruction: the allocation that it reads or writes, and how."""

    allocation: Allocation
    view: View
    progress: Progress
    pending: PendingInstruction = field(init=False, repr=False)
    writes: bool = field(init=False)


class PendingChoice(NamedTuple):
    number: int
    flag: MemoryAccess


class QueueId(NamedTuple):
    core: int
    context: int
    engine: Engine


@dataclass(eq=False)
class PendingInstruction:
    """This is an instruction that has no addresses yet, and whose waits are still to be derived."""

    queue_id: QueueId
    owner: object  # the instructions of one owner share their outer loops
    counts: tuple[int, ...]  # of the loops around it
    layer: int
    kind: type[Instruction]
    fields: dict[str, Any]  # with a MemoryAccess for each view
    cells: MemoryAccess | None = None  # the arrays that it writes or reads, if they are rewritten
    waits: list[Wait] = field(default_factory=list)
    signals: list[Signal] = field(default_factory=list)
    claims: tuple[
        MemoryAccess, ...
    ] = ()  # allocations that count as written, though no operand names them
    # Finished code that stands in its place, and is asked for once the allocations have addresses.
    passage: Callable[[], Sequence[Instruction]] | None = None
    joint: tuple[object, ...] = ()  # names those of its outer loops that other owners share
    scan: object = None  # in whose body it is, so that its outermost loop counts the steps

    def __post_init__(self) -> None:
        for access in self.accesses():
            access.pending = self
            access.writes = access is self.fields.get("dst") or (
                access is self.cells and self.kind is Setw
            )
            access.writes |= access in self.claims
            access.allocation.accesses.append(access)

    def accesses(self) -> list[MemoryAccess]:
        values = [self.cells, *self.fields.values(), *self.fields.get("args", ()), *self.claims]
        values += [x.flag for x in self.fields.get("when", ()) if isinstance(x, PendingChoice)]
        return [value for value in values if isinstance(value, MemoryAccess)]

    def keep_alive(self, group: int) -> None:
        """Extend the live ranges of its operands to include this group."""
        for allocation in (access.allocation for access in self.accesses()):
            allocation.first_group, allocation.last_group = (
                min(allocation.first_group, group),
                max(allocation.last_group, group),
            )
