"""Text as code. After its mnemonic, a line has the syntax of Python's keyword arguments."""

import ast
import math
import re
import warnings
from collections.abc import Callable
from dataclasses import MISSING, dataclass, replace
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.codec import alternatives, typed_fields
from bitline.hardware.isa.instructions import (
    OPCODES,
    Code,
    End,
    Engine,
    Instruction,
    Loop,
    Queue,
    mnemonic,
)
from bitline.hardware.isa.operands import (
    Affine,
    Between,
    Choice,
    Counter,
    Dim,
    DType,
    Rect,
    Signal,
    View,
    Wait,
)

MAX_LINE_CHARACTERS = 1 << 22
_TOO_DEEP = "nests too deeply"
DECLARATIONS = "LAUNCH", "CHOICES", "COUNTER", "QUEUE"
MNEMONICS = {mnemonic(kind): kind for kind in OPCODES.values()}
Fields = list[tuple[str, Any, Any]]
QUEUE_FIELDS: Fields = [("core", int, 0), ("context", int, 0), ("engine", Engine, MISSING)]
VIEW_FIELDS: Fields = [
    ("core", int, 0),
    ("base", int, MISSING),
    ("shape", tuple[int, ...], MISSING),
    ("strides", tuple[int, ...], MISSING),
    ("at", tuple[dict, ...], MISSING),  # type: ignore[type-arg]
    ("size", tuple[Affine, ...], MISSING),
    ("fill", int | float | None, None),
    ("ring", int, 0),
    ("ring_axis", int, 0),
    ("ring_start", int, 0),
    ("bits", int, 8),
]


@dataclass(frozen=True)
class Assembly:
    """Parsed text, without its wrong lines, and the line of each part. Lines count from 1."""

    code: Code
    errors: dict[int, str]  # by line
    counter_lines: list[int]
    queue_lines: list[int]
    body_lines: list[list[int]]  # for each queue

    def work_lines(self) -> list[int]:
        """Return the line of each instruction that does work, queue by queue."""
        bodies = zip(self.code.queues, self.body_lines)
        steps = (pair for queue, lines in bodies for pair in zip(queue.body, lines))
        return [line for step, line in steps if not isinstance(step, Loop | End)]


def assemble(text: str) -> Code:
    """Parse assembly into code. An error names its line."""
    assembly = parse(text, most_errors=1)
    for number, problem in assembly.errors.items():
        raise BitlineError(f"line {number}{' ' if problem == _TOO_DEEP else ': '}{problem}")
    return assembly.code


def read_instruction(name: str, arguments: str) -> Instruction:
    """Return the instruction with that mnemonic, or raise a ValueError or a SyntaxError."""
    call, kind = _parse(arguments), MNEMONICS[name]
    return kind(**_fields(call.args, call.keywords, typed_fields(kind)))


def parse(
    text: str, most_errors: int, read: Callable[[str, str], Instruction] = read_instruction
) -> Assembly:
    """Parse assembly, up to so many wrong lines. An editor passes a `read` that has a cache."""
    counters: dict[int, Counter] = {}  # by line, as are the queues and their instructions
    queues: dict[int, dict[str, Any]] = {}
    bodies: list[dict[int, Instruction]] = []
    launch: list[int] = []
    choices: list[int] = []
    errors: dict[int, str] = {}
    for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1):
        if not (words := line.partition("#")[0].split(maxsplit=1)):
            continue
        name, arguments = words[0].upper(), "".join(words[1:])
        try:
            # A wrong COUNTER or QUEUE still takes its place, so that later lines are not blamed.
            if name == "COUNTER":
                counters[number] = Counter(1)
                counters[number] = _counter(_parse(arguments), len(counters) - 1)
            elif name == "QUEUE":
                queues[number] = {"core": 0, "context": 0, "engine": "host"}
                bodies.append({})
                call = _parse(arguments)
                queues[number] = _fields(call.args, call.keywords, QUEUE_FIELDS)
            elif name == "LAUNCH":
                call = _parse(arguments)
                launch += [_limit(x, n) for n, x in enumerate(call.args, len(launch))]
                _fields([], call.keywords, [])
            elif name == "CHOICES":
                call = _parse(arguments)
                choices += [_value(x, int) for x in call.args]
                _fields([], call.keywords, [])
            elif name not in MNEMONICS:
                hint = nearest(name, [*MNEMONICS, *DECLARATIONS])
                raise ValueError(f"unknown instruction '{words[0]}': {hint}")
            elif not queues:
                raise ValueError("an instruction needs a QUEUE line before it")
            else:
                bodies[-1][number] = read(name, arguments)
        except (ValueError, SyntaxError) as error:
            errors[number] = error.args[0]
        except (RecursionError, MemoryError):
            errors[number] = _TOO_DEEP
        if len(errors) >= most_errors:
            break
    made = (Queue(**head, body=tuple(x.values())) for head, x in zip(queues.values(), bodies))
    code = Code(tuple(counters.values()), tuple(made), tuple(launch), tuple(choices))
    return Assembly(code, errors, list(counters), list(queues), [list(x) for x in bodies])


