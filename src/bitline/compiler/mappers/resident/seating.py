"""A design with a seat for each stage, and what it costs its stages to share cores and links."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil, inf

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.common.host_link import transfer_cycles
from bitline.compiler.mappers.resident import flow
from bitline.compiler.mappers.resident.designs import Designs, with_smaller_blocks
from bitline.compiler.mappers.resident.flow import Layer, Timing
from bitline.compiler.mappers.resident.members import Member, members_of, unit_shares
from bitline.compiler.mappers.resident.seats import Rules, first_fit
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


def _at_units(members: Sequence[Member], seats: Sequence[Array]) -> tuple[Array, Array, float]:
    """Return what the stages of a core cost each other at its units.

    That is each layer's cycles at its slowest stage, the cycles that such a stage waits in all, and
    the cycles of the busiest unit.
    """
    at, lengths = np.concatenate(seats), [len(x) for x in seats]
    layer, firsts = np.repeat(np.arange(len(seats)), lengths), np.cumsum([0, *lengths[:-1]])
    counts = np.zeros((len(seats), at.max() + 1))
    np.add.at(counts, (layer, at), 1)
    shares, cycles = unit_shares(members), np.array([member.unit_cycles for member in members])
    core_cycles, siblings = (counts.T @ cycles)[at], counts[layer, at, None]
    streams = np.array([member.layer.rows > 1 for member in members])[layer, None]
    others = streams * ((counts.T @ shares)[at] - siblings * shares[layer])
    slowed = np.minimum(cycles[layer] * (siblings + others / (shares[layer] + 1e-9)), core_cycles)
    waits = cycles[layer] * (siblings - 1 + others)
    slowest, longest = (np.maximum.reduceat(x.max(axis=1), firsts) for x in (slowed, waits))
    return slowest, longest, float(core_cycles.max())


def _stay_in_core(members: Sequence[Member], seats: Sequence[Array]) -> Array:
    """Tell for each layer whether it lies in one core with all its readers."""
    cores = {member.layer.node: set(x.tolist()) for member, x in zip(members, seats)}
    with_readers = {node: set(its_cores) for node, its_cores in cores.items()}
    for member in members:
        for feed in member.layer.feeds:
            with_readers.get(feed.tensor, set()).update(cores[member.layer.node])
    return np.array([len(its_cores) == 1 for its_cores in with_readers.values()])


def _seating(
    graph: Graph,
    members: list[Member],
    seats: list[Array],
    shared: Shared | None,
    active_pj: float,
    chip: Chip,
) -> Seating:
    """Work out a design's figures, now that stages wait for each other at units and links."""
    used, link = np.unique(np.concatenate(seats)), chip.chip_link.cost
    chips = int(used[-1]) // chip.cores_per_chip + 1
    busy, step, sending, matrix, steps, runs = np.array(
        [
            (x.busy_cycles, x.step_cycles, x.sending_cycles, x.matrix_cycles, x.steps, x.runs)
            for x in members
        ]
    ).T
    slowed, waits, busiest = _at_units(members, seats)
    teams = np.array([shared.team_cycles.get(n, 0) if shared else 0 for n in range(len(members))])
    # A step finds another stage of its team at work, half done.
    waits += (steps > 1) * np.maximum(teams - matrix, 0) / 2
    # A layer that needs a link between chips goes at that link's pace.
    link_bytes, uses = _crossings(graph, members, seats, chip, chips)
    crossing = link.cycles((uses * link_bytes).max(axis=(1, 2), initial=0))
    hops = uses.any(axis=1).sum(axis=1)
    alone = link.cycles(np.array([member.intake_bytes.sum() for member in members]))
    waits += (hops > 0) * np.where(steps > 1, crossing, alone)
    busy = np.max([busy, slowed, crossing, teams], axis=0)
    step += waits / steps + link.delay_cycles(hops) - _stay_in_core(members, seats) * sending
    timings = list(map(Timing, *(x[:, None] for x in (busy, step, steps, runs.astype(int)))))
    cycles = float(flow.latency(graph, [member.layer for member in members], timings, chip)[0])
    if busiest > busy.max():
        cycles = max(cycles, busiest + (cycles - busy.max()) / 2)
    arrays = sum(sum(member.arrays) for member in members if not member.borrows)
    leak_pj = chip.cost.static_energy(len(used), cycles)
    return Seating(
        members,
        seats,
        shared,
        cycles,
        max(busy.max(), busiest, transfer_cycles(graph, chip)),
        active_pj + leak_pj + link.energy(link_bytes.sum()),
        arrays=min(arrays, chip.cores * chip.matrix.arrays),
        stages=sum(map(len, seats)),
        chips=chips,
    )


def _close_and_apart(
    members: list[Member], chip: Chip, chips: int, given: Mapping[int, Array]
) -> list[list[Array]] | int:
    """Return seats with the stages close together and far apart, or the layer that has none."""
    all_arrays = chip.matrix.arrays
    closest = first_fit(members, chip, chips, Rules(inf, all_arrays, False), given)
    if largest_first := isinstance(closest, int):
        closest = first_fit(members, chip, chips, Rules(inf, all_arrays, True), given)
    if isinstance(closest, int):
        return closest
    # A stage that asks for more than the limit has a core to itself.
    shares, stages = unit_shares(members), np.array([len(member.arrays) for member in members])
    room = _FULLEST * chips * chip.cores_per_chip
    limits = (x for x in _LIMITS if (stages @ np.minimum(shares / x, 1)).max() <= room)
    arrays = [size for member in members if not member.borrows for size in member.arrays]
    # Stages spread as they would on the smallest cores that hold them, so larger ones do no harm.
    least = max(*arrays, ceil(sum(arrays) / room), 1)
    sizes = dict.fromkeys((min(1 << (least - 1).bit_length(), all_arrays), all_arrays))
    orders = {size: chips == 1 and sum(arrays) > _FULLEST * room * size for size in sizes}
    tries = (
        first_fit(members, chip, chips, Rules(limit, size, largest_first or orders[size]), given)
        for limit in limits
        for size in sizes
    )
    return [closest, *islice((seats for seats in tries if not isinstance(seats, int)), 1)]


def seatings(
    graph: Graph, layers: Sequence[Layer], designs: Designs, chip: Chip, design: int
) -> list[Seating]:
    """Return the ways to seat a design, if there are any."""
    chips = chip.chips
    for _ in range(_MOST_REPAIRS + 1):
        members, shared = members_of(layers, designs, design), None
        if designs.share_arrays and (shared := share_arrays(members, chip, chips)) is None:
            return []
        ways = _close_and_apart(members, chip, chips, shared.seats if shared else {})
        if not isinstance(ways, int):
            # Close together, stages gain only where their cores have time to spare.
            is_crowded = 2 * _at_units(members, ways[0])[2] > designs.cycles[design]
            ways = ways[-1:] if is_crowded or chip.cores == 1 else ways
            return [
                _seating(graph, members, x, shared, designs.active_pj[design], chip) for x in ways
            ]
        repaired = with_smaller_blocks(graph, layers, designs.picks[:, design], ways, chip)
        if repaired is None:
            return []
        designs, design = repaired, 0
    return []
