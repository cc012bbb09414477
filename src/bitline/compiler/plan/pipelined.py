"""Plans for chips that hold their weights: all layers run at once, and pass rows through rings."""

from collections import Counter
from dataclasses import replace

import numpy as np

from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan import wiring, work
from bitline.compiler.plan.jobs import row_limit, tiled
from bitline.compiler.plan.plan import Groups, Plan, Stage
from bitline.compiler.plan.rings import with_rings
from bitline.hardware.chip.schema import Chip


def beside_arrays(
    graph: Graph, placed: dict[Node, list[Stage]], chip: Chip
) -> dict[Node, list[Stage]]:
    """The stages of all layers. One without arrays goes to the idlest core nearest its input."""
    load = np.bincount([s.core for own in placed.values() for s in own], minlength=chip.cores)
    position = np.array([chip.locate(core) for core in range(chip.cores)]) * (sum(chip.mesh), 1, 1)
    reach = int(position[-1].sum()) + 1
    stages: dict[Node, list[Stage]] = {}
    for node in work.layers(graph):
        stages[node] = list(placed.get(node, []))
        for part, nest in enumerate(node.nests if node not in placed else ()):
            sources = [work.holder(node.inputs[access.input]) for access in nest.operands]
            near = next((stages[x][-1].core for x in sources if x in stages), 0)
            core = int(np.argmin(load * reach + np.abs(position - position[near]).sum(axis=1)))
            load[core] += 1
            stages[node].append(Stage(node.name, part, core, nest.box))
    return stages


def _by_rows(node: Node, stage: Stage) -> Stage:
    """A first guess at the tile, which is all that the sizes of rings depend on."""
    nest, tile = node.nests[stage.part], list(box_shape(stage.box))
    if limit := row_limit(node, stage):
        tile[limit[0]] = limit[1]
    return replace(
        stage, tile=tuple(tile), order=tuple(nest.axes("row", "group", "column", "depth"))
    )


def _grouped(graph: Graph, stages: dict[Node, list[Stage]], chip: Chip) -> Groups:
    """A group ends where the host takes a turn, or where a core has no context left."""
    groups: list[list[Stage]] = [[]]
    used: Counter[int] = Counter()
    for node in graph.nodes:
        own = stages.get(node, [])
        wanted = Counter(stage.core for stage in own)
        # A join of more parts than there are contexts has a group to itself, and takes turns.
        crowded = max((used + wanted).values(), default=0) > chip.contexts
        if isinstance(node.op, Host) or (own and crowded):
            groups.append([])
            used.clear()
        first = len(groups[-1])
        for stage in own:
            after = None if stage.next is None else first + stage.next
            context = used[stage.core] % chip.contexts
            groups[-1].append(replace(_by_rows(node, stage), context=context, next=after))
            used[stage.core] += 1
    return tuple(tuple(group) for group in groups if group)


def plan(graph: Graph, stages: dict[Node, list[Stage]], chip: Chip, share: float) -> Plan:
    """Rings and constants may take that share of `shared`. What is too large goes by `global`."""
    groups = _grouped(graph, stages, chip)
    wanted = wiring.needs(graph, groups)
    remote = wiring.best_in_global(wanted, chip)
    trial = with_rings(graph, wiring.wire(graph, groups, wanted, wanted.keys() - remote))
    rings = {(b.tensor, b.core): b.ring for b in trial.buffers if b.scope == "shared"}
    sizes = {
        (tensor, core): need.size_bytes(tensor, rings[tensor.name, core])
        for (tensor, core), need in wanted.items()
        if (tensor, core) not in remote
    }
    shared_bytes = chip.memory.shared.size
    spilled, live = wiring.spill(wanted, sizes, share * shared_bytes, chip)

    def free_bytes(group: int, core: int) -> float:
        return 0.9 * (shared_bytes - int(live[core][group : group + 1].max(initial=0)))

    wired = wiring.wire(graph, groups, wanted, sizes.keys() - spilled)
    return with_rings(graph, tiled(graph, wired, chip, free_bytes, pipelined=True)[0])
