"""A kernel's operations, queue by queue, with the waits that their reads and writes call for.

Each queue has a counter of the operations that it has done. An operation waits for the last write
of each buffer slot that it touches, and for the reads of the slot that it writes. A buffer that
takes over the bytes of a freed one also waits for all that used those.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from bitline._base.types import Shape
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.chip.schema import Chip, Scope
from bitline.kernel._build import placement
from bitline.kernel._build.placement import Counts, LiveRange, QueueId
from bitline.kernel._build.tensor import KernelBuffer, Tensor

MAX_OPERATIONS = 500_000
Memory = tuple[Scope, int]
Term = Tensor | int | float
HOST: QueueId = 0, "host"


class OperandLayout(NamedTuple):
    buffer: KernelBuffer
    shape: Shape
    strides: Shape


class Form(NamedTuple):
    """A form is an operation without its changing numbers: what the rounds of a loop share."""

    kind: str  # copy, vector, reduce or matmul
    fn: str  # of a matmul, its number of dims for groups
    operands: tuple[
        OperandLayout | str, ...
    ]  # the result first; numbers as text, since 0 == 0.0 == -0.0
    accumulate: bool
    waits: tuple[QueueId, ...]


# The numbers are each tensor's generation and offset, the value to signal, and those to wait for.
Operation = tuple[Form, tuple[int, ...]]


@dataclass
class _Slot:
    writer: tuple[QueueId, int] | None = None
    readers: dict[QueueId, int] = field(default_factory=dict)


class _Filled(NamedTuple):
    """This is what a buffer's generation holds: a span of elements, and its view if just one."""

    low: int
    high: int
    view: tuple[int, Shape, Shape] | None


def _identity(buffer: KernelBuffer) -> tuple[object, ...]:
    """Return what a freed buffer must have in common with an allocation to serve for it."""
    return buffer.name, buffer.core, buffer.scope, buffer.dtype, buffer.slots


