"""What each instruction occupies: its engine, memory ports, and the links on its way."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.operands import View
from bitline.sim.decode import order
from bitline.sim.decode.tables import OPERANDS, Decoded, Step

# The columns of an event's costs. From PORT on, each is the cycles that it demands of a resource.
ENGINE, CYCLES, LATENCY = order.ENGINE, order.CYCLES, order.LATENCY
PORT = LATENCY + 1
MESH, CHIPS, BUS = range(PORT + OPERANDS, PORT + OPERANDS + 3)
Name = tuple[str, *tuple[int, ...]]  # the kind of a resource, and which one


@dataclass(frozen=True)
class Resources:
    names: list[Name]
    uses: Array  # pairs of a resource and a column of costs
    use_start: Array  # the first use of each step
    # For each step:
    engine: Array
    scope: Array  # the level of each operand, or -1
    mesh_hops: Array
    chip_hops: Array


def _between(a: int, b: int) -> range:
    return range(a, b + 1) if a <= b else range(a, b - 1, -1)


def _route(chip: Chip, source: View, target: View) -> Iterator[tuple[Name, int]]:
    """Yield the links of a copy: along the chain of chips, then across the mesh, then down it.

    Global memory is on the first chip, and has its own bus to every core there.
    """
    (start, x0, y0), (end, x1, y1) = chip.locate(source.core), chip.locate(target.core)
    for link in pairwise(_between(start, end)):
        yield ("chip link", *link), CHIPS
    if "global" not in (source.scope, target.scope):
        corners = [(x, y0) for x in _between(x0, x1)] + [(x1, y) for y in _between(y0, y1)[1:]]
        for hop in pairwise(corners):
            yield ("mesh link", end, *hop[0], *hop[1]), MESH


def _matrix_units(steps: list[Step]) -> dict[int, Name]:
    """Return the unit of each MATMUL on arrays.

    Those that share no array run at once, and those joined by shared arrays take turns on one unit.
    """
    unit_of: dict[tuple[int, int], set[tuple[int, int]]] = {}
    first: dict[int, tuple[int, int]] = {}
    for number, step in enumerate(steps):
        if isinstance(step.instruction, Matmul) and step.instruction.rects:
            arrays = {(step.queue.core, rect.array) for rect in step.instruction.rects}
            first[number] = min(arrays)
            joined = arrays.union(*{id(u): u for a in arrays if (u := unit_of.get(a))}.values())
            unit_of |= dict.fromkeys(joined, joined)
    return {number: ("matrix", *min(unit_of[array])) for number, array in first.items()}


def loads(steps: Array, resources: Resources, costs: Array) -> Array:
    """Return the cycles of each engine, port and link, given each event's step and costs."""
    count, names = len(resources.engine), len(resources.names)
    totals = np.stack([np.bincount(steps, column, count) for column in costs.T], 1)
    user = np.repeat(np.arange(count), np.diff(resources.use_start))
    resource, column = resources.uses.T
    shared = np.bincount(resource, totals[user, column], names)
    return np.asarray(shared + np.bincount(resources.engine, totals[:, CYCLES], names))


def assign(program: Decoded) -> Resources:
    """Number the resources, and list those that each step occupies."""
    chip, units = program.binary.chip, _matrix_units(program.steps)
    ids: dict[Name, int] = {}
    uses: list[tuple[int, int]] = []
    rows = []
    for number, step in enumerate(program.steps):
        operands = [step.instruction.writes, *step.instruction.reads]
        views = {i: x for i, x in enumerate(operands) if isinstance(x, View)}
        occupied: list[tuple[Name, int]] = [((x.scope, x.core), PORT + i) for i, x in views.items()]
        engine: Name = step.queue.engine, step.queue.core
        if step.queue.engine in ("load", "store"):
            engine = "dma" if step.instruction.writes else "rewrite", step.queue.core
            target = views.get(0) or replace(views[1], core=step.queue.core)  # SETW has no dst
            occupied += _route(chip, views[1], target)
        for view in views.values() if step.queue.engine == "host" else ():
            chain = pairwise(range(chip.locate(view.core)[0] + 1))
            occupied += [
                (("chip link", *(link if 0 in views else link[::-1])), CHIPS) for link in chain
            ]
            if view.scope != "global" and not chip.memory.global_.read_only:
                occupied.append((("global", 0), BUS))  # the host and global memory share the pins
        levels = [SCOPES.index(views[i].scope) if i in views else -1 for i in range(OPERANDS)]
        hops = [sum(column == kind for _, column in occupied) for kind in (MESH, CHIPS)]
        rows.append(
            [len(uses), ids.setdefault(units.get(number, engine), len(ids)), *hops, *levels]
        )
        uses += [(ids.setdefault(name, len(ids)), column) for name, column in occupied]
    table = np.array(rows, np.int64).reshape(-1, 4 + OPERANDS)
    first_use, engines, mesh_hops, chip_hops = table[:, :4].T
    return Resources(
        names=list(ids),
        uses=np.array(uses, np.int64).reshape(-1, 2),
        use_start=np.append(first_use, len(uses)),
        engine=engines,
        scope=table[:, 4:],
        mesh_hops=mesh_hops,
        chip_hops=chip_hops,
    )
