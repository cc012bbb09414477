"""Errors in users' Python, as messages that give the line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bitline
from bitline.errors import BitlineError

_OWN = Path(bitline.__file__).parent


def _line(error: BaseException) -> str:
    """The user's line that was running when Bitline was last called, or that failed."""
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [f for f in frames if not Path(f.filename).is_relative_to(_OWN)]
    theirs = [f for f in theirs if not f.filename.startswith("<frozen")]
    theirs = [f for f in theirs if Path(f.filename).name not in ("contextlib.py", "runpy.py")]
    if not theirs:
        return ""
    last = [frame for frame in theirs if frame.filename == theirs[0].filename][-1]
    return f" ({last.filename}, line {last.lineno})"


@contextmanager
def blamed(who: str) -> Iterator[None]:
    try:
        yield
    except BitlineError as error:
        raise type(error)(f"{error}{_line(error)}") from None
    except (Exception, SystemExit) as error:
        raise BitlineError(f"{who} raised {type(error).__name__}: {error}{_line(error)}") from error