class KernelTrace:
    """This records a kernel's buffers and operations while its function runs."""

    def __init__(self, chip: Chip, most_operations: int) -> None:
        self.chip, self._most_operations = chip, most_operations
        self.buffers: list[KernelBuffer] = []
        # These are the live buffers that `alloc` can give again, by name, and core unless global.
        self.named: dict[tuple[str, int | None], KernelBuffer] = {}
        self.queues: dict[QueueId, list[Operation]] = defaultdict(list)
        self.barriers: dict[int, list[dict[QueueId, int]]] = defaultdict(list)
        self.used_bytes: dict[Memory, int] = defaultdict(int)
        self.bypasses_arrays = False  # it has a matmul, and the chip's arrays cannot be rewritten
        self.operations = 0
        self._freed: dict[tuple[object, ...], KernelBuffer] = {}
        self._ranges: dict[Memory, list[LiveRange]] = defaultdict(list)
        self._live: dict[KernelBuffer, LiveRange] = {}
        self._forms: dict[Form, Form] = {}
        self._slots: dict[tuple[KernelBuffer, int, int], _Slot] = defaultdict(_Slot)
        self._filled: dict[KernelBuffer, _Filled] = {}

    def memory(self, scope: Scope, core: int) -> Memory:
        """Return a scope's memory. The first core's `shared` stands in for a read-only `global`."""
        if scope != "global":
            return scope, core
        return "shared" if self.chip.memory.global_.read_only else "global", 0

    def free_bytes(self, scope: Scope, core: int) -> int:
        memory = self.memory(scope, core)
        return self.chip.memory[memory[0]].size - self.used_bytes[memory]

    def allocate(self, wanted: KernelBuffer) -> KernelBuffer:
        """Add a buffer. A known name gives that buffer again, in its next slot and with room."""
        key = wanted.name, None if wanted.scope == "global" else wanted.core
        memory = self.memory(wanted.scope, wanted.core)
        if buffer := self.named.get(key):
            if any(getattr(buffer, x) != getattr(wanted, x) for x in ("scope", "dtype", "slots")):
                raise BitlineError(
                    f"the buffer '{wanted.name}' is allocated again with another scope, type or "
                    "buffering: give it another name"
                )
            self.used_bytes[memory] -= buffer.size_bytes
        else:
            buffer = self.named[key] = self._freed.get(_identity(wanted), wanted)
            buffer.is_freed = False
            self._live[buffer] = LiveRange(buffer)
            self._ranges[memory].append(self._live[buffer])
        if buffer is wanted:
            self.buffers.append(buffer)
        else:
            buffer.elements = max(buffer.elements, wanted.elements)
            if buffer.scope != "global":
                buffer.allocation += 1
                self._renew(buffer)
        self.used_bytes[memory] += buffer.size_bytes
        if self.used_bytes[memory] > self.chip.memory[memory[0]].size:
            raise self._overflow(buffer, memory)
        return buffer

    def free(self, buffer: KernelBuffer) -> None:
        """End the live range of a buffer in `shared` or `register`."""
        memory = self.memory(buffer.scope, buffer.core)
        self._live.pop(buffer).end = len(self._ranges[memory])
        self._freed[_identity(buffer)] = self.named.pop((buffer.name, buffer.core))
        self.used_bytes[memory] -= buffer.size_bytes
        buffer.is_freed = True

    def _overflow(self, buffer: KernelBuffer, memory: Memory) -> DoesNotFit:
        scope = memory[0]
        size = buffer.size_bytes
        slots = f" in {buffer.slots} slots" if buffer.slots > 1 else ""
        others = self.used_bytes[memory] - size
        beside = f", other buffers take {others} bytes" if others else ""
        return DoesNotFit(
            f"the buffer '{buffer.name}' overflows {scope}: it needs {size} bytes{slots}{beside}"
            f", and the capacity is {self.chip.memory[scope].size} bytes (memory.{scope}.size)"
        )

    def _renew(self, buffer: KernelBuffer) -> None:
        if self._filled.pop(buffer, None):
            buffer.generation += 1

    def _note_write(self, dst: Tensor, is_read: bool) -> None:
        """Record a write, and move to the next slot if it leaves nothing of the old contents."""
        buffer = dst._buffer
        low, high = dst._span()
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

    def _note_uses(self, queue_id: QueueId, tensors: Sequence[Tensor], accumulate: bool) -> None:
        """Record the queue's next operation in its buffers' live ranges. It writes the first."""
        for x in tensors if accumulate else tensors[1:]:
            # The virtual chip would take what a freed buffer left there for written memory.
            if self._freed and x.scope != "global" and not self._live[x._buffer].is_written:
                raise BitlineError(f"{x} is read, and is unwritten since it was allocated")
        self._live[tensors[0]._buffer].is_written = True
        place = len(self.queues[queue_id])
        for x in tensors:
            live = self._live[x._buffer]
            live.first_use.setdefault(queue_id, place)
            live.last_use[queue_id] = place + 1

    def expect(self, operations: int) -> None:
        """Refuse a kernel that has, or will have, more operations than the limit."""
        if operations > self._most_operations:
            raise BitlineError(
                f"the kernel runs more than {self._most_operations:,} operations, which is the "
                "limit: use larger tiles"
            )

    def count(self) -> None:
        """Count one more operation against the limit."""
        self.operations += 1
        self.expect(self.operations)

    def add(
        self, queue_id: QueueId, kind: str, fn: str, terms: Sequence[Term], accumulate: bool
    ) -> None:
        """Record an operation and its waits. The first term is written, and the others are read."""
        self.count()
        dst, *sources = tensors = [x for x in terms if isinstance(x, Tensor)]
        self._note_uses(queue_id, tensors, accumulate)
        if dst._buffer.slots > 1:
            self._note_write(dst, accumulate or any(x._buffer is dst._buffer for x in sources))
        queue = self.queues[queue_id]
        done = len(queue) + 1
        numbers: list[int] = []
        slots = []
        for tensor in tensors:
            buffer = tensor._buffer
            numbers += buffer.generation, tensor._offset
            slots.append(self._slots[buffer, buffer.generation % buffer.slots, queue_id[0]])
        needs = dict(slots[0].readers)
        for slot in slots:
            if slot.writer and slot.writer[1] > needs.get(slot.writer[0], 0):
                needs[slot.writer[0]] = slot.writer[1]
            slot.readers[queue_id] = done
        slots[0].writer, slots[0].readers = (queue_id, done), {}
        needs.pop(queue_id, None)
        waits = tuple(sorted(needs))
        operands = tuple(
            OperandLayout(x._buffer, x.shape, x._strides) if isinstance(x, Tensor) else repr(x)
            for x in terms
        )
        form = Form(kind, fn, operands, accumulate, waits)
        numbers += done, *(needs[other] for other in waits)
        queue.append((self._forms.setdefault(form, form), tuple(numbers)))

    def barrier(self, core: int) -> None:
        transfers: tuple[QueueId, ...] = (core, "load"), (core, "store")
        self.barriers[core].append({queue_id: len(self.queues[queue_id]) for queue_id in transfers})

    def place(self) -> None:
        """Give each buffer its address, and add the waits between those that share bytes."""
        wanted: dict[tuple[QueueId, int], Counts] = defaultdict(dict)
        for (scope, core), ranges in self._ranges.items():
            self.used_bytes[scope, core] = size = placement.place(ranges)
            if size > (capacity := self.chip.memory[scope].size):
                last = max((x.buffer for x in ranges), key=lambda x: x.address + x.size_bytes)
                raise DoesNotFit(
                    f"the buffer '{last.name}' overflows {scope}: each buffer keeps one address "
                    f"and its largest size, so that they need {size} bytes, and the capacity is "
                    f"{capacity} bytes (memory.{scope}.size). Give each use a name of its own"
                )
            for live, needs in placement.handovers(ranges):
                for first_use in live.first_use.items():
                    placement.raise_to(wanted[first_use], needs)
        waited: dict[QueueId, Counts] = defaultdict(dict)
        for (queue_id, place), needs in sorted(wanted.items()):
            known = waited[queue_id]
            needs = {x: n for x, n in needs.items() if x != queue_id and n > known.get(x, 0)}
            self._merge_waits(queue_id, place, needs)
            known.update(needs)

    def _merge_waits(self, queue_id: QueueId, place: int, needs: Counts) -> None:
        """Add waits to an operation, in such a way that it can still be a round of a loop."""
        form, numbers = self.queues[queue_id][place]
        first_wait = len(numbers) - len(form.waits)
        merged = dict(zip(form.waits, numbers[first_wait:]))
        placement.raise_to(merged, needs)
        form = form._replace(waits=tuple(sorted(merged)))
        numbers = *numbers[:first_wait], *(merged[other] for other in form.waits)
        self.queues[queue_id][place] = self._forms.setdefault(form, form), numbers

    def _also_wait(self, queue_id: QueueId, place: int, needs: dict[QueueId, int]) -> None:
        if place < len(self.queues[queue_id]):
            form, numbers = self.queues[queue_id][place]
            form = form._replace(waits=(*form.waits, *needs))
            self.queues[queue_id][place] = form, (*numbers, *needs.values())

    def close(self, cores: int, inputs: int) -> None:
        """Add the waits between cores, and those for the host to have written the inputs."""
        if len(counts := {len(self.barriers[core]) for core in range(cores)}) > 1:
            raise BitlineError(
                f"every core must reach each barrier, and they reach {min(counts)} to {max(counts)}"
            )
        for marks in zip(*self.barriers.values()):
            reached = {queue_id: count for mark in marks for queue_id, count in mark.items()}
            for queue_id, place in reached.items():
                self._also_wait(
                    queue_id, place, {x: n for x, n in reached.items() if n and x != queue_id}
                )
        self.queues = {queue_id: queue for queue_id, queue in sorted(self.queues.items()) if queue}
        for queue_id in self.queues:
            self._also_wait(queue_id, 0, {HOST: inputs})
