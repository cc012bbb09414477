"""A program around code that has none, so that its races can be found all the same."""

from collections.abc import Collection
from dataclasses import replace
from functools import cache

from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa.binary import Binary, Segment, State
from bitline.hardware.isa.instructions import Call, Code, End, Instruction, Loop, Matmul, Read, Setw
from bitline.hardware.isa.operands import Affine, Dim, View
from bitline.hardware.isa.validate import end_address, views

_LARGEST_MEMORY_BYTES = 1 << 44
_MOST_SEGMENTS = 1 << 16
# The check keeps four bytes for each byte of memory in use, and must not exhaust a computer.
_MOST_CHECKED_BYTES = 1 << 28
_NOTHING = View("shared", 0, "int8", 0, (1,), (1,), (Affine(0),), (Dim(Affine(0)),))


@cache
def _roomy_chip() -> Chip:
    """Return a chip that has as much of everything as a chip file may ask for."""
    sizes = {f"memory.{scope}.size": _LARGEST_MEMORY_BYTES for scope in SCOPES}
    return load_chip("npu-edge", sizes | {"mesh": [256, 256], "contexts": 256})


def _steps(code: Code) -> list[Instruction]:
    return [step for queue in code.queues for step in queue.body]


def _state(view: View) -> State:
    return State(view.scope, view.core, view.base, end_address(view) - view.base)


def for_rules(code: Code) -> Binary:
    """Return a program in which the code breaks only the rules that hold on every chip."""
    segments = [step.segment for step in _steps(code) if isinstance(step, Call)]
    count = min(max(segments, default=0) + 1, _MOST_SEGMENTS)
    return Binary(_roomy_chip(), code, (), (), host_models=(b"",) * count, timing_only=True)


def is_small(code: Code) -> bool:
    """Tell whether the memory that the code uses is little enough to check as one types."""
    ends: dict[tuple[str, int], int] = {}
    for view in (view for step in _steps(code) for view in views(step)):
        ends[view.scope, view.core] = max(ends.get((view.scope, view.core), 0), end_address(view))
    return sum(ends.values()) <= _MOST_CHECKED_BYTES


def _without_arrays(step: Instruction) -> Instruction:
    """Keep an instruction's waits and memory, and drop its arrays, which only a chip can place."""
    if isinstance(step, Setw):
        shared = {"waits": step.waits, "signals": step.signals, "when": step.when}
        return Read(step.src, 0, **shared)  # type: ignore[arg-type]
    return replace(step, rects=()) if isinstance(step, Matmul) else step


def for_hazards(code: Code) -> Binary:
    """Return a program in which whatever no instruction writes is there from the start."""
    queues = tuple(replace(x, body=tuple(map(_without_arrays, x.body))) for x in code.queues)
    written = {_state(step.writes) for step in _steps(code) if step.writes}
    read = {_state(view) for step in _steps(code) for view in views(step)} - written
    starts = [x.address for x in written if x.scope == "global"]
    ends = [x.address + x.size_bytes for x in read if x.scope == "global"]
    constants = Segment("global", 0, 0, bytes(min([*starts, max(ends, default=0)])))
    binary = replace(for_rules(code), code=replace(code, queues=queues))
    return replace(binary, constants=(constants,), state=tuple(read))


def all_written(binary: Binary) -> Binary:
    """Return a program whose buffers all start out written, so that only races remain."""
    used = {_state(view) for step in _steps(binary.code) for view in views(step)}
    return replace(binary, state=(*binary.state, *used))


def only_work_of(binary: Binary, kept: Collection[Instruction]) -> Binary:
    """Return a program in which all other instructions wait and signal, and touch no memory."""

    def idle(step: Instruction) -> Instruction:
        if isinstance(step, Loop | End) or any(step is other for other in kept):
            return step
        return Read(_NOTHING, 0, waits=step.waits, signals=step.signals)

    queues = tuple(replace(x, body=tuple(map(idle, x.body))) for x in binary.code.queues)
    return replace(binary, code=replace(binary.code, queues=queues))
