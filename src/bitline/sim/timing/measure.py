"""How much each event multiplies and moves. The timing pass turns this into cycles and energy."""

from math import ceil

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa import instructions as isa
from bitline.sim.decode import tables as t
from bitline.sim.decode.events import Events
from bitline.sim.decode.tables import DST, OPERANDS, Decoded, Tables
from bitline.sim.decode.walk import COUNT, OUTSIDE, RUNS, STRIDE, affine, elements, run_list, walk
from bitline.sim.native import entry, kernel, pointer

# The columns of the result. VECTORS is the elements of any instruction but MATMUL. BYTES and
# BURSTS have a column for each operand; a burst is a cycle of the port of global memory.
GROUPS, VECTORS, DEPTH, COLUMNS, BYTES = range(5)
BURSTS = BYTES + OPERANDS
_MATMUL, _GATHER, _SETW = isa.Matmul.opcode, isa.Gather.opcode, isa.Setw.opcode
_TRANSFERS = (isa.Copy.opcode, isa.Write.opcode, isa.Read.opcode, _GATHER, _SETW)


@kernel
def _moved(runs: int, item: int, burst_bytes: float) -> tuple[int, int]:
    """Return a footprint's bytes and bursts. A cycle serves one stretch of adjacent bytes."""
    listing, size, bursts = pointer(runs, np.int64), 0, 0
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        if listing[run] != OUTSIDE:
            size += listing[run + 1] * item
            if listing[STRIDE] == item:
                bursts += ceil(listing[run + 1] * item / burst_bytes)
            else:
                bursts += listing[run + 1] * ceil(item / burst_bytes)
    return size, bursts


@kernel
def _moved_packed(runs: int, base: int, bits: int, burst_bytes: float) -> tuple[int, int]:
    """Do the same for packed weights. A stretch takes every byte in which it has a bit."""
    listing, size, bursts = pointer(runs, np.int64), 0, 0
    is_dense = listing[STRIDE] == 1
    for run in range(RUNS, RUNS + 2 * listing[COUNT], 2):
        if listing[run] != OUTSIDE:
            length = listing[run + 1] if is_dense else 1
            for stretch in range(1 if is_dense else listing[run + 1]):
                first_bit = (listing[run] - base + stretch * listing[STRIDE]) * bits
                touched = (first_bit % 8 + length * bits + 7) // 8
                size, bursts = size + touched, bursts + ceil(touched / burst_bytes)
    return size, bursts


@entry
def _measure(
    tables: Tables,
    events: Events,
    working: Array,
    source_bits: Array,
    burst_bytes: float,
    runs: int,
    out: Array,
) -> None:
    """Fill a row of `out` for each event that works, with its sizes and its operands' bytes.

    `source_bits` has, for each step, the bits of an element that it copies.
    """
    for event in working:
        fields, index, row = tables.steps[events.step[event]], events.rounds[event], out[event]
        transfers, bits = fields[t.OPCODE] in _TRANSFERS, source_bits[events.step[event]]
        for operand in range(OPERANDS):
            view = fields[DST + operand]
            if view < 0 or tables.views[view, t.ARENA] == t.IMMEDIATE:
                continue
            rank, item = tables.views[view, t.DIM_COUNT], tables.views[view, t.ITEM]
            count = elements(tables, view, 0, rank, index)
            if transfers:
                skip = int(fields[t.OPCODE] == _GATHER and operand == 1)
                walk(tables, view, index, 0, skip, True, runs)
                size, bursts = _moved(runs, item, burst_bytes)
                if operand == 1 and bits < 8:
                    size, bursts = _moved_packed(
                        runs, tables.views[view, t.BASE], bits, burst_bytes
                    )
                picks, times = fields[DST + 2], 1
                if skip:
                    times = elements(tables, picks, 0, tables.views[picks, t.DIM_COUNT], index)
                row[BYTES + operand], row[BURSTS + operand] = size * times, bursts * times
            else:
                row[BYTES + operand] = item
                for dim in range(tables.views[view, t.DIMS], tables.views[view, t.DIMS] + rank):
                    if tables.dims[dim, t.DIM_STEP]:  # what is broadcast is read once
                        row[BYTES + operand] *= affine(tables, tables.dims[dim, t.DIM_SIZE], index)
            if operand < 2:
                row[VECTORS] = max(row[VECTORS], count)
        copies = transfers and fields[t.OPCODE] != _SETW and fields[DST] >= 0
        if copies and row[BYTES] < row[BYTES + 1]:  # what is not written is not read either
            row[BURSTS + 1] = ceil(row[BURSTS + 1] * row[BYTES] / row[BYTES + 1])
            row[BYTES + 1] = row[BYTES]
        if fields[t.OPCODE] == _MATMUL:
            x = fields[DST + 1]
            depth = tables.views[x, t.DIM_COUNT] - fields[t.DEPTH]
            row[VECTORS] = elements(tables, x, 0, depth - fields[t.GROUPS], index)
            row[GROUPS] = elements(tables, x, depth - fields[t.GROUPS], depth, index)
            row[DEPTH] = elements(tables, x, depth, depth + fields[t.DEPTH], index)
            row[COLUMNS] = elements(tables, fields[DST], depth, depth + 1, index)


def measure(program: Decoded, events: Events, works: Array) -> Array:
    """Return a row for each event, with the columns that are named above: 0s unless it `works`."""
    out = np.zeros((len(events.step), BURSTS + OPERANDS), np.int64)
    runs = run_list(program.largest_view)
    burst_bytes = program.binary.chip.memory.global_.cost.burst_bytes
    working, bits = np.flatnonzero(works), program.source_bits
    _measure(program.tables, events, working, bits, float(burst_bytes), runs.ctypes.data, out)
    return out
