"""A sweep's folder: a file for each finished point, and the table that is made from them."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter

from bitline._csv import csv_rows
from bitline._files import read_bytes, replacing
from bitline.errors import BitlineError
from bitline.sweep.study import Study, value_text

FORMAT = 1
OK, DOES_NOT_FIT, INVALID, FAILED = "ok", "does not fit", "invalid", "failed"
_MAX_RESULT_BYTES = 1 << 20
_ALWAYS = "latency_us", "energy_uj", "top1", "top1_std", "area_mm2"
_REST = "throughput_per_s", "cycles", "cores_used", "arrays_used", "host_ops"
_IF_THERE = "mse", "perplexity", "perplexity_std"
# Each with the sign that makes less better.
OBJECTIVES = {"latency_us": 1, "energy_uj": 1, "area_mm2": 1, "top1": -1, "mse": 1, "perplexity": 1}


@dataclass(frozen=True)
class Result:
    status: str
    reason: str = ""
    figures: dict[str, int | float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    bitline: str = ""  # the version that made it
    format: int = FORMAT


def _path(folder: Path, key: str) -> Path:
    return folder / "points" / f"{key}.json"


def save(folder: Path, key: str, values: Mapping[str, object], result: Result) -> None:
    """The grid's values are there for people. A point is known by its key alone."""
    with replacing(_path(folder, key)) as file:
        file.write(json.dumps({"point": values} | asdict(result), default=str).encode())


def saved(folder: Path, key: str) -> Result | None:
    """None also for a damaged file, whose point is then run again."""
    try:
        table = json.loads(read_bytes(_path(folder, key), _MAX_RESULT_BYTES))
        result = TypeAdapter(Result).validate_python(table)
    except (BitlineError, ValueError, RecursionError):
        return None
    if result.format > FORMAT:
        raise BitlineError(f"{folder} has results of format {result.format}: upgrade Bitline")
    return result


def pareto_front(results: Mapping[int, Result]) -> set[int]:
    """The points than which no other is as good in every objective, and better in one."""
    numbers = [number for number, own in results.items() if own.status == OK]
    figures = (results[number].figures for number in numbers)
    costs = np.array([[sign * x.get(key, 0) for key, sign in OBJECTIVES.items()] for x in figures])
    front: list[int] = []
    for place in np.lexsort(costs.T).tolist() if numbers else ():  # none beats an earlier one
        others, own = costs[front], costs[place]
        if not ((others <= own).all(axis=1) & (others < own).any(axis=1)).any():
            front.append(place)
    return {numbers[place] for place in front}


def doubts(results: Mapping[int, Result]) -> list[str]:
    """Whatever makes some rows mean less, each said once."""
    found = [doubt for _, own in sorted(results.items()) for doubt in own.warnings]
    if others := {own.bitline for own in results.values()} - {"", version("bitline")}:
        found.append(f"some rows are from Bitline {min(others)}: delete `points` to redo them")
    return [*dict.fromkeys(found)]


def figure_names(results: Mapping[int, Result]) -> list[str]:
    extra = (key for key in _IF_THERE if any(key in own.figures for own in results.values()))
    return [*_ALWAYS, *extra, *_REST]


def write_table(path: Path, study: Study, results: Mapping[int, Result]) -> None:
    """A row for each point that has a result, in the grid's order."""
    names, front = figure_names(results), pareto_front(results)
    with csv_rows(path) as write:
        write([*study.grid, "status", *names, "pareto", "reason"])
        for number, own in sorted(results.items()):
            values: Sequence[object] = [
                x if type(x) in (int, float) else value_text(x)
                for x in study.points[number].values.values()
            ]
            figures = (own.figures.get(name, "") for name in names)
            best = value_text(number in front) if own.status == OK else ""
            write([*values, own.status, *figures, best, " ".join(own.reason.split())])
