"""Standard output and standard error, when their disk is full or their reader has gone."""

import io
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast

_READER_GONE = 141  # the status that a shell gives a program which SIGPIPE ended


class _Guarded:
    """This stands in for a stream, and tells `on_failure` of a write that fails."""

    def __init__(self, stream: TextIO, on_failure: Callable[[OSError], None]) -> None:
        self._stream, self._on_failure = stream, on_failure

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        with self._guard():
            self._stream.write(text)
        return len(text)

    def flush(self) -> None:
        with self._guard():
            self._stream.flush()

    @contextmanager
    def _guard(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            # Python flushes the stream again as it exits, and that must not fail.
            with open(os.devnull, "wb") as nowhere:
                os.dup2(nowhere.fileno(), self._stream.fileno())
            self._on_failure(error)


def _stop(error: OSError) -> None:
    if isinstance(error, BrokenPipeError):  # as after `| head`, which needs no message
        sys.exit(_READER_GONE)
    print(f"error: cannot write to standard output: {error.strerror}", file=sys.stderr)
    sys.exit(2)


@contextmanager
def guarded_streams() -> Iterator[None]:
    """End the command if its results cannot be written. Lost lines of progress do not end it."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # whose encoding may lack a generated character
        sys.stdout.reconfigure(errors="backslashreplace")
    results = _Guarded(sys.stdout or io.StringIO(), _stop)  # a closed stream is None
    messages = _Guarded(sys.stderr or io.StringIO(), lambda _: None)
    with redirect_stdout(cast(TextIO, results)), redirect_stderr(cast(TextIO, messages)):
        try:
            yield
        finally:
            results.flush()
