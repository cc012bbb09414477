"""The result of one point, and the file in which a sweep's folder keeps it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from pydantic import TypeAdapter

from bitline._base.files import read_bytes, replacing
from bitline._base.stored import stored_as, stored_fields
from bitline._base.version import exact_version
from bitline.errors import BitlineError
from bitline.sweep.accuracy import Scatter

FORMAT = 1
OK, DOES_NOT_FIT, INVALID, FAILED = "ok", "does not fit", "invalid", "failed"
POINTS = "points"
DETAIL = "with_"  # begins the name of a figure that a metric finds beside its score
SAMPLES = "samples"  # the figure that says on how many of them a point was scored
_MAX_RESULT_BYTES = 1 << 24


@stored_as("sweep result")
@dataclass(frozen=True)
class PointResult:
    status: str
    reason: str = ""
    figures: dict[str, int | float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    bitline: str = ""  # the version that made it
    format: int = FORMAT
    on_host: tuple[str, ...] = ()  # the operators that the chip does not run
    scatter: dict[str, Scatter] = field(default_factory=dict)  # of each figure of accuracy


def _path(folder: Path, key: str) -> Path:
    """Return a file for this version alone, so that no version replaces another's results."""
    return folder / POINTS / f"{key}-{exact_version()}.json"


def json_values(values: Mapping[str, object]) -> dict[str, object]:
    """Return a point's values for JSON. That has no infinity, which `max_error` can be."""
    return {name: "inf" if value == inf else value for name, value in values.items()}


def save(folder: Path, key: str, values: Mapping[str, object], result: PointResult) -> None:
    """Save a point's result. The grid's values are for people: its key alone identifies it."""
    scatter = {metric: stored_fields(each) for metric, each in result.scatter.items()}
    table = {"point": json_values(values)} | stored_fields(result) | {"scatter": scatter}
    with replacing(_path(folder, key)) as file:
        file.write(json.dumps(table, default=str).encode())


def read_result(path: Path) -> PointResult | None:
    """Return the result in a file of any version, or None if that is missing or damaged."""
    try:
        table = json.loads(read_bytes(path, _MAX_RESULT_BYTES))
        result = TypeAdapter(PointResult).validate_python(table)
    except (BitlineError, ValueError, RecursionError):
        return None
    if result.format > FORMAT:
        raise BitlineError(f"{path} is a result of format {result.format}: upgrade Bitline")
    return result


def saved(folder: Path, key: str) -> PointResult | None:
    """Return what this very version of Bitline found for a point, if it has run it."""
    result = read_result(_path(folder, key))
    return result if result and result.bitline == exact_version() else None


def other_versions(folder: Path) -> list[str]:
    """Return the other versions of Bitline that have saved results in a folder.

    Their keys cannot be matched, since each version derives a chip's figures by its own laws.
    """
    files = (folder / POINTS).glob("*.json")
    stored = (read_result(path) for path in files if not path.stem.endswith(exact_version()))
    return sorted({result.bitline for result in stored if result} - {exact_version()})


def doubts(results: Mapping[int, PointResult]) -> list[str]:
    """Return whatever makes some rows mean less, each said once."""
    said = (doubt for _, result in sorted(results.items()) for doubt in result.warnings)
    return list(dict.fromkeys(said))
