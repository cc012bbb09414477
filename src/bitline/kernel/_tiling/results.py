"""A tiling, and the six files that hold it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitline._base.arguments import whole
from bitline._base.files import replacing
from bitline._base.types import Array
from bitline.errors import BitlineError, nearest
from bitline.kernel._build.program import Launch
from bitline.kernel._tiling import struct
from bitline.kernel._tiling.operator import Operator

PARSED = "tiling_parse_result.json"
RUN_KEYS = ("block_dim", "tiling_key", "workspace")
_NAME = re.compile(r"tiling_key_(\d{1,20})_block_dim_(\d{1,20})_workspace_(\d{1,20})")


@dataclass(frozen=True)
class Tiling:
    """A tiling is the data that a kernel reads, and how many cores (`block_dim`) run it."""

    data: Array  # a record
    block_dim: int
    tiling_key: int = 0
    workspace: int = 0

    @property
    def file_name(self) -> str:
        return (
            f"tiling_data_tiling_key_{self.tiling_key}_block_dim_{self.block_dim}"
            f"_workspace_{self.workspace}.bin"
        )

    def summary(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in RUN_KEYS} | {"data": struct.plain(self.data)}

    def launch(self, op: Operator) -> Launch:
        fields = struct.plain(self.data)
        return Launch(
            op.op_type, *op.arguments(), self.block_dim, fields, self.tiling_key, op.attributes
        )


def as_tiling(data: Array, run: Mapping[str, Any], cores: int) -> Tiling:
    block_dim = whole(f"block_dim, on a chip of {cores} cores,", run.get("block_dim"), 1, cores)
    rest = (whole(key, run.get(key, 0), 0, (1 << 64) - 1) for key in RUN_KEYS[1:])
    return Tiling(data, block_dim, *rest)


def from_result(result: Any, cores: int, data: bytes | None = None) -> Tiling:
    """Check what a tiling function returned. A library gives bytes, `data`, in place of values."""
    known = (*RUN_KEYS, "struct", "data")
    if not isinstance(result, Mapping):
        raise BitlineError(
            f"a tiling function returns a dict with block_dim and data, not {result!r:.60}"
        )
    for key in result.keys() - known:
        raise BitlineError(f"a tiling function returns no '{key}': {nearest(str(key), known)}")
    values = result.get("data", {})
    layout = struct.parse(str(result["struct"])) if "struct" in result else struct.layout_of(values)
    if data is None:
        return as_tiling(struct.filled(layout, values), result, cores)
    return as_tiling(struct.from_bytes(layout, data, "the library's tiling data"), result, cores)


def from_name(path: Path) -> dict[str, int]:
    """Return the launch values that the name of a tiling's data file holds."""
    if not (match := _NAME.search(path.name)):
        raise BitlineError(
            f"{path} must keep the name that `bitline tiling` gave it, which says how to launch "
            "the kernel: tiling_data_tiling_key_K_block_dim_B_workspace_W.bin"
        )
    return dict(zip(("tiling_key", "block_dim", "workspace"), map(int, match.groups())))


def make_folder(folder: Path) -> Path:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, ValueError) as error:
        raise BitlineError(f"cannot make the folder {folder}: {error}") from None
    return folder


def write(path: Path, content: Any) -> None:
    """Write bytes as they are, and anything else as JSON."""
    with replacing(path) as file:
        file.write(
            content if isinstance(content, bytes) else f"{json.dumps(content, indent=2)}\n".encode()
        )


def save(tiling: Tiling, op: Operator, folder: Path) -> Path:
    """Write a tiling's files, remove the data files of earlier runs, and return the new one."""
    description = op.model_dump(mode="json")
    run = {"block_dim": tiling.block_dim, "tiling_key": tiling.tiling_key}
    files = {f"{key}.json": description[key] or [] for key in ("attrs", "inputs", "outputs")} | {
        PARSED: struct.described(tiling.data),
        "tiling_run_info.bin": run | {"workspaces": [tiling.workspace]},
        tiling.file_name: tiling.data.tobytes(),
    }
    make_folder(folder)
    for name, content in files.items():
        write(folder / name, content)
    for old in folder.glob("tiling_data_tiling_key_*.bin"):
        if old.name not in files and _NAME.fullmatch(old.stem.removeprefix("tiling_data_")):
            old.unlink()
    return folder / tiling.file_name
