"""Errors in users' Python, as messages that give the line."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import bitline
from bitline.errors import BitlineError

_PACKAGE = Path(bitline.__file__).parent
_GO_BETWEENS = "contextlib.py", "functools.py", "runpy.py"  # of the standard library


def _line(error: BaseException) -> str:
    """Return the user's line that was running when Bitline was last called, or that failed."""
    frames = traceback.extract_tb(error.__traceback__)
    user_frames = [f for f in frames if not Path(f.filename).is_relative_to(_PACKAGE)]
    user_frames = [f for f in user_frames if not f.filename.startswith("<frozen")]
    user_frames = [f for f in user_frames if Path(f.filename).name not in _GO_BETWEENS]
    if not user_frames:
        return ""
    last = [frame for frame in user_frames if frame.filename == user_frames[0].filename][-1]
    return f" ({last.filename}, line {last.lineno})"


@contextmanager
def blamed(who: str) -> Iterator[None]:
    """Turn any error in the block into a BitlineError that gives the user's line."""
    try:
        yield
    except BitlineError as error:
        raise type(error)(f"{error}{_line(error)}") from None
    except (Exception, SystemExit) as error:
        raise BitlineError(f"{who} raised {type(error).__name__}: {error}{_line(error)}") from error
