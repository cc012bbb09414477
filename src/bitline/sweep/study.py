"""A study file, and the points of its grid."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from itertools import product
from math import isfinite, prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bitline._base.files import read_toml
from bitline.compiler.driver.pipeline import is_random
from bitline.compiler.driver.request import Request, read_request
from bitline.data.images import Preparation
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.complete import built_in_names
from bitline.hardware.chip.keys import documented_keys, flatten, nearest_key
from bitline.hardware.chip.load import load_chip, may_be_plugin_key
from bitline.runtime.conditions import conditions_of

MAX_POINTS = 20_000
_TABLE = "matrix.device.table"
_listed = BeforeValidator(lambda value: value if isinstance(value, list) else [value])
_Reals = Annotated[list[Annotated[float, Field(allow_inf_nan=False)]], _listed]
_Positive = Annotated[int, Field(ge=1)]


class _Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class PointOptions(_Strict):
    """These are what a grid may vary besides the chip's keys, and what a study may fix."""

    chip: str | None = None
    goal: str = "latency"
    strategy: str = "search"
    effort: int = 1
    ranges: str = "least-error"
    max_error: float | str | None = None
    enable: Annotated[list[str], _listed] = []
    disable: Annotated[list[str], _listed] = []
    layers: str | None = None
    plan: str | None = None
    cores: list[int] | None = None
    context: int | None = None
    weight_bits: int | None = None
    timing_only: bool = False
    trials: Annotated[int, Field(ge=1, le=10_000)] = 1
    seed: Annotated[int, Field(ge=0, le=1 << 62)] = 0
    age: str | float | None = None
    ideal: bool = False


_OF_RUNS = {"chip", "trials", "seed", "age", "ideal"}


class _File(PointOptions):
    model: str
    calib: str | None = None
    data: str | None = None
    limit: _Positive | None = None
    resize: Annotated[list[_Positive], _listed, Field(max_length=2)] = []
    mean: _Reals = []
    std: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], _listed] = []
    shapes: dict[str, list[int]] = {}
    set: dict[str, Any] = {}
    grid: dict[str, Any]


@dataclass(frozen=True)
class GridPoint:
    values: Mapping[str, Any]  # of the grid's keys
    options: PointOptions
    request: Request | None  # None if there can be no such chip or compile
    reason: str = ""


@dataclass(frozen=True)
class Study:
    name: str
    model: str
    calib: Path | None
    random_calib: bool  # synthetic ranges are asked for, so `calib` is None
    data: Path | None
    images: Preparation
    limit: int | None
    grid: Mapping[str, list[Any]]
    points: tuple[GridPoint, ...]


def value_text(value: Any) -> str:
    if isinstance(value, float) and not isfinite(value):
        return str(value)  # as TOML spells it
    return value if isinstance(value, str) else json.dumps(value, default=str)


def _plain_key(key: str) -> str:
    """Return a key with underscores, if it is a flag's name that was written with hyphens."""
    return key.replace("-", "_") if key.replace("-", "_") in _File.model_fields else key


def _checked(kind: Any, table: Mapping[str, Any], where: str = "") -> Any:
    """Validate a table with a pydantic model, and turn its first error into a plain message."""
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        # A misspelt key explains the missing one.
        first = min(error.errors(), key=lambda fault: fault["type"] != "extra_forbidden")
    key = str(first["loc"][0])
    if first["type"] == "missing":
        raise BitlineError(f"it lacks `{key}`")
    if first["type"] != "extra_forbidden":
        problem = first["msg"].removeprefix("Input ")
        value = json.dumps(table[key], default=str, ensure_ascii=False)  # quotes may be the fault
        raise BitlineError(f"{where}{key} = {value:.80}: {problem}")
    if any(known == key or known.startswith(f"{key}.") for known in documented_keys()):
        raise BitlineError(f"'{key}' belongs to the chip: put it under [set] or [grid]")
    raise BitlineError(f"unknown key '{key}': {nearest(key, kind.model_fields)}")


