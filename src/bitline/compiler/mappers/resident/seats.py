"""Giving each stage of a design a core. A core is a *seat* until it gets its place on the mesh."""

from collections.abc import Mapping, Sequence
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.mappers.resident.members import Member, unit_shares
from bitline.hardware.chip.schema import Chip


class Rules(NamedTuple):
    """These say how full a core may get, and in which order layers take their seats."""

    limit: float  # the share of each unit's time that its stages may ask for
    arrays: int
    largest_first: bool  # else in the model's order


class _Cores:
    """These are the cores of some chips, as they fill up."""

    def __init__(self, chip: Chip, chips: int, rules: Rules, most_stages: int) -> None:
        count = chips * chip.cores_per_chip
        self.limit, self.most_stages, self.contexts = rules.limit, most_stages, chip.contexts
        self.arrays = np.full(count, rules.arrays)
        self.stages = np.zeros(count, int)
        self.load = np.zeros((count, 3))

    def seat(self, member: Member, share: Array, cores: Array) -> Array | None:
        """Seat a layer's stages in the first of these cores that have room, or return None."""
        arrays, uses = self.arrays[cores], member.uses
        share = share * uses
        # How many more of these stages each core can take. An empty one takes one in any case.
        spare = np.floor(((self.limit - self.load[cores]) / (share + 1e-9)).min(axis=1))
        in_step = member.busy_cycles / member.unit_cycles.max() * max(self.limit, 1)
        room = np.minimum(spare, min(in_step, self.contexts)).astype(int)
        room = np.minimum(room, (self.most_stages - self.stages[cores]) // uses)
        room = np.maximum(room, self.stages[cores] == 0)
        seats = np.zeros(len(member.arrays), int)
        for size, stages in member.by_size:
            takes = np.minimum(room, arrays // size) if size else room
            chosen = np.searchsorted(takes.cumsum(), np.arange(len(stages)), "right")
            if chosen[-1] == len(takes):
                return None
            taken = np.bincount(chosen, minlength=len(takes))
            seats[stages], room, arrays = chosen, room - taken, arrays - size * taken
        self.arrays[cores] = arrays
        return np.asarray(cores[seats])

    def add(self, seats: Array, share: Array, uses: int) -> None:
        taken = uses * np.bincount(seats, minlength=len(self.stages))
        self.stages += taken
        self.load += taken[:, None] * share


def _orders(member: Member, near: int, chips: int, size: int, is_scattered: bool) -> list[Array]:
    """Return the cores that a layer should try, in one order or several. A chip has `size`."""
    everywhere, first = np.arange(chips * size), near // size * size
    if not member.split.arrays:
        crossings = np.abs(everywhere // size - near // size)
        return [np.argsort(np.abs(everywhere - near) + 2 * size * crossings, kind="stable")]
    onwards = everywhere[first:]
    orders = [everywhere] if is_scattered else [onwards[:size], onwards[size:][:size], onwards]
    return [order for order in orders if len(order)]


def first_fit(
    members: Sequence[Member],
    chip: Chip,
    chips: int,
    rules: Rules,
    given: Mapping[int, Array],
) -> list[Array] | int:
    """Put each stage in the first core that has room, or return the layer for which none has.

    In the model's order, the layers fill one chip after another, and each lies on one chip if it
    can, so that few tensors cross a link. Some layers may have seats `given`.
    """
    size, shares = chip.cores_per_chip, unit_shares(members)
    # A core with more stages than contexts ends a group, which is the last resort.
    stages = sum(len(member.arrays) for member in members)
    turns = max(ceil(stages / (chips * size)), *(member.uses for member in members))
    cores = _Cores(chip, chips, rules, chip.contexts * ceil(turns / chip.contexts))
    # Stages without arrays come last, or they would take the contexts that arrays need.
    order = sorted(
        enumerate(members),
        key=lambda pair: -max(pair[1].arrays) if rules.largest_first else not pair[1].split.arrays,
    )
    number_of = {member.layer.node: number for number, member in enumerate(members)}
    seats: dict[int, Array] = {}
    for number, member in order:
        if member.borrows:
            seats[number] = seats[number_of[member.layer.owner]]
            continue
        near = next((int(seats[n].max()) for n in reversed(range(number)) if n in seats), 0)
        orders = _orders(member, near, chips, size, rules.largest_first)
        tries = (cores.seat(member, shares[number], order) for order in orders)
        found = (
            given[number] if number in given else next((x for x in tries if x is not None), None)
        )
        if found is None:
            return number
        cores.add(found, shares[number], member.uses)
        seats[number] = found
    return [seats[number] for number in range(len(members))]


def on_mesh(seats: Array, chip: Chip) -> dict[int, int]:
    """Return the core of each seat. A chip's seats wind through a square in its corner."""
    across, down = chip.mesh
    cores = {}
    for number in np.unique(seats // chip.cores_per_chip).tolist():
        used = np.unique(seats[seats // chip.cores_per_chip == number]).tolist()
        width = min(max(ceil(sqrt(len(used))), ceil(len(used) / down)), across)
        for place, seat in enumerate(used):
            y, x = divmod(place, width)
            x = width - 1 - x if y % 2 else x
            cores[seat] = number * chip.cores_per_chip + y * across + x
    return cores
