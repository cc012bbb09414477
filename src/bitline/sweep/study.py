"""A study file, and the points of its grid."""

import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from math import isfinite, prod
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from bitline._base.files import read_toml
from bitline.compiler.driver.network import is_random
from bitline.compiler.driver.request import Request, read_request
from bitline.compiler.frontend.zoo import inputs as zoo
from bitline.compiler.frontend.zoo.recipes import PREFIX, recipe_of
from bitline.data.images import Preparation
from bitline.data.truth import NONE
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.complete import built_in_names
from bitline.hardware.chip.keys import describe, documented_keys, flatten, nearest_key
from bitline.hardware.chip.load import load_chip, may_be_plugin_key
from bitline.hardware.chip.schema import Chip
from bitline.metrics.options import Scoring
from bitline.runtime.conditions import Service, conditions_of
from bitline.sweep.limits import Limits, limited_measure, read_limits
from bitline.sweep.misplaced import refuse_misplaced
from bitline.sweep.ranges import is_range, range_values

MAX_POINTS = 20_000  # of a grid that is run whole
_MAX_BUDGET = 2_000
_FIRST_ROUND = 12  # points of a search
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
    batch: int | None = None
    weight_bits: int | str | None = None
    timing_only: bool = False
    hop: int | None = None
    sample_rate: int | None = None
    keep_lstm_state: bool = False
    stream: int | None = None
    trials: Annotated[int, Field(ge=1, le=10_000)] = 1
    seed: Annotated[int, Field(ge=0, le=1 << 62)] = 0
    age: str | float | None = None
    celsius: float | None = None
    trim_age: str | float | None = None
    trim_celsius: float | None = None
    ideal: bool = False

    @property
    def service(self) -> Service:
        return Service(self.celsius, self.trim_age, self.trim_celsius)


_OF_RUNS = {"chip", "trials", "seed", "age", "ideal", *Service._fields}


class Search(_Strict):
    """A search runs some of a grid's points, and chooses them by the results so far."""

    budget: Annotated[int, Field(ge=1, le=_MAX_BUDGET)]
    seed: Annotated[int, Field(ge=0, le=1 << 62)] = 0
    batch: Annotated[int, Field(ge=1, le=256)] = 4  # points that are chosen, and run, together

    @property
    def widest_round(self) -> int:
        """Return the size of the first round, which is drawn at random."""
        return max(self.batch, _FIRST_ROUND)


class _ScoringKeys(_Strict):
    metric: str | None = None
    labels: str | None = None
    output_name: str | None = None
    decoder: str | None = None
    threshold: float | None = None
    positive: int | None = None
    at: float | None = None
    frame_ms: float | None = None
    cooldown_ms: float | None = None


class _File(PointOptions, _ScoringKeys):
    model: str
    calib: str | None = None
    data: str | None = None
    limit: _Positive | None = None
    resize: Annotated[list[_Positive], _listed, Field(max_length=2)] = []
    mean: _Reals = []
    std: Annotated[list[Annotated[float, Field(gt=0, allow_inf_nan=False)]], _listed] = []
    shapes: dict[str, list[int]] = {}
    states: dict[str, str] = {}
    set: dict[str, Any] = {}
    grid: dict[str, Any]
    limits: dict[str, Any] = {}
    search: dict[str, Any] | None = None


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
    scoring: Scoring
    grid: Mapping[str, list[Any]]
    limits: Limits
    search: Search | None
    point_at: Callable[[Mapping[str, Any]], GridPoint]  # given a value for each key of the grid
    points: tuple[GridPoint, ...]  # all of the grid's, or those that a search has chosen so far
    needs_weights: bool
    written: Mapping[
        str, Any
    ]  # the keys above [grid] and under [set], but for those that it varies

    @property
    def grid_size(self) -> int:
        return prod(map(len, self.grid.values()))

    @property
    def planned(self) -> int:
        """Return how many points a sweep runs at most."""
        return min(self.search.budget, self.grid_size) if self.search else self.grid_size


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
        raise BitlineError(f"{where}it lacks `{key}`")
    if first["type"] == "dict_type":
        raise BitlineError(f"`{key}` is a table: write [{key}], and its keys on the lines below")
    if first["type"] != "extra_forbidden":
        problem = first["msg"].removeprefix("Input ")
        value = json.dumps(table[key], default=str, ensure_ascii=False)  # quotes may be the fault
        raise BitlineError(f"{where}{key} = {value:.80}: {problem}")
    if any(known == key or known.startswith(f"{key}.") for known in documented_keys()):
        raise BitlineError(f"'{key}' belongs to the chip: put it under [set] or [grid]")
    raise BitlineError(f"{where}unknown key '{key}': {nearest(key, kind.model_fields)}")


