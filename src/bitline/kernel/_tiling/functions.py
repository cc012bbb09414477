"""Finding an operator's tiling function, building it from sources, and calling it."""

import hashlib
import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from bitline._base.files import read_bytes
from bitline._base.outputs import check_input
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.chip.schema import Chip
from bitline.kernel._errors import blamed
from bitline.kernel._tiling import child, processes
from bitline.kernel._tiling.operator import Operator
from bitline.kernel._tiling.processes import LOG
from bitline.kernel._tiling.results import Tiling, from_result, make_folder, write

DATA = Path(__file__).parents[1] / "data"
TIMEOUT_S = 10
_GRACE_S = 10
COMPILE_TIMEOUT_S = 300
_MAX_SOURCE_BYTES = 64 << 20
_SOURCES, _HEADERS = (".c", ".cc", ".cpp", ".cxx"), (".h", ".hpp")
_PARTS = ("src", "lib", "op_host", "op_kernel", "op_tiling", "op_impl")  # of an operator's folder
_SEARCHED_DEPTH = 4
Function = Path | Callable[[Any], Any]


def _plain(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "")


def _operator_files(folder: Path) -> list[Path]:
    paths = [*folder.glob("*"), *(x for part in _PARTS for x in (folder / part).rglob("*"))]
    suffixes = *_SOURCES, *_HEADERS, ".so"
    relevant = (x for x in paths if x.suffix in suffixes or x.name in ("tiling.py", "kernel.py"))
    return sorted(x for x in relevant if not x.name.startswith(".") and os.path.isfile(x))


def files_of(root: Path, op_type: str) -> list[Path]:
    """Return the files of the nearest folder under `root` named for the operator, or of `root`."""
    if os.path.isfile(root):
        return [root]
    if not os.path.isdir(root):
        raise BitlineError(f"there is no folder or file {root}")
    for depth in range(1, _SEARCHED_DEPTH + 1):
        for folder in sorted(root.glob("/".join("*" * depth))):
            if _plain(folder.name) == _plain(op_type) and (files := _operator_files(folder)):
                return files
    return _operator_files(root)


def mentions(source: Path, text: str) -> bool:
    return text.encode() in read_bytes(source, _MAX_SOURCE_BYTES)


def kernel_sources(files: list[Path]) -> list[Path]:
    """Return the C++ sources among an operator's files that make its kernel."""
    sources = (x for x in files if x.suffix in _SOURCES and x.suffix != ".c")
    marks = "bitline_kernel.h", "BITLINE_KERNEL("
    return [x for x in sources if any(mentions(x, mark) for mark in marks)]


def _without_kernel(files: list[Path]) -> list[Path]:
    """Return an operator's files but for its C++ kernel, unless that also holds the tiling."""
    apart = [x for x in kernel_sources(files) if not mentions(x, "BITLINE_SET_TILING")]
    return [x for x in files if x not in apart]


def compiled(files: list[Path], folder: Path, again: bool) -> Path | None:
    """Compile the sources among the files into a library, and return it; None without sources.

    Unless `again` is set, a library that was built from the same files is used as it is.
    """
    files = _without_kernel(files)
    sources = [x.resolve() for x in files if x.suffix in _SOURCES]
    if not sources:
        return None
    library, stamp = folder / "libtiling.so", folder / "sources.txt"
    texts = (read_bytes(x, _MAX_SOURCE_BYTES) for x in files if x.suffix in _SOURCES + _HEADERS)
    names = os.fsencode("\n".join(map(str, sources)))
    digest = hashlib.sha256(b"".join(texts))
    state = b"%s\n%s" % (digest.hexdigest().encode(), names)
    old = read_bytes(stamp, _MAX_SOURCE_BYTES) if library.is_file() and stamp.is_file() else b""
    if not again and old.partition(b"\n")[2] == names:
        if old != state:
            warnings.warn(
                f"the sources have changed since {library} was built, and it is used as it is: "
                "pass --recompile-tiling to build it again",
                BitlineWarning,
                stacklevel=2,
            )
        return library
    LOG.info("compiling %s", ", ".join(x.name for x in sources))
    is_c = all(x.suffix == ".c" for x in sources)
    compiler = processes.compiler("c" if is_c else "c++")
    includes = dict.fromkeys(
        f"-I{include}" for include in (DATA, *(x.resolve().parent for x in files))
    )
    inputs = (word for x in sources for word in ("-x", "c" if x.suffix == ".c" else "c++", str(x)))
    with tempfile.TemporaryDirectory(dir=make_folder(folder)) as draft:
        made = Path(draft, library.name).resolve()
        flags = "-shared", "-fPIC", "-O1", "-g", "-o", str(made)
        command = [*compiler, *flags, *includes, *inputs, "-lm"]
        if printed := processes.run("compiling the tiling", command, COMPILE_TIMEOUT_S):
            LOG.warning("%s", printed)
        made.replace(library)
    write(stamp, state)
    return library


