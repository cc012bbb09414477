"""An operator's inputs and golden outputs: from its files, its script, or its reference."""

import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.files import read_bytes
from bitline._base.outputs import check_input
from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.kernel._build.program import MAX_OPERAND_BYTES
from bitline.kernel._errors import blamed
from bitline.kernel._tiling import processes
from bitline.kernel._tiling.operator import Operand, Operator, flat, map_operands
from bitline.kernel._tiling.results import make_folder

_SCRIPT_TIMEOUT_S = 600
Reference = Callable[..., Any]


@dataclass(frozen=True)
class Data:
    inputs: dict[str, Array]
    golden: dict[str, Array]
    source: str  # of the golden data


def generate(op: Operator, file: Path, folder: Path) -> None:
    """Run the operator's data script, if its file asks for that."""
    if not (op.gen_data and op.data_script):
        return
    script = (file.parent / op.data_script).absolute()
    if not os.path.isfile(script):
        raise BitlineError(f"cannot run the data_script {script}: there is no such file")
    check_input(script)
    runner = {".py": [sys.executable, "-B"], ".sh": ["sh"]}.get(script.suffix, [])
    command = [*runner, str(script), str(file.absolute()), str(make_folder(folder).absolute())]
    if printed := processes.run(f"the data_script {script}", command, _SCRIPT_TIMEOUT_S, folder):
        processes.LOG.info("%s", printed)


def _read(x: Operand, folders: Sequence[Path]) -> Array:
    """Read an operand's raw values from the first of the folders that has its file."""
    paths = [folder / str(x.data_file) for folder in folders]
    path = next((candidate for candidate in paths if os.path.exists(candidate)), paths[0])
    content = read_bytes(path, MAX_OPERAND_BYTES)
    if len(content) != x.size_bytes:
        raise BitlineError(
            f"{path} has {len(content)} bytes, and '{x.name}' ({x.dtype}{list(x.shape or ())}) "
            f"takes {x.size_bytes} as raw values"
        )
    return np.frombuffer(content, x.dtype).reshape(x.shape)


def _random(x: Operand, random: np.random.Generator) -> Array:
    if "float" in x.dtype:
        return np.asarray(random.standard_normal(x.shape or (), np.float32), x.dtype)
    low, high = {"bool": (0, 2), "uint8": (0, 256)}.get(x.dtype, (-128, 128))
    return np.asarray(random.integers(low, high, x.shape, np.int16), x.dtype)


def results_of(
    reference: Reference, arguments: Sequence[Any], attrs: dict[str, Any]
) -> list[Array]:
    """Call a reference, and return its results as a flat list of arrays.

    A reference returns an array, or a tuple of arrays and of lists of them.
    """
    with blamed("the reference"), np.errstate(all="ignore"):
        returned = reference(*arguments, **attrs)
        parts = returned if isinstance(returned, tuple | list) else [returned]
        arrays = [
            np.asarray(x) for part in parts for x in (part if isinstance(part, list) else [part])
        ]
    if not arrays or any(x.dtype.kind not in "biuf" for x in arrays):
        raise BitlineError(f"a reference returns arrays of numbers, not {returned!r:.60}")
    return arrays


def load(op: Operator, file: Path, folder: Path, reference: Reference | None) -> Data:
    """Return an operator's inputs and golden outputs.

    An operand without a `data_file` is made up, as all are under `gen_data` without a script.
    """
    generate(op, file, folder)
    folders = [folder, file.parent] if op.gen_data else [file.parent]
    reads = bool(op.data_script) or not op.gen_data
    random = np.random.default_rng(0)
    tensors = [x for x in flat(op.given) if x.shape is not None]
    inputs = {
        x.name: _read(x, folders) if reads and x.data_file else _random(x, random) for x in tensors
    }
    outputs = [x for x in flat(op.outputs) if x.shape is not None]
    golden = {x.name: _read(x, folders) for x in outputs if reads and x.data_file and not x.ignore}
    if golden and (unfiled := [x.name for x in tensors if not x.data_file]):
        raise BitlineError(
            f"the golden data is from a file, so '{unfiled[0]}' needs a data_file too"
        )
    missing = [x for x in outputs if x.name not in golden and not x.ignore]
    if not missing:
        return Data(inputs, golden, "its files")
    if reference is None:
        raise BitlineError(
            f"'{missing[0].name}' has no golden data: give it a data_file, or define "
            "reference(*inputs) beside the kernel"
        )
    arguments = map_operands(op.given, lambda x: inputs.get(x.name, x.argument))
    made = dict(zip((x.name for x in outputs), results_of(reference, arguments, op.attributes)))
    for x in missing:
        if x.name not in made or made[x.name].size != np.prod(x.shape or ()):
            raise BitlineError(f"the reference gives no result of the size of '{x.name}'")
        with np.errstate(all="ignore"):
            golden[x.name] = made[x.name].astype(x.dtype).reshape(x.shape)
    return Data(inputs, golden, "the reference")
