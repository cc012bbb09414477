"""A walk: an instruction's views as one nest of dims, which all its addresses follow together.

A view has coordinates, and hardware has adders. So each operand becomes an address that grows by
a step for each dim, and each axis that may stray into padding becomes a guard, which grows too.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from math import gcd
from typing import NamedTuple

from bitline.hardware.isa.operands import ITEM_BYTES, Affine, View
from bitline.hardware.isa.spans import span

ONE = Affine(1)


@dataclass(frozen=True)
class Ring:
    """The part of an address that wraps: `position` + n * `advance`, modulo `length`, in `unit`s.

    n is the inference. A ring that `turns` may wrap within the instruction, and counts bytes.
    """

    position: Affine
    advance: int
    length: int
    unit: int
    turns: bool


@dataclass(frozen=True)
class Stream:
    """An operand. Its address is `address`, and its ring's part if it has one."""

    space: str  # a memory, "link" to the host, "arrays", or "immediate"
    dtype: str
    address: Affine = field(default_factory=Affine)
    ring: Ring | None = None
    value: int | float = 0  # of an immediate, or of padding

    @property
    def item_bytes(self) -> int:
        return ITEM_BYTES[self.dtype]

    @property
    def turns(self) -> bool:
        return self.ring is not None and self.ring.turns


@dataclass(frozen=True)
class Guard:
    """An operand's elements are padding while this coordinate is outside 0 up to `length`."""

    operand: int
    start: Affine
    length: int


@dataclass(frozen=True)
class Slot:
    """One dim of a walk. An engine takes `chunk` elements of it at a time."""

    size: Affine
    most: int  # that the size ever is
    role: str
    steps: tuple[int, ...]  # in bytes, for each operand
    guard_steps: tuple[int, ...]
    turns_ring: bool = False
    chunk: int = 1

    @property
    def is_run(self) -> bool:
        """Tell whether a beat can span this slot, as far as rings and padding go."""
        return not self.turns_ring and all(step in (0, 1) for step in self.guard_steps)


class Window(NamedTuple):
    """The part of an array that a round reads, with the first input and output that it serves."""

    array: int
    row: int
    rows: int
    input: int
    column: int
    columns: int
    converted: int  # the columns that go through the converters, with their copies
    output: int
    scales: int  # where those of its columns start, in the array's table


@dataclass(frozen=True)
class Walk:
    slots: tuple[Slot, ...]  # outermost first
    streams: tuple[Stream, ...]  # the result, and then what is read
    guards: tuple[Guard, ...]
    fields: Mapping[str, int | Affine] = field(default_factory=dict)  # the engine's other settings
    windows: tuple[Window, ...] = ()

    def single_slot(self, role: str) -> Slot:
        """Return a dim of one element, for a place that the hardware has and this walk lacks."""
        return Slot(ONE, 1, role, (0,) * len(self.streams), (0,) * len(self.guards))

    def deepest(self, operand: int) -> int:
        """Return the innermost slot along which an operand changes. Inside it, it is kept."""
        guards = [n for n, guard in enumerate(self.guards) if guard.operand == operand]
        moving = (
            place
            for place, slot in enumerate(self.slots)
            if slot.steps[operand] or any(slot.guard_steps[n] for n in guards)
        )
        return max(moving, default=0)


@dataclass(frozen=True)
class Bounds:
    """The counts of the loops around an instruction, and the limits of a launch's parameters."""

    counts: tuple[int, ...]
    launch: tuple[int, ...] = ()

    def span(self, value: Affine) -> tuple[int, int]:
        return span(value, self.counts, self.launch)


def scaled(value: Affine, factor: int) -> Affine:
    """Return a number times a factor, which must be positive if the number has a cap or a floor."""
    return Affine(
        value.constant * factor,
        tuple(step * factor for step in value.steps),
        None if value.cap is None else value.cap * factor,
        tuple(step * factor for step in value.launch),
        None if value.floor is None else value.floor * factor,
    )


def added(a: Affine, b: Affine) -> Affine:
    """Return the sum of two numbers that have no cap or floor."""
    steps = tuple(x + y for x, y in zip_longest(a.steps, b.steps, fillvalue=0))
    launch = tuple(x + y for x, y in zip_longest(a.launch, b.launch, fillvalue=0))
    return Affine(a.constant + b.constant, steps, None, launch)


def _reach(view: View, axis: int, bounds: Bounds) -> tuple[int, int]:
    """Return how far below and above its start a view goes on an axis."""
    moves = [x.step * (bounds.span(x.size)[1] - 1) for x in view.dims if x.step and x.axis == axis]
    return sum(min(move, 0) for move in moves), sum(max(move, 0) for move in moves)


def _may_stray(view: View, axis: int, bounds: Bounds) -> bool:
    (low, high), (below, above) = bounds.span(view.start[axis]), _reach(view, axis, bounds)
    return view.fill is not None and (low + below < 0 or high + above >= view.shape[axis])


