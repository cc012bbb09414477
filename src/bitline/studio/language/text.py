"""An open file, and what the server says about it. Places count from 0, in characters."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal, NamedTuple

MAX_PROBLEMS = 50  # in one file
LINE_END = re.compile(r"\r\n|\r|\n")


class Span(NamedTuple):
    """A span is part of one line."""

    line: int
    start: int
    stop: int


@dataclass(frozen=True)
class Problem:
    span: Span
    message: str
    severity: Literal["error", "warning", "note"] = "error"
    related: tuple[tuple[Span, str], ...] = ()


@dataclass(frozen=True)
class Suggestion:
    label: str
    span: Span  # which it replaces
    text: str
    meaning: str = ""
    detail: str = ""
    is_value: bool = False


@dataclass(frozen=True)
class Document:
    path: Path
    source: str  # as the editor has it
    language: str = ""  # the editor's name for it

    @cached_property
    def source_lines(self) -> list[str]:
        return LINE_END.split(self.source)

    @cached_property
    def lines(self) -> list[str]:
        """Return the lines, with a space for any byte order mark, so that columns stay."""
        first, *rest = self.source_lines
        return [re.sub("^\ufeff", " ", first), *rest]

    @cached_property
    def text(self) -> str:
        return "\n".join(self.lines)

    def whole(self, line: int) -> Span:
        """Return a line without the spaces around it."""
        line = min(line, len(self.lines) - 1)
        text = self.lines[line].rstrip()
        return Span(line, len(text) - len(text.lstrip()), len(text))

    def span_at(self, offset: int, length: int) -> Span:
        """Return so many characters of `text` from an offset on, as far as its line goes."""
        line = self.text.count("\n", 0, offset)
        start = offset - self.text.rfind("\n", 0, offset) - 1
        return Span(line, start, min(start + length, len(self.lines[line])))

    def offset(self, line: int, column: int) -> int:
        return sum(len(text) + 1 for text in self.lines[:line]) + column
