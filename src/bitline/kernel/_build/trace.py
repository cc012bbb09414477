"""A kernel's operations, queue by queue, with the waits that their reads and writes call for.

Each queue has a counter of the operations that it has done. An operation waits for the last write
of each buffer slot that it touches, and for the reads of the slot that it writes.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bitline._base.types import Shape
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip, Scope
from bitline.hardware.isa.instructions import Engine
from bitline.kernel._build.tensor import Buffer, Tensor

MAX_OPERATIONS = 500_000
Lane = tuple[int, Engine]  # a queue: its core and engine
Memory = tuple[Scope, int]
Term = Tensor | int | float
HOST: Lane = 0, "host"


class Layout(NamedTuple):
    buffer: Buffer
    shape: Shape
    strides: Shape


class Form(NamedTuple):
    """What the rounds of a loop have in common."""

    kind: str  # copy, vector, reduce or matmul
    fn: str  # of a matmul, its number of dims for groups
    operands: tuple[Layout | str, ...]  # the result first; numbers as text, since 0 == 0.0 == -0.0
    keep: bool
    waits: tuple[Lane, ...]


# The numbers are each tensor's generation and offset, the value to signal, and those to wait for.
Operation = tuple[Form, tuple[int, ...]]


@dataclass
class _Slot:
    writer: tuple[Lane, int] | None = None
    readers: dict[Lane, int] = field(default_factory=dict)


class _Filled(NamedTuple):
    """What a buffer's generation holds: a span of elements, and the view if there was just one."""

    low: int
    high: int
    view: tuple[int, Shape, Shape] | None


