"""Loading the weights of layers that bandwidth limits long before they run, while DMA is idle."""

from collections import defaultdict
from dataclasses import replace

import numpy as np

from bitline._base.types import Array
from bitline.compiler.mappers.common.tile_plan import Tiled
from bitline.compiler.plan.plan import Plan
from bitline.hardware.chip.schema import Chip

_MAX_GROUPS_AHEAD = 32  # a tuned guess that bounds the time of the search
_MARGIN = 0.03  # of `shared`, for the gaps between buffers


def look_ahead(tiled: Tiled, live: dict[int, Array], chip: Chip, size_bytes: float) -> Tiled:
    """Return the Plan with weights loaded early, where `shared` has room and DMA is idle.

    `live` has the bytes of tensors in each core, in each group.
    """
    groups = [list(group) for group in tiled.plan.groups]
    port = chip.memory.global_.cost
    size = size_bytes * (1 - _MARGIN)
    room: dict[int, Array] = defaultdict(lambda: np.full(len(groups), size))
    for number, (group, choices) in enumerate(zip(groups, tiled.choices)):
        for stage, choice in zip(group, choices):
            room[stage.core][max(number - stage.prefetch, 0) : number + 1] -= choice.shared_bytes
    for core in room.keys() & live.keys():
        room[core][: len(live[core])] -= live[core][: len(groups)]
    # The cycles for which the port of `global` rests in each group; if negative, it is the limit.
    idle = np.array(
        [
            max(c.busy_cycles for c in configs) - sum(c.load_cycles for c in configs)
            for configs in tiled.choices
        ]
    )
    # Queues take turns at DMA, so a layer that needs over half of it would be slowed down.
    reserved = np.array(
        [sum(choice.load_cycles for choice in configs) for configs in tiled.choices]
    )
    cycles = tiled.cycles
    ahead = 0
    for number in np.flatnonzero(idle < 0).tolist():
        first = max(number - _MAX_GROUPS_AHEAD, 0)
        wanted = port.bytes_in(-idle[number]) / len(groups[number])
        ahead += 1
        for place, (stage, choice) in enumerate(zip(groups[number], tiled.choices[number])):
            spare = np.maximum(idle[first:number] - reserved[first:number], 0)[::-1]
            free = np.minimum.accumulate(room[stage.core][first : number + 1][::-1])[1:]
            gains = np.minimum(
                np.minimum(free, port.bytes_in(spare.cumsum()) / len(groups[number])), wanted
            )
            tiles = gains // choice.weight_tile_bytes if choice.weight_tile_bytes else gains * 0
            if tiles.max(initial=0) <= stage.buffering or chip.contexts == 1:
                continue
            early, slots = int(np.argmax(tiles)) + 1, int(tiles.max())
            # In a context of its own, its loads need not queue behind those of the layers before.
            context = 1 + ahead % (chip.contexts - 1)
            groups[number][place] = replace(
                stage, prefetch=early, weight_slots=slots, context=context
            )
            room[stage.core][number - early : number + 1] -= slots * choice.weight_tile_bytes
            saved = port.cycles(slots * choice.weight_tile_bytes)
            taken = np.diff(np.minimum(spare[:early].cumsum(), saved), prepend=0)
            idle[number - early : number] -= taken[::-1]
            cycles -= saved
    plan = Plan(tiled.plan.buffers, tuple(map(tuple, groups)))
    return replace(tiled, plan=plan, cycles=cycles)
