"""Writing a macro's folder without losing anything that a user put there.

The manifest holds a digest of each file that the build wrote, by which a later one tells an edit.
"""

import hashlib
import json
import os
import shlex
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from bitline._base.earlier import keep_earlier
from bitline._base.files import make_folder, read_bytes, replacing
from bitline.errors import BitlineError, BitlineWarning
from bitline.macro.library import DATA, MAX_FILE_BYTES

MANIFEST = "macro.json"
_DIGESTS = "sha256"


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _json(table: Mapping[str, Any]) -> bytes:
    return (json.dumps(table, indent=2) + "\n").encode()


def _stored_manifest(folder: Path) -> dict[str, Any] | None:
    """Return the manifest of an earlier build, or None if the folder holds no macro."""
    try:
        table = json.loads(read_bytes(folder / MANIFEST, MAX_FILE_BYTES))
    except (BitlineError, ValueError, RecursionError):
        return None
    is_manifest = isinstance(table, dict) and {"format", "figures", "chip"} <= table.keys()
    return table if is_manifest and isinstance(table.get(_DIGESTS, {}), dict) else None


def was_built_with(folder: Path, name: str) -> bool:
    """Tell whether a folder's build wrote a file, which that of an earlier release may not have."""
    return name in (_stored_manifest(folder) or {}).get(_DIGESTS, {})


def _is_as_built(name: str, data: bytes, stored: Mapping[str, Any]) -> bool:
    if name == MANIFEST:  # whose digest covers all but the digests
        data = _json({key: value for key, value in stored.items() if key != _DIGESTS})
    return bool(_digest(data) == stored.get(_DIGESTS, {}).get(name))


def _refusal(folder: Path, edited: list[str], sources: Mapping[str, Path]) -> BitlineError:
    advice = "move your work away, or choose another folder"
    if sources.keys() >= set(edited):
        flags = (f"--{Path(name).stem} {shlex.quote(str(folder / name))}" for name in edited)
        advice = f"build from it with {' '.join(flags)}, or choose another folder"
    return BitlineError(f"a build would replace your {', '.join(edited)} in {folder}: {advice}")


def _worth_keeping(
    folder: Path, files: Mapping[str, bytes], sources: Mapping[str, Path]
) -> list[str]:
    """Return the files to copy before they are replaced, and refuse to replace an edited one."""
    stored = _stored_manifest(folder)
    keep: list[str] = []
    edited: list[str] = []
    supplied = {path.read_bytes() for path in DATA.rglob("*.toml")}
    for name, new in files.items():
        path = folder / name
        if not os.path.lexists(path) or (old := read_bytes(path, MAX_FILE_BYTES)) == new:
            continue
        if stored is None:
            raise BitlineError(
                f"{folder} holds a {name} that is no part of a macro: choose another folder"
            )
        if path.is_symlink():  # a build makes no links, and would write through this one
            edited.append(name)
        elif name in sources:
            # The copy of a user's cell or technology may be the last that is left.
            if old not in supplied:
                (keep if _is_as_built(name, old, stored) else edited).append(name)
        elif _DIGESTS not in stored:  # so an edit cannot be told
            keep.append(name)
        elif not _is_as_built(name, old, stored):
            edited.append(name)
    if edited:
        raise _refusal(folder, edited, sources)
    return keep


def write_folder(
    folder: Path,
    manifest: Mapping[str, Any],
    files: Mapping[str, bytes],
    sources: Mapping[str, Path],
) -> None:
    """Write a macro's files, of which those in `sources` are copies, and then its manifest."""
    # A source that lies in the folder itself is the user's, and so gets no digest.
    originals = {name for name in sources if (folder / name).resolve() == sources[name].resolve()}
    files = {name: data for name, data in files.items() if name not in originals}
    digests = {name: _digest(data) for name, data in (files | {MANIFEST: _json(manifest)}).items()}
    # The manifest goes last, so that an interrupted build can be run again.
    files[MANIFEST] = _json({**manifest, _DIGESTS: digests})
    if names := _worth_keeping(folder, files, sources):
        kept = keep_earlier(folder, (folder / name for name in names))
        warnings.warn(f"{kept} keeps the earlier {', '.join(names)}", BitlineWarning, stacklevel=2)
    make_folder(folder)
    for name, data in files.items():
        with replacing(folder / name) as file:
            file.write(data)
