"""Giving each stage of a design a core, and what it costs them to share cores and links."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import inf

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.common.host_link import transfer_cycles
from bitline.compiler.mappers.resident import flow
from bitline.compiler.mappers.resident.designs import Designs, with_smaller_blocks
from bitline.compiler.mappers.resident.flow import Layer, Timing
from bitline.compiler.mappers.resident.splits import Split
from bitline.compiler.plan import work
from bitline.hardware.chip.schema import Chip

# The most that the stages of a core may ask of one of its units, as a share of their time.
_LIMITS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8)
_MOST_REPAIRS = 3  # layers that get smaller blocks, where a design finds too few cores
_FULLEST = 0.9  # of the cores; stages that need more seldom find seats
_BRIEF = 1 / 4  # of the pace: a layer that is faster counts as if it took so long


@dataclass(frozen=True, eq=False)
class Member:
    """This is a layer as one design has it."""

    layer: Layer
    form: int
    split: Split
    copies: int
    unit_cycles: Array  # of a stage: on the vector unit, on DMA, and at the port of `shared`
    busy_cycles: float
    step_cycles: float
    sending_cycles: float
    steps: int
    runs: int
    intake_bytes: Array

    @cached_property
    def arrays(self) -> list[int]:
        """The arrays of each of its stages."""
        return [share.arrays for share in self.split.shares] * self.copies

    @cached_property
    def by_size(self) -> list[tuple[int, Array]]:
        """The stages that have each number of arrays, the largest first."""
        sizes = sorted(set(self.arrays), reverse=True)
        return [(size, np.flatnonzero(np.equal(self.arrays, size))) for size in sizes]


@dataclass(frozen=True, eq=False)
class Seating:
    """Seats count the cores in use, on one chip after another."""

    members: list[Member]
    seats: list[Array]  # for each layer, of each stage
    cycles: float
    interval_cycles: float
    energy_pj: float
    arrays: int
    stages: int
    chips: int


def _members(layers: Sequence[Layer], designs: Designs, design: int) -> list[Member]:
    return [
        Member(
            layer,
            int(layouts.form[design]),
            layer.splits[layouts.form[design]][layouts.split[design]],
            int(layouts.copies[design]),
            np.array([loads.vector[design], loads.dma[design], loads.port[design]]),
            loads.busy[design],
            loads.step[design],
            loads.sending[design],
            layouts.steps[design],
            layouts.runs[design],
            layouts.intake[design, :, 0],
        )
        for layer, layouts, loads in zip(layers, designs.layouts, designs.loads)
    ]


def _shares(members: Sequence[Member]) -> Array:
    """Return for a stage of each layer the share of its time for which it needs each unit."""
    busy = np.array([member.busy_cycles for member in members])
    spans = np.maximum(busy, _BRIEF * busy.max())
    return np.asarray(np.array([member.unit_cycles for member in members]) / spans[:, None])


class _Cores:
    """These are the cores of some chips, as they fill up."""

    def __init__(self, chip: Chip, chips: int, limit: float, most_stages: int) -> None:
        count = chips * chip.cores_per_chip
        self.limit, self.most_stages, self.contexts = limit, most_stages, chip.contexts
        self.arrays = np.full(count, chip.matrix.arrays)
        self.stages = np.zeros(count, int)
        self.load = np.zeros((count, 3))

    def seat(self, member: Member, share: Array, cores: Array) -> Array | None:
        """Seat a layer's stages in the first of these cores that have room: all, or none."""
        arrays, uses = self.arrays[cores], member.layer.uses if member.split.arrays else 1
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
        taken = np.bincount(seats, minlength=len(arrays))
        self.arrays[cores] = arrays
        self.stages[cores] += uses * taken
        self.load[cores] += taken[:, None] * share
        return np.asarray(cores[seats])


def _seats(
    members: Sequence[Member], chip: Chip, chips: int, limit: float, largest_first: bool
) -> list[Array] | int:
    """Put each stage in the first core that has room, or return the layer for which none has.

    In the model's order, the layers fill one chip after another, and each lies on one chip if it
    can. Few tensors then cross a link between chips.
    """
    stages = sum(len(member.arrays) for member in members)
    is_deep = stages > chips * chip.cores_per_chip * chip.contexts or any(
        member.layer.uses > chip.contexts for member in members
    )
    cores = _Cores(chip, chips, limit, stages if is_deep else chip.contexts)
    # Stages without arrays come last, or they would take the contexts that arrays need.
    order = sorted(
        enumerate(members),
        key=lambda pair: -max(pair[1].arrays) if largest_first else not pair[1].split.arrays,
    )
    shares, size = _shares(members), chip.cores_per_chip
    number_of = {member.layer.node: number for number, member in enumerate(members)}
    seats: dict[int, Array] = {}
    for number, member in order:
        if member.layer.owner is not member.layer.node and member.split.arrays:
            seats[number] = seats[number_of[member.layer.owner]]
            continue
        near = next((int(seats[n].max()) for n in reversed(range(number)) if n in seats), 0)
        first, everywhere = near // size * size, np.arange(chips * size)
        if not member.split.arrays:
            distance = np.abs(everywhere - near) + 2 * size * np.abs(
                everywhere // size - near // size
            )
            spans = [np.argsort(distance, kind="stable")]
        elif largest_first:
            spans = [everywhere]
        else:
            spans = [
                everywhere[first:][:size],
                everywhere[first + size :][:size],
                everywhere[first:],
            ]
        tries = (cores.seat(member, shares[number], span) for span in spans if len(span))
        if (found := next((x for x in tries if x is not None), None)) is None:
            return number
        seats[number] = found
    return [seats[number] for number in range(len(members))]


