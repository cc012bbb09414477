"""Finding the lines of a TOML file's errors, with the very reader that the commands use.

That reader stops at one error, and knows no lines. The statement to blame is the one without
which the error goes away. With that one left out, the reader finds the next error.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from bitline._base.entry_points import HeldBack, no_plugins
from bitline._base.files import unsaved
from bitline.errors import BitlineError
from bitline.hardware.chip.load import may_be_plugin_key
from bitline.studio.language.statements import Sheet, Statement
from bitline.studio.language.text import MAX_PROBLEMS, Problem, Span

Result = TypeVar("Result")
_BETWEEN_ERRORS = re.compile(r"; (?=[\w.]+(?: =|:) )")
_ADVICE = re.compile(r"did you mean .*|choose from .*")
_MISSING = re.compile(r"\blacks\b|has no keys")
_MOST_TRIES = 200  # of statements, for one error


@dataclass(frozen=True)
class Verdict(Generic[Result]):
    problems: list[Problem]
    result: Result | None  # of reading the file without its wrong statements


def _mentions(message: str, name: str) -> bool:
    pattern = rf"(?<![\w-]){re.escape(name.replace('-', '_'))}(?![\w-])"
    return bool(name and re.search(pattern, _ADVICE.sub("", message).replace("-", "_")))


def _mention(message: str, statement: Statement) -> int:
    """Return the length of the longest part of a statement that a message repeats, or 0."""
    names = []
    for key in statement.values or [statement.name]:
        parts = [*filter(None, statement.table.split(".")), *key.split(".")]
        own = len(parts) - len(key.split("."))
        ends = range(own + 1, len(parts) + 1)
        names += [".".join(parts[start:stop]) for stop in ends for start in range(stop)]
    for value in statement.values.values():
        names += [x for x in (value if isinstance(value, list) else [value]) if isinstance(x, str)]
    return max((len(name) for name in names if _mentions(message, name)), default=0)


def suspects(message: str, statements: Sequence[Statement]) -> list[Statement]:
    """Return the statements that a message seems to be about, the likeliest first."""
    ranks = {x: (x.is_heading, -n) for x in statements if (n := _mention(message, x))}
    return sorted(ranks, key=ranks.__getitem__)


def first_span(sheet: Sheet) -> Span:
    return sheet.statements[0].span if sheet.statements else sheet.document.whole(0)


def _attempt(
    sheet: Sheet, read: Callable[[Path], Result], gone: Sequence[Statement]
) -> tuple[Result | None, list[str], str | None]:
    """Read the file without some statements. Return the result, errors, or a plug-in's name."""
    path = sheet.document.path
    try:
        with unsaved({path: sheet.without(gone)}), no_plugins():
            return read(path), [], None
    except HeldBack as plugin:
        return None, [], plugin.args[0]
    except BitlineError as error:
        text = re.sub(rf"^{re.escape(str(path))}(: |, )", "", str(error))
        return None, _BETWEEN_ERRORS.split(re.sub(rf"^{re.escape(str(path))} ", "it ", text)), None


def _of_plugin(statement: Statement, plugin: str) -> bool:
    key = statement.key.removeprefix("set.").removeprefix("grid.")
    return may_be_plugin_key(key) or _mentions(repr(statement.values.values()), plugin)


def judged(sheet: Sheet, read: Callable[[Path], Result]) -> Verdict[Result]:
    """Return every error that a reader has with a file, each at its line. No plug-in is run."""
    problems, gone = list(sheet.problems), list(sheet.broken)
    while len(problems) < MAX_PROBLEMS:
        result, errors, plugin = _attempt(sheet, read, gone)
        left = [x for x in sheet.statements if x not in gone]
        if plugin is not None:
            theirs = [x for x in left if not x.is_heading and _of_plugin(x, plugin)]
            naming = suspects(plugin, theirs)
            note = f"the editor runs no plug-in, so what '{plugin}' takes is not checked here"
            problems.append(Problem(naming[0].span if naming else first_span(sheet), note, "note"))
            if not naming:
                break
            gone += theirs
            continue
        if not errors:
            return Verdict(problems, result)
        error = errors[0]
        if _MISSING.search(error):
            if not gone:
                problems.append(Problem(first_span(sheet), error))
            break
        named = suspects(error, left)
        # An error that names no statement may only follow from one that was left out.
        others = [] if gone else [x for x in reversed(left) if not x.is_heading and x not in named]
        for statement in [*named, *others][:_MOST_TRIES]:
            rest = _attempt(sheet, read, [*gone, *sheet.under(statement)])[1]
            if error not in rest and (statement in named or not _MISSING.search("".join(rest))):
                break
        else:
            if not gone:
                problems.append(Problem(named[0].span if named else first_span(sheet), error))
            break
        if not any(_follows_from(error, x) for x in gone):
            problems.append(Problem(statement.span, error))
        gone += sheet.under(statement)
    return Verdict(problems, None)


def _follows_from(error: str, missing: Statement) -> bool:
    """Tell whether an error only asks for a statement that was left out."""
    name = missing.name.rpartition(".")[2]
    return bool(re.search(r"\bneeds?\b", error)) and _mentions(error, name)
