"""Waits and signals, derived from what each instruction reads and writes.

Each access to an allocation has a counter that says below which row it is done. A reader waits for
the writers to pass its rows, and a writer for the readers to leave the rows that it overwrites.
"""

from collections.abc import Sequence

from bitline.compiler.codegen.memory import successions
from bitline.compiler.codegen.pending import Allocation, MemoryAccess, PendingInstruction, QueueId
from bitline.compiler.graph.nest import Box, intersect
from bitline.hardware.isa.operands import Affine, Counter, Signal, Wait


class _Counters:
    """These are a program's counters. An access gets one when something first waits on it."""

    def __init__(self, declared: Sequence[Counter]) -> None:
        self.numbers: dict[MemoryAccess, int] = {}
        self.declared = list(declared)
        self._waited: set[tuple[PendingInstruction, int, Affine]] = set()

    def of(self, access: MemoryAccess) -> tuple[int, Counter]:
        """Return the number of an access's counter and the counter, with its signals if new."""
        if access not in self.numbers:
            number = self.numbers[access] = len(self.declared)
            rows, progress, pending = access.allocation.rows, access.progress, access.pending
            start = min(max(progress.box[access.allocation.axis][0], 0), rows)
            self.declared.append(Counter(rows, start))
            if progress.passed and progress.passed.steps:
                pending.signals.append(Signal(number, progress.passed, progress.last))
            # At its end it is also done with the next inference's rows before its first.
            pending.signals.append(
                Signal(number, Affine(rows + start), tuple(range(len(pending.counts))))
            )
        return self.numbers[access], self.declared[self.numbers[access]]

    def wait(self, pending: PendingInstruction, access: MemoryAccess, value: Affine) -> None:
        """Make an instruction wait until an access has reached `value`, unless they share
        a queue.
        """
        number = self.of(access)[0]
        if (
            access.pending.queue_id != pending.queue_id
            and (key := (pending, number, value)) not in self._waited
        ):
            self._waited.add(key)
            pending.waits.append(Wait(number, value))


def _in_any_row(box: Box, allocation: Allocation) -> Box:
    return (*box[: allocation.axis], (0, 1), *box[allocation.axis + 1 :])


def _less(value: Affine, rows: int) -> Affine:
    return Affine(
        value.constant - rows, value.steps, None if value.cap is None else value.cap - rows
    )


def _order_within(allocation: Allocation, counters: _Counters) -> None:
    """Make readers wait for the rows they need, and writers for the rows they overwrite."""
    kept = allocation.ring or allocation.rows
    for writer in (access for access in allocation.accesses if access.writes):
        written, high = writer.progress.box, writer.progress.high
        for reader in allocation.accesses:
            if reader.writes or reader.pending.queue_id == writer.pending.queue_id:
                continue
            read = reader.progress.box
            if flows := intersect(written, read):
                needed = Affine(allocation.rows) if allocation.barrier else reader.progress.high
                counters.wait(reader.pending, writer, needed)
            if flows or (
                allocation.ring
                and intersect(*(_in_any_row(b, allocation) for b in (written, read)))
            ):
                counters.wait(writer.pending, reader, _less(high, kept))


def _order_in_place(
    allocation: Allocation, earlier: Allocation, counters: _Counters
) -> list[MemoryAccess]:
    """Make a stage that works in place wait for its reads, row by row. Return other accesses."""
    (writer,) = (access for access in allocation.accesses if access.writes)
    same_stage = [
        access for access in earlier.accesses if access.pending.owner is writer.pending.owner
    ]
    for access in (
        access for access in same_stage if access.pending.queue_id != writer.pending.queue_id
    ):
        counters.wait(
            writer.pending, access, _less(writer.progress.high, allocation.ring - allocation.rows)
        )
    return [access for access in earlier.accesses if access not in same_stage]


def _last_in_each_queue(
    accesses: Sequence[MemoryAccess], position: dict[PendingInstruction, int]
) -> list[MemoryAccess]:
    last: dict[QueueId, MemoryAccess] = {}
    for access in sorted(accesses, key=lambda access: position[access.pending]):
        last[access.pending.queue_id] = access
    return list(last.values())


def synchronise(
    allocations: Sequence[Allocation],
    instructions: Sequence[PendingInstruction],
    declared: Sequence[Counter],
) -> tuple[Counter, ...]:
    """Give the instructions their waits and signals. The allocations must have addresses."""
    counters = _Counters(declared)
    for allocation in allocations:
        _order_within(allocation, counters)
    position = {pending: number for number, pending in enumerate(instructions)}
    for allocation, earlier, inference_ago in successions(allocations):
        accesses = earlier.accesses
        if allocation.overwrites is earlier:
            accesses = _order_in_place(allocation, earlier, counters)
        for old in _last_in_each_queue(accesses, position):
            for new in allocation.accesses:
                if new.writes and new.pending.queue_id != old.pending.queue_id:
                    counter = counters.of(old)[1]
                    end = counter.start + (0 if inference_ago else counter.period)
                    counters.wait(new.pending, old, Affine(end))
    return tuple(counters.declared)
