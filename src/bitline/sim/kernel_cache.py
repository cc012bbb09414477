"""Where compiled kernels are kept, and how processes share the work of compiling them."""

import atexit
import os
import stat
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock, Timeout

from bitline._base.cores import usable_cores


def _usual_folder(function: Callable[..., Any]) -> Path | None:
    try:
        # This looks for a folder, and compiles nothing yet.
        return Path(numba.njit(cache=True)(function).stats.cache_path)
    except RuntimeError:
        return None


def _private_folder() -> str | None:
    """Return this user's temporary folder. A cache is code, so nobody else may write to it."""
    try:
        folder = Path(tempfile.gettempdir(), f"bitline-kernels-{os.geteuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError:
        return None
    others_may_write = status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    is_private = status.st_uid == os.geteuid() and not others_may_write
    return str(folder) if is_private and stat.S_ISDIR(status.st_mode) else None


def cache_folder(function: Callable[..., Any]) -> Path | None:
    """Find a folder for a kernel's machine code. Without one, each process compiles it anew."""
    if folder := _usual_folder(function):
        return folder
    if os.name == "posix" and (private := _private_folder()):
        numba.config.CACHE_DIR = private
    return _usual_folder(function)


def turn_to_compile(folder: Path | None, name: str) -> AbstractContextManager[object]:
    """Return a lock under which one process compiles a kernel, and the others then load it."""
    return FileLock(folder / f"{name}.lock") if folder else nullcontext()


def _stop(helper: subprocess.Popen[bytes], lock: FileLock) -> None:
    """End the helper. Numba moves a kernel into place whole, so none is left half written."""
    helper.kill()
    helper.wait()
    lock.release()


def compile_ahead(interpreter: Any) -> subprocess.Popen[bytes] | None:
    """If the interpreter is not compiled yet, have another process do that, and return it.

    Of many processes that start at once, only the first gets such a helper.
    """
    folder, name = cache_folder(interpreter.py_func), interpreter.py_func.__qualname__
    if not folder or any(folder.glob(f"*.{name}-*.nbi")) or usable_cores() < 2:
        return None
    lock = FileLock(folder / "helper.lock", thread_local=False)
    try:
        lock.acquire(blocking=False)
    except Timeout:
        return None
    # It must find this very Bitline, and nothing in the folder that the user is in.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))}
    command, quiet = [sys.executable, "-P", "-m", "bitline.sim.warming"], subprocess.DEVNULL
    helper = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet, env=environment)
    atexit.register(_stop, helper, lock)
    return helper
