"""Users' programs, each in a process that can be stopped along with whatever it starts."""

import logging
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Literal

from bitline.errors import BitlineError

LOG = logging.getLogger("bitline.tiling")
_SHOWN_BYTES = 4000  # of what it prints
_COMPILERS = {"c": ("CC", "cc"), "c++": ("CXX", "c++")}  # the variable, and its default


def compiler(language: Literal["c", "c++"]) -> list[str]:
    """Return the command that compiles a language, with any flags that its variable gives."""
    variable, usual = _COMPILERS[language]
    named = os.environ.get(variable, "").strip() or usual
    command = [named] if shutil.which(named) else named.split()  # Its path may have spaces.
    if not shutil.which(command[0]):
        raise BitlineError(
            f"there is no {language.upper()} compiler '{named}': install GCC or Clang, or name a "
            f"compiler in {variable}"
        )
    return command


def start(
    who: str,
    command: Sequence[str | Path],
    output: IO[bytes] | int,
    descriptors: Sequence[int] = (),
    cwd: Path | None = None,
) -> "subprocess.Popen[bytes]":
    """Start a command that prints to `output`, and inherits the open files `descriptors`."""
    LOG.debug("running %s", [*map(str, command)])
    try:
        return subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=subprocess.STDOUT,
            cwd=cwd,
            pass_fds=descriptors,
            start_new_session=True,
        )
    except OSError as error:
        raise BitlineError(f"cannot start {who} ({command[0]}): {error.strerror}") from None


def stop(process: "subprocess.Popen[bytes]") -> None:
    """End a process that `start` gave, and all that it has started."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def crash(number: int) -> str:
    """Say that a process was ended by the signal of this number."""
    name = {int(known): known.name for known in signal.Signals}.get(number, number)
    return f"crashed with signal {name} ({signal.strsignal(number)})"


def last_words(printed: bytes) -> str:
    """Return the end of what a process printed, as the end of an error's message."""
    text = printed[-_SHOWN_BYTES:].decode(errors="replace").strip()
    return f". It printed:\n{text}" if text else ""


def run(who: str, command: Sequence[str | Path], timeout_s: float, cwd: Path | None = None) -> str:
    """Run a command, and return what it printed. A failure, crash or hang raises an error."""
    with tempfile.TemporaryFile() as output:
        process = start(who, command, output, cwd=cwd)
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout_s)
        finally:
            stop(process)
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        printed = output.read()
    if status == 0:
        return printed.decode(errors="replace").strip()
    if status is None:
        problem = f"hangs: it timed out after {timeout_s:g} s, and was stopped"
    elif status < 0:
        problem = crash(-status)
    else:
        problem = f"failed with exit status {status}"
    raise BitlineError(f"{who} {problem}{last_words(printed)}")