def _crossings(
    graph: Graph, members: Sequence[Member], seats: Sequence[Array], chip: Chip, chips: int
) -> tuple[Array, Array]:
    """Return the bytes on each link between chips, each way, and the links that each layer uses."""
    link_bytes = np.zeros((2, chips - 1))
    uses = np.zeros((len(members), 2, chips - 1), bool)
    if chips == 1:
        return link_bytes, uses
    host = np.zeros(chips - 1)
    beyond = {  # the share of a layer's stages that lie beyond each link
        member.layer.node: (x[:, None] // chip.cores_per_chip > np.arange(chips - 1)).mean(axis=0)
        for member, x in zip(members, seats)
    }
    results = {work.holder(x) for x in work.read_by_host(graph)}
    for number, member in enumerate(members):
        node, here = member.layer.node, beyond[member.layer.node]
        moves = [
            (beyond.get(feed.tensor, host), here, member.intake_bytes[feed.input])
            for feed in member.layer.feeds
        ]
        if node in results:
            moves.append((here, host, node.size * node.itemsize))
        if chained := sum(share.continues for share in member.split.shares):
            links = chained / (len(member.split.shares) - chained)
            moves.append((here, here, links * node.size * work.SUM_BYTES))
        for source, target, size_bytes in moves:
            crossing = size_bytes * np.array([(1 - source) * target, source * (1 - target)])
            link_bytes += crossing
            uses[number] |= crossing > 0
    return link_bytes, uses


def _seating(
    graph: Graph, members: list[Member], seats: list[Array], active_pj: float, chip: Chip
) -> Seating:
    """Work out a design's figures, now that stages wait for each other at units and links."""
    cores = max(int(x.max()) for x in seats) + 1
    chips = -(-cores // chip.cores_per_chip)
    counts = np.array([np.bincount(x, minlength=cores) for x in seats])
    shares, unit_cycles = _shares(members), np.array([x.unit_cycles for x in members])
    load, work_cycles = counts.T @ shares, counts.T @ unit_cycles
    link_bytes, uses = _crossings(graph, members, seats, chip, chips)
    link = chip.chip_link.cost
    # A layer that needs a link goes at that link's pace.
    link_cycles = link.cycles((uses * link_bytes).max(axis=(1, 2), initial=0))
    delays = link.delay_cycles(uses.any(axis=1).sum(axis=1))
    readers: dict[Node, set[int]] = {}
    for member, layer_seats in zip(members, seats):
        for feed in member.layer.feeds:
            readers.setdefault(feed.tensor, set()).update(layer_seats.tolist())
    timings = []
    for number, (member, at, count, share) in enumerate(zip(members, seats, counts, shares)):
        siblings = count[at, None]
        others = load[at] - siblings * share if member.layer.rows > 1 else 0
        slowed = np.minimum(
            member.unit_cycles * (siblings + others / (share + 1e-9)), work_cycles[at]
        )
        busy = max(member.busy_cycles, slowed.max(), link_cycles[number])
        waits = (member.unit_cycles * (siblings - 1 + others)).max() / member.steps
        crossing = (
            link_cycles[number] if member.steps > 1 else link.cycles(member.intake_bytes.sum())
        )
        delay = delays[number] and delays[number] + crossing / member.steps
        is_local = len(readers.get(member.layer.node, set()) | set(at.tolist())) == 1
        step = member.step_cycles + waits + delay - is_local * member.sending_cycles
        timings.append(Timing(*(np.array([x]) for x in (busy, step, member.steps, member.runs))))
    slowest = max(timing.busy[0] for timing in timings)
    shared = work_cycles.max()
    layers = [member.layer for member in members]
    cycles = float(flow.latency(graph, layers, timings, chip)[0])
    cycles = max(cycles, shared + (cycles - slowest) / 2) if shared > slowest else cycles
    leak_pj = chip.cost.static_energy(int(counts.any(axis=0).sum()), cycles)
    return Seating(
        members,
        seats,
        cycles,
        max(slowest, shared, transfer_cycles(graph, chip)),
        active_pj + leak_pj + link.energy(link_bytes.sum()),
        arrays=sum(sum(x.arrays) for x in members if x.layer.owner is x.layer.node),
        stages=int(counts.sum()),
        chips=chips,
    )


def seatings(
    graph: Graph, layers: Sequence[Layer], designs: Designs, chip: Chip, chips: int, design: int
) -> list[Seating]:
    """Seat a design on at most so many chips: with its stages close together, and far apart."""
    for repairs in range(_MOST_REPAIRS + 1):
        members = _members(layers, designs, design)
        closest = _seats(members, chip, chips, inf, largest_first=False)
        if largest_first := isinstance(closest, int):
            closest = _seats(members, chip, chips, inf, largest_first=True)
        if not isinstance(closest, int):
            break
        repaired = with_smaller_blocks(graph, layers, designs.picks[:, design], closest, chip)
        if repaired is None or repairs == _MOST_REPAIRS:
            return []
        designs, design = repaired, 0
    assert not isinstance(closest, int)
    # A stage that asks for more than the limit has a core to itself.
    shares, stages = _shares(members), np.array([len(member.arrays) for member in members])
    room = _FULLEST * chips * chip.cores_per_chip
    limits = (x for x in _LIMITS if (stages @ np.minimum(shares / x, 1)).max() <= room)
    is_full = designs.arrays[design] > _FULLEST * room * chip.matrix.arrays
    order = largest_first or (chips == 1 and is_full)
    tries = (_seats(members, chip, chips, limit, order) for limit in limits)
    ways = closest, *islice((seats for seats in tries if not isinstance(seats, int)), 1)
    return [_seating(graph, members, seats, designs.active_pj[design], chip) for seats in ways]