def _built(files: list[Path]) -> Path | None:
    """Return the library or Python file among the files that needs no compiling, if any."""
    if (
        len(files) == 1
        and files[0].name != "kernel.py"
        and files[0].suffix not in _SOURCES + _HEADERS
    ):
        return files[0]
    candidates = [x for x in files if x.name == "tiling.py" or x.suffix == ".so"]
    if len(candidates) > 1:
        raise BitlineError(
            f"{candidates[0]} and {candidates[1]} could both be the tiling: give the path of one"
        )
    return candidates[0] if candidates else None


def find(root: Path, op_type: str, build: Path, installed: bool, again: bool = False) -> Path:
    """Return the file of an operator's tiling function, and build it if that is needed.

    An installed operator's library comes before its sources, and a repository's after them.
    """
    files = files_of(root, op_type)
    for path in files:
        check_input(path)
    if installed:
        function = _built(files) or compiled(files, build, True)
    else:
        function = compiled(files, build, again) or _built(files)
    if function is None:
        raise BitlineError(
            f"{root} has no tiling for {op_type}: it needs a .so file, a tiling.py, or C or C++ "
            "sources, in it or in a folder named for the operator"
        )
    return function


def _in_child(path: Path, request: dict[str, Any], timeout_s: float) -> Tiling:
    """Call a tiling function in a child process, which may crash or hang without harm."""
    who = f"the tiling {'function' if path.suffix == '.py' else 'library'} {path}"
    if not os.path.isfile(path):
        raise BitlineError(f"cannot load {who}: there is no such file")
    with tempfile.TemporaryDirectory() as folder:
        asked, answered = Path(folder, "request.json"), Path(folder, "answer.json")
        write(asked, request)
        arguments = path.absolute(), asked, answered, str(int(timeout_s) + _GRACE_S)
        command = sys.executable, "-P", "-B", "-u", child.__file__, *arguments
        if printed := processes.run(who, command, timeout_s):
            LOG.info("%s printed:\n%s", who, printed)
        if not answered.exists():
            raise BitlineError(f"{who} crashed: it ended its process instead of returning")
        answer = json.loads(answered.read_bytes())
    if "error" in answer:
        hint = ". Build it against bitline_tiling.h: libraries built against CANN do not load"
        raise BitlineError(f"{who} {answer['error']}{hint if 'foreign' in answer else ''}")
    try:
        data = bytes(answer["bytes"]) if "bytes" in answer else None
        return from_result(answer["result"], request["cores"], data)
    except BitlineError as error:
        raise BitlineError(f"{who} gave a wrong result: {error}") from None


def call(function: Function, op: Operator, chip: Chip, timeout_s: float = TIMEOUT_S) -> Tiling:
    """Call a tiling function. One in a file runs in a child process, as it may crash or hang."""
    request = op.request(chip)
    LOG.debug("the tiling function is given %s", json.dumps(request))
    if isinstance(function, Path):
        return _in_child(function, request, timeout_s)
    with blamed("the tiling function"):
        return from_result(function(child.context_of(request)), chip.cores)
