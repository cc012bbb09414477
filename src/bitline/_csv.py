"""CSV files in which users' text stays text."""

import csv
import io
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from bitline._files import PathLike, replacing


def _cell(value: object) -> object:
    """A spreadsheet would run text that starts like a formula, and shows it after a quote."""
    if not isinstance(value, str):
        return value
    is_formula = value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\r"))
    return f"'{value}" if is_formula else value


@contextmanager
def csv_rows(path: PathLike) -> Iterator[Callable[[Sequence[object]], object]]:
    """A function that writes a row. The file is replaced once it is complete."""
    with replacing(path) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="", write_through=True)
        writer = csv.writer(text)
        try:
            yield lambda row: writer.writerow(map(_cell, row))
        finally:
            text.detach()
