"""Running many samples through a virtual chip, in batches and on threads."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import chain, pairwise
from threading import Event

import numpy as np
from threadpoolctl import ThreadpoolController

from bitline._base.progress import inherited, report
from bitline._base.types import Array
from bitline.data.host import stack_samples
from bitline.data.samples import Samples
from bitline.errors import Fault
from bitline.hardware.isa.binary import Port
from bitline.hardware.isa.bus import Driver
from bitline.runtime.link import ProgramLink, Slots, slot
from bitline.sim.analog import Conditions
from bitline.sim.board import DeviceMemory
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.decode.order import Order
from bitline.sim.driver import VirtualDriver
from bitline.sim.values.batch import AnalogArrays, Meter
from bitline.sim.values.watch import Watch

# A lane is one sample of a batch. These sizes are tuned guesses, and change no result.
_LANES, _MAX_LANES = 16, 192
_CACHED_BYTES = 512 << 10  # a small program takes more lanes, while they stay in a core's cache
_BATCH_BYTES = 256 << 20
_BACK_TO_BACK = 4  # inferences
Tap = Callable[[Driver], Driver]  # puts itself between the runtime and a driver
# Of the pools that a thread works for, one within another. Each is set if its pool is abandoned.
_abandoned = ContextVar[tuple[Event, ...]]("abandoned", default=())


def connect(
    link: ProgramLink,
    analog: AnalogArrays | None,
    watch: Watch | None = None,
    tap: Tap | None = None,
    meter: Meter | None = None,
) -> Driver:
    """Return a driver of a virtual chip with the program on it.

    For a tap, the chip is a new one, so that the tap sees the load.
    """
    board = DeviceMemory() if tap else link.chip.board
    virtual = VirtualDriver(board, link.pace, lambda _: analog, watch, meter=meter)
    virtual.known = link.chip
    driver = tap(virtual) if tap else virtual
    with board.loading:
        if link.address not in board.programs:
            link.load(driver)
    return driver


def _picked(values: Array, row: Array) -> Array:
    """Return the samples of a row, which need no copy if they are neighbours."""
    return values[row[0] : row[-1] + 1] if row[-1] - row[0] + 1 == len(row) else values[row]


def _run_batch(
    link: ProgramLink, driver: Driver, inputs: Mapping[str, Array], samples: Array, first: int = 0
) -> list[Slots]:
    """Run one batch, and return each inference's output tensors.

    `samples` has a row for each inference, and a column for each lane.
    """
    stop_if_abandoned()
    binary = link.chip.program.binary
    slots = [{p.slot: _picked(inputs[p.name], row) for p in binary.inputs} for row in samples]
    link.play(driver, slots, samples + first)
    return [
        {p.slot: slot(tensors, p.slot, f"'{p.name}'") for p in binary.outputs} for tensors in slots
    ]


def _gathered(link: ProgramLink, done: Iterable[list[Slots]], count: int) -> dict[str, Array]:
    """Collect the batches' results by output, and report progress as they come."""
    results, finished = defaultdict[int, list[Array]](list), 0
    report("Running", 0, count)
    for slots in chain.from_iterable(done):
        for number, values in slots.items():
            results[number].append(values)
        finished += max(map(len, slots.values()), default=1)
        report("Running", min(finished, count), count)
    ports = link.chip.program.binary.outputs
    return {port.name: joined_lanes(port, results[port.slot], count) for port in ports}


def run_singly(
    link: ProgramLink, driver: Driver, samples: Samples, first: int = 0
) -> dict[str, Array]:
    """Return the same as `run`, but go about it as hardware does: one sample at a time.

    The state goes on from where it is. Read noise counts the samples from `first`.
    """

    def run_one(number: int) -> list[Slots]:
        if number and number in starts:
            link.reset(driver)
        return _run_batch(link, driver, samples.values, np.array([[number]]), first)

    starts = set(samples.starts)
    return _gathered(link, map(run_one, range(samples.count)), samples.count)


