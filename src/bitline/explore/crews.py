"""Who carries out the jobs of an evaluation: threads of this process, or a scheduler's workers."""

import pickle
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain
from threading import Lock
from typing import Any, Protocol

from bitline._base.cores import usable_cores
from bitline._base.scheduler import client_of, quiet_dask, send
from bitline._base.types import Array
from bitline._base.version import exact_version
from bitline.data.samples import Samples
from bitline.errors import BitlineError, BitlineWarning
from bitline.explore.jobs import Job, Run, Runnable, carry_out, jobs_of, prepared
from bitline.metrics.task import Outputs

Done = Iterator[tuple[Job, Outputs]]
_OVERLAPPED_CELLS = 1 << 28  # of a chip that may be in memory twice: about a gigabyte each
_preparing = Lock()


class Crew(Protocol):
    def __call__(self, data: Samples | Array, runs: Sequence[Run]) -> Done:
        """Make each run over the data, and yield the jobs in order, each with its outputs."""


def _in_order(jobs: Iterable[Job], start: Callable[[Job], Any], ahead: int) -> Done:
    """Start jobs and yield their results. Only so many are under way, which bounds the memory."""
    started = deque[tuple[Job, Any]]()
    for job in jobs:
        started.append((job, start(job)))
        if len(started) > ahead:
            oldest, future = started.popleft()
            yield oldest, future.result()
    while started:
        oldest, future = started.popleft()
        yield oldest, future.result()


@dataclass(frozen=True)
class Threads:
    """Threads share one chip at a time. If two fit, the next is programmed as its last jobs run."""

    program: Runnable
    count: int = 1

    def _back_to_back(self, data: Samples, runs: Sequence[Run]) -> Done:
        from bitline.runtime.session import workers

        chip = self.program._chip

        def start(job: Job) -> Any:
            return pool.submit(carry_out, chip, prepared(chip, job.run, self.count), job)

        jobs = (jobs_of(self.program._binary, data, run, self.count) for run in runs)
        with workers(self.count) as pool:
            yield from _in_order(chain.from_iterable(jobs), start, self.count)

    def __call__(self, data: Samples | Array, runs: Sequence[Run]) -> Done:
        binary, matrix = self.program._binary, self.program._binary.chip.matrix
        cells = binary.code.arrays_used * matrix.rows * matrix.cols
        is_resident = len(binary.images) == binary.code.arrays_used  # or it has more images
        if not isinstance(data, Samples):
            for job in (Job(run, data) for run in runs):
                yield job, carry_out(self.program._chip, None, job, self.count)
        elif self.count > 1 and cells <= _OVERLAPPED_CELLS and is_resident:
            yield from self._back_to_back(data, runs)
        else:
            for run in runs:
                yield from self._back_to_back(data, [run])


@lru_cache(maxsize=1)
def _program_in(blob: bytes) -> Runnable:
    program: Runnable = pickle.loads(blob)
    return program


def _on_worker(program_blob: bytes, job_blob: bytes, release: str) -> Outputs:
    """Carry out a job with nothing but what was sent. The worker keeps its last chip."""
    if exact_version() != release:
        raise BitlineError(f"a worker has Bitline {exact_version()}, and this machine {release}")
    job = pickle.loads(job_blob)
    with _preparing:
        program = _program_in(program_blob)
        analog = prepared(program._chip, job.run)
    return carry_out(program._chip, analog, job)


@dataclass(frozen=True)
class Cluster:
    """The data is read here and sent in parts, so workers need none of the files."""

    program: Runnable
    client: Any
    sent: Any  # the future by which jobs refer to the program

    def _start(self, job: Job) -> Any:
        blob = pickle.dumps(job)
        return send(self.client, _on_worker, self.sent, blob, exact_version(), name="samples")

    def __call__(self, data: Samples | Array, runs: Sequence[Run]) -> Done:
        try:
            if not (threads := sum(self.client.nthreads().values())):
                message = "the scheduler has no worker, so the evaluation waits"
                warnings.warn(message, BitlineWarning, stacklevel=2)
            # Each worker that gets a part must program the chip, so trials are spread first.
            parts = max(-(-threads // len(runs)), 1)
            jobs = (jobs_of(self.program._binary, data, run, parts) for run in runs)
            yield from _in_order(chain.from_iterable(jobs), self._start, max(2 * threads, 2))
        except BitlineError:
            raise
        except Exception as error:  # a worker can raise anything
            if self.client.status != "running":
                raise BitlineError("the scheduler has gone") from None
            raise BitlineError(f"a worker failed: {type(error).__name__}: {error}") from None


@contextmanager
def crew_of(program: Runnable, threads: int | None, scheduler: str | None) -> Iterator[Crew]:
    """Give the scheduler's workers, or else threads, by default one for each core."""
    if scheduler is None:
        yield Threads(program, threads or usable_cores())
        return
    if threads is not None:
        raise BitlineError("--threads is for this machine, and a --scheduler has its own")
    if not isinstance(scheduler, str) or not scheduler:
        raise BitlineError(f"a scheduler is an address such as tcp://HOST:8786, not {scheduler!r}")
    with quiet_dask(), client_of(scheduler) as client:
        yield Cluster(program, client, send(client, bytes, pickle.dumps(program), name="program"))
