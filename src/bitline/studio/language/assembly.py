"""Hover, completion and a counter's writer, in assembly."""

import re
from collections.abc import Iterator
from dataclasses import MISSING
from string import ascii_letters, digits
from typing import Any, get_args

from bitline.errors import BitlineError
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.assemble import DECLARATIONS, MNEMONICS, QUEUE_FIELDS, VIEW_FIELDS, Fields
from bitline.hardware.isa.codec import alternatives, typed_fields
from bitline.hardware.isa.instructions import Instruction
from bitline.hardware.isa.operands import ITEM_BYTES, Counter, View
from bitline.studio.language.faults import base_of, parsed
from bitline.studio.language.keys import meanings, values_of
from bitline.studio.language.text import Document, Span, Suggestion

_WORD = re.compile(r"\w+")
_COUNTER = re.compile(r"c[0-9]{1,9}")
_TOKEN = re.compile(r"\w+(?=\s*=(?!=))|[\w.]*\(|[][)]")
_MOST_LINES_SHOWN = 8


def _code(document: Document, line: int) -> str:
    return document.lines[line].partition("#")[0]


def _word_at(document: Document, line: int, column: int) -> re.Match[str] | None:
    words = _WORD.finditer(_code(document, line))
    return next((word for word in words if word.start() <= column <= word.end()), None)


def _matches(document: Document, pattern: str) -> list[Span]:
    """Return where a pattern's group stands in the code. Lines need not parse for this."""
    search = re.compile(pattern).finditer
    lines = range(len(document.lines))
    return [Span(n, *found.span(1)) for n in lines for found in search(_code(document, n))]


def _counter_at(document: Document, line: int, column: int) -> str | None:
    word = _word_at(document, line, column)
    return word[0] if word and _COUNTER.fullmatch(word[0]) else None


def _signals(document: Document, counter: str) -> list[Span]:
    return _matches(document, rf"\b({counter})\s*\(")


def writers(document: Document, line: int, column: int) -> list[Span]:
    """Return the signals of the counter at a place, or its declaration if it has none."""
    if (counter := _counter_at(document, line, column)) is None:
        return []
    return _signals(document, counter) or _matches(document, rf"^\s*(?i:COUNTER)\s+({counter})\b")


def uses(document: Document, line: int, column: int) -> list[Span]:
    counter = _counter_at(document, line, column)
    return _matches(document, rf"\b({counter})\b") if counter else []


def _meaning(name: str) -> str:
    if name not in MNEMONICS:
        return meanings("assembly").get(name, "")
    return " ".join((MNEMONICS[name].__doc__ or "").split())


def _about_instruction(name: str) -> str:
    kind, shared = MNEMONICS[name], typed_fields(Instruction)
    own = ", ".join(field[0] for field in typed_fields(kind) if field not in shared)
    return f"`{name} {own}`\n\n{_meaning(name)}\n\nEngines: {', '.join(kind.engines)}"


def _lines_text(spans: list[Span]) -> str:
    lines = [*dict.fromkeys(str(span.line + 1) for span in spans)]
    more = ", ..." if len(lines) > _MOST_LINES_SHOWN else ""
    return f"line{'s' * (len(lines) > 1)} {', '.join(lines[:_MOST_LINES_SHOWN])}{more}"


def _about_counter(document: Document, name: str) -> str:
    assembly, number = parsed(document), int(name[1:])
    if number >= len(assembly.code.counters):
        return f"`{name}` is not declared."
    counter, signals = assembly.code.counters[number], _signals(document, name)
    parts = [f"`{name}`: period {counter.period}, start {counter.start}"]
    queues = zip(assembly.queue_lines, assembly.code.queues)
    above = [queue for first, queue in queues if signals and first <= signals[0].line]
    parts.append(f"Signalled by {above[-1]}, on {_lines_text(signals)}." if above else "")
    waits = _matches(document, rf"\b({name})\s*>=")
    parts.append(f"Awaited on {_lines_text(waits)}." if waits else "")
    return "\n\n".join(filter(None, [*parts, _meaning("COUNTER")]))


