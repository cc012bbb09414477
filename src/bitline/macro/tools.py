"""The programs and the package that the macro tools stand on."""

import shutil
import subprocess
from pathlib import Path
from typing import Any

from bitline._base.extras import extra
from bitline.errors import BitlineError

# The packages that are not named as their programs.
_DEBIAN = {"vvp": "iverilog", "sta": "opensta"}
_DEBIAN["riscv64-unknown-elf-gcc"] = "gcc-riscv64-unknown-elf picolibc-riscv64-unknown-elf"
_LIMIT_S = 900


class ToolFailed(BitlineError):
    """This is raised when a program refuses what it was given. In a check, that is a finding."""


def klayout() -> Any:
    return extra("klayout.db", "macro")


def require(*programs: str) -> None:
    if missing := [program for program in programs if not shutil.which(program)]:
        packages = " ".join(dict.fromkeys(_DEBIAN.get(program, program) for program in missing))
        raise BitlineError(
            f"this needs {' and '.join(missing)}: on Debian or Ubuntu, run "
            f"sudo apt-get install {packages}"
        )


def run(folder: Path, *words: str, is_long: bool = False) -> str:
    """Run a program in a folder, and return what it prints. A long one has no limit of time."""
    try:
        done = subprocess.run(
            words,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            errors="replace",
            timeout=None if is_long else _LIMIT_S,
        )
    except subprocess.TimeoutExpired:
        raise ToolFailed(f"{words[0]} did not finish in {_LIMIT_S} s") from None
    except OSError as error:
        raise BitlineError(f"cannot run {words[0]}: {error.strerror}") from None
    if done.returncode:
        raise failure(words[0], done.stdout)
    return done.stdout


def failure(program: str, printed: str) -> ToolFailed:
    """Return an error with the lines of a program's output that most likely say why it failed."""
    lines = [line.strip() for line in printed.splitlines() if line.strip()]
    marks = ("error", "too small", "undefined", "unknown", "singular")
    first = next((n for n, line in enumerate(lines) if any(m in line.lower() for m in marks)), -3)
    return ToolFailed(f"{program} failed: {' | '.join(lines[first:][:3])[:400]}")
