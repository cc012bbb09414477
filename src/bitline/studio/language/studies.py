"""Study files."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any, get_args

from bitline._base.entry_points import HeldBack, no_plugins
from bitline.compiler.mappers import STRATEGIES
from bitline.compiler.plan.options import Goal
from bitline.compiler.plan.switches import NAMES
from bitline.compiler.quant.ranges import Method
from bitline.errors import BitlineError
from bitline.hardware.chip.complete import built_in_names
from bitline.metrics import measures
from bitline.studio.language.blame import first_span, judged, suspects
from bitline.studio.language.chips import keys_of_chip
from bitline.studio.language.keys import Key, Keys, meanings
from bitline.studio.language.statements import Sheet
from bitline.studio.language.text import Problem
from bitline.sweep.study import GridPoint, PointOptions, Study, read_study, value_text

_MOST_POINTS = 200  # that are tried, of a grid that may have millions
_NO_FILE = re.compile(r"\w{2,}:|random$|none$")  # such as hf:OWNER/NAME
_FILE_KEYS = "model", "calib", "data", "labels"


def _point(study: Study, values: Sequence[Any]) -> GridPoint:
    return study.point_at(dict(zip(study.grid, values)))


def _read(path: Path) -> tuple[Study, GridPoint | None]:
    """Return a study and its first valid point, and refuse one that has none as `sweep` does."""
    study = read_study(path, with_points=False)
    axes = [*study.grid.values()]
    # The last values come early too, since the first of a range may all be too small.
    tried = [*islice(product(*axes), _MOST_POINTS)]
    tried.insert(1, tuple(values[-1] for values in axes))
    valid = next((x for x in map(partial(_point, study), tried) if x.request), None)
    if valid is None and study.grid_size <= _MOST_POINTS:
        raise BitlineError(f"no point is valid: {_point(study, tried[0]).reason}")
    return study, valid


def _invalid_values(sheet: Sheet, study: Study, valid: GridPoint | None) -> Iterator[Problem]:
    """Warn of each key of the grid that has a value which makes a valid point invalid."""
    if valid is None:
        reason = _point(study, [values[0] for values in study.grid.values()]).reason
        named = suspects(reason, sheet.pairs)
        span = named[0].span if named else first_span(sheet)
        yield Problem(
            span, f"none of the first {_MOST_POINTS} points is valid: {reason}", "warning"
        )
        return
    for key, values in study.grid.items():
        for value in values[:: -(-len(values) * len(study.grid) // _MOST_POINTS)]:
            if reason := study.point_at({**valid.values, key: value}).reason:
                named = suspects(key, [x for x in sheet.pairs if x.key.startswith("grid")])
                message = f"{key} = {value_text(value)} gives an invalid point: {reason}"
                yield Problem(named[0].span if named else first_span(sheet), message, "warning")
                break


def _missing_files(sheet: Sheet) -> Iterator[Problem]:
    for statement in sheet.pairs:
        name = statement.values.get(statement.name)
        is_path = statement.key in _FILE_KEYS and isinstance(name, str) and not _NO_FILE.match(name)
        if is_path and not os.path.exists(sheet.document.path.parent / str(name)):
            yield Problem(statement.span, f"there is no file {name} yet", "warning")


def problems(sheet: Sheet) -> list[Problem]:
    verdict = judged(sheet, _read)
    found = [*verdict.problems, *_missing_files(sheet)]
    if verdict.result:
        with no_plugins(), suppress(HeldBack):
            found += _invalid_values(sheet, *verdict.result)
    return found


def keys(sheet: Sheet, _table: str) -> Keys:
    """Return a study's keys. Those of the chip have their values at the first valid point."""
    values: dict[str, Sequence[object]] = {
        "chip": built_in_names(),
        "goal": get_args(Goal),
        "strategy": STRATEGIES.names(),
        "ranges": get_args(Method),
        "enable": NAMES,
        "disable": NAMES,
        "metric": measures.NAMES,
    }
    options = PointOptions.model_fields
    values |= {key: (True, False) for key, field in options.items() if field.annotation is bool}
    found = {key: Key(text, values.get(key, ())) for key, text in meanings("study").items()}
    found |= {f"grid.{key}": found[key] for key in options if key in found}
    point = (judged(sheet, _read).result or (None, None))[1]
    chip_keys = keys_of_chip(point.request.chip if point and point.request else None)
    return found | {
        f"{table}.{key}": x for table in ("set", "grid") for key, x in chip_keys.items()
    }
