"""A kernel's C++ sources, as a function that serves wherever a Python kernel does."""

import os
import tempfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from bitline._base.files import PathLike
from bitline._base.outputs import check_input
from bitline.errors import BitlineError
from bitline.kernel._build.builder import Kernel
from bitline.kernel._cpp import process
from bitline.kernel._cpp.calls import Calls
from bitline.kernel._tiling import functions, processes

_MAX_TIMEOUT_S = 86_400
_FLAGS = (
    "-std=c++17",
    "-O0",  # A kernel does little but wait for the builder, and this compiles fastest.
    "-Wfatal-errors",
    "-Werror=unused-value",  # NumPy's x[i, j] would otherwise pass, and mean x[j].
    "-D_GLIBCXX_ASSERTIONS",  # An index outside a vector then stops the kernel.
)


@dataclass(frozen=True)
class CppKernel:
    """A kernel in C++. It is compiled at its first call, and each call runs it in a new process."""

    sources: tuple[Path, ...]
    timeout_s: float = functions.TIMEOUT_S

    @property
    def __name__(self) -> str:
        return self.sources[0].stem

    @cached_property
    def _folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory()

    @cached_property
    def _program(self) -> Path:
        program = Path(self._folder.name, "kernel")
        folders = dict.fromkeys([functions.DATA, *(x.parent for x in self.sources)])
        includes = (f"-I{folder}" for folder in folders)
        compiler, *own_flags = processes.compiler("c++")
        # The flags in CXX come last, so that they win.
        command = [compiler, *_FLAGS, *own_flags, *includes, "-o", str(program), "-x", "c++"]
        who = f"compiling the kernel {self.sources[0]}"
        try:
            printed = processes.run(who, [*command, *self.sources], functions.COMPILE_TIMEOUT_S)
        except BitlineError as error:
            if any(functions.mentions(x, "BITLINE_KERNEL(") for x in self.sources):
                raise
            raise BitlineError(f"{error}\nA kernel ends with BITLINE_KERNEL(function).") from None
        if printed:
            processes.LOG.warning("%s", printed)
        return program

    def __call__(self, k: Kernel, *operands: Any) -> None:
        calls = Calls(k, operands)
        process.run(self._program, calls, lambda: k._trace.operations, self.timeout_s)


def from_cpp(
    source: PathLike, *more_sources: PathLike, timeout_s: float = functions.TIMEOUT_S
) -> CppKernel:
    """Return the kernel that these C++ files define, for `build`, `register` or a `kernel.py`.

    It is stopped if it adds no operation for `timeout_s` seconds.
    """
    sources = source, *more_sources
    for path in sources:
        if not isinstance(path, str | os.PathLike) or not os.path.isfile(path):
            raise BitlineError(f"cannot read the kernel {path}: there is no such file")
        check_input(path)
    if not (isinstance(timeout_s, int | float) and 0 < timeout_s <= _MAX_TIMEOUT_S):
        raise BitlineError(
            f"a timeout is above 0 and at most {_MAX_TIMEOUT_S:,} seconds, not {timeout_s!r}"
        )
    if os.name != "posix":
        raise BitlineError("kernels in C++ need a POSIX system")
    return CppKernel(tuple(Path(path).absolute() for path in sources), timeout_s)
