"""CSV files: reading them as spreadsheets save them, and writing them so that text stays text."""

import csv
import io
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice

from bitline._base.files import PathLike, read_text, replacing
from bitline.errors import BitlineError

_DELIMITERS = ",;\t|"
_EXCEL_DELIMITER = re.compile(r'"?sep=(.)"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
_TRIED_ROWS = 100


@dataclass(frozen=True)
class Row:
    line: int  # from 1
    cells: list[str]  # without the spaces around them, or the empty ones at the end
    delimiter: str


def _rows(text: str, delimiter: str) -> Iterator[Row]:
    lines = io.StringIO(text, newline="")
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    for fields in reader:
        cells = [field.strip() for field in fields]
        while cells and not cells[-1]:
            cells.pop()
        if cells:
            yield Row(reader.line_num, cells, delimiter)


def read_rows(path: PathLike, limit_bytes: int, is_expected: Callable[[Row], bool]) -> list[Row]:
    """Return the rows that are not empty.

    The delimiter is the one in Excel's line `sep=;`, or else the one that gives most expected rows.
    """
    text = read_text(path, limit_bytes)

    def expected_rows(delimiter: str) -> int:
        return sum(map(is_expected, islice(_rows(text, delimiter), _TRIED_ROWS)))

    try:
        if declared := _EXCEL_DELIMITER.match(text):
            return list(_rows(text[declared.end() :], declared[1]))
        return list(_rows(text, max(_DELIMITERS, key=expected_rows)))
    except (csv.Error, ValueError) as error:  # ValueError is for a delimiter such as a quote
        raise BitlineError(f"{path} is no CSV file: {error}") from None


def _cell(value: object) -> object:
    """Put a quote before text that starts like a formula, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


@contextmanager
def csv_rows(path: PathLike) -> Iterator[Callable[[Sequence[object]], object]]:
    """Yield a function that writes a row. The file is replaced once it is complete."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        writer = csv.writer(text)
        try:
            yield lambda row: writer.writerow(map(_cell, row))
        finally:
            text.detach()
