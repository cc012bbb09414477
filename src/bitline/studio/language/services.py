"""What the server answers for a file of any kind."""

from collections.abc import Iterator
from functools import lru_cache

from bitline.studio.language import assembly, chips, faults, keys, layers, plans, studies
from bitline.studio.language.kinds import kind_of
from bitline.studio.language.statements import read_sheet
from bitline.studio.language.text import MAX_PROBLEMS, Document, Problem, Span, Suggestion

_TOML_PROBLEMS = {"chip": chips.problems, "study": studies.problems, "layers": layers.problems}
_TOML_KEYS = {"chip": chips.keys, "study": studies.keys, "layers": layers.keys}
_kind = lru_cache(16)(kind_of)


def problems(document: Document) -> list[Problem]:
    kind = _kind(document)
    if kind is None or not document.text.strip():
        return []
    if kind == "assembly":
        return faults.problems(document)
    if kind == "plan":
        return plans.problems(document)
    found = _TOML_PROBLEMS[kind](read_sheet(document))
    return sorted(found[:MAX_PROBLEMS], key=lambda problem: problem.span)


def hover(document: Document, line: int, column: int) -> str | None:
    match _kind(document):
        case None:
            return None
        case "assembly":
            return assembly.hover(document, line, column)
        case "plan":
            return plans.hover(document, line, column)
        case kind:
            sheet = read_sheet(document)
            key = statement.key if (statement := sheet.at(line)) else ""
            table = key if statement and statement.is_heading else key.rpartition(".")[0]
            return keys.hover(sheet, _TOML_KEYS[kind](sheet, table), line)


def suggestions(document: Document, line: int, column: int) -> Iterator[Suggestion]:
    kind = _kind(document)
    if kind == "assembly":
        yield from assembly.suggestions(document, line, column)
    elif kind == "plan":
        yield from plans.suggestions(document, line, column)
    elif kind or document.path.suffix.lower() == ".toml":
        sheet = read_sheet(document)
        # A file that has no key yet may become any of the three.
        is_new = all(line in pair.lines for pair in sheet.pairs)
        for each in [kind] if kind else _TOML_KEYS if is_new else []:
            known = _TOML_KEYS[each](sheet, sheet.table_at(line))
            tables = layers.layer_names(sheet) if each == "layers" else keys.tables_of(known)
            yield from keys.suggestions(sheet, known, tables, line, column)


def writers(document: Document, line: int, column: int) -> list[Span]:
    return assembly.writers(document, line, column) if _kind(document) == "assembly" else []


def uses(document: Document, line: int, column: int) -> list[Span]:
    return assembly.uses(document, line, column) if _kind(document) == "assembly" else []
