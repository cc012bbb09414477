"""A connection to a Dask scheduler, for sweeps and for evaluations."""

import logging
import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from bitline._base.extras import extra
from bitline.errors import BitlineError

_CONNECT_S = 10


def quiet_dask() -> Any:
    """Return a context without Dask's log, which has a traceback for a lost scheduler."""
    return extra("distributed", "sweep").utils.silence_logging_cmgr(logging.CRITICAL)


@contextmanager
def client_of(scheduler: Any) -> Iterator[Any]:
    """Give a client of the scheduler at an address, or of a local cluster."""
    dask = extra("distributed", "sweep")
    try:
        client = dask.Client(scheduler, timeout=_CONNECT_S, set_as_default=False)
    except (OSError, ValueError, TypeError, RuntimeError) as error:  # the last two, of TLS
        raise BitlineError(f"cannot reach the scheduler at {scheduler}: {error}") from None
    with client:
        yield client


def send(client: Any, function: Callable[..., Any], *arguments: Any, name: str) -> Any:
    """Submit a call whose arguments may be large, and return its future."""
    with warnings.catch_warnings():
        # Dask would have large data scattered, but that dies with the worker which holds it.
        warnings.filterwarnings("ignore", "Sending large graph")
        return client.submit(function, *arguments, key=f"{name}-{os.urandom(8).hex()}")
