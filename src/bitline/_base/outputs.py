"""Keeping a command's outputs apart from its inputs.

Many inputs are named only inside other inputs, as a chip file names the file that it extends. So a
command reserves its outputs before it reads anything, and each reader calls `check_input`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from bitline.errors import BitlineError

_RESERVED: ContextVar[list[Path]] = ContextVar("reserved outputs")


class OutputIsInput(BitlineError):
    """Writing an output would destroy a file that the same command reads."""

    def __init__(self, output: Path) -> None:
        super().__init__(f"{output} is an input of this command: choose another output")


@contextmanager
def one_command() -> Iterator[None]:
    """Keep the outputs that are reserved in this block until it ends."""
    token = _RESERVED.set([])
    try:
        yield
    finally:
        _RESERVED.reset(token)


def reserve(output: Path) -> None:
    """Make it an error for the running command to read `output`."""
    if os.path.isfile(output):
        _RESERVED.get([]).append(output)


def check_input(path: str | os.PathLike[str]) -> None:
    """Refuse a file that the running command is to write, under this name or through a link."""
    for output in _RESERVED.get([]):
        if os.path.isfile(path) and os.path.samefile(path, output):
            raise OutputIsInput(output)