def _may_wrap(view: View, bounds: Bounds) -> bool:
    """Say whether one execution may cross the end of its ring. Aligned tiles never do."""
    start = view.start[view.ring_axis]
    grain = gcd(view.ring, view.shape[view.ring_axis], *start.steps, *start.launch)
    below, above = _reach(view, view.ring_axis, bounds)
    place = (start.constant + view.ring_start) % grain
    return place + below < 0 or place + above >= grain


def _stream(view: View, bounds: Bounds) -> Stream:
    stream = Stream(view.scope, view.dtype, Affine(view.base), value=view.fill or 0)
    others = Affine()
    for axis, (start, stride) in enumerate(zip(view.start, view.strides)):
        if not view.ring or axis != view.ring_axis:
            others = added(others, scaled(start, stride))
    if not view.ring:
        return replace(stream, address=added(stream.address, others))
    position = added(view.start[view.ring_axis], Affine(view.ring_start))
    rows, stride = view.shape[view.ring_axis], view.strides[view.ring_axis]
    if not stride or not _may_wrap(view, bounds):
        ring = Ring(position, rows, view.ring, stride, turns=False)
        return replace(stream, address=added(stream.address, others), ring=ring)
    offset = added(scaled(position, stride), others)
    return replace(stream, ring=Ring(offset, rows * stride, view.ring * stride, 1, turns=True))


def nest(
    dims: Sequence[tuple[Affine, str]],
    operands: Sequence[tuple[View | Stream, Sequence[int]]],
    bounds: Bounds,
) -> Walk:
    """Return the walk over dims, each a size and a role, with as few slots as will do.

    With each view come the places of its own dims among them. A Stream does not move.
    """
    streams = [x if isinstance(x, Stream) else _stream(x, bounds) for x, _ in operands]
    views = [(n, x, places) for n, (x, places) in enumerate(operands) if isinstance(x, View)]
    strays = [
        (number, view, axis)
        for number, view, _ in views
        for axis in range(len(view.shape))
        if _may_stray(view, axis, bounds)
    ]
    slots = []
    for place, (size, role) in enumerate(dims):
        least, most = bounds.span(size)
        steps, guard_steps, turns_ring = [0] * len(streams), [0] * len(strays), False
        for number, view, places in views:
            dim = view.dims[places.index(place)] if place in places else None
            if dim is None or not dim.step:
                continue
            steps[number] = dim.step * view.strides[dim.axis]
            turns_ring |= streams[number].turns and dim.axis == view.ring_axis
            for guard, (operand, _, axis) in enumerate(strays):
                if (operand, axis) == (number, dim.axis):
                    guard_steps[guard] = dim.step
        if most > 1:
            size = Affine(most) if least == most else size
            slots.append(Slot(size, most, role, tuple(steps), tuple(guard_steps), turns_ring))
    guards = tuple(Guard(n, view.start[axis], view.shape[axis]) for n, view, axis in strays)
    return _merged(Walk(tuple(slots), tuple(streams), guards))


def _refined(walk: Walk, guard: int, inner: int) -> Walk:
    """Make a guard count the elements of a slot that it ignores, such as a pixel's channels."""
    factor, old = walk.slots[inner].most, walk.guards[guard]
    finer = Guard(old.operand, scaled(old.start, factor), old.length * factor)
    slots = []
    for place, slot in enumerate(walk.slots):
        steps = list(slot.guard_steps)
        steps[guard] = 1 if place == inner else steps[guard] * factor
        slots.append(replace(slot, guard_steps=tuple(steps)))
    guards = (*walk.guards[:guard], finer, *walk.guards[guard + 1 :])
    return replace(walk, slots=tuple(slots), guards=guards)


def _joined(walk: Walk, place: int) -> Walk | None:
    """Return the walk with a slot and the next as one, if the first only continues the second."""
    outer, inner = walk.slots[place : place + 2]
    alike = (outer.role, outer.turns_ring) == (inner.role, inner.turns_ring)
    continues = outer.steps == tuple(step * inner.most for step in inner.steps)
    if not alike or not continues or inner.size.varies:
        return None
    for guard, steps in enumerate(zip(outer.guard_steps, inner.guard_steps)):
        if steps == (1, 0):
            walk = _refined(walk, guard, place + 1)
        elif steps[0] != steps[1] * inner.most:
            return None
    size, most = scaled(outer.size, inner.most), outer.most * inner.most
    both = replace(walk.slots[place + 1], size=size, most=most)
    return replace(walk, slots=(*walk.slots[:place], both, *walk.slots[place + 2 :]))


def _merged(walk: Walk) -> Walk:
    for place in reversed(range(len(walk.slots) - 1)):
        walk = _joined(walk, place) or walk
    return walk