def _grid(given: _File) -> dict[str, list[Any]]:
    """Return the grid's values by key, and refuse a grid that cannot be run."""
    grid = {_plain_key(k): x for k, x in flatten(given.grid)}
    keys = [*documented_keys()]
    if not grid or len(grid) < len([*flatten(given.grid)]):
        raise BitlineError("[grid] names a key twice" if grid else "[grid] has no keys")
    for key, _ in flatten(given.set):
        if key not in keys and not may_be_plugin_key(key):
            raise BitlineError(f"[set] has the unknown chip key '{key}': {nearest_key(key, keys)}")
    for key, values in grid.items():
        if key in _File.model_fields and key not in PointOptions.model_fields:
            raise BitlineError(f"`{key}` cannot vary: put it above [grid]")
        if key not in keys and key not in PointOptions.model_fields and not may_be_plugin_key(key):
            hint = nearest_key(key, [*keys, *PointOptions.model_fields])
            raise BitlineError(f"[grid] has the unknown key '{key}': {hint}")
        if not isinstance(values, list) or not values:
            raise BitlineError(f"in [grid], '{key}' takes a list of one value or more, in brackets")
        if key in ("mesh", "cores") and not all(isinstance(item, list) for item in values):
            raise BitlineError(f"in [grid], '{key}' takes a list of lists, such as [{values}]")
        if len({value_text(item) for item in values}) < len(values):
            raise BitlineError(f"in [grid], '{key}' has a value twice")
        for value in values if key in PointOptions.model_fields else ():
            _checked(PointOptions, {key: value}, "in [grid], ")
    if (count := prod(map(len, grid.values()))) > MAX_POINTS:
        raise BitlineError(f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}")
    return grid


def _points(
    given: _File, grid: Mapping[str, list[Any]], model: str, folder: Path
) -> Iterator[GridPoint]:
    """Yield a point for each combination of the grid. An invalid one carries its reason."""
    fixed = {key: getattr(given, key) for key in PointOptions.model_fields}
    base = cache(lambda name: load_chip(name if name in built_in_names() else _chip_file(name)))

    def _chip_file(name: str) -> Path | str:
        return folder / name if Path(name).suffix or (folder / name).is_file() else name

    for combination in product(*grid.values()):
        values = dict(zip(grid, combination))
        options = PointOptions.model_validate(
            fixed | {k: x for k, x in values.items() if k in fixed}
        )
        if options.chip is None:
            raise BitlineError("it lacks `chip`")
        keys = dict(flatten(given.set)) | {k: x for k, x in values.items() if k not in fixed}
        if isinstance(keys.get(_TABLE), str):
            keys[_TABLE] = folder / keys[_TABLE]
        flags = options.model_dump(exclude=_OF_RUNS)
        flags |= {key: folder / flags[key] for key in ("layers", "plan") if flags[key]}
        chip = base(options.chip)
        try:
            request = read_request(model, load_chip(chip, keys), shapes=given.shapes, **flags)
            conditions_of(request.chip, options.ideal, options.seed, options.age)
        except BitlineError as error:
            yield GridPoint(values, options, None, str(error))
        else:
            yield GridPoint(values, options, request)


def read_study(path: Path) -> Study:
    """Read a study file. Its paths count from the file's own folder."""
    table = {_plain_key(key): x for key, x in read_toml(path).items()}
    folder = path.parent
    try:
        given: _File = _checked(_File, table)
        model = given.model if given.model.startswith("hf:") else str(folder / given.model)
        grid = _grid(given)
        points = tuple(_points(given, grid, model, folder))
        if not any(point.request for point in points):
            raise BitlineError(f"no point is valid: {points[0].reason}")
        if given.data and any(point.options.timing_only for point in points):
            raise BitlineError("timing_only leaves no weights, so it takes no `data`")
    except BitlineError as error:
        raise BitlineError(f"{path}: {error}") from None
    random_calib = is_random(given.calib)
    calib = folder / given.calib if given.calib and not random_calib else None
    data = folder / given.data if given.data else None
    images = Preparation(tuple(given.resize), tuple(given.mean), tuple(given.std))
    return Study(path.stem, model, calib, random_calib, data, images, given.limit, grid, points)