def _counter(call: ast.Call, number: int) -> Counter:
    if [_numbered(x, "c") for x in call.args] != [number]:
        raise ValueError(f"counters are declared in order: expected c{number}")
    return Counter(**_fields([], call.keywords, typed_fields(Counter)))


def _limit(node: ast.expr, number: int) -> int:
    match node:
        case ast.Compare(name, [ast.Lt()], [limit]) if _numbered(name, "p") == number:
            return int(_number(limit, (int,)))
    raise ValueError(f"expected p{number} < LIMIT, not '{_quote(node)}'")


def _parse(arguments: str) -> ast.Call:
    if len(arguments) > MAX_LINE_CHARACTERS:
        raise ValueError(f"a line has at most {MAX_LINE_CHARACTERS:,} characters")
    with warnings.catch_warnings(action="ignore"):
        call = ast.parse(f"f({arguments.replace('global.', 'global_.')})", mode="eval").body
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Name):
        raise ValueError("expected field=value pairs")
    return call


def _fields(args: list[ast.expr], keywords: list[ast.keyword], declared: Fields) -> dict[str, Any]:
    """Return the values of a line's `field=value` pairs, with defaults for those left out."""
    if args:
        raise ValueError(f"expected field=value, not '{_quote(args[0])}'")
    kinds = {name: kind for name, kind, _ in declared}
    values: dict[str, Any] = {}
    for keyword in keywords:
        if keyword.arg not in kinds:
            raise ValueError(f"unknown field '{keyword.arg}': {nearest(str(keyword.arg), kinds)}")
        if keyword.arg in values:
            raise ValueError(f"'{keyword.arg}' is given twice")
        values[keyword.arg] = _value(keyword.value, kinds[keyword.arg])
    for name, _, default in declared:
        if values.setdefault(name, default) is MISSING:
            raise ValueError(f"the field '{name}' is missing")
    return values


def _quote(node: ast.expr) -> str:
    return ast.unparse(node)[:60]


def _value(node: ast.expr, kind: Any) -> Any:
    """Convert a field's syntax tree to a value of its declared type."""
    kinds = alternatives(kind) or (kind,)
    match node:
        case ast.Constant(None) if NoneType in kinds:
            return None
        case ast.Constant(str(name)) | ast.Name(name) if get_origin(kind) is Literal:
            return _choice(name, get_args(kind))
        case ast.List(items) if get_origin(kind) is tuple:
            return tuple(_value(item, get_args(kind)[0]) for item in items)
        case ast.Call(ast.Attribute(ast.Name(scope), dtype), args, keywords) if View in kinds:
            return _view(scope.rstrip("_"), dtype, _fields(args, keywords, VIEW_FIELDS))
        case ast.Call(ast.Name("rect"), args, []) if kind is Rect:
            names = [name for name, _, _ in typed_fields(Rect)]
            if len(args) not in (len(names), len(names) - 3):
                raise ValueError(f"a rect has {', '.join(names)}; the last three may be left out")
            return Rect(*(_value(item, int) for item in args))
        case ast.Compare(counter, [ast.GtE()], [value]) if kind is Wait:
            return Wait(_numbered(counter, "c"), _value(value, Affine))
        case ast.Compare(low, [ast.LtE(), ast.LtE()], [parameter, high]) if Between in kinds:
            return Between(_numbered(parameter, "p"), _value(low, int), _value(high, int))
        case ast.Call(ast.Name("choice"), [number, flag], []) if Choice in kinds:
            return Choice(_value(number, int), _value(flag, View))
        case _ if Choice in kinds:
            raise ValueError(f"expected 0 <= p0 <= 1 or choice(0, VIEW), not '{_quote(node)}'")
        case ast.Call(counter, [value], []) if kind is Signal:
            return Signal(_numbered(counter, "c"), _value(value, Affine))
        case ast.Call(counter, [value], [ast.keyword("last", ast.List(loops))]) if kind is Signal:
            last = tuple(_numbered(loop, "i") for loop in loops)
            return Signal(_numbered(counter, "c"), _value(value, Affine), last)
        case ast.Call(ast.Name("min"), [value, cap], []) if kind is Affine:
            return replace(_value(value, Affine), cap=_value(cap, int))
        case ast.Call(ast.Name("max"), [value, floor], []) if kind is Affine:
            return replace(_affine(_terms(value)), floor=_value(floor, int))
        case _ if kind is Affine:
            return _affine(_terms(node))
        case _ if kind is dict:
            return _terms(node)
        case _ if int in kinds or float in kinds:
            return _number(node, kinds)
    expected = "a list" if get_origin(kind) is tuple else f"a {kinds[0].__name__.lower()}"
    raise ValueError(f"expected {expected}, not '{_quote(node)}'")