@cache
def _libraries() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def workers(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Open a pool of threads. They take separate batches, so BLAS must start none of its own."""
    inherit, events = inherited(), (*_abandoned.get(), Event())

    def begin() -> None:
        inherit()
        _abandoned.set(events)

    with _libraries().limit(limits=1, user_api="blas"):
        pool = ThreadPoolExecutor(threads, initializer=begin)
        try:
            yield pool
        except BaseException:
            events[-1].set()
            raise
        finally:
            pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """End a job that nobody waits for any more. Ctrl-C itself reaches only the main thread."""
    if any(event.is_set() for event in _abandoned.get()):
        raise CancelledError


def _even(total: int, most: int, multiple: int = 1) -> int:
    """Return the size of equal parts of at most `most`, whose count is a multiple of `multiple`."""
    return -(-total // (-(-total // (most * multiple)) * multiple))


def batch_lanes(chip: VirtualChip, max_lanes: int = _MAX_LANES) -> int:
    """Return how many samples a batch of this program should have at most."""
    lane_bytes = max(chip.program.layout.working.size_bytes, 1)
    fitting = min(_BATCH_BYTES // lane_bytes, max(_LANES, _CACHED_BYTES // lane_bytes))
    return max(1, min(max_lanes, fitting))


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
    conditions: Conditions | AnalogArrays | None = None,
    meter: Meter | None = None,
    starts: Sequence[int] = (0,),
    first: int = 0,
) -> dict[str, Array]:
    """Return the real values of the outputs, [count, *shape], for real values of the inputs.

    Without `conditions`, or arrays that were programmed for some, the chip is ideal. For a program
    with state, the samples are the frames of streams, which begin at `starts`. Read noise counts
    the samples from `first`.
    """
    program = chip.loaded.program
    most_lanes = batch_lanes(chip, max_lanes)
    link = ProgramLink(chip, ExecutionOrder(order, seed if order == "random" else 0))
    if program.binary.is_stream:
        jobs = _streams(count, starts, most_lanes, threads)
    else:
        jobs = [[batch] for batch in _batches(count, most_lanes, threads)]
    for inferences in {len(batch) for job in jobs for batch in job}:
        chip.schedule(inferences, link.pace)  # before the threads, which would each make it
    with workers(threads) as pool:
        analog = (
            chip.analog(conditions, threads) if isinstance(conditions, Conditions) else conditions
        )

        def run_job(job: list[Array]) -> list[Slots]:
            driver = connect(link, analog, watch, meter=meter)
            return [
                slots for batch in job for slots in _run_batch(link, driver, inputs, batch, first)
            ]

        outputs = _gathered(link, pool.map(run_job, jobs), count)
    if not program.binary.is_stream:
        return outputs
    places = np.argsort(np.concatenate([batch.ravel() for job in jobs for batch in job]))
    return {name: values[places] for name, values in outputs.items()}


def _batches(count: int, most_lanes: int, threads: int) -> list[Array]:
    """Return each batch's samples, with a row for each inference and a column for each lane."""
    lanes = _even(count, most_lanes, threads)
    rows = np.minimum(np.arange(count + -count % lanes), count - 1).reshape(-1, lanes)
    together = _even(len(rows), _BACK_TO_BACK, threads)
    return [rows[first : first + together] for first in range(0, len(rows), together)]


def _streams(count: int, starts: Sequence[int], most_lanes: int, threads: int) -> list[list[Array]]:
    """Return lists of batches that must run in turn. Streams of one length go side by side."""
    by_length = defaultdict(list)
    for start, stop in pairwise([*starts, count]):
        by_length[stop - start].append(start)
    jobs = []
    for length, firsts in by_length.items():
        lanes = _even(len(firsts), most_lanes, threads)
        for lane in range(0, len(firsts), lanes):
            rows = np.add.outer(np.arange(length), firsts[lane : lane + lanes])
            jobs.append([rows[n : n + _BACK_TO_BACK] for n in range(0, length, _BACK_TO_BACK)])
    return jobs


def joined_lanes(port: Port, parts: list[Array], count: int) -> Array:
    """Join the first `count` samples of the parts, each of which has a row for each lane."""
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
