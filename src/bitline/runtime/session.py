"""Running samples through a virtual chip, and playing the host's part."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import numpy as np
from threadpoolctl import ThreadpoolController

from bitline._progress import inherited, report
from bitline._types import Array
from bitline.errors import Fault
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Binary, Port
from bitline.runtime.host import run_segment, stack_samples
from bitline.sim.analog import Conditions
from bitline.sim.chip import VirtualChip
from bitline.sim.native import sgemm_address
from bitline.sim.order import Order, schedule
from bitline.sim.values import Analog, Batch, Turn

_LANES, _MAX_LANES = 16, 192
_CACHED_BYTES = 512 << 10  # a small program takes more lanes, while they stay in a core's cache
_BATCH_BYTES = 256 << 20
_BACK_TO_BACK = 4  # inferences
Slots = dict[int, Array]


@dataclass(frozen=True)
class Watch:
    """`see` gets each watched instruction's turn, what it wrote, and the samples of its lanes."""

    steps: Array
    see: Callable[[Turn, Array, Array], None]


def _slot(slots: Slots, number: int, who: object) -> Array:
    if number not in slots:
        raise Fault(f"{who} takes the host's tensor {number}, which nothing has made")
    return slots[number]


def host_turn(binary: Binary, batch: Batch, turn: Turn, slots: Slots) -> None:
    match turn.step.instruction:
        case isa.Write(_, slot, scale, zero):
            batch.write(turn, _slot(slots, slot, turn.step), scale, zero)
        case isa.Read(_, slot, scale, zero):
            slots[slot] = batch.read(turn, scale, zero)
        case isa.Call(segment, inputs, outputs):
            given = [_slot(slots, number, turn.step) for number in inputs]
            model = binary.host_models[segment]
            results = [run_segment(model, [x[i, ...] for x in given]) for i in range(batch.lanes)]
            slots |= {number: stack_samples(own) for number, own in zip(outputs, zip(*results))}


def _picked(values: Array, row: Array) -> Array:
    """Only the last row repeats a sample, so the others need no copy."""
    return values[row[0] : row[-1] + 1] if row[-1] - row[0] + 1 == len(row) else values[row]


def _run_batch(
    chip: VirtualChip,
    inputs: Mapping[str, Array],
    samples: Array,
    order: Array,
    analog: Analog | None,
    watch: Watch | None,
) -> list[Slots]:
    """`samples` has a row for each inference, and a column for each lane."""
    binary, batch = chip.program.binary, Batch(chip.loaded, samples, analog)
    slots = [{p.slot: _picked(inputs[p.name], row) for p in binary.inputs} for row in samples]
    watched = watch.steps if watch else np.zeros(len(chip.program.steps), bool)
    for turn in batch.run(order, watched):
        host_turn(binary, batch, turn, slots[turn.inference])
        if watch and watched[turn.number]:
            watch.see(turn, batch.read(turn), samples[turn.inference])
    return [{p.slot: _slot(own, p.slot, f"'{p.name}'") for p in binary.outputs} for own in slots]


@cache
def _libraries() -> ThreadpoolController:
    sgemm_address()  # loads the BLAS that is to be limited
    return ThreadpoolController()


@contextmanager
def workers(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads take separate batches, so BLAS must start none of its own."""
    with _libraries().limit(limits=1, user_api="blas"):
        pool = ThreadPoolExecutor(threads, initializer=inherited())
        try:
            yield pool
        finally:
            pool.shutdown(cancel_futures=True)


def _even(total: int, most: int, multiple: int = 1) -> int:
    """The size of equal parts of at most `most`, whose number is a multiple of `multiple`."""
    return -(-total // (-(-total // (most * multiple)) * multiple))


def run(
    chip: VirtualChip,
    inputs: Mapping[str, Array],
    count: int,
    *,
    threads: int = 1,
    order: Order = "consumers",
    seed: int = 0,
    max_lanes: int = _MAX_LANES,
    watch: Watch | None = None,
    conditions: Conditions | None = None,
) -> dict[str, Array]:
    """The real values of the outputs, [count, *shape], for real values of the inputs.

    Without `conditions`, the chip is ideal.
    """
    program = chip.loaded.program
    lane_bytes = max(program.layout.working.size_bytes, 1)
    fitting = min(_BATCH_BYTES // lane_bytes, max(_LANES, _CACHED_BYTES // lane_bytes))
    lanes = _even(count, max(1, min(max_lanes, fitting)), threads)
    rows = np.minimum(np.arange(count + -count % lanes), count - 1).reshape(-1, lanes)
    together = _even(len(rows), _BACK_TO_BACK, threads)
    batches = [rows[first : first + together] for first in range(0, len(rows), together)]
    orders = {n: schedule(program, chip.events, n, order, seed) for n in set(map(len, batches))}
    results: dict[int, list[Array]] = defaultdict(list)
    with workers(threads) as pool:
        analog = chip.analog(conditions) if conditions else None
        report("Running", 0, count)
        done = pool.map(
            lambda b: _run_batch(chip, inputs, b, orders[len(b)], analog, watch), batches
        )
        for batch, inferences in zip(batches, done):
            for slot, values in (pair for slots in inferences for pair in slots.items()):
                results[slot].append(values)
            report("Running", int(batch.max()) + 1, count)
    return {port.name: _joined(port, results[port.slot], count) for port in program.binary.outputs}


def _joined(port: Port, parts: list[Array], count: int) -> Array:
    """The first `count` samples of the parts, each of which has a row for each lane."""
    if -1 in port.shape or any(part.dtype == object for part in parts):
        samples = [np.asarray(sample) for part in parts for sample in part][:count]
        return stack_samples([_shaped(port, sample[None])[0, ...] for sample in samples])
    return np.concatenate([_shaped(port, part) for part in parts])[:count]


def _shaped(port: Port, samples: Array) -> Array:
    try:
        return samples if -1 in port.shape else samples.reshape(len(samples), *port.shape)
    except ValueError:
        got = samples.shape[1:]
        raise Fault(f"the output '{port.name}' has shape {port.shape}, and got {got}") from None
