"""Moving whole cores about the mesh, so that those which exchange most lie closest."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.nest import box_shape, intersect
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import by_tensor
from bitline.compiler.plan.plan import Plan
from bitline.hardware.chip.schema import Chip

_MAX_CORES = 512  # beyond this, swaps cost more time than they are worth
_MAX_SWAPS = 256  # a tuned guess that bounds the time of the search


def traffic_bytes(graph: Graph, plan: Plan, cores: int) -> Array:
    """Return the bytes between each pair of cores, in one inference and both directions."""
    numbers = by_tensor(plan)
    traffic = np.zeros((cores, cores))
    for group in plan.groups:
        for stage in group:
            node = graph.by_name[stage.layer]
            box = work.writing(node, stage).box
            if stage.next is not None:
                traffic[stage.core, group[stage.next].core] += work.SUM_BYTES * prod(box_shape(box))
                continue
            for buffer in (plan.buffers[number] for number in numbers[node.name]):
                if buffer.scope == "shared" and (sent := intersect(box, buffer.box)):
                    traffic[stage.core, buffer.core] += node.itemsize * prod(box_shape(sent))
    np.fill_diagonal(traffic, 0)
    return np.asarray(traffic + traffic.T)


def distances(chip: Chip, cores: Sequence[int]) -> Array:
    """Return the hops between each pair of cores. A chip link counts as two mesh crossings."""
    position = np.array([chip.locate(core) for core in cores])
    return np.asarray(np.abs(position[:, None] - position) @ [2.0 * sum(chip.mesh), 1, 1])


def shorten_routes(graph: Graph, plan: Plan, chip: Chip) -> Plan:
    """Swap the two cores whose exchange saves most byte-hops, until no swap saves any.

    Only cores that the Plan uses trade places, so the size of the mesh around them changes nothing.
    """
    used = {stage.core for group in plan.groups for stage in group}
    cores = sorted(used | {buffer.core for buffer in plan.buffers if buffer.scope == "shared"})
    if not 1 < len(cores) <= _MAX_CORES:
        return plan
    pairs = np.ix_(cores, cores)
    traffic, hops = traffic_bytes(graph, plan, cores[-1] + 1)[pairs], distances(chip, cores)
    place = np.arange(len(cores))
    for _ in range(_MAX_SWAPS):
        apart = hops[np.ix_(place, place)]
        there = traffic @ apart  # whole numbers, so the sums are exact in any order
        moved = there - there.diagonal()[:, None]
        change = moved + moved.T + 2 * traffic * apart
        a, b = divmod(int(change.argmin()), len(cores))
        if change[a, b] >= 0:
            break
        place[[a, b]] = place[[b, a]]
    to = {core: cores[at] for core, at in zip(cores, place.tolist())}
    return Plan(
        tuple(replace(b, core=to[b.core]) if b.scope == "shared" else b for b in plan.buffers),
        tuple(tuple(replace(s, core=to[s.core]) for s in group) for group in plan.groups),
    )
