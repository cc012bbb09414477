"""Waits and signals, derived from what each task reads and writes.

Each use of a store has a counter that says below which row it is done. A reader waits for the
writers to pass its rows, and a writer for the readers to leave the rows that it overwrites.
"""

from collections.abc import Sequence

from bitline.compiler.codegen.memory import successions
from bitline.compiler.codegen.tasks import Lane, Store, Task, Use
from bitline.compiler.graph.nest import Box, intersect
from bitline.hardware.isa.operands import Affine, Counter, Signal, Wait


class _Counters:
    """Made when first waited on."""

    def __init__(self, declared: Sequence[Counter]) -> None:
        self.numbers: dict[Use, int] = {}
        self.declared = list(declared)
        self._waited: set[tuple[Task, int, Affine]] = set()

    def of(self, use: Use) -> tuple[int, Counter]:
        if use not in self.numbers:
            number = self.numbers[use] = len(self.declared)
            rows, progress, task = use.store.rows, use.progress, use.task
            start = min(max(progress.box[use.store.axis][0], 0), rows)
            self.declared.append(Counter(rows, start))
            if progress.passed and progress.passed.steps:
                task.signals.append(Signal(number, progress.passed, progress.last))
            # At its end it is also done with the next inference's rows before its first.
            task.signals.append(
                Signal(number, Affine(rows + start), tuple(range(len(task.counts))))
            )
        return self.numbers[use], self.declared[self.numbers[use]]

    def wait(self, task: Task, use: Use, value: Affine) -> None:
        number = self.of(use)[0]
        if use.task.lane != task.lane and (key := (task, number, value)) not in self._waited:
            self._waited.add(key)
            task.waits.append(Wait(number, value))


def _in_any_row(box: Box, store: Store) -> Box:
    return (*box[: store.axis], (0, 1), *box[store.axis + 1 :])


def _less(value: Affine, rows: int) -> Affine:
    return Affine(
        value.constant - rows, value.steps, None if value.cap is None else value.cap - rows
    )


def _order_within(store: Store, counters: _Counters) -> None:
    kept = store.ring or store.rows
    for writer in (use for use in store.uses if use.writes):
        written, high = writer.progress.box, writer.progress.high
        for reader in store.uses:
            if reader.writes or reader.task.lane == writer.task.lane:
                continue
            read = reader.progress.box
            if flows := intersect(written, read):
                needed = Affine(store.rows) if store.barrier else reader.progress.high
                counters.wait(reader.task, writer, needed)
            if flows or (
                store.ring and intersect(*(_in_any_row(b, store) for b in (written, read)))
            ):
                counters.wait(writer.task, reader, _less(high, kept))


def _order_in_place(store: Store, earlier: Store, counters: _Counters) -> list[Use]:
    """A stage that works in place waits for its own reads row by row. Returns the other uses."""
    (writer,) = (use for use in store.uses if use.writes)
    own = [use for use in earlier.uses if use.task.owner is writer.task.owner]
    for use in (use for use in own if use.task.lane != writer.task.lane):
        counters.wait(writer.task, use, _less(writer.progress.high, store.ring - store.rows))
    return [use for use in earlier.uses if use not in own]


def _last_in_each_queue(uses: Sequence[Use], position: dict[Task, int]) -> list[Use]:
    last: dict[Lane, Use] = {}
    for use in sorted(uses, key=lambda use: position[use.task]):
        last[use.task.lane] = use
    return list(last.values())


def synchronise(
    stores: Sequence[Store], tasks: Sequence[Task], declared: Sequence[Counter]
) -> tuple[Counter, ...]:
    """Gives the tasks their waits and signals. The stores must have their addresses."""
    counters = _Counters(declared)
    for store in stores:
        _order_within(store, counters)
    position = {task: number for number, task in enumerate(tasks)}
    for store, earlier, inference_ago in successions(stores):
        uses = earlier.uses
        if store.overwrites is earlier:
            uses = _order_in_place(store, earlier, counters)
        for old in _last_in_each_queue(uses, position):
            for new in store.uses:
                if new.writes and new.task.lane != old.task.lane:
                    counter = counters.of(old)[1]
                    end = counter.start + (0 if inference_ago else counter.period)
                    counters.wait(new.task, old, Affine(end))
    return tuple(counters.declared)
