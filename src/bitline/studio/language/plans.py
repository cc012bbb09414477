"""Plans, which are JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from pydantic import ValidationError

from bitline._base.stored import python_names
from bitline.compiler.debug import json_reader
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.plan.plan import Buffer, Plan, Stage
from bitline.compiler.tuning import WrongPlan, best
from bitline.errors import BitlineError, nearest
from bitline.hardware.isa.codec import typed_fields
from bitline.studio.language.keys import meanings, values_of
from bitline.studio.language.text import MAX_PROBLEMS, Document, Problem, Span, Suggestion
from bitline.studio.programs import Base, nearby

Route = tuple[str | int, ...]  # the keys and indices that lead to a value
_TOKEN = re.compile(r'"(?:[^"\\\n]|\\.)*"?|[][{},:]')
_SUBJECT = re.compile(r"buffer (\d+) |stage (\d+) of group (\d+) |group (\d+) ")
_RECORDS = {(): "plan", ("buffers",): "buffer", ("groups",): "stage", ("groups", "rects"): "rect"}
_LEAST_LIKENESS = 0.5


@dataclass
class _Walk:
    """A walk through JSON that need not be valid, up to some offset."""

    route: list[str | int] = field(default_factory=list)
    starts: dict[Route, tuple[int, int]] = field(default_factory=dict)  # offset and length
    wants_key: bool = False


def _walk(text: str, stop: int) -> _Walk:
    walk = _Walk()
    route = walk.route
    for token in _TOKEN.finditer(text, 0, stop):
        if token[0] in "[{":
            walk.starts.setdefault(tuple(route), (token.start(), 1))
            route.append(0 if token[0] == "[" else "")
            walk.wants_key = token[0] == "{"
        elif not route:
            continue
        elif token[0] in "]}":
            route.pop()
            walk.wants_key = False
        elif token[0] == "," and isinstance(route[-1], int):
            route[-1] += 1
        elif token[0] in ",:":
            walk.wants_key = token[0] == ","
        elif walk.wants_key:
            route[-1] = token[0].strip('"')
            walk.starts[tuple(route)] = token.start(), len(token[0])
    return walk


def _record(route: Route | list[str | int]) -> str | None:
    """Return the kind of record that holds the key at the end of a route."""
    return _RECORDS.get(tuple(part for part in route[:-1] if isinstance(part, str)))


def _span(document: Document, walk: _Walk, route: Route) -> Span:
    """Return a value's key, or else the line of the nearest thing around it."""
    while route and route not in walk.starts:
        route = route[:-1]
    span = document.span_at(*walk.starts.get(route, (0, 0)))
    return span if route and isinstance(route[-1], str) else document.whole(span.line)


def _wrong_fields(document: Document, error: ValidationError) -> Iterator[Problem]:
    walk, errors = _walk(document.text, len(document.text)), error.errors()
    unknown = [x["loc"] for x in errors if x["type"] == "unexpected_keyword_argument"]
    for details in errors[:MAX_PROBLEMS]:
        route = details["loc"]
        key = next((part for part in reversed(route) if isinstance(part, str)), "a Plan")
        message = f"{key}: {details['msg']}"
        if route in unknown:
            message = f"unknown key '{key}': {nearest(key, python_names(_record(route) or 'plan'))}"
        elif details["type"] == "missing" and route[-1] == key:
            if any(other[:-1] == route[:-1] for other in unknown):
                continue  # a misspelt key explains the missing one
            message = f"the key '{key}' is missing"
        yield Problem(_span(document, walk, route), message)


def _base(document: Document, plan: Plan) -> Base | None:
    """Return the nearby program from whose Plan this one was most likely edited."""
    stages = [stage for group in plan.groups for stage in group]

    def likeness(base: Base) -> tuple[float, int]:
        try:
            stored = base.debug.plan
        except BitlineError:  # as for a kernel or a language model
            return 0, 0
        places = {(x.tensor, x.box) for x in stored.buffers}
        same = {*stored.buffers, *(stage for group in stored.groups for stage in group)}
        share = sum((x.tensor, x.box) in places for x in plan.buffers) / max(len(plan.buffers), 1)
        return share, sum(x in same for x in (*plan.buffers, *stages))

    base = max(nearby(document.path), key=likeness, default=None)
    share, unchanged = likeness(base) if base else (0, 0)
    return base if share >= _LEAST_LIKENESS and unchanged else None