def _about_layer(document: Document, code: str) -> str:
    """Name the layer that an instruction's tag stands for, if the program is known."""
    try:
        base = base_of(document)
    except BitlineError:
        return ""
    tag = re.search(r"\blayer\s*=\s*([0-9]{1,9})", code)
    if base is None or tag is None:
        return ""
    names = base.debug.optional_facts.layer_names[int(tag[1]) :]
    return f"\n\nIn {base.path.name} this is `{names[0]}`." if names else ""


def hover(document: Document, line: int, column: int) -> str | None:
    if (word := _word_at(document, line, column)) is None:
        return None
    code, name = word.string, word[0]
    mnemonic = code.split()[0].upper()
    if not code[: word.start()].strip():
        return _about_instruction(mnemonic) if mnemonic in MNEMONICS else _meaning(mnemonic) or None
    if _COUNTER.fullmatch(name):
        return _about_counter(document, name)
    if name in ITEM_BYTES or name in SCOPES:
        return _meaning("view")
    if meaning := _meaning(f"{name[0]}0" if re.fullmatch("[idp][0-9]+", name) else name):
        return f"`{name}`\n\n{meaning}" + (_about_layer(document, code) if name == "layer" else "")
    is_field = any(name == field[0] for field in _fields_of(mnemonic))
    return _about_instruction(mnemonic) if is_field and mnemonic in MNEMONICS else None


def _fields_of(mnemonic: str) -> Fields:
    if mnemonic in MNEMONICS:
        return typed_fields(MNEMONICS[mnemonic])
    return {"QUEUE": QUEUE_FIELDS, "COUNTER": typed_fields(Counter)}.get(mnemonic, [])


def _values(document: Document, field: str, kind: Any) -> list[str]:
    if field in ("waits", "signals"):
        return [f"c{number}" for number in range(len(parsed(document).code.counters))]
    item = get_args(kind)[0] if field == "args" else kind
    if View in (alternatives(item) or (item,)):
        return [f"{scope}.{dtype}" for scope in SCOPES for dtype in ITEM_BYTES]
    return [str(value) for value in values_of(kind)]


def suggestions(document: Document, line: int, column: int) -> Iterator[Suggestion]:
    before = document.lines[line][:column]
    if "#" in before:
        return
    start = len(before.rstrip(f"{ascii_letters}{digits}_."))
    span, head = Span(line, start, column), before[:start]
    if not head.strip():
        for name in *MNEMONICS, *DECLARATIONS:
            yield Suggestion(name, span, name, _meaning(name))
        return
    # Each open bracket has the token that opened it, and the fields that have been given in it.
    opened: list[tuple[str, list[str]]] = [("", [])]
    for token in _TOKEN.findall(head):
        if token[-1] in "([":
            opened.append((token, []))
        elif token in ")]":
            opened = opened[:-1] or opened
        else:
            opened[-1][1].append(token)
    fields = _fields_of(head.split()[0].upper())
    in_view = any("." in token for token, _ in opened)
    opener, given = opened[-1]
    if opener != "[" and not re.search(r"=\s*['\"]?$", head):
        if opener:
            fields = VIEW_FIELDS if "." in opener else []
        for name, _, default in fields:
            if name not in given:
                detail = "required" if default is MISSING else ""
                yield Suggestion(name, span, f"{name}=", _meaning(name), detail)
    elif not in_view and opened[0][1]:
        field = opened[0][1][-1]
        for kind in (kind for name, kind, _ in fields if name == field):
            needs_quotes = bool(values_of(kind)) and head[-1] not in "'\""
            for value in _values(document, field, kind):
                yield Suggestion(value, span, repr(value) if needs_quotes else value, is_value=True)
