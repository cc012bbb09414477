"""Completion and hover in a TOML file, from the keys that its kind has."""

import json
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Any, Literal, get_args, get_origin

from bitline.studio.language.statements import KEY, Sheet, dotted
from bitline.studio.language.text import Span, Suggestion

_IN_HEADING = re.compile(r"\s*\[\s*([^\[\]#]*)")
_IN_KEY = re.compile(r"\s*([\w.-]*)")
_IN_VALUE = re.compile(rf"""\s*({KEY})\s*=(?:\s*|[^#]*[\[,]\s*)(["']?)([\w./+-]*)""")
_BARE = re.compile(r"[A-Za-z0-9_.-]+")


@dataclass(frozen=True)
class Key:
    meaning: str
    values: Sequence[object] = ()  # that it takes, if they can be listed
    now: str = ""  # its value in this file
    origin: str = ""  # how that value came about


Keys = Mapping[str, Key]


@cache
def meanings(section: str) -> dict[str, str]:
    """Return the texts for keys and words whose declarations have none."""
    text = (files("bitline.studio") / "data" / "meanings.toml").read_text("utf-8")
    entries = tomllib.loads(text)[section].items()
    return {name: meaning for names, meaning in entries for name in names.split(", ")}


def values_of(kind: Any) -> tuple[object, ...]:
    """Return the values of a type, if it has only a few."""
    if kind is bool:
        return True, False
    return get_args(kind) if get_origin(kind) is Literal else ()


def tables_of(keys: Keys) -> list[str]:
    parts = [key.split(".") for key in keys]
    return list(dict.fromkeys(".".join(x[:n]) for x in parts for n in range(1, len(x))))


def _within(table: str, name: str) -> str:
    return f"{table}.{name}" if table else name


def _find(keys: Keys, key: str) -> Key | None:
    """Studies and layers files take a hyphen for an underscore, and the other way round."""
    plain = key.replace("-", "_")
    return next((x for name, x in keys.items() if name.replace("-", "_") == plain), None)


def suggestions(
    sheet: Sheet, keys: Keys, tables: Sequence[str], line: int, column: int
) -> Iterator[Suggestion]:
    """Yield the tables, the keys or the values that may stand at a place."""
    text, table, statement = sheet.document.lines[line], sheet.table_at(line), sheet.at(line)
    before = text[:column]
    if statement and statement.span.line != line:
        return
    if typed := _IN_HEADING.fullmatch(before):
        stop = text.rindex("]") if "]" in text[column:] else column
        for name in tables:
            is_bare = bool(_BARE.fullmatch(name)) and not typed[1].startswith('"')
            written = name if is_bare else json.dumps(name, ensure_ascii=False)
            yield Suggestion(name, Span(line, typed.start(1), stop), written)
    elif typed := _IN_KEY.fullmatch(before):
        taken = {x.key for x in sheet.pairs if x is not statement}
        stop = max(column, statement.span.stop if statement else 0)
        tail = "" if "=" in text else " = "
        for key, known in keys.items():
            name = key.removeprefix(f"{table}.") if table else key
            if key not in taken and _within(table, name) == key:
                span = Span(line, typed.start(1), stop)
                yield Suggestion(name, span, name + tail, known.meaning, known.now)
    elif typed := _IN_VALUE.fullmatch(before):
        found = _find(keys, _within(table, dotted(typed[1])))
        rest = re.split(r"[^\w./+-]", text[column:], maxsplit=1)[0]
        span = Span(line, typed.start(3), column + len(rest))
        for value in found.values if found else ():
            label = value if isinstance(value, str) else json.dumps(value)
            yield Suggestion(label, span, label if typed[2] else json.dumps(value), is_value=True)


def hover(sheet: Sheet, keys: Keys, line: int) -> str | None:
    """Describe the key on a line, and the figures that are derived in its table."""
    if (statement := sheet.at(line)) is None:
        return None
    parts = []
    if found := _find(keys, statement.key):
        title = f"`{statement.key}`" + (f" = `{found.now}`" if found.now else "")
        parts = [title, found.meaning, found.origin]
    table = statement.key if statement.is_heading or not found else statement.key.rpartition(".")[0]
    beside = {key: x for key, x in keys.items() if key.rpartition(".")[0] == table}
    given = {x.key for x in sheet.pairs if x.values}
    if statement.is_heading and beside:
        rows = (
            f"- `{key}`{f' = `{x.now}`' if x.now else ''}: {x.meaning}" for key, x in beside.items()
        )
        parts.append("\n".join(rows))
    elif found and table:
        derived = [
            f"`{key}` = `{x.now}`" for key, x in beside.items() if x.origin and key not in given
        ]
        parts.append(f"Derived in this table: {', '.join(derived)}" if derived else "")
    return "\n\n".join(filter(None, parts)) or None
