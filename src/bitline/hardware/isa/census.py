"""How much of a core's control a program needs, and whether a chip's `[control]` has that much."""

from collections import defaultdict
from dataclasses import dataclass

from bitline.errors import Fault
from bitline.hardware.chip.schema import ControlLimits
from bitline.hardware.isa.instructions import Code, Instruction, Queue, Read, mnemonic
from bitline.hardware.isa.operands import Affine, View


@dataclass(frozen=True)
class Census:
    """The least value of each key of `[control]` with which some code runs as it stands."""

    counters: int
    waits: int
    view_axes: int
    loop_depth: int


def home_core(queue: Queue) -> int:
    """Return the core that keeps the counters which a queue signals."""
    return 0 if queue.engine == "host" else queue.core


def counters_by_core(code: Code) -> dict[int, set[int]]:
    """Return the counters that each core keeps. One that no queue signals is the first core's."""
    homes = dict.fromkeys(range(len(code.counters)), 0)
    for queue in code.queues:
        for step in queue.body:
            homes |= {signal.counter: home_core(queue) for signal in step.signals}
    kept = defaultdict(set)
    for counter, core in homes.items():
        kept[core].add(counter)
    return dict(kept)


def is_carrier(step: Instruction) -> bool:
    """Tell whether an instruction is there only to wait: it writes just past a one-byte buffer."""
    dst = step.writes
    return dst is not None and (dst.shape, dst.start, dst.dims) == ((1,), (Affine(1),), ())


def view_axes(step: Instruction) -> int:
    """Return the most axes or dims that any view of an instruction has.

    The dims of a READ do not count, since they are the shape that the host gives its tensor.
    """
    if isinstance(step, Read):
        return len(step.src.shape)
    views = [view for view in (step.writes, *step.reads) if isinstance(view, View)]
    return max((max(len(view.shape), len(view.dims)) for view in views), default=0)


def take_census(code: Code) -> Census:
    steps = [nested for queue in code.queues for nested in queue.nested()]
    return Census(
        counters=max(map(len, counters_by_core(code).values()), default=0),
        waits=max((len(step.waits) for step, _ in steps), default=0),
        view_axes=max((view_axes(step) for step, _ in steps), default=0),
        loop_depth=max((len(counts) for _, counts in steps), default=0),
    )


def check_limits(code: Code, limits: ControlLimits) -> None:
    """Raise a Fault that names the first key of `[control]` which the code exceeds."""
    if not limits.is_finite:
        return
    for core, counters in counters_by_core(code).items():
        if 0 < limits.counters < len(counters):
            raise Fault(
                f"core {core} has {len(counters)} counters, and control.counters is "
                f"{limits.counters}"
            )
    for queue in code.queues:
        for position, (step, counts) in enumerate(queue.nested()):
            needs = (
                ("waits", len(step.waits), "it has {} waits"),
                ("view_axes", view_axes(step), "a view has {} axes or dims"),
                ("loop_depth", len(counts), "it lies in {} loops"),
            )
            for key, needed, problem in needs:
                if 0 < (limit := getattr(limits, key)) < needed:
                    raise Fault(
                        f"{queue}, instruction {position} ({mnemonic(type(step))}): "
                        f"{problem.format(needed)}, and control.{key} is {limit}"
                    )
