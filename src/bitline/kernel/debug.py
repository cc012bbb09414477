"""The tiling debugger from Python, with the calls of `ascendebug`."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from bitline._base.files import PathLike
from bitline.data.samples import as_array
from bitline.errors import BitlineError
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import Chip
from bitline.kernel._tiling import functions, results
from bitline.kernel._tiling.operator import Operator, as_operator
from bitline.kernel._tiling.workspace import WORK_DIR, Workspace

__all__ = [
    "DebugOp",
    "OpExecutor",
    "TilingInfo",
    "create_debug_op",
    "create_op_executor",
    "include_dir",
]


@dataclass(frozen=True)
class TilingInfo:
    tiling_bin: str  # the path of the packed struct
    tiling_workspace: int  # in bytes
    block_num: int
    tiling_key: int


def _path(path: PathLike) -> Path:
    try:
        return Path(path)
    except TypeError:
        raise BitlineError(f"expected a path, not {path!r:.60}") from None


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value


def _type_name(dtype: Any) -> Any:
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype


class DebugOp:
    """This is an operator's description. Each call adds to it, and returns it."""

    def __init__(self, op_type: str, chip: Chip) -> None:
        self._chip = chip
        self._file: dict[str, Any] = {"op_type": op_type, "inputs": [], "outputs": [], "attrs": []}
        self._data: dict[str, bytes] = {}  # by file name

    def _add(self, role: str, name: str, dtype: Any, **rest: Any) -> Self:
        rest = {key: _plain(value) for key, value in rest.items()}
        self._file[role].append({"name": name, "dtype": _type_name(dtype), **rest})
        return self

    def _tensor(self, role: str, name: str, array: Any) -> Self:
        values = as_array(array, f"the tensor '{name}'")
        file = f"data/{role}_{len(self._file[role])}.bin"  # a name could lead out of the folder
        self._data[file] = values.astype(values.dtype.name).tobytes()
        return self._add(role, name, values.dtype, shape=values.shape, data_file=file)

    def _custom(self, role: str, name: str, dtype: str, shape: Any, file: PathLike) -> Self:
        path = str(_path(file).absolute()) if file else ""
        return self._add(role, name, dtype, shape=shape, data_file=path)

    def tensor_input(self, name: str, array: Any) -> Self:
        return self._tensor("inputs", name, array)

    def tensor_output(self, name: str, array: Any) -> Self:
        """Add an output, with the array as its golden data."""
        return self._tensor("outputs", name, array)

    def scalar_input(self, name: str, dtype: str, value: float) -> Self:
        return self._add("inputs", name, dtype, shape=None, data_value=value)

    def custom_input(self, name: str, dtype: str, shape: Any, data_file: PathLike = "") -> Self:
        return self._custom("inputs", name, dtype, shape, data_file)

    def custom_output(self, name: str, dtype: str, shape: Any, data_file: PathLike = "") -> Self:
        return self._custom("outputs", name, dtype, shape, data_file)

    def attr(self, name: str, dtype: str, value: Any) -> Self:
        return self._add("attrs", name, dtype, value=value)

    def _operator(self) -> Operator:
        return as_operator(self._file, "the operator")


class OpExecutor:
    """This runs an operator's tiling, and writes the results to WORK_DIR/OP_TYPE/tiling."""

    def __init__(self, debug_op: DebugOp, work_dir: Path) -> None:
        self._op, self._work_dir = debug_op, work_dir

    def _space(self, root: Path | None = None) -> Workspace:
        return Workspace(self._op._operator(), self._op._chip, self._work_dir, root)

    def _run(self, space: Workspace, function: functions.Function) -> TilingInfo:
        tiling = functions.call(function, space.op, space.chip)
        path = results.save(tiling, space.op, space.folder / "tiling")
        for name, content in self._op._data.items():
            results.make_folder((space.folder / name).parent)
            results.write(space.folder / name, content)
        results.write(space.folder / "operator.json", space.op.model_dump(mode="json"))
        return TilingInfo(str(path), tiling.workspace, tiling.block_dim, tiling.tiling_key)

    def run_custom_tiling(self, customize_path: PathLike) -> TilingInfo:
        """Run the tiling of the operator that is installed in that folder."""
        space = self._space(_path(customize_path))
        return self._run(space, space.function())

    def compile_ops_adv_tiling(self, repo_path: PathLike) -> str:
        """Build the operator's C or C++ sources, and return the path of the library."""
        space = self._space()
        files = functions.files_of(_path(repo_path), space.op.op_type)
        if not (library := functions.compiled(files, space.folder / "build", again=True)):
            raise BitlineError(f"{repo_path} has no C or C++ sources for {space.op.op_type}")
        return str(library)

    def run_tiling(self, so_path: Any) -> TilingInfo:
        """Run a library, a Python file that defines `tiling`, or such a function itself."""
        return self._run(self._space(), so_path if callable(so_path) else _path(so_path))

    def run_ops_adv_tiling(self) -> TilingInfo:
        """Run the tiling of the built-in library."""
        space = self._space()
        return self._run(space, space.function())


def create_debug_op(op_type: str, core_type: str, chip_version: Chip | PathLike) -> DebugOp:
    """Start an operator's description. `core_type` has no effect: every core has both units."""
    as_operator({"op_type": op_type, "inputs": [], "outputs": [None]}, "the operator")
    return DebugOp(op_type, load_chip(chip_version))


def create_op_executor(debug_op: DebugOp, work_dir: PathLike = "") -> OpExecutor:
    if not isinstance(debug_op, DebugOp):
        raise BitlineError("an executor is for what create_debug_op returns")
    return OpExecutor(debug_op, _path(work_dir or WORK_DIR).absolute())


def include_dir() -> str:
    """Return the folder of bitline_tiling.h."""
    return str(functions.DATA)
