"""A product on arrays of cells, as rounds. In a round, each array reads at most one rectangle."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import zip_longest
from math import prod
from typing import NamedTuple

from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine, Dim, Rect, View
from bitline.hardware.words.shape import CoreShape
from bitline.hardware.words.walk import Bounds, Slot, Walk, Window, added, nest

ACCUMULATORS, INPUTS, PLACES = range(3)  # the operands of a round


class Scaled(NamedTuple):
    """A rectangle whose columns have gains: its array, its settings, and its first gain there."""

    array: int
    settings: int | None
    first: int
    columns: int


def scaled_columns(step: isa.Matmul) -> Iterator[Scaled]:
    first = 0
    for rect in step.rects:
        yield Scaled(rect.array, step.settings, first, rect.columns)
        first += rect.columns


def scale_places(code: isa.Code) -> dict[Scaled, int]:
    """Return where the scales of each rectangle's columns start, in the table of its array."""
    places: dict[Scaled, int] = {}
    used: dict[int, int] = {}
    products = (x for queue in code.queues for x in queue.body if isinstance(x, isa.Matmul))
    for scaled in (scaled for step in products for scaled in scaled_columns(step)):
        if scaled not in places:
            places[scaled] = used.get(scaled.array, 0)
            used[scaled.array] = places[scaled] + scaled.columns
    return places


def _places(x: View, first: int) -> View:
    """Return a view whose addresses are the places of x's elements in their vector."""
    sizes = tuple(dim.size.at(()) for dim in x.dims[first:])
    strides = tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
    dims = tuple(Dim(Affine(size), axis, 1) for axis, size in enumerate(sizes))
    return View("shared", 0, "int8", 0, sizes, strides, (Affine(),) * len(sizes), dims)


def _with_runs(walk: Walk, shape: CoreShape) -> Walk:
    """Gather a vector in runs of adjacent inputs, along its innermost slot if that is one."""
    last = walk.slots[-1] if walk.slots else None
    if last and last.role == "depth" and last.steps[INPUTS] == 1 and last.is_run:
        run = replace(last, chunk=shape.port_bytes(walk.streams[INPUTS].space))
        return replace(walk, slots=(*walk.slots[:-1], run))
    return replace(walk, slots=(*walk.slots, walk.single_slot("depth")))


def _narrowed(walk: Walk, first: int, stop: int) -> Walk:
    """Leave out what the outermost slot of a vector has before and after some of its inputs."""
    place = next(place for place, slot in enumerate(walk.slots) if slot.role == "depth")
    slot = walk.slots[place]
    if not slot.steps[PLACES] or slot.turns_ring or walk.streams[INPUTS].turns:
        return walk
    skipped = first // slot.steps[PLACES]
    size = -(-stop // slot.steps[PLACES]) - skipped
    streams = tuple(
        replace(stream, address=added(stream.address, Affine(skipped * step)))
        for stream, step in zip(walk.streams, slot.steps)
    )
    guards = tuple(
        replace(guard, start=added(guard.start, Affine(skipped * step)))
        for guard, step in zip(walk.guards, slot.guard_steps)
    )
    shorter: Slot = replace(slot, size=Affine(size), most=size)
    return Walk((*walk.slots[:place], shorter, *walk.slots[place + 1 :]), streams, guards)


def _window(rect: Rect, scales: int) -> Window:
    return Window(
        rect.array,
        rect.row,
        rect.rows,
        rect.input,
        rect.column,
        rect.columns,
        rect.width,
        rect.output,
        scales,
    )


def rounds(
    step: isa.Matmul, chip: Chip, shape: CoreShape, bounds: Bounds, places: dict[Scaled, int]
) -> tuple[Walk, ...]:
    """Return a walk for each round. All but the first add to what those before them wrote."""
    count = len(step.x.dims)
    vectors = count - step.depth - step.groups
    roles = ["vector"] * vectors + ["depth"] * (count - vectors)
    operands = [
        (step.dst, range(vectors)),
        (step.x, range(count)),
        (_places(step.x, vectors), range(vectors, count)),
    ]
    dims = [(dim.size, role) for dim, role in zip(step.x.dims, roles)]
    whole = _with_runs(nest(dims, operands, bounds), shape)
    by_array: dict[int, list[Window]] = {}
    for rect, scaled in zip(step.rects, scaled_columns(step)):
        scales = places[scaled] if chip.matrix.is_analog else 0
        by_array.setdefault(rect.array, []).append(_window(rect, scales))
    fields = {
        "level": shape.slots("matrix") - sum(slot.role == "depth" for slot in whole.slots) - 1,
        "length": prod(dim.size.at(()) for dim in step.dst.dims[vectors:]),
    }
    walks = []
    for number, members in enumerate(zip_longest(*by_array.values())):
        windows = tuple(window for window in members if window)
        first, stop = min(x.input for x in windows), max(x.input + x.rows for x in windows)
        later = {"keep": 1} if number else {}
        walks.append(replace(_narrowed(whole, first, stop), fields=fields | later, windows=windows))
    return tuple(walks)


def sequencer_groups(queues: list[isa.Queue], sequencers: int) -> list[int]:
    """Give each matrix queue a sequencer. Queues that share an array must have the same one."""
    groups: list[tuple[set[int], list[int]]] = []  # each with its arrays and its queues
    for number, queue in enumerate(queues):
        arrays = {x.array for step in queue.body for x in getattr(step, "rects", ())}
        members = [number]
        for group in [group for group in groups if group[0] & arrays]:
            groups.remove(group)
            arrays, members = arrays | group[0], members + group[1]
        groups.append((arrays, members))
    chosen = [0] * len(queues)
    for place, members in enumerate(sorted(sorted(members) for _, members in groups)):
        for number in members:
            chosen[number] = place % sequencers
    return chosen
