"""Points on Dask's workers: processes of this machine, or those of a scheduler."""

import logging
import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from bitline._base.extras import extra
from bitline.compiler.driver.request import Request
from bitline.errors import BitlineError, BitlineWarning
from bitline.sweep.local import local_cluster
from bitline.sweep.results import FAILED, PointResult
from bitline.sweep.study import PointOptions
from bitline.sweep.version import exact_version
from bitline.sweep.work import run_point

_CONNECT_S = 10
Job = tuple[Request, PointOptions]


@contextmanager
def connected(scheduler: str | None, workers: int | None, jobs: int) -> Iterator[Any]:
    """Give a Dask client of the scheduler, or of a new local cluster if there is none."""
    dask = extra("distributed", "sweep")
    with ExitStack() as stack:
        # Dask logs a traceback for a lost scheduler, which `arrivals` reports in a line.
        stack.enter_context(dask.utils.silence_logging_cmgr(logging.CRITICAL))
        if scheduler is None:
            count = min(workers or extra("dask.system", "sweep").CPU_COUNT, jobs)
            scheduler = stack.enter_context(local_cluster(count))
        try:
            client = dask.Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
        except (OSError, ValueError, TypeError, RuntimeError) as error:  # the last two, of TLS
            raise BitlineError(f"cannot reach the scheduler at {scheduler}: {error}") from None
        yield stack.enter_context(client)


def share(client: Any, blob: bytes) -> Any:
    """Send a model to the workers, and return the future by which jobs refer to it."""
    with warnings.catch_warnings():
        # Dask would have large data scattered, but that dies with the worker which holds it.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(bytes, blob, key=f"model-{os.urandom(8).hex()}")


def submit(client: Any, shared: Any, jobs: Mapping[str, Job]) -> dict[Any, str]:
    """Send jobs to the workers, and return the point key of each future."""
    names = [f"point-{key}-{os.urandom(4).hex()}" for key in jobs]
    release = exact_version()
    futures = client.map(run_point, list(jobs.values()), key=names, blob=shared, release=release)
    return dict(zip(futures, jobs))


def arrivals(client: Any, futures: Mapping[Any, str]) -> Iterator[dict[str, PointResult]]:
    """Yield results by their keys, as soon as there are any."""
    dask = extra("distributed", "sweep")
    if not client.nthreads():
        warnings.warn("the scheduler has no worker, so the sweep waits", BitlineWarning, 2)
    stream = dask.as_completed(futures, loop=client.loop, with_results=True, raise_errors=False)
    for batch in stream.batches():
        yield {
            futures[future]: _outcome(future, x)
            for future, x in batch
            if future.status != "cancelled"
        }
        if any(future.status == "cancelled" for future, _ in batch):
            raise BitlineError("the scheduler has gone: run the sweep again for the other points")


def _outcome(future: Any, value: Any) -> PointResult:
    if isinstance(value, PointResult):
        return value
    error = future.exception()
    return PointResult(FAILED, f"{type(error).__name__}: {error}")
