"""One inference in the Trace Event format, which Perfetto and chrome://tracing open."""

import json
from collections.abc import Callable, Iterator
from typing import Any

from bitline._base.files import PathLike, replacing
from bitline.explore.activity import spans
from bitline.hardware.isa.instructions import mnemonic
from bitline.sim.chip import VirtualChip

MAX_SLICES = 500_000


def _events(chip: VirtualChip, layer_name: Callable[[int], str]) -> Iterator[dict[str, Any]]:
    """Yield the trace's events: the names of cores and queues, and then their spans of work."""
    binary, steps = chip.program.binary, chip.program.steps
    processes = [0 if q.engine == "host" else q.core + 1 for q in binary.code.queues]
    for process in sorted(set(processes)):
        number, x, y = binary.chip.locate(process - 1)
        where = f"({x}, {y})"
        if binary.chip.chips > 1:
            where += f" of chip {number}"
        name = f"core {process - 1} {where}" if process else "host"
        yield {"ph": "M", "name": "process_name", "pid": process + 1, "args": {"name": name}}
    for thread, (queue, process) in enumerate(zip(binary.code.queues, processes), 1):
        track = {
            "pid": process + 1,
            "tid": thread,
            "args": {"name": f"{queue.engine} {queue.context}"},
        }
        yield {"ph": "M", "name": "thread_name"} | track
    slices = spans(chip, chip.events.queue, MAX_SLICES)
    for row, event, start, stop, count in zip(*(column.tolist() for column in slices)):
        step = steps[chip.events.step[event]].instruction
        yield {
            "ph": "X",
            "name": layer_name(step.layer),
            "cat": mnemonic(type(step)),
            "pid": processes[row] + 1,
            "tid": row + 1,
            "ts": binary.chip.cost.microseconds(start),
            "dur": binary.chip.cost.microseconds(stop - start),
            "args": {"start_cycle": start, "cycles": stop - start, "instructions": count},
        }


def write_trace(path: PathLike, chip: VirtualChip, layer_name: Callable[[int], str]) -> None:
    with replacing(path) as file:
        file.write(b'{"displayTimeUnit":"ns","traceEvents":[')
        for number, event in enumerate(_events(chip, layer_name)):
            comma = "," if number else ""
            file.write(f"{comma}\n{json.dumps(event, separators=(',', ':'))}".encode())
        file.write(b"\n]}\n")
