"""A Dask cluster on this machine that only its sweep can reach.

Dask runs whatever code it is sent, and loopback is open to every user of a machine. So each
connection needs a certificate that exists for this cluster alone, and nothing serves HTTP.
"""

import logging
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from multiprocessing import resource_tracker
from tempfile import TemporaryDirectory
from typing import Any

from bitline._base.extras import extra


def dask_setup(server: Any) -> None:
    """Close the HTTP port of the scheduler or a worker. Dask calls this as each one starts."""
    server.http_server.stop()


@contextmanager
def _ctrl_c_postponed() -> Iterator[None]:
    """Act on a Ctrl-C when this block ends, or at once if it is pressed again.

    Dask cannot close a cluster that was interrupted while it started.
    """
    pressed = False

    def postpone(*_: object) -> None:
        nonlocal pressed
        pressed = True
        signal.signal(signal.SIGINT, handler)

    handler = signal.signal(signal.SIGINT, postpone)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if pressed:
            signal.raise_signal(signal.SIGINT)


@contextmanager
def _children_deaf_to_ctrl_c() -> Iterator[None]:
    """Block Ctrl-C in the threads that start in this block, and so in all their processes.

    A terminal sends it to the workers too, and each would print a traceback.
    """
    if not hasattr(signal, "pthread_sigmask"):  # Windows has no masks
        yield
        return
    # The first process would start this helper, which unblocks Ctrl-C in the thread that starts it.
    resource_tracker.ensure_running()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def local_cluster(workers: int) -> Iterator[Any]:
    """Run a scheduler and that many worker processes until the block ends."""
    dask, distributed = extra("dask", "sweep"), extra("distributed", "sweep")
    extra("cryptography", "sweep")
    with ExitStack() as stack:
        settings = {
            # Workers import from their folder, which by default lies in one that all users share.
            "temporary-directory": stack.enter_context(TemporaryDirectory(prefix="bitline-")),
            # The HTTP ports open a moment before `dask_setup` can close them.
            "distributed.scheduler.http.routes": [],
            "distributed.worker.http.routes": [],
        }
        stack.enter_context(dask.config.set(settings))
        with _ctrl_c_postponed(), _children_deaf_to_ctrl_c():
            cluster = distributed.LocalCluster(
                n_workers=workers,
                threads_per_worker=1,
                host="127.0.0.1",
                security=distributed.Security.temporary(),
                preload=[__name__],
                dashboard_address=None,
                worker_dashboard_address=None,
                scheduler_kwargs={
                    "dashboard": False,
                    "dashboard_address": "127.0.0.1:0",
                    "preload": [__name__],
                },
                memory_limit=0,  # a worker that paused to free memory would never go on
                silence_logs=logging.CRITICAL,
            )
            stack.enter_context(cluster)
        yield cluster
