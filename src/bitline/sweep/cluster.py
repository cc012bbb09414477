"""Points on Dask's workers: processes of this machine, or those of a scheduler."""

import os
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from bitline._base.extras import extra
from bitline._base.scheduler import client_of, quiet_dask, send
from bitline._base.version import exact_version
from bitline.compiler.driver.request import Request
from bitline.errors import BitlineError, BitlineWarning
from bitline.sweep.local import local_cluster
from bitline.sweep.results import FAILED, PointResult
from bitline.sweep.study import PointOptions
from bitline.sweep.work import run_point

Job = tuple[Request, PointOptions]


@contextmanager
def connected(scheduler: str | None, workers: int | None, jobs: int) -> Iterator[Any]:
    """Give a Dask client of the scheduler, or of a new local cluster if there is none."""
    with ExitStack() as stack:
        stack.enter_context(quiet_dask())
        if scheduler is None:
            count = min(workers or extra("dask.system", "sweep").CPU_COUNT, jobs)
            scheduler = stack.enter_context(local_cluster(count))
        yield stack.enter_context(client_of(scheduler))


def share(client: Any, blob: bytes) -> Any:
    """Send a model to the workers, and return the future by which jobs refer to it."""
    return send(client, bytes, blob, name="model")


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
