"""Tiling the stages of a wired Plan, within the memory that its buffers leave."""

from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace

from bitline._base.units import show_shortage
from bitline.compiler.graph.expr import walk
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.common.tiling import Choice, Job, Load, Options, options
from bitline.compiler.plan import work
from bitline.compiler.plan.buffers import by_tensor, is_local, target_buffers, writes_in_place
from bitline.compiler.plan.plan import Buffer, Plan, Stage
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

_BYTE_PRICES = [2.0**power for power in range(-6, 31)]  # in cycles


@dataclass(frozen=True)
class Tiled:
    plan: Plan
    choices: list[list[Choice]]  # for each stage of each group
    cycles: float  # by the cost model, of groups that follow one another


def by_rows(node: Node, stage: Stage, rows: int) -> Stage:
    """A stage that streams: its outermost loop is over rows, at most so many at a time.

    The rest of its tile is yet to be chosen, and the sizes of rings do not depend on that.
    """
    nest, tile = node.nests[stage.part], list(box_shape(stage.box))
    if (axis := _streamed_axis(node, stage)) is not None:
        tile[axis] = min(rows, tile[axis])
    order = tuple(nest.axes("row", "group", "column", "depth"))
    return replace(stage, tile=tuple(tile), order=order)


def _streamed_axis(node: Node, stage: Stage) -> int | None:
    sizes = box_shape(stage.box)
    return next((a for a in node.nests[stage.part].axes("row") if sizes[a] > 1), None)


def _job(
    node: Node,
    stage: Stage,
    plan: Plan,
    targets: list[Buffer],
    senders: int,
    sharers: int,
    chip: Chip,
) -> Job:
    nest, unit = node.nests[stage.part], work.unit_of(node, chip)
    loads = []
    for operand, (access, number) in enumerate(zip(nest.operands, stage.sources)):
        if unit != "dma" and number is not None and not is_local(plan.buffers[number], stage):
            x = node.inputs[access.input]
            weights = x.is_constant and operand == 1 and nest.kind == "product"
            loads.append(
                Load(access.indices, x.itemsize, (1, *x.shape)[-1], x.is_constant, weights)
            )
    formula = work.stage_formula(node, senders, stage.next is None)
    item_bytes = node.itemsize if stage.next is None else 4
    in_place = writes_in_place(targets, stage, work.writing(node, stage).box)
    staged = unit != "dma" and not formula.is_leaf and not in_place
    store_cycles = [
        chip.memory[target.scope].cost.cycles(
            item_bytes, sharers if target.scope == "global" else 1
        )
        for target in targets
        if not in_place
    ]
    if stage.next is not None:  # its partial sums go to another core
        store_cycles.append(chip.mesh_link.cost.cycles(item_bytes))
    widest = max((rect.width for rect in stage.rects), default=0)
    axis = _streamed_axis(node, stage) if stage.tile else None
    return Job(
        replace(nest, shape=box_shape(stage.box)),
        unit,
        tuple(loads),
        sum(not step.is_leaf for step in walk(formula)) if unit != "dma" else 0,
        tuple(work.temporaries(formula, unit == "vector")[1]),
        item_bytes * staged,
        senders,
        sum(store_cycles),
        int(chip.matrix.cost.pass_cycles(widest)) if widest else 0,
        sharers,
        None if axis is None else (axis, stage.tile[axis]),
    )


def _share(
    own: list[tuple[Stage, Options]], free_bytes: float, register_bytes: float, load_price: float
) -> list[Choice] | None:
    """Choices for the stages of one core. Bytes get dearer until all tiles fit together."""
    for price in [0.0, *_BYTE_PRICES] if len(own) > 1 else [0.0]:
        found = [
            each.best(free_bytes, register_bytes, stage.prefetch > 0, load_price, price)
            for stage, each in own
        ]
        choices = [choice for choice in found if choice]
        if len(choices) < len(own):
            return None
        if sum(choice.shared_bytes for choice in choices) <= free_bytes:
            return choices
    return None


def _shortage(
    own: list[tuple[Stage, Options]], free_bytes: float, sharers: int, chip: Chip
) -> tuple[int, str, str]:
    """The bytes that a core would need for the smallest tiles, a message, and the chip's key."""
    shared, register = zip(*(each.least_bytes() for _, each in own))
    scope, needed = "register", max(register) * sharers
    if needed <= chip.memory[scope].size:
        scope, needed = "shared", round(chip.memory.shared.size + sum(shared) - free_bytes)
    shown, present = show_shortage(needed, chip.memory[scope].size)
    key = f"memory.{scope}.size"
    message = (
        f"layer '{own[0][0].layer}' needs {shown} of {scope} memory in a core, "
        f"and the chip has {present} ({key})"
    )
    return int(needed), message, key


def tiled(
    graph: Graph,
    plan: Plan,
    chip: Chip,
    free_bytes: Callable[[int, int], float],
    load_price: float = 0,
) -> Tiled:
    """`free_bytes` says, for a group and a core, how much of `shared` its tiles may take."""
    numbers, groups, choices, cycles = by_tensor(plan), [], [], 0.0
    shortages: list[tuple[int, str, str]] = []
    for number, group in enumerate(plan.groups):
        senders = Counter(stage.next for stage in group)
        cores: dict[int, dict[int, tuple[Stage, Options]]] = defaultdict(dict)
        busy: Counter[int] = Counter()
        # The parts of a lone layer all load at once. A pipeline's stages seldom do, and a
        # single-issue core's loads are bound by its own flits.
        at_once = len({s.layer for s in group}) == 1 and not chip.single_issue
        alongside = len({s.core for s in group}) if at_once else 1
        for place, stage in enumerate(group):
            node = graph.by_name[stage.layer]
            candidates = numbers[node.name] if stage.next is None else []
            targets = target_buffers(plan, candidates, work.writing(node, stage).box)
            job = _job(
                node,
                stage,
                plan,
                [plan.buffers[n] for n in targets],
                senders[place],
                alongside,
                chip,
            )
            cores[stage.core][place] = stage, options(job, chip)
            busy[stage.core] += job.unit != "dma"
        chosen: dict[int, Choice] = {}
        slowest = 0.0
        for core, own in cores.items():
            free, sharers = free_bytes(number, core), max(busy[core], 1)
            register = chip.memory["register"].size / sharers
            if found := _share(list(own.values()), free, register, load_price):
                chosen |= zip(own, found)
                slowest = max(slowest, sum(choice.cycles for choice in found))
            else:
                shortages.append(_shortage(list(own.values()), free, sharers, chip))
        if not shortages:
            cycles += slowest
            choices.append(_agreed(group, [chosen[place] for place in range(len(group))]))
            pairs = zip(group, choices[-1])
            groups.append(
                tuple(
                    replace(s, tile=c.tile, order=c.order, buffering=c.buffering) for s, c in pairs
                )
            )
    if shortages:
        needed, message, key = max(shortages)
        raise DoesNotFit(message, {key: needed})
    return Tiled(replace(plan, groups=tuple(groups)), choices, cycles)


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
            order = choices[chain[0]].order
            agreed[place] = replace(choices[place], tile=tile, order=order, buffering=buffering)
    return agreed
