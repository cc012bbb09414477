"""Where Numba keeps compiled kernels when the install and the home folder are read-only."""

import os
import stat
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba


def _has_folder(function: Callable[..., Any]) -> bool:
    try:
        numba.njit(cache=True)(function)  # which looks for a folder, and compiles nothing yet
    except RuntimeError:
        return False
    return True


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


def prepare_cache(function: Callable[..., Any]) -> bool:
    """Find a folder for a kernel's machine code. Without one, each process compiles it anew."""
    if _has_folder(function):
        return True
    if os.name == "posix" and (folder := _private_folder()):
        numba.config.CACHE_DIR = folder
    return _has_folder(function)
