"""Users' programs, each in a process that can be stopped along with whatever it starts."""

import logging
import os
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from bitline.errors import BitlineError

LOG = logging.getLogger("bitline.tiling")
_SHOWN_BYTES = 4000  # of what it prints


def run(who: str, command: Sequence[str | Path], timeout_s: float, cwd: Path | None = None) -> str:
    """Run a command, and return what it printed. A failure, crash or hang raises an error."""
    LOG.debug("running %s", [*map(str, command)])
    with tempfile.TemporaryFile() as output:
        try:
            process = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                cwd=cwd,
                start_new_session=True,
            )
        except OSError as error:
            raise BitlineError(f"cannot start {who} ({command[0]}): {error.strerror}") from None
        status = None
        try:
            with suppress(subprocess.TimeoutExpired):
                status = process.wait(timeout_s)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(max(output.seek(0, os.SEEK_END) - _SHOWN_BYTES, 0))
        printed = output.read().decode(errors="replace").strip()
    if status == 0:
        return printed
    if status is None:
        problem = f"hangs: it timed out after {timeout_s:g} s, and was stopped"
    elif status < 0:
        name = {int(known): known.name for known in signal.Signals}.get(-status, -status)
        problem = f"crashed with signal {name} ({signal.strsignal(-status)})"
    else:
        problem = f"failed with exit status {status}"
    last_words = f". It printed:\n{printed}" if printed else ""
    raise BitlineError(f"{who} {problem}{last_words}")