class Trace:
    def __init__(self, chip: Chip, most_operations: int) -> None:
        self.chip, self._most_operations = chip, most_operations
        self.buffers: dict[tuple[str, int | None], Buffer] = {}  # by name, and core unless global
        self.queues: dict[Lane, list[Operation]] = defaultdict(list)
        self.barriers: dict[int, list[dict[Lane, int]]] = defaultdict(list)
        self.used_bytes: dict[Memory, int] = defaultdict(int)
        self._count = 0
        self._forms: dict[Form, Form] = {}
        self._slots: dict[tuple[Buffer, int, int], _Slot] = defaultdict(_Slot)
        self._filled: dict[Buffer, _Filled] = {}

    def memory(self, scope: Scope, core: int) -> Memory:
        """Where `global` is read-only, the first core's `shared` stands in for it."""
        if scope != "global":
            return scope, core
        return "shared" if self.chip.memory.global_.read_only else "global", 0

    def free_bytes(self, scope: Scope, core: int) -> int:
        memory = self.memory(scope, core)
        return self.chip.memory[memory[0]].size - self.used_bytes[memory]

    def allocate(self, wanted: Buffer) -> Buffer:
        """A name that is known gives that buffer again, in its next slot and with enough room."""
        key = wanted.name, None if wanted.scope == "global" else wanted.core
        buffer = self.buffers.setdefault(key, wanted)
        before = 0 if buffer is wanted else buffer.size_bytes
        if buffer is not wanted:
            same = all(
                getattr(buffer, x) == getattr(wanted, x) for x in ("scope", "dtype", "slots")
            )
            if not same:
                raise BitlineError(
                    f"the buffer '{wanted.name}' is allocated again with another scope, type or "
                    "buffering: give it another name"
                )
            buffer.elements = max(buffer.elements, wanted.elements)
            if buffer.scope != "global":
                buffer.allocation += 1
                self._renew(buffer)
        memory = self.memory(buffer.scope, buffer.core)
        self.used_bytes[memory] += buffer.size_bytes - before
        if self.used_bytes[memory] > self.chip.memory[memory[0]].size:
            raise self._overflow(buffer, memory)
        return buffer

    def _overflow(self, buffer: Buffer, memory: Memory) -> DoesNotFit:
        scope, size = memory[0], buffer.size_bytes
        slots = f" in {buffer.slots} slots" * (buffer.slots > 1)
        others = self.used_bytes[memory] - size
        return DoesNotFit(
            f"the buffer '{buffer.name}' overflows {scope}: it needs {size} bytes{slots}"
            + f", other buffers take {others} bytes" * bool(others)
            + f", and the capacity is {self.chip.memory[scope].size} bytes (memory.{scope}.size)"
        )

    def _renew(self, buffer: Buffer) -> None:
        if self._filled.pop(buffer, None):
            buffer.generation += 1

    def _note_write(self, dst: Tensor, is_read: bool) -> None:
        """A write that leaves nothing of the old contents can take the next slot."""
        buffer, (low, high) = dst._buffer, dst._span()
        view = dst._offset, dst.shape, dst._strides
        old = self._filled.get(buffer)
        if old and not is_read:
            covers = low <= old.low and old.high <= high and dst._is_dense()
            if covers or view == old.view:
                self._renew(buffer)
                old = None
        self._filled[buffer] = (
            _Filled(min(low, old.low), max(high, old.high), view if view == old.view else None)
            if old
            else _Filled(low, high, view)
        )

    def expect(self, operations: int) -> None:
        if operations > self._most_operations:
            raise BitlineError(
                f"the kernel runs more than {self._most_operations:,} operations, which is the "
                "limit: use larger tiles"
            )

    def add(self, lane: Lane, kind: str, fn: str, terms: Sequence[Term], keep: bool) -> None:
        """The first term is written, and the others are read."""
        self._count += 1
        self.expect(self._count)
        dst, *sources = tensors = [x for x in terms if isinstance(x, Tensor)]
        if dst._buffer.slots > 1:
            self._note_write(dst, keep or any(x._buffer is dst._buffer for x in sources))
        queue = self.queues[lane]
        done = len(queue) + 1
        numbers: list[int] = []
        slots = []
        for tensor in tensors:
            buffer = tensor._buffer
            numbers += buffer.generation, tensor._offset
            slots.append(self._slots[buffer, buffer.generation % buffer.slots, lane[0]])
        needs = dict(slots[0].readers)
        for slot in slots:
            if slot.writer and slot.writer[1] > needs.get(slot.writer[0], 0):
                needs[slot.writer[0]] = slot.writer[1]
            slot.readers[lane] = done
        slots[0].writer, slots[0].readers = (lane, done), {}
        needs.pop(lane, None)
        waits = tuple(sorted(needs))
        operands = tuple(
            Layout(x._buffer, x.shape, x._strides) if isinstance(x, Tensor) else repr(x)
            for x in terms
        )
        form = Form(kind, fn, operands, keep, waits)
        numbers += done, *(needs[other] for other in waits)
        queue.append((self._forms.setdefault(form, form), tuple(numbers)))

    def barrier(self, core: int) -> None:
        lanes: tuple[Lane, ...] = (core, "load"), (core, "store")
        self.barriers[core].append({lane: len(self.queues[lane]) for lane in lanes})

    def _also_wait(self, lane: Lane, place: int, needs: dict[Lane, int]) -> None:
        if place < len(self.queues[lane]):
            form, numbers = self.queues[lane][place]
            form = form._replace(waits=(*form.waits, *needs))
            self.queues[lane][place] = form, (*numbers, *needs.values())

    def close(self, cores: int, inputs: int) -> None:
        """Adds the waits between cores, and those for the host to have written the inputs."""
        if len(counts := {len(self.barriers[core]) for core in range(cores)}) > 1:
            raise BitlineError(
                f"every core must reach each barrier, and they reach {min(counts)} to {max(counts)}"
            )
        for marks in zip(*self.barriers.values()):
            reached = {lane: count for own in marks for lane, count in own.items()}
            for lane, place in reached.items():
                self._also_wait(lane, place, {x: n for x, n in reached.items() if n and x != lane})
        self.queues = {lane: queue for lane, queue in sorted(self.queues.items()) if queue}
        for lane in self.queues:
            self._also_wait(lane, 0, {HOST: inputs})
