"""Python's cycle collector, which walks all objects again and again while millions are made."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_BETWEEN_COLLECTIONS = 50_000


def collect_rarely() -> None:
    """Suit the collector to a process that is Bitline's own, which keeps most of its objects."""
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)  # or Python takes half a second to free them one by one as it ends


@contextmanager
def collector_paused() -> Iterator[None]:
    """Pause the collector for work that keeps most of what it makes. It is also a decorator."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
