"""Keeping copies of files that a command replaces and could not make again."""

import shutil
from collections.abc import Iterable
from itertools import count
from os.path import lexists
from pathlib import Path

from bitline._base.files import make_folder
from bitline.errors import BitlineError


def keep_earlier(folder: Path, paths: Iterable[Path]) -> Path:
    """Copy files to the first of earlier/1, earlier/2, ... that `folder` lacks, and return it."""
    names = (folder / "earlier" / str(number) for number in count(1))
    kept = next(name for name in names if not lexists(name))
    make_folder(kept)
    for path in paths:
        try:
            shutil.copyfile(path, kept / path.name)
        except OSError as error:
            raise BitlineError(f"cannot keep a copy of {path}: {error.strerror}") from None
    return kept