def _entries(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each dotted key of a grid with its list or its range."""
    for key, value in table.items():
        if isinstance(value, Mapping) and value and not is_range(value):
            yield from _entries(value, f"{prefix}{key}.")
        else:
            yield _plain_key(prefix + key), value


def _is_real(key: str) -> bool:
    """Tell whether a key takes fractions, so that a range from 0 to 1 is more than its ends."""
    # Any chip has every key, with its type.
    example = dict(flatten(describe(load_chip(built_in_names()[0]))))
    return key in ("max_error", "age", *Service._fields) or isinstance(example.get(key), float)


def _values(key: str, given: Any, is_searched: bool) -> list[Any]:
    """Return the values that a list or a range gives a key of the grid."""
    if is_range(given) and key not in ("mesh", "cores"):
        try:
            return range_values(key, given, _is_real(key), is_searched)
        except BitlineError as error:
            raise BitlineError(f"in [grid], the range of '{key}' is wrong: {error}") from None
    if key in ("mesh", "cores") and not (
        isinstance(given, list) and all(isinstance(item, list) for item in given)
    ):
        example = [given] if isinstance(given, list) else [[2, 2], [4, 4]]
        raise BitlineError(f"in [grid], '{key}' takes a list of lists, such as {example}")
    if not isinstance(given, list) or not given:
        raise BitlineError(
            f"in [grid], '{key}' takes a list of one value or more, in brackets, or a range such "
            "as {min = 4, max = 8}"
        )
    if any(map(is_range, given)):
        raise BitlineError(f"in [grid], '{key}' takes its range without brackets around it")
    if len({value_text(item) for item in given}) < len(given):
        raise BitlineError(f"in [grid], '{key}' has a value twice")
    return given


def _grid(given: _File) -> dict[str, list[Any]]:
    """Return the grid's values by key, and refuse a grid that cannot be run."""
    grid = dict(_entries(given.grid))
    keys = [*documented_keys()]
    if not grid or len(grid) < len([*_entries(given.grid)]):
        raise BitlineError("[grid] names a key twice" if grid else "[grid] has no keys")
    for key, value in _entries(given.set):
        if is_range(value):
            raise BitlineError(f"'{key}' has a range: put it under [grid]")
    for key, _ in flatten(given.set):
        if key not in keys and not may_be_plugin_key(key):
            raise BitlineError(f"[set] has the unknown chip key '{key}': {nearest_key(key, keys)}")
    for key, values in grid.items():
        if key in _File.model_fields and key not in PointOptions.model_fields:
            raise BitlineError(f"`{key}` cannot vary: put it above [grid]")
        if key not in keys and key not in PointOptions.model_fields and not may_be_plugin_key(key):
            if key.rpartition(".")[0] in (*keys, *PointOptions.model_fields):
                raise BitlineError(f"in [grid], '{key}' is no key: a range has `min` and `max`")
            hint = nearest_key(key, [*keys, *PointOptions.model_fields])
            raise BitlineError(f"[grid] has the unknown key '{key}': {hint}")
        grid[key] = _values(key, values, given.search is not None)
        for value in grid[key] if key in PointOptions.model_fields else ():
            _checked(PointOptions, {key: value}, "in [grid], ")
    if given.search is None and (count := prod(map(len, grid.values()))) > MAX_POINTS:
        raise BitlineError(
            f"the grid has {count:,} points, and the limit is {MAX_POINTS:,}: give it fewer "
            "values, or a `budget` under [search]"
        )
    return grid


def _point_maker(
    given: _File, grid: Mapping[str, list[Any]], model: str, folder: Path
) -> Callable[[Mapping[str, Any]], GridPoint]:
    """Return a function that makes the point with some values. An invalid one has its reason."""
    fixed = {key: getattr(given, key) for key in PointOptions.model_fields}
    fixed["context"] = zoo.context_for(given.model, given.context)
    fixed["max_error"] = zoo.max_error_for(given.model, given.max_error)

    def base_chip(name: str | None) -> Chip:
        if name is None:
            raise BitlineError("it lacks `chip`")
        is_file = name not in built_in_names() and (Path(name).suffix or (folder / name).is_file())
        return load_chip(folder / name if is_file else name)

    bases = {name: base_chip(name) for name in grid.get("chip", [given.chip])}

    def point_at(values: Mapping[str, Any]) -> GridPoint:
        options = PointOptions.model_validate(
            fixed | {k: x for k, x in values.items() if k in fixed}
        )
        keys = dict(flatten(given.set)) | {k: x for k, x in values.items() if k not in fixed}
        if isinstance(keys.get(_TABLE), str):
            keys[_TABLE] = folder / keys[_TABLE]
        flags = options.model_dump(exclude=_OF_RUNS)
        flags |= {key: folder / flags[key] for key in ("layers", "plan") if flags[key]}
        try:
            chip = load_chip(bases[options.chip], keys)
            request = read_request(model, chip, shapes=given.shapes, states=given.states, **flags)
            conditions_of(request.chip, options.ideal, options.seed, options.age, options.service)
        except BitlineError as error:
            return GridPoint(values, options, None, str(error))
        return GridPoint(values, options, request)

    return point_at


def _all_points(
    grid: Mapping[str, list[Any]], point_at: Callable[[Mapping[str, Any]], GridPoint]
) -> tuple[GridPoint, ...]:
    points = tuple(point_at(dict(zip(grid, values))) for values in product(*grid.values()))
    if not any(point.request for point in points):
        raise BitlineError(f"no point is valid: {points[0].reason}")
    return points


def _scoring(given: _File, folder: Path) -> Scoring:
    keys = given.model_dump(include=set(_ScoringKeys.model_fields), exclude_none=True)
    if keys and not given.data:
        raise BitlineError(f"it has `{next(iter(keys))}`, which needs `data`")
    if given.labels is not None and given.labels != NONE:
        keys["labels"] = folder / given.labels
    return Scoring(**keys)


def read_study(path: Path, *, with_points: bool = True) -> Study:
    """Read a study file. Its paths count from the file's own folder.

    Making all points takes long on a large grid, so an editor does without them.
    """
    table = {_plain_key(key): x for key, x in read_toml(path).items()}
    folder = path.parent
    try:
        refuse_misplaced(table, _File.model_fields, Search.model_fields)
        given: _File = _checked(_File, table)
        is_named = given.model.startswith(("hf:", PREFIX))
        model = zoo.resolved(given.model) if is_named else str(folder / given.model)
        search = None if given.search is None else _checked(Search, given.search, "in [search], ")
        limits = read_limits(given.limits)
        if unscored := [
            limit.key for limit in limits if limited_measure(limit.key) and not given.data
        ]:
            raise BitlineError(f"[limits] has {unscored[0]}, which needs `data`")
        scoring, grid = _scoring(given, folder), _grid(given)
        timing_only = grid.get("timing_only", [given.timing_only])
        if given.data and any(timing_only):
            raise BitlineError("timing_only leaves no weights, so it takes no `data`")
        point_at = _point_maker(given, grid, model, folder)
        points = _all_points(grid, point_at) if with_points and not search else ()
    except BitlineError as error:
        raise BitlineError(f"{path}: {error}") from None
    random_calib = is_random(given.calib)
    written = {key: x for key, x in table.items() if key not in ("set", "grid", "limits", "search")}
    written |= flatten(given.set)
    recipe = recipe_of(given.model) if with_points else None  # since its data takes time to make
    own_calib = zoo.own_data(recipe) if recipe else None
    images = Preparation(tuple(given.resize), tuple(given.mean), tuple(given.std))
    return Study(
        name=path.stem,
        model=model,
        calib=None if random_calib else folder / given.calib if given.calib else own_calib,
        random_calib=random_calib,
        data=folder / given.data if given.data else None,
        images=images.over(zoo.preparation_for(given.model)),
        limit=given.limit,
        scoring=scoring,
        grid=grid,
        limits=limits,
        search=search,
        point_at=point_at,
        points=points,
        needs_weights=not all(timing_only),
        written={key: x for key, x in written.items() if key not in grid},
    )
