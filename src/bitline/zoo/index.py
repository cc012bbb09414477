"""The index of a folder of programs, which lists each with its size and its checksum."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from pydantic import Field, TypeAdapter

from bitline.errors import BitlineError
from bitline.hardware.chip.keys import describe
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.container import MAX_FILE_BYTES

NAME = "index.json"
MAX_BYTES = 1 << 22
_FORMAT = 1
_Digest = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]


@dataclass(frozen=True)
class Entry:
    model: str
    chip: str  # its name, which chips with other keys may share
    chip_sha256: _Digest  # of all its keys
    # A bare name, so that no index can point out of its folder or to another host.
    file: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]{0,200}\.blp$")]
    size_bytes: Annotated[int, Field(gt=0, le=MAX_FILE_BYTES)]
    sha256: _Digest
    bitline: str  # the exact version that compiled it


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def chip_digest(chip: Chip) -> str:
    return digest(json.dumps(describe(chip), sort_keys=True).encode())


def _sealed(table: dict[str, Any]) -> bytes:
    """Return a table as JSON, with the checksum of the rest as its last key."""
    return json.dumps(table | {"sha256": digest(json.dumps(table).encode())}, indent=1).encode()


def index_bytes(entries: Sequence[Entry]) -> bytes:
    in_order = sorted(entries, key=lambda entry: entry.file)
    return _sealed({"format": _FORMAT, "programs": [*map(asdict, in_order)]})


def read_index(data: bytes, where: str) -> list[Entry]:
    """Return an index's entries. Sealing it again must give the same bytes."""
    try:
        table = json.loads(data)
        is_intact = data == _sealed({key: x for key, x in table.items() if key != "sha256"})
        version, programs = table["format"], table["programs"]
    except (ValueError, LookupError, AttributeError, RecursionError):
        raise BitlineError(f"{where} is damaged, or is not from `bitline models build`") from None
    if not is_intact:
        raise BitlineError(f"{where} has been changed: its checksum does not match")
    if version != _FORMAT:
        raise BitlineError(f"{where} has format {version!r:.20}, which needs a newer Bitline")
    try:
        return TypeAdapter(list[Entry]).validate_python(programs)
    except ValueError:
        raise BitlineError(
            f"{where} is malformed: each program needs a plain file name, a size and checksums"
        ) from None
