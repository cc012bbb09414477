"""Tiling the stages of a wired Plan, within the memory that its buffers leave."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from math import ceil

from bitline._units import show_bytes
from bitline.compiler.graph.expr import walk
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan import wiring, work
from bitline.compiler.plan.plan import Buffer, Plan, Stage
from bitline.compiler.plan.tiling import Choice, Job, Load, Options, options
from bitline.errors import DoesNotFit
from bitline.hardware.chip import costs
from bitline.hardware.chip.schema import Chip

_MAX_ROW_STEPS = 256  # in a pipeline; finer steps shorten no latency worth their instructions


def row_limit(node: Node, stage: Stage) -> tuple[int, int] | None:
    """In a pipeline: the axis that a stage streams along, and the rows that it takes at a time."""
    sizes = box_shape(stage.box)
    axis = next((a for a in node.nests[stage.part].axes("row") if sizes[a] > 1), None)
    return None if axis is None else (axis, -(-sizes[axis] // _MAX_ROW_STEPS))


def _job(
    node: Node, stage: Stage, plan: Plan, targets: list[Buffer], senders: int, chip: Chip
) -> Job:
    nest, unit = node.nests[stage.part], work.unit_of(node, chip)
    loads = []
    for access, number in zip(nest.operands, stage.sources):
        if (
            unit != "dma"
            and number is not None
            and not wiring.is_local(plan.buffers[number], stage)
        ):
            x = node.inputs[access.input]
            loads.append(Load(access.indices, x.itemsize, (1, *x.shape)[-1], x.is_constant))
    formula = work.stage_formula(node, senders, stage.next is None)
    item_bytes = node.itemsize if stage.next is None else 4
    in_place = wiring.writes_in_place(targets, stage, work.writing(node, stage).box)
    staged = unit != "dma" and not formula.is_leaf and not in_place
    rates = [chip.memory[target.scope].bytes_per_cycle for target in targets if not in_place]
    widest = max((rect.columns for rect in stage.rects), default=0)
    return Job(
        replace(nest, shape=box_shape(stage.box)),
        unit,
        tuple(loads),
        sum(not step.is_leaf for step in walk(formula)) if unit != "dma" else 0,
        tuple(work.temporaries(formula, unit == "vector")[1]),
        item_bytes * staged,
        senders,
        sum(item_bytes / rate for rate in rates),
        int(costs.pass_cycles(chip.matrix, widest)) if widest else 0,
        None,
    )


def _shortage(
    found: Options, stage: Stage, chip: Chip, budgets: dict[str, float], sharers: int
) -> tuple[int, str]:
    """The bytes that a core would need for the smallest tiles, and a message that says so."""
    least = dict(zip(budgets, found.least_bytes()))
    scope = "register" if least["register"] > budgets["register"] else "shared"
    size = chip.memory[scope].size
    needed = ceil(size + (least[scope] - budgets[scope]) * sharers)
    return needed, (
        f"layer '{stage.layer}' needs {show_bytes(needed)} of {scope} memory in a core, and the "
        f"chip has {show_bytes(size)} (memory.{scope}.size)"
    )


def tiled(
    graph: Graph, plan: Plan, chip: Chip, free_bytes: Callable[[int, int], float], pipelined: bool
) -> tuple[Plan, float]:
    """The Plan with tiles, and the sum over groups of their slowest stage's estimated cycles.

    `free_bytes` says, for a group and a core, how much of `shared` its tiles may take.
    """
    numbers, groups, total = wiring.by_tensor(plan), [], 0.0
    shortages: list[tuple[int, str]] = []
    for number, group in enumerate(plan.groups):
        nodes = [graph.by_name[stage.layer] for stage in group]
        busy = Counter(s.core for s, x in zip(group, nodes) if work.unit_of(x, chip) != "dma")
        senders = Counter(stage.next for stage in group)
        choices = []
        for place, (stage, node) in enumerate(zip(group, nodes)):
            own = numbers[node.name] if stage.next is None else []
            targets = wiring.targets(plan, own, work.writing(node, stage).box)
            job = _job(node, stage, plan, [plan.buffers[n] for n in targets], senders[place], chip)
            job = replace(job, row_limit=row_limit(node, stage) if pipelined else None)
            found, sharers = options(job, chip), max(busy[stage.core], 1)
            shared = free_bytes(number, stage.core) / sharers
            register = chip.memory["register"].size / sharers
            if choice := found.best(shared, register, stage.prefetch):
                choices.append(choice)
            else:
                budgets = {"shared": shared, "register": register}
                shortages.append(_shortage(found, stage, chip, budgets, sharers))
        if shortages:
            continue
        total += max(choice.cycles for choice in choices)
        pairs = zip(group, _agreed(group, choices))
        groups.append(
            tuple(replace(s, tile=c.tile, order=c.order, buffering=c.buffering) for s, c in pairs)
        )
    if shortages:
        raise DoesNotFit(max(shortages)[1])
    return replace(plan, groups=tuple(groups)), total


def _agreed(group: tuple[Stage, ...], choices: list[Choice]) -> list[Choice]:
    """Stages that add up one sum step together, so all take the smallest tile among them."""
    chains: dict[int, list[int]] = {}
    for place, stage in enumerate(group):
        chain = [*chains.pop(place, []), place]
        chains.setdefault(place if stage.next is None else stage.next, []).extend(chain)
    agreed = list(choices)
    for chain in (chain for chain in chains.values() if len(chain) > 1):
        rank = len(choices[chain[0]].tile)
        # Such stages loop over rows alone, and there their boxes are the same.
        same = [len({group[place].box[axis] for place in chain}) == 1 for axis in range(rank)]
        least = [min(choices[place].tile[axis] for place in chain) for axis in range(rank)]
        buffering = min(choices[place].buffering for place in chain)
        for place in chain:
            tile = tuple(a if s else b for s, a, b in zip(same, least, choices[place].tile))
            agreed[place] = Choice(tile, choices[chain[0]].order, buffering, choices[place].cycles)
    return agreed