def _choice(name: str, choices: tuple[Any, ...]) -> Any:
    if name not in choices:
        raise ValueError(f"unknown name '{name}': {nearest(name, choices)}")
    return name


def _number(node: ast.expr, kinds: tuple[Any, ...]) -> int | float:
    sign, digits = 1, node
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        sign, digits = -1, node.operand
    match digits:
        case ast.Constant(int(value)):
            return _in_range(sign * value) if int in kinds else float(_in_range(sign * value))
        case ast.Constant(float(value)) if float in kinds:
            return sign * value
        case ast.Name("inf" | "nan" as name) if float in kinds:
            return sign * math.inf if name == "inf" else math.nan
    raise ValueError(f"expected a {'' if float in kinds else 'whole '}number, not '{_quote(node)}'")


def _in_range(value: int) -> int:
    if not -(1 << 63) <= value < 1 << 63:
        raise ValueError("a number is longer than 64 bits")
    return value


def _numbered(node: ast.expr, letter: str) -> int:
    """Return the number in a name such as c3, which must start with `letter`."""
    if isinstance(node, ast.Name) and re.fullmatch(letter + "[0-9]{1,9}", node.id):
        return int(node.id[1:])
    raise ValueError(f"expected {letter}0, {letter}1 or the like, not '{_quote(node)}'")


def _terms(node: ast.expr) -> dict[str, int]:
    """Return a sum's multiple of each name. The constant is under the empty name."""
    match node:
        case ast.Constant(int(value)):
            return {"": value}
        case ast.Name(name) if re.fullmatch("[idp](0|[1-9][0-9]{0,2})", name):
            return {name: 1}
        case ast.UnaryOp(ast.USub(), inner):
            return {name: -k for name, k in _terms(inner).items()}
        case ast.BinOp(left, ast.Add() | ast.Sub() as op, right):
            a, b, sign = _terms(left), _terms(right), 1 if isinstance(op, ast.Add) else -1
            return {name: a.get(name, 0) + sign * b.get(name, 0) for name in a | b}
        case ast.BinOp(left, ast.Mult(), right):
            a, b = sorted((_terms(left), _terms(right)), key=lambda terms: set(terms) != {""})
            if set(a) == {""}:
                return {name: _in_range(k * a[""]) for name, k in b.items()}
    raise ValueError(f"expected a sum of multiples of i0, i1, ..., not '{_quote(node)}'")


def _affine(terms: dict[str, int]) -> Affine:
    if any(name.startswith("d") for name in terms):
        raise ValueError("d0, d1, ... belong in a view's `at` alone")

    def multiples(letter: str) -> tuple[int, ...]:
        count = max((int(name[1:]) + 1 for name in terms if name[:1] == letter), default=0)
        return tuple(_in_range(terms.get(f"{letter}{n}", 0)) for n in range(count))

    return Affine(_in_range(terms.get("", 0)), multiples("i"), None, multiples("p"))


def _view(scope: str, dtype: str, values: dict[str, Any]) -> View:
    """Build a view from its fields. The multiples of d0, d1, ... in `at` become its dims' steps."""
    dims = [Dim(size) for size in values.pop("size")]
    start = []
    for axis, terms in enumerate(values.pop("at")):
        for name in [name for name in terms if name.startswith("d")]:
            index, step = int(name[1:]), _in_range(terms.pop(name))
            if index >= len(dims) or dims[index].step:
                raise ValueError(f"{name} must be a dim of `size`, and move along one axis")
            dims[index] = Dim(dims[index].size, axis if step else 0, step)
        start.append(_affine(terms))
    scope_name, type_name = _choice(scope, SCOPES), _choice(dtype, get_args(DType))
    return View(scope_name, dtype=type_name, start=tuple(start), dims=tuple(dims), **values)