def _route_of(message: str, plan: Plan) -> Route:
    """Return the buffer or the stage that one of the checker's messages is about."""
    if subject := _SUBJECT.match(message):
        buffer, stage, group, whole_group = subject.groups()
        if buffer:
            return "buffers", int(buffer)
        return ("groups", int(group), int(stage)) if stage else ("groups", int(whole_group))
    words = set(re.split(r"[\s,]+", message))
    for number, stages in enumerate(plan.groups):
        for place, x in enumerate(stages):
            if x.layer in words:
                return "groups", number, place
    return ("groups",)


def _refusals(base: Base, plan: Plan) -> list[str]:
    """Return what `compile --plan` has against a Plan, for that program's graph and chip."""
    try:
        best(base.debug.graph, base.binary.chip, CompileOptions(plan=plan))
    except BitlineError as error:
        return [*error.args[:MAX_PROBLEMS]] if isinstance(error, WrongPlan) else [str(error)]
    return []


def problems(document: Document) -> list[Problem]:
    try:
        json.loads(document.text)
        plan: Plan = json_reader(Plan).validate_json(document.text)
    except json.JSONDecodeError as error:
        # What is missing at the end of a line shows only on the next one.
        is_gap = error.msg.endswith("delimiter") or error.pos == len(document.text)
        offset = len(document.text[: error.pos].rstrip()) if is_gap else error.pos
        span = document.span_at(max(offset - is_gap, 0), 1)
        return [Problem(span, f"not valid JSON: {error.msg}")]
    except ValidationError as error:
        return [*_wrong_fields(document, error)]
    except (ValueError, RecursionError):
        return [Problem(document.whole(0), "it nests too deeply, or holds too long a number")]
    if (base := _base(document, plan)) is None:
        return []
    messages = _refusals(base, plan)
    # The program's own Plan fails too where it needs what only the command has, such as kernels.
    if not messages or messages == _refusals(base, base.debug.plan):
        return []
    walk = _walk(document.text, len(document.text))
    return [
        Problem(_span(document, walk, _route_of(x, plan)), f"{x} (against {base.path.name})")
        for x in messages
    ]


def hover(document: Document, line: int, column: int) -> str | None:
    tokens = _TOKEN.finditer(document.lines[line])
    stop = next((x.end() for x in tokens if x.start() <= column < x.end()), column)
    route = _walk(document.text, document.offset(line, stop)).route
    while route and isinstance(route[-1], int):
        route.pop()
    record = _record(route) if route else None
    meaning = meanings(record).get(str(route[-1])) if record else None
    return f"`{route[-1]}` of a {record}\n\n{meaning}" if meaning else None


def _values(document: Document, record: str, key: str) -> list[object]:
    if key not in ("tensor", "layer"):
        fields = typed_fields(Buffer if record == "buffer" else Stage)
        return [x for name, kind, _ in fields if name == key for x in values_of(kind)]
    names = re.findall(r'"(?:tensor|layer)"\s*:\s*"([^"\n]+)"', document.text)
    for base in nearby(document.path):
        with suppress(BitlineError):
            names += [buffer.tensor for buffer in base.debug.plan.buffers]
    return [*dict.fromkeys(names)]


def suggestions(document: Document, line: int, column: int) -> Iterator[Suggestion]:
    walk, text = _walk(document.text, document.offset(line, column)), document.lines[line]
    if not walk.route or isinstance(walk.route[-1], int) or not (record := _record(walk.route)):
        return
    is_quoted = text[:column].count('"') % 2 == 1
    start = text.rfind('"', 0, column) + 1 if is_quoted else len(re.sub(r"\w+$", "", text[:column]))
    span = Span(line, start, column)
    if walk.wants_key:
        for key in python_names(record):
            yield Suggestion(key, span, key if is_quoted else f'"{key}": ', meanings(record)[key])
        return
    for value in _values(document, record, str(walk.route[-1])):
        label = value if isinstance(value, str) else json.dumps(value)
        yield Suggestion(label, span, label if is_quoted else json.dumps(value), is_value=True)
