"""A user's measurements of a memory device, for the model `table`."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence

from bitline._base.csv import read_rows
from bitline._base.files import PathLike
from bitline.errors import BitlineError, nearest

COLUMNS = ("age_s", "target_us", "mean_us", "sigma_us", "read_sigma_us")
MAX_ROWS = 1 << 14
_REQUIRED = ("target_us", "sigma_us")
_MAX_BYTES = 1 << 22
_NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*([eE][-+]?\d+)?")
_REMARKS = "\0"
Row = tuple[float, ...]


def _name(cell: str) -> str:
    return "_".join(cell.lower().split())


def _names(heading: list[str], rows: list[list[str]], path: PathLike) -> list[str]:
    """Name the columns. Remarks get no name, and an unknown column of numbers is refused."""
    names = [_name(cell) for cell in heading]
    for place, name in enumerate(names):
        cells = [row[place] for row in rows if place < len(row)]
        if name and name not in COLUMNS and not any(map(_NUMBER.fullmatch, cells)):
            names[place] = _REMARKS
    for name in (name for name in names if name not in ("", _REMARKS)):
        if name not in COLUMNS:
            hint = nearest(name, COLUMNS)
            raise BitlineError(f"{path}: its header names the unknown column '{name}': {hint}")
        if names.count(name) > 1:
            raise BitlineError(f"{path} has the column {name} twice")
    if missing := [name for name in _REQUIRED if name not in names]:
        raise BitlineError(f"{path} lacks the column {missing[0]} in its header")
    return names


def _row(names: list[str], cells: list[str], decimal_comma: bool, where: str) -> Row:
    if any(cell for name, cell in zip(names, cells) if not name) or any(cells[len(names) :]):
        raise BitlineError(f"{where} has more cells than the header has names")
    values = {}
    for name, cell in zip(names, cells + [""] * len(names)):
        if name not in COLUMNS:
            continue
        if decimal_comma and "." in cell:
            raise BitlineError(
                f"{where}: {name} is '{cell}', and the file has commas in its numbers too: "
                "save it without thousands separators"
            )
        try:
            values[name] = float(cell.replace(",", ".") if decimal_comma else cell)
        except ValueError:
            values[name] = math.nan
        if not 0 <= values[name] < math.inf:
            raise BitlineError(f"{where}: {name} must be a number of 0 or more, not '{cell}'")
    values.setdefault("mean_us", values["target_us"])
    return tuple(values.get(name, 0.0) for name in COLUMNS)


def _is_heading(cells: Sequence[str]) -> bool:
    return not cells[0].startswith("#") and sum(_name(cell) in COLUMNS for cell in cells) > 1


def read_measurements(path: PathLike) -> list[Row]:
    """Return the rows in order. Titles above the columns' names are passed over."""
    found = read_rows(path, _MAX_BYTES, lambda row: _is_heading(row.cells))
    found = [row for row in found if not row.cells[0].startswith("#")]
    start = next((n for n, row in enumerate(found) if _is_heading(row.cells)), 0)
    if not 1 < len(found) - start <= MAX_ROWS + 1:
        raise BitlineError(f"{path} needs a line of column names, then 1 to {MAX_ROWS:,} rows")
    heading, *rows = found[start:]
    names = _names(heading.cells, [row.cells for row in rows], path)
    figures = (cell for row in rows for name, cell in zip(names, row.cells) if name in COLUMNS)
    decimal_comma = heading.delimiter != "," and any("," in cell for cell in figures)
    return sorted(_row(names, row.cells, decimal_comma, f"{path}, line {row.line}") for row in rows)


def check_measurements(rows: Sequence[Row], g_max_us: float) -> None:
    targets = defaultdict(list)
    for age_s, target_us, *_ in rows:
        targets[age_s].append(target_us)
    for age_s, measured in targets.items():
        if len(set(measured)) < len(measured):
            raise ValueError(f"the table gives one target twice at the age of {age_s:g} s")
        if max(measured) < g_max_us:
            raise ValueError(
                f"g_max_us is {g_max_us:g}, and the table's targets end at {max(measured):g} at "
                f"the age of {age_s:g} s: measure more, or lower g_max_us"
            )
