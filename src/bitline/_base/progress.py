"""How long steps tell whoever is watching how far they are."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from typing import TypeVar

Item = TypeVar("Item")
Watcher = Callable[[str, int, int], None]  # the step, the work done and the work in all

_watcher: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


@contextmanager
def watching(watcher: Watcher) -> Iterator[None]:
    token = _watcher.set(watcher)
    try:
        yield
    finally:
        _watcher.reset(token)


def unwatched() -> AbstractContextManager[None]:
    """Return a context whose steps report to nobody."""
    return watching(lambda *_: None)


def inherited() -> Callable[[], object]:
    """Return a function that a new thread calls to report to this thread's watcher."""
    return partial(_watcher.set, _watcher.get())


def report(step: str, done: int = 0, total: int = 0) -> None:
    """Tell the watcher how far a step is. A total of 0 means that its length is unknown."""
    if watcher := _watcher.get():
        watcher(step, done, total)


def track(step: str, items: Sequence[Item]) -> Iterator[Item]:
    """Yield the items, and report each as progress of `step`."""
    for done, item in enumerate(items):
        report(step, done, len(items))
        yield item
    report(step, len(items), len(items))
