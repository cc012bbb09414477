"""What the chip is doing when, from the timing pass's trace of one inference."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.validate import end_address, views
from bitline.sim.chip import VirtualChip

Range = tuple[int, int]


class Spans(NamedTuple):
    """Stretches in which a row works on one layer, by row and then by time."""

    row: Array
    event: Array  # the first
    start: Array
    stop: Array
    events: Array


def layer_tags(chip: VirtualChip) -> Array:
    """Of each event."""
    return np.array([s.instruction.layer for s in chip.program.steps], np.int64)[chip.events.step]


def spans(chip: VirtualChip, rows: Array, most: int, mixed: bool = False) -> Spans:
    """`rows` has each event's. Beyond `most` spans, the shortest gaps within a layer are closed.

    In `mixed` rows layers may take turns, and a span of one may then overlap another's.
    """
    tags, trace = layer_tags(chip), chip.trace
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
    """In which at least one of these events is at work."""
    order = np.argsort(start)
    reached = np.maximum.accumulate(np.append(0, stop[order]))
    return int(np.maximum(reached[1:] - np.maximum(reached[:-1], start[order]), 0).sum())


def _lives(chip: VirtualChip) -> dict[tuple[str, int], list[tuple[Range, list[int]]]]:
    """By memory: the bytes of each buffer, and the cycles from its first write to its last use."""
    program, trace, step = chip.program, chip.trace, chip.events.step
    first, last = np.full(len(program.steps), 1 << 62), np.zeros(len(program.steps), np.int64)
    np.minimum.at(first, step, trace.start)
    np.maximum.at(last, step, trace.done)
    lives = defaultdict[tuple[str, int], list[tuple[Range, list[int]]]](list)
    end, binary = int(last.max(initial=1)), program.binary
    kept = [(s, len(s.data)) for s in binary.constants] + [(s, s.size_bytes) for s in binary.state]
    for own, size in kept:
        lives[own.scope, own.core].append(((own.address, own.address + size), [0, end]))
    latest: dict[tuple[str, int, int, int], tuple[int, list[int]]] = {}
    for number in np.argsort(first, kind="stable").tolist():
        own_step, life = program.steps[number].instruction, [int(first[number]), int(last[number])]
        for view in views(own_step):
            key = view.scope, view.core, view.base, end_address(view)
            writer, known = latest.get(key, (-1, []))
            writes = view is own_step.writes
            if not known or (writes and writer != own_step.layer and life[0] >= known[1]):
                is_constant = view.scope == "global" and view.base < binary.constants_end
                latest[key] = own_step.layer, [0, end] if is_constant else list(life)
                lives[key[:2]].append((key[2:], latest[key][1]))
            else:
                known[1] = max(known[1], life[1])
    return lives


def memory_over_time(chip: VirtualChip, bins: int) -> dict[str, Array]:
    """The bytes in use in each scope's fullest memory, in the middle of so many equal times."""
    times = (np.arange(bins) + 0.5) * chip.trace.done.max(initial=1) / bins
    found = {str(scope): np.zeros(bins, np.int64) for scope in SCOPES}
    for (scope, _), own in _lives(chip).items():
        (low, high), (born, dies) = np.array(sorted(own), np.int64).transpose(1, 2, 0)
        alive = (born <= times[:, None]) & (times[:, None] < dies)
        # In the order of addresses, each live buffer adds what reaches past those before it.
        reached = np.maximum.accumulate(np.pad(alive * high, ((0, 0), (1, 0))), axis=1)
        added = alive * np.maximum(high - np.maximum(reached[:, :-1], low), 0)
        found[scope] = np.maximum(found[scope], added.sum(axis=1))
    return found
