"""Reading SPICE text: subcircuits, their elements, and the line that each came from."""

import ast
import math
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

_DIRECTIVES = (".subckt", ".ends", ".model", ".param", ".func", ".end")
_SCALES = {"t": 12, "g": 9, "meg": 6, "k": 3, "m": -3, "u": -6, "n": -9, "p": -12, "f": -15}
_NUMBER = re.compile(r"(?<![\w.])(\d+\.?\d*|\.\d+)(e[-+]?\d+)?(meg|[tgkmunpf])?[a-z]*")
_OPERATORS: dict[type, Callable[..., float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: math.pow,
}
_FUNCTIONS: dict[str, Callable[..., float]] = {
    "exp": math.exp,
    "ln": math.log,
    "sqrt": math.sqrt,
    "abs": abs,
    "min": min,
    "max": max,
}
_WORD = re.compile(r"(?:\{[^{}]*\}|'[^']*'|\S)+")
_SETTING = re.compile(r"\b(\w+)\s*=\s*(\{[^{}]*\}|'[^']*'|[^\s(),]+)")


class SpiceError(ValueError):
    """Text that is no netlist of the kind that these tools read."""


@dataclass(frozen=True)
class Element:
    """An element is a line of a subcircuit.

    For a transistor or an instance, `model` is what it is. For others it is their letter.
    """

    name: str
    nets: tuple[str, ...]
    model: str
    parameters: dict[str, str]
    line: int
    amount: str = ""  # what follows the nets of a capacitor or the like


@dataclass(frozen=True)
class Circuit:
    ports: tuple[str, ...]
    parameters: dict[str, str]
    elements: list[Element] = field(default_factory=list)
    text: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Netlist:
    circuits: dict[str, Circuit] = field(default_factory=dict)
    models: dict[str, dict[str, str]] = field(default_factory=dict)  # with their parameters
    parameters: dict[str, str] = field(default_factory=dict)
    preamble: list[str] = field(default_factory=list)  # the statements outside all subcircuits

    def defining(self, name: str) -> list[str]:
        """Return the statements that a simulation of this subcircuit needs."""
        needed = [name]
        for circuit in needed:
            used = {element.model for element in self.circuits[circuit].elements}
            needed += sorted((used & set(self.circuits)) - set(needed))
        return self.preamble + [line for circuit in needed for line in self.circuits[circuit].text]


def _number(match: re.Match[str]) -> str:
    return repr(float(match[1] + (match[2] or "")) * 10.0 ** _SCALES.get(match[3], 0))


def value(text: str, parameters: Mapping[str, str]) -> float | None:
    """Evaluate a SPICE number or formula, or return None if it needs more than `_FUNCTIONS`."""

    def of_text(text: str) -> float:
        formula = _NUMBER.sub(_number, text.strip("{}' ")).replace("^", "**")
        return of(ast.parse(formula, mode="eval").body)

    def of(node: ast.expr) -> float:
        match node:
            case ast.Constant(float(number)):
                return number
            case ast.Name(name):
                return of_text(parameters[name])
            case ast.UnaryOp(ast.USub(), operand):
                return -of(operand)
            case ast.BinOp(left, op, right):
                return float(_OPERATORS[type(op)](of(left), of(right)))
            case ast.Call(ast.Name(name), arguments):
                return float(_FUNCTIONS[name](*map(of, arguments)))
        raise ValueError(text)

    try:
        return result if math.isfinite(result := of_text(text)) else None
    except (SyntaxError, ValueError, KeyError, TypeError, ArithmeticError, RecursionError):
        return None


def _statements(text: str) -> Iterator[tuple[int, str]]:
    """Yield each statement with its line. Comments go, since ngspice runs some as commands."""
    first = 0
    parts = list[str]()
    for place, whole in enumerate(text.lower().splitlines(), 1):
        line = whole.partition(";")[0].partition(" $")[0].strip()
        if line.startswith("+"):
            parts.append(line[1:])
        elif line and not line.startswith("*"):
            if parts:
                yield first, " ".join(parts)
            first = place
            parts = [line]
    if parts:
        yield first, " ".join(parts)


def _words(statement: str) -> tuple[list[str], dict[str, str]]:
    if not re.search("[={']", statement):
        return statement.split(), {}
    words = _WORD.findall(re.sub(r"\s*=\s*", "=", statement.replace("params:", " ")))
    named = dict(word.split("=", 1) for word in words if "=" in word)
    return [word for word in words if "=" not in word], named


def parse(text: str) -> Netlist:
    """Parse SPICE text, or raise SpiceError with the line at fault."""
    netlist = Netlist()
    inside = None
    for line, statement in _statements(text):
        words, parameters = _words(statement)
        head = words[0] if words else ""
        if head.startswith(".") and head not in _DIRECTIVES:
            raise SpiceError(f"line {line}: {head} is not one of {', '.join(_DIRECTIVES)}")
        if head == ".end":
            break
        if head in (".subckt", ".model") and len(words) < 2:
            raise SpiceError(f"line {line}: {head} needs a name")
        if head == ".subckt":
            if inside or words[1] in netlist.circuits:
                raise SpiceError(f"line {line}: {words[1]} is inside another, or defined twice")
            inside = netlist.circuits[words[1]] = Circuit(tuple(words[2:]), parameters)
        elif head == ".model":
            netlist.models[words[1]] = dict(_SETTING.findall(statement))
        elif head == ".param":
            (inside or netlist).parameters.update(parameters)
        elif not inside and head != ".func":
            raise SpiceError(f"line {line}: '{statement[:40]}' is outside any subcircuit")
        elif inside and not head.startswith("."):
            if len(words) < 3 or not head[0].isalpha():
                raise SpiceError(f"line {line}: '{statement[:40]}' is no element")
            nets, model = (words[1:-1], words[-1]) if head[0] in "mx" else (words[1:3], head[0])
            amount = "" if head[0] in "mx" else " ".join(words[3:4])
            inside.elements.append(Element(head, tuple(nets), model, parameters, line, amount))
        (inside.text if inside else netlist.preamble).append(statement)
        inside = None if head == ".ends" else inside
    if inside:
        raise SpiceError("the last subcircuit lacks its .ends")
    return netlist


def checked(text: str, key: str) -> Netlist:
    """Parse the SPICE text under a key of a cell or technology file, and name it in errors."""
    try:
        return parse(text)
    except SpiceError as error:
        raise ValueError(f"in `{key}`, {error}") from None
