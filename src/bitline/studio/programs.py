"""The compiled programs near a file, against which its code, Plan or names are checked."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path

from bitline.compiler.debug import Debug
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.container import read_file, unpack
from bitline.hardware.isa.instructions import Code, Instruction

ASSEMBLY_SUFFIXES = ".s", ".asm", ".bls"
_BASE_COMMENT = re.compile(r"^[ \t]*#[ \t]*base:[ \t]*(\S.*?)[ \t]*$", re.MULTILINE)
# A program that nobody named is read on a guess, which must stay cheap.
_MOST_GUESSES, _MOST_GUESSED_BYTES = 12, 1 << 28
_LEAST_LIKENESS = 0.5


@dataclass(frozen=True, eq=False)
class Base:
    path: Path
    binary: Binary
    debug: Debug

    @cached_property
    def instructions(self) -> set[Instruction]:
        return {step for queue in self.binary.code.queues for step in queue.body}

    @cached_property
    def operands(self) -> set[object]:
        return {(step.writes, step.reads) for step in self.instructions}


@lru_cache(_MOST_GUESSES + 2)
def _read(path: Path, _version: object) -> Base:
    binary, blobs = read_file(path, unpack)
    return Base(path, binary, Debug(blobs, binary))


def read_base(path: Path) -> Base:
    """Return a program, which is read again only if its file has changed."""
    try:
        status = path.stat()
    except (OSError, ValueError):
        raise BitlineError(f"cannot read {path}: there is no such file") from None
    return _read(path, (status.st_ino, status.st_mtime_ns, status.st_size))


def base_comment(text: str) -> tuple[int, str] | None:
    """Return the line, from 0, and the path of a comment such as `# base: model.blp`."""
    found = _BASE_COMMENT.search(text)
    return (text.count("\n", 0, found.start()), found[1]) if found else None


def named_base(path: Path, text: str) -> Base | None:
    """Return the program that a file names in a comment, if it names one."""
    comment = base_comment(text)
    return read_base(path.parent / comment[1]) if comment else None


def nearby(path: Path) -> Iterator[Base]:
    """Yield the programs in a file's folder and in `build` there: its namesake, then the newest."""
    ranks = {}
    for folder in path.parent, path.parent / "build":
        with suppress(OSError, ValueError):
            for file in folder.glob("*.blp"):
                is_namesake = file.stem == path.name.partition(".")[0]
                if os.path.isfile(file) and (
                    is_namesake or file.stat().st_size <= _MOST_GUESSED_BYTES
                ):
                    ranks[file] = not is_namesake, -file.stat().st_mtime_ns
    for file in sorted(ranks, key=ranks.__getitem__)[:_MOST_GUESSES]:
        with suppress(BitlineError):
            yield read_base(file)


def base_of_code(path: Path, code: Code) -> Base | None:
    """Return the nearby program from which this code was most likely edited."""
    steps = [step for queue in code.queues for step in queue.body if step.writes or step.reads]

    def likeness(base: Base) -> tuple[float, int]:
        """Operands come first, since an edit may well change every wait."""
        alike = sum((step.writes, step.reads) in base.operands for step in steps)
        return alike / max(len(steps), 1), sum(step in base.instructions for step in steps)

    best = max(nearby(path), key=likeness, default=None)
    return best if best and likeness(best)[0] >= _LEAST_LIKENESS else None
