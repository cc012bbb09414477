"""What the chip's memory holds at the place where it is stopped, and who writes where."""

from dataclasses import dataclass, fields

import numpy as np

from bitline._base.types import Array
from bitline.debugger.stepper import Stepper
from bitline.explore.buffers import NamedBuffer, coordinates_of, offsets
from bitline.hardware.isa.instructions import Instruction, Operand
from bitline.hardware.isa.operands import ITEM_BYTES, View
from bitline.hardware.isa.validate import end_address, holds_state


@dataclass(frozen=True)
class Bytes:
    """Some bytes of one memory: those from `first` on for which `chosen` is true."""

    scope: str
    core: int
    first: int
    chosen: Array


def _gathered(stepper: Stepper, view: View, places: Array) -> Array:
    """Read the elements at those byte offsets from a view's base."""
    memory = stepper.batch.memory(view)[: view.unpacked_bytes].view(view.dtype)
    return np.asarray(memory[np.maximum(places, 0) // ITEM_BYTES[view.dtype]])


def _places(stepper: Stepper, view: View, position: int) -> tuple[Array, Array]:
    """Return the coordinates and the offsets of an operand of the instruction at that position."""
    coordinates = coordinates_of(view, stepper.at(position)[1], stepper.parameters)
    return coordinates, offsets(stepper.turned(view), coordinates)


def operands_of(step: Instruction) -> dict[str, Operand]:
    """Return what an instruction writes and reads, by field. Those of `args` are numbered."""
    given = {field.name: getattr(step, field.name) for field in fields(step)}
    used = [x for x in (step.writes, *step.reads) if x is not None]
    operands = {name: x for name, x in given.items() if any(x is y for y in used)}
    return operands | {f"args{n}": x for n, x in enumerate(given.get("args", ()))}


def counter_values(stepper: Stepper) -> list[int]:
    """Return what each counter has reached, in the numbers that this inference's waits use."""
    program = stepper.chip.program
    values = [counter.start for counter in program.binary.code.counters]
    by_step = np.argsort(stepper.steps[: stepper.position], kind="stable")
    numbers, firsts = np.unique(stepper.steps[by_step], return_index=True)
    for number, events in zip(numbers.tolist(), np.split(stepper.order[by_step], firsts[1:])):
        step = program.steps[number]
        for signal in step.instruction.signals:
            rounds = stepper.chip.events.rounds[events]
            for loop in signal.last:
                rounds = rounds[rounds[:, loop] == step.counts[loop] - 1]
            if len(rounds):
                moved = rounds[:, : len(signal.value.steps)] @ np.array(signal.value.steps, int)
                highest = signal.value.at(rounds[moved.argmax()].tolist())
                values[signal.counter] = max(values[signal.counter], highest)
    return values


def operand_values(stepper: Stepper, view: View, position: int) -> Array:
    places = _places(stepper, view, position)[1]
    values = _gathered(stepper, view, places)
    return np.where(places < 0, np.array(view.fill or 0, view.dtype), values)


def bytes_of(buffer: NamedBuffer, index: tuple[int | slice, ...] = ()) -> Bytes:
    """Return the bytes that a buffer takes, or those of the elements at `index`."""
    view = buffer.view
    chosen = np.zeros(buffer.size_bytes, bool)
    places = np.ravel(offsets(view, np.indices(view.shape))[index])
    chosen[places[:, None] * view.bits // 8 + np.arange(ITEM_BYTES[view.dtype])] = True
    return Bytes(view.scope, view.core, view.base, chosen)


def writers(stepper: Stepper, watched: Bytes) -> Array:
    """Return the positions of the instructions whose destinations overlap those bytes."""
    overlaps = [
        (dst := step.instruction.writes) is not None
        and (dst.scope, dst.core) == (watched.scope, watched.core)
        and dst.base < watched.first + len(watched.chosen)
        and watched.first < end_address(dst)
        for step in stepper.chip.program.steps
    ]
    return np.flatnonzero(np.array(overlaps, bool)[stepper.steps])


def written(stepper: Stepper, position: int, watched: Bytes) -> tuple[Array, Array]:
    """Return which of those bytes an instruction writes, and the coordinates of their elements."""
    dst = stepper.at(position)[0].instruction.writes
    assert dst is not None
    coordinates, places = _places(stepper, dst, position)
    byte_offsets = (dst.base - watched.first + places[places >= 0])[:, None] + np.arange(
        ITEM_BYTES[dst.dtype]
    )
    hit = (byte_offsets >= 0) & (byte_offsets < len(watched.chosen))
    hit[hit] = watched.chosen[byte_offsets[hit]]
    return byte_offsets[hit], coordinates[:, places >= 0][:, np.nonzero(hit)[0]]


def buffer_values(stepper: Stepper, buffer: NamedBuffer) -> np.ma.MaskedArray:
    """Return a buffer's values, masked where not yet written, or overwritten by something else."""
    view = buffer.view
    open_bytes = bytes_of(buffer)
    held = np.full(view.shape, not buffer.writers or holds_state(stepper.chip.program.binary, view))
    candidates = writers(stepper, open_bytes)
    candidates = candidates[candidates < stepper.position]
    fills_buffer = np.isin(stepper.steps[candidates], buffer.writers)
    first = int(np.argmax(fills_buffer)) if fills_buffer.any() else len(candidates)
    for position, fills in zip(candidates[first:][::-1].tolist(), fills_buffer[first:][::-1]):
        places, coordinates = written(stepper, position, open_bytes)
        if fills and len(places):
            held[tuple(coordinates)] = True
        open_bytes.chosen[places] = False
        if not open_bytes.chosen.any():
            break
    values = _gathered(stepper, view, offsets(stepper.turned(view), np.indices(view.shape)))
    return np.ma.MaskedArray(values, ~held)[*map(slice, buffer.shape)]


def step_held(stepper: Stepper, buffer: NamedBuffer) -> int:
    """Return the round of its outermost loop in which a buffer was last written, or else -1."""
    positions = np.flatnonzero(np.isin(stepper.steps[: stepper.position], buffer.writers))
    return next(iter(stepper.at(int(positions[-1]))[1]), -1) if len(positions) else -1
