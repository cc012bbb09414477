"""A design with a seat for each stage, and what it costs its stages to share cores and links."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import inf

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.common.host_link import transfer_cycles
from bitline.compiler.mappers.resident import flow
from bitline.compiler.mappers.resident.designs import Designs, with_smaller_blocks
from bitline.compiler.mappers.resident.flow import Layer, Timing
from bitline.compiler.mappers.resident.members import Member, members_of, unit_shares
from bitline.compiler.mappers.resident.seats import first_fit
from bitline.compiler.mappers.resident.sharing import Shared, share_arrays
from bitline.compiler.plan import work
from bitline.hardware.chip.schema import Chip

# The most that the stages of a core may ask of one of its units, as a share of their time.
_LIMITS = (0.25, 0.5, 0.75, 1, 1.5, 2, 3, 4, 8)
_MOST_REPAIRS = 3  # layers that get smaller blocks, where a design finds too few cores
_FULLEST = 0.9  # of the cores; stages that need more seldom find seats


@dataclass(frozen=True, eq=False)
class Seating:
    """Seats count the cores in use, on one chip after another."""

    members: list[Member]
    seats: list[Array]  # for each layer, of each stage
    shared: Shared | None  # None if each rectangle has an array to itself
    cycles: float
    interval_cycles: float
    energy_pj: float
    arrays: int
    stages: int
    chips: int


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
    graph: Graph,
    members: list[Member],
    seats: list[Array],
    shared: Shared | None,
    active_pj: float,
    chip: Chip,
) -> Seating:
    """Work out a design's figures, now that stages wait for each other at units and links."""
    cores = max(int(x.max()) for x in seats) + 1
    chips = -(-cores // chip.cores_per_chip)
    counts = np.array([np.bincount(x, minlength=cores) for x in seats])
    shares, unit_cycles = unit_shares(members), np.array([x.unit_cycles for x in members])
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
        team_cycles = shared.team_cycles.get(number, 0) if shared else 0
        busy = max(member.busy_cycles, slowed.max(), link_cycles[number], team_cycles)
        waits = (member.unit_cycles * (siblings - 1 + others)).max() / member.steps
        if member.steps > 1:  # a step finds another stage of its team at work, half done
            waits += max(team_cycles - member.matrix_cycles, 0) / member.steps / 2
        crossing = (
            link_cycles[number] if member.steps > 1 else link.cycles(member.intake_bytes.sum())
        )
        delay = delays[number] and delays[number] + crossing / member.steps
        is_local = len(readers.get(member.layer.node, set()) | set(at.tolist())) == 1
        step = member.step_cycles + waits + delay - is_local * member.sending_cycles
        timings.append(Timing(*(np.array([x]) for x in (busy, step, member.steps, member.runs))))
    slowest = max(timing.busy[0] for timing in timings)
    busiest = work_cycles.max()
    layers = [member.layer for member in members]
    cycles = float(flow.latency(graph, layers, timings, chip)[0])
    cycles = max(cycles, busiest + (cycles - slowest) / 2) if busiest > slowest else cycles
    leak_pj = chip.cost.static_energy(int(counts.any(axis=0).sum()), cycles)
    return Seating(
        members,
        seats,
        shared,
        cycles,
        max(slowest, busiest, transfer_cycles(graph, chip)),
        active_pj + leak_pj + link.energy(link_bytes.sum()),
        arrays=min(
            sum(sum(x.arrays) for x in members if not x.borrows), chip.cores * chip.matrix.arrays
        ),
        stages=int(counts.sum()),
        chips=chips,
    )


def _close_and_apart(
    members: list[Member], chip: Chip, chips: int, given: Mapping[int, Array]
) -> list[list[Array]] | int:
    """Return seats with the stages close together and far apart, or the layer that has none."""
    closest = first_fit(members, chip, chips, inf, False, given)
    if largest_first := isinstance(closest, int):
        closest = first_fit(members, chip, chips, inf, True, given)
    if isinstance(closest, int):
        return closest
    # A stage that asks for more than the limit has a core to itself.
    shares, stages = unit_shares(members), np.array([len(member.arrays) for member in members])
    room = _FULLEST * chips * chip.cores_per_chip
    limits = (x for x in _LIMITS if (stages @ np.minimum(shares / x, 1)).max() <= room)
    is_full = sum(sum(x.arrays) for x in members) > _FULLEST * room * chip.matrix.arrays
    order = largest_first or (chips == 1 and is_full)
    tries = (first_fit(members, chip, chips, limit, order, given) for limit in limits)
    return [closest, *islice((seats for seats in tries if not isinstance(seats, int)), 1)]


def seatings(
    graph: Graph, layers: Sequence[Layer], designs: Designs, chip: Chip, chips: int, design: int
) -> list[Seating]:
    """Return the ways to seat a design on at most so many chips, if there are any."""
    for _ in range(_MOST_REPAIRS + 1):
        members, shared = members_of(layers, designs, design), None
        if designs.share_arrays and (shared := share_arrays(members, chip, chips)) is None:
            return []
        ways = _close_and_apart(members, chip, chips, shared.seats if shared else {})
        if not isinstance(ways, int):
            return [
                _seating(graph, members, x, shared, designs.active_pj[design], chip) for x in ways
            ]
        repaired = with_smaller_blocks(graph, layers, designs.picks[:, design], ways, chip)
        if repaired is None:
            return []
        designs, design = repaired, 0
    return []
