"""Which buffers of a Plan a stage reads and writes. Mappers and code generator agree on this."""

from collections import defaultdict

from bitline.compiler.graph.nest import Box, intersect
from bitline.compiler.plan.plan import Buffer, Plan, Stage


def by_tensor(plan: Plan) -> dict[str, list[int]]:
    """Return the numbers of each tensor's buffers."""
    numbers: dict[str, list[int]] = defaultdict(list)
    for number, buffer in enumerate(plan.buffers):
        numbers[buffer.tensor].append(number)
    return numbers


def target_buffers(plan: Plan, candidates: list[int], box: Box) -> list[int]:
    """Return those of a tensor's buffers to which the stage that computes `box` sends something."""
    return [n for n in candidates if intersect(plan.buffers[n].box, box) is not None]


def is_local(buffer: Buffer, stage: Stage) -> bool:
    return buffer.scope == "shared" and buffer.core == stage.core


def writes_in_place(buffers: list[Buffer], stage: Stage, box: Box) -> bool:
    """Return whether results need no DMA: their only buffer is in the core and holds them all."""
    alone = len(buffers) == 1 and is_local(buffers[0], stage)
    return alone and intersect(buffers[0].box, box) == box
