"""A program's words, in the groups that matter to its timing."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Counter, Signal, Wait
from bitline.hardware.words.encode import Word
from bitline.hardware.words.fields import Operation
from bitline.hardware.words.pipeline import WRAP_CYCLES
from bitline.hardware.words.program import Encoded, EncodedQueue
from bitline.sim.decode.tables import AffineTable

# The kinds of phrase. The last word of each acts, WORDS cycles after that of the phrase before.
LAUNCH, WAIT, BODY, START, SIGNAL, LOOP, END, FINISH = range(8)
# The columns. A loop has its depth for TARGET, and for VALUE its count or the phrase that it goes
# back to. A wait or a signal has its counter and its affine, and LAST has a bit for each loop.
KIND, WORDS, TARGET, VALUE, PERIOD, LAST = range(6)
_LAUNCH_WORDS, _END_WORDS = 2, 2
Row = tuple[int, int, int, int, int, int]


class Phrases(NamedTuple):
    table: Array
    affines: Array
    counters: Array  # at the start
    # For each queue:
    first: Array
    sequencer: Array


def _cycles(words: Sequence[Word]) -> int:
    return sum(WRAP_CYCLES if word.operation == Operation.WRAP else 1 for word in words)


def _of_step(encoded: Encoded, counters: Sequence[Counter], affines: AffineTable) -> Iterator[Row]:
    def sync(kind: int, x: Wait | Signal, words: Sequence[Word]) -> Row:
        last = sum(1 << loop for loop in set(getattr(x, "last", ())))
        return kind, len(words), x.counter, affines.add(x.value), counters[x.counter].period, last

    step = encoded.instruction
    waits = encoded.waits[len(encoded.waits) - len(step.waits) :]  # without the host's turn
    yield from (sync(WAIT, *pair) for pair in zip(step.waits, waits))
    for _, body in encoded.starts:
        yield BODY, 1, 0, 0, 0, 0
        yield START, _cycles(body), 0, 0, 0, 0
    yield from (sync(SIGNAL, *pair) for pair in zip(step.signals, encoded.signals))


def phrases_of(queues: Sequence[EncodedQueue], counters: Sequence[Counter], depth: int) -> Phrases:
    affines, firsts = AffineTable(depth), []
    rows: list[Row] = []
    for queue in queues:
        firsts.append(len(rows))
        rows.append((LAUNCH, _LAUNCH_WORDS, 0, 0, 0, 0))
        steps, opened = iter(queue.steps), list[int]()
        for step in queue.queue.body:
            if isinstance(step, isa.Loop):
                rows.append((LOOP, 1, len(opened), step.count, 0, 0))
                opened.append(len(rows))
            elif isinstance(step, isa.End):
                start = opened.pop()
                rows.append((END, _END_WORDS, len(opened), start, 0, 0))
            else:
                rows += _of_step(next(steps), counters, affines)
        rows.append((FINISH, 1, 0, firsts[-1], 0, 0))
    return Phrases(
        np.array(rows, np.int64).reshape(-1, LAST + 1),
        affines.array(),
        np.array([counter.start for counter in counters], np.int64),
        np.array(firsts, np.int64),
        np.array([queue.sequencer for queue in queues], np.int64),
    )
