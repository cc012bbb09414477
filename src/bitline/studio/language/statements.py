"""A TOML file as statements with their lines, even while it is half typed. tomllib judges them."""

import re
import tomllib
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from bitline.hardware.chip.keys import flatten
from bitline.studio.language.text import MAX_PROBLEMS, Document, Problem, Span

_PART = r"""(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')"""
KEY = rf"{_PART}(?:[ \t]*+\.[ \t]*+{_PART})*+"
_START = re.compile(rf"[ \t]*(\[+)?[ \t]*({KEY})?")
_LOOKS_NEW = re.compile(rf"[ \t]*(?:{KEY}[ \t]*=|\[[ \t]*[A-Za-z][\w.-]*[ \t]*\])")
_TOKEN = re.compile(
    r'''"""(?:[^\\]|\\.)*?"{3,5}|\'\'\'.*?'{3,5}|"(?:[^"\\\n]|\\[^\n])*"|'[^'\n]*'|#[^\n]*|[][{}\n]''',
    re.DOTALL,
)
_PLACE = re.compile(r" \(at (?:line (\d+), column \d+|end of document)\)")


@dataclass(frozen=True, eq=False)
class Statement:
    """A statement is a table's heading, or a key with its value."""

    span: Span  # of the key as it is written
    lines: range
    table: str  # in which it stands; for a heading, nothing
    name: str  # dotted, and without quotes
    is_heading: bool
    values: dict[str, Any]  # by dotted key, from `table` on; none if it is broken

    @property
    def key(self) -> str:
        return f"{self.table}.{self.name}" if self.table else self.name


@dataclass(frozen=True)
class Sheet:
    """A sheet is a TOML file that has been taken apart."""

    document: Document
    statements: list[Statement]
    broken: list[Statement]  # without which the rest is valid TOML
    problems: list[Problem]  # of syntax

    @property
    def pairs(self) -> list[Statement]:
        return [x for x in self.statements if not x.is_heading]

    def under(self, statement: Statement) -> list[Statement]:
        """Return a statement and, if it is a heading, its keys."""
        found = [statement]
        for later in self.statements[self.statements.index(statement) + 1 :]:
            if later.is_heading or not statement.is_heading:
                break
            found.append(later)
        return found

    def without(self, statements: Iterable[Statement]) -> str:
        """Return the text with empty lines for the broken statements, and for these."""
        gone = {line for x in (*self.broken, *statements) for line in x.lines}
        return "\n".join("" if n in gone else x for n, x in enumerate(self.document.lines))

    def at(self, line: int) -> Statement | None:
        return next((x for x in self.statements if line in x.lines), None)

    def table_at(self, line: int) -> str:
        headings = [x.name for x in self.statements if x.is_heading and x.span.line < line]
        return headings[-1] if headings else ""


def dotted(written: str) -> str:
    """Return a key without its quotes and spaces."""
    parts = re.findall(_PART, written)
    return ".".join(part[1:-1] if part[0] in "'\"" else part for part in parts)


def _read(text: str) -> tuple[dict[str, Any], tuple[int, str] | None]:
    """Return the values by dotted key, or else the line and the words of the error."""
    try:
        return dict(flatten(tomllib.loads(text + "\n"))), None
    except tomllib.TOMLDecodeError as error:
        place = _PLACE.search(str(error))
        line = int(place[1]) - 1 if place and place[1] else 0
        return {}, (line, _PLACE.sub("", str(error)))
    except ValueError:
        return {}, (0, "a number is too long")
    except RecursionError:
        return {}, (0, "it nests too deeply")


def _end_of_value(document: Document, line: int, offset: int) -> int:
    """Return the line after a key's value. An unclosed one ends where another key begins."""
    depth = 0
    for token in _TOKEN.finditer(document.text, offset):
        depth += (token[0] in "[{") - (token[0] in "]}")
        line += token[0].count("\n")
        if token[0] == "\n" and (depth <= 0 or _LOOKS_NEW.match(document.lines[line])):
            return line
    return len(document.lines)


def read_sheet(document: Document) -> Sheet:
    sheet = Sheet(document, [], [], [])
    table, line, offset = "", 0, 0
    errors: dict[Statement, tuple[int, str]] = {}
    while line < len(document.lines):
        text, stop = document.lines[line], line + 1
        if text.partition("#")[0].strip() and (start := _START.match(text)):
            is_heading, name = bool(start[1]), dotted(start[2] or "")
            stop = stop if is_heading else _end_of_value(document, line, offset)
            values, error = _read("\n".join(document.lines[line:stop]))
            span = Span(line, *start.span(2)) if name else document.whole(line)
            home = "" if is_heading else table
            sheet.statements.append(
                Statement(span, range(line, stop), home, name, is_heading, values)
            )
            table = name if is_heading else table
            if error:
                errors[sheet.statements[-1]] = line + error[0], error[1]
        offset += sum(len(x) + 1 for x in document.lines[line:stop])
        line = stop
    for statement, error in errors.items():
        _refuse(sheet, statement, *error)
    # What remains are clashes between statements, such as a key that is given twice.
    while len(sheet.problems) < MAX_PROBLEMS and (error := _read(sheet.without(()))[1]):
        if (clashing := sheet.at(error[0])) is None or clashing in sheet.broken:
            sheet.problems.append(Problem(document.whole(error[0]), f"not valid TOML: {error[1]}"))
            break
        _refuse(sheet, clashing, *error)
    return sheet


def _refuse(sheet: Sheet, statement: Statement, line: int, error: str) -> None:
    span = sheet.document.whole(line)
    if line not in statement.lines or span.start == span.stop:
        span = sheet.document.whole(statement.span.line)
    sheet.broken.extend(sheet.under(statement))
    sheet.problems.append(Problem(span, f"not valid TOML: {error}"))
