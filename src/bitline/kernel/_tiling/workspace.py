"""An operator on a chip with its work folder, and where its tiling and its kernel come from."""

import os
import runpy
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitline._base.files import read_bytes
from bitline._base.outputs import check_input
from bitline.errors import BitlineError, BitlineWarning, nearest
from bitline.hardware.chip.schema import Chip
from bitline.kernel._cpp.kernel import CppKernel, from_cpp
from bitline.kernel._errors import blamed
from bitline.kernel._library import OPERATORS
from bitline.kernel._tiling import functions, struct
from bitline.kernel._tiling.child import MAX_DATA_BYTES
from bitline.kernel._tiling.operator import Operator, flat, read_json
from bitline.kernel._tiling.results import PARSED, RUN_KEYS, Tiling, as_tiling, from_name

WORK_DIR = "debug_workspace"
_MAX_PYTHON_BYTES = 16 << 20


@dataclass(frozen=True)
class Implementation:
    source: str
    kernel: Callable[..., object]
    reference: Callable[..., Any] | None
    tunable: Sequence[str] | None


def run_python(path: Path) -> dict[str, Any]:
    """Run a user's file, which may import the files beside it, and return its names."""
    read_bytes(path, _MAX_PYTHON_BYTES)
    if functions.kernel_sources([path]):
        raise BitlineError(f"{path} is C++: give the kernel.py that registers it with from_cpp")
    imported = set(sys.modules)
    sys.path.insert(0, folder := str(path.absolute().parent))
    try:
        with blamed(str(path)):
            names = runpy.run_path(str(path))
    finally:
        sys.path.remove(folder)
    for module in sys.modules.keys() - imported:
        check_input(getattr(sys.modules[module], "__file__", None) or path)
    return names


@dataclass(frozen=True)
class Workspace:
    """A workspace is an operator on a chip, with the folders of its sources and its results."""

    op: Operator
    chip: Chip
    work_dir: Path
    root: Path | None = None  # of the operator's own files; without it, the built-in library serves
    installed: bool = True
    recompile: bool = False
    timeout_s: float = functions.TIMEOUT_S

    @property
    def folder(self) -> Path:
        return self.work_dir / self.op.op_type

    def _built_in(self) -> Mapping[str, Any]:
        if (name := self.op.op_type) not in OPERATORS:
            raise BitlineError(
                f"the built-in library has no operator {name}: {nearest(name, OPERATORS)} "
                "(for your own, give --customize-path or --repo-path)"
            )
        for x in flat(self.op.given + self.op.outputs):
            if any(mark in x.format.upper() for mark in ("FRACTAL", "NZ", "C0")):
                raise BitlineError(f"'{x.name}' has the format {x.format}, and {name} takes ND")
        return vars(OPERATORS[name])

    def function(self) -> functions.Function:
        if self.root is None:
            built_in: functions.Function = self._built_in()["tiling"]
            return built_in
        build = self.folder / "build"
        return functions.find(self.root, self.op.op_type, build, self.installed, self.recompile)

    def tiling(self) -> Tiling:
        return functions.call(self.function(), self.op, self.chip, self.timeout_s)

    def by_hand(self, path: Path) -> Tiling:
        """Read a tiling that a user wrote. The tiling function runs only to fill in its gaps."""
        given = read_json(path)
        if not isinstance(given, dict):
            raise BitlineError(f"{path} must hold one JSON object, with a value for each field")
        run = {key: given.pop(key) for key in RUN_KEYS if not isinstance(given.get(key, {}), dict)}
        typed = bool(given) and struct.is_described(given)
        alone = self.root is None and self.op.op_type not in OPERATORS
        base = None if typed and ("block_dim" in run or alone) else self.tiling()
        try:
            if base and not (typed and not given.keys() < set(base.data.dtype.names or ())):
                data = struct.filled(base.data.dtype, struct.plain(base.data), given)
            else:
                data = struct.filled(struct.layout_of(given), given)
            defaults = base.summary() if base else {"block_dim": 1}
            return as_tiling(data, defaults | run, self.chip.cores)
        except BitlineError as error:
            raise BitlineError(f"{path}: {error}") from None

    def saved(self, path: Path) -> Tiling:
        """Read a tiling's data file.

        The fields' names come from the file beside it, or else from the tiling function.
        """
        data = read_bytes(path, MAX_DATA_BYTES)
        run = from_name(path)
        if (parsed := path.with_name(PARSED)).exists():
            fields = read_json(parsed)
            try:
                layout = struct.layout_of(fields)
            except BitlineError as error:
                raise BitlineError(f"{parsed}: {error}") from None
        else:
            layout = self.tiling().data.dtype
        record = struct.from_bytes(layout, data, str(path))
        if run["block_dim"] > self.chip.cores:
            raise BitlineError(
                f"{path} has a block_dim of {run['block_dim']}, and {self.chip.name} has "
                f"{self.chip.cores} core{'s' if self.chip.cores > 1 else ''}: tile for this chip"
            )
        return as_tiling(record, run, self.chip.cores)

    def implementation(self, beside: Path, timeout_s: float | None = None) -> Implementation:
        """Return the operator's kernel and reference, from its files or the built-in library.

        Without a `root`, the folder `beside` is searched for an operator that is not built in.
        `timeout_s` replaces the time limit of a kernel in C++.
        """
        name = self.op.op_type
        root = self.root or beside
        files = functions.files_of(root.parent if root.is_file() else root, name)
        python = next((x for x in files if x.name == "kernel.py"), None)
        cpp = functions.kernel_sources(files)
        path = python or next(iter(cpp), None)
        names: Mapping[str, Any]
        if name in OPERATORS and not (path and self.root):
            if path:
                message = f"{name} is built in: to run {path} instead, give --customize-path"
                warnings.warn(message, BitlineWarning, stacklevel=2)
            source = "the built-in library"
            names = self._built_in()
        elif path:
            source = str(path)
            names = run_python(python) if python else {}
            if cpp and "kernel" not in names:
                reference = getattr(OPERATORS.get(name), "reference", None)
                names = {"kernel": from_cpp(*cpp), "reference": reference, **names}
        else:
            raise BitlineError(
                f"{name} is not built in, and {root} has no kernel.py or C++ kernel for it: give "
                "its folder with --customize-path or --repo-path"
            )
        if not callable(names.get("kernel")):
            raise BitlineError(f"{source} defines no function kernel(k, *inputs, *outputs)")
        tunable = names.get("TUNABLE")
        is_names = isinstance(tunable, list | tuple) and all(isinstance(x, str) for x in tunable)
        if tunable is not None and not is_names:
            raise BitlineError(f"{source}: TUNABLE is a list of fields' names, not {tunable!r:.60}")
        kernel = names["kernel"]
        if isinstance(kernel, CppKernel):
            source = ", ".join(map(os.path.relpath, kernel.sources))
            if timeout_s is not None:
                kernel = from_cpp(*kernel.sources, timeout_s=timeout_s)
        return Implementation(source, kernel, names.get("reference"), tunable)
