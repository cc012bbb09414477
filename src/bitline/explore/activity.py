"""What the chip is doing when, from the timing pass's trace of one inference."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.validate import end_address, views
from bitline.sim.chip import VirtualChip

Range = tuple[int, int]
Lifetime = list[int]  # the cycles of a buffer's first write and of its last use


class Spans(NamedTuple):
    """Spans are the periods in which a row of a timeline works on one layer.

    They are sorted by row, and then by time.
    """

    row: Array
    event: Array  # each span's first event
    start: Array
    stop: Array
    events: Array  # how many events each span joins


def layer_tags(chip: VirtualChip) -> Array:
    """Return the layer tag of each event."""
    return np.array([s.instruction.layer for s in chip.program.steps], np.int64)[chip.events.step]


def spans(chip: VirtualChip, rows: Array, most: int, mixed: bool = False) -> Spans:
    """Turn events into spans. Beyond `most` spans, the shortest gaps within a layer are closed.

    `rows` gives each event's row. In `mixed` rows layers may take turns, and a span of one may
    then overlap another's.
    """
    tags = layer_tags(chip)
    trace = chip.trace
    order = np.lexsort((trace.start, tags, rows) if mixed else (trace.start, rows))
    row, tag, start, stop = (x[order] for x in (rows, tags, trace.start, trace.stop))
    begins = np.ones(len(order), bool)
    if len(order) > most:
        joinable = np.flatnonzero((np.diff(row) == 0) & (np.diff(tag) == 0))
        shortest = np.argsort(start[joinable + 1] - stop[joinable], kind="stable")
        begins[joinable[shortest[: len(order) - most]] + 1] = False
    firsts = np.flatnonzero(begins)
    stops = np.maximum.reduceat(stop, firsts) if len(firsts) else stop
    return Spans(row[firsts], order[firsts], start[firsts], stops, np.diff([*firsts, len(order)]))


def busy_cycles(start: Array, stop: Array) -> int:
    """Return the number of cycles in which at least one of these events is at work."""
    order = np.argsort(start)
    reached = np.maximum.accumulate(np.append(0, stop[order]))
    return int(np.maximum(reached[1:] - np.maximum(reached[:-1], start[order]), 0).sum())


def _lives(chip: VirtualChip) -> dict[tuple[str, int], list[tuple[Range, Lifetime]]]:
    """Return the address range and the lifetime of each buffer, by its scope and core."""
    program, trace, step = chip.program, chip.trace, chip.events.step
    first = np.full(len(program.steps), 1 << 62)
    last = np.zeros(len(program.steps), np.int64)
    np.minimum.at(first, step, trace.start)
    np.maximum.at(last, step, trace.done)
    lives = defaultdict[tuple[str, int], list[tuple[Range, Lifetime]]](list)
    end = int(last.max(initial=1))
    binary = program.binary
    kept = [(s, len(s.data)) for s in binary.constants] + [(s, s.size_bytes) for s in binary.state]
    for segment, size in kept:
        lives[segment.scope, segment.core].append(
            ((segment.address, segment.address + size), [0, end])
        )
    latest: dict[tuple[str, int, int, int], tuple[int, Lifetime]] = {}
    for number in np.argsort(first, kind="stable").tolist():
        instruction = program.steps[number].instruction
        life = [int(first[number]), int(last[number])]
        for view in views(instruction):
            key = view.scope, view.core, view.base, end_address(view)
            writer, known = latest.get(key, (-1, []))
            writes = view is instruction.writes
            if not known or (writes and writer != instruction.layer and life[0] >= known[1]):
                is_constant = view.scope == "global" and view.base < binary.constants_end
                latest[key] = instruction.layer, [0, end] if is_constant else list(life)
                lives[key[:2]].append((key[2:], latest[key][1]))
            else:
                known[1] = max(known[1], life[1])
    return lives


def memory_over_time(chip: VirtualChip, bins: int) -> dict[str, Array]:
    """Return the bytes in use in each scope's fullest memory, at `bins` evenly spaced times."""
    times = (np.arange(bins) + 0.5) * chip.trace.done.max(initial=1) / bins
    in_use = {str(scope): np.zeros(bins, np.int64) for scope in SCOPES}
    for (scope, _), buffers in _lives(chip).items():
        (low, high), (live_from, live_until) = np.array(sorted(buffers), np.int64).transpose(
            1, 2, 0
        )
        alive = (live_from <= times[:, None]) & (times[:, None] < live_until)
        # In the order of addresses, each live buffer adds what reaches past those before it.
        reached = np.maximum.accumulate(np.pad(alive * high, ((0, 0), (1, 0))), axis=1)
        added = alive * np.maximum(high - np.maximum(reached[:, :-1], low), 0)
        in_use[scope] = np.maximum(in_use[scope], added.sum(axis=1))
    return in_use
