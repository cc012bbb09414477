"""Generated Verilog made fit to read. Amaranth gives each operator a numbered wire of its own.

Where Verilog's rules of widths allow, this puts a short expression in the place of its wire.
"""

import re
from collections import Counter

_NAME = r"\\\S+ |[A-Za-z_]\w*"
_TEMPORARY = r"\\\$\d+ "
_OPERAND = rf"(?:\{{[^{{}}]*\}}|\d+'[hdb]\w+|(?:{_NAME})(?:\[\d+(?::\d+)?\])?)"
_ANY_OPERAND = rf"(?:{_OPERAND}|\$signed\({_OPERAND}\))"
_DECLARATION = re.compile(rf"^  (?:wire|reg) (?:\[(\d+):0\] )?({_NAME})", re.MULTILINE)
_DEFINITION = re.compile(rf"^  assign ({_TEMPORARY}) = (.*);\n", re.MULTILINE)
_DECLARES_OR_DEFINES = re.compile(rf"  (?:wire (?:\[\d+:0\] )?|assign )({_TEMPORARY})")
_CLOCKED = re.compile(rf"^    (\w+) <= ({_TEMPORARY});", re.MULTILINE)
_TEST = re.compile(rf"{_ANY_OPERAND} (?:[=!<>]=|[<>]) {_ANY_OPERAND}|[!|&] {_OPERAND}")
_BITWISE = re.compile(rf"({_OPERAND}) [&|^] ({_OPERAND})")
_CHOICE = re.compile(rf"{_OPERAND} \? ({_OPERAND}) : ({_OPERAND})")
_REPEATED = re.compile(rf"(?<=[{{,] )({_OPERAND})(?:, \1){{2,}}(?=,| \}})")
_SIGNED = 1 << 30  # as a width, which keeps anything with a signed wire from being exact
_LONGEST = 90  # characters of an expression that replaces a wire


def _width(operand: str, widths: dict[str, int]) -> int:
    if operand.startswith("{"):
        return sum(_width(part, widths) for part in re.findall(_OPERAND, operand[1:-1]))
    if constant := re.match(r"(\d+)'", operand):
        return int(constant[1])
    if part := re.search(r"\[(\d+)(?::(\d+))?\]$", operand):
        return int(part[1]) - int(part[2] or part[1]) + 1
    return widths.get(operand, _SIGNED)


def _stand_in(expression: str, width: int, widths: dict[str, int]) -> str | None:
    """Return an expression that has a wire's value and width wherever it stands, if this is one.

    A sum is not, since it keeps its carry only by the width of its wire.
    """
    if width == 1 and _TEST.fullmatch(expression):
        return expression
    if (inverse := re.fullmatch(rf"~ ({_OPERAND})", expression)) and width == 1:
        return f"! {inverse[1]}" if _width(inverse[1], widths) == 1 else None
    parts = _BITWISE.fullmatch(expression) or _CHOICE.fullmatch(expression)
    is_exact = parts and max(_width(part, widths) for part in parts.groups()) == width
    return expression if is_exact else None


def _number(temporary: str) -> int:
    return int(temporary.removeprefix("\\$"))


def _substituted(text: str, replacements: dict[str, str]) -> str:
    return re.sub(_TEMPORARY, lambda name: replacements.get(name[0], name[0]), text)


def _inlined(module: str) -> str:
    widths = {name: int(top or 0) + 1 for top, name in _DECLARATION.findall(module)}
    mentions = Counter(re.findall(_TEMPORARY, module))
    indexed = set(re.findall(rf"({_TEMPORARY})\[", module))
    texts = {}
    for name, expression in _DEFINITION.findall(module):
        is_used_once = mentions[name] == 3  # with its declaration and its definition
        if is_used_once and name in widths and name not in indexed:
            texts[name] = _stand_in(expression, widths[name], widths)
    replaced: dict[str, str] = {}
    # A wire's number is higher than those of the wires that it is made from.
    for name in sorted(texts, key=_number):
        text = texts[name]
        is_ready = text and all(_number(x) < _number(name) for x in re.findall(_TEMPORARY, text))
        if text and is_ready and len(full := _substituted(text, replaced)) <= _LONGEST:
            replaced[name] = f"({full.replace('! ', '!')})"
    lines = ((line, _DECLARES_OR_DEFINES.match(line)) for line in module.splitlines(keepends=True))
    kept = "".join(line for line, wire in lines if not wire or wire[1] not in replaced)
    return _substituted(kept, replaced)


def _with_named_inputs(module: str) -> str:
    """Name what a flip-flop takes at the next edge after the flip-flop, as its D input."""
    inputs = {name: f"{flip_flop}_d" for flip_flop, name in _CLOCKED.findall(module)}
    return _substituted(module, inputs)


def readable(verilog: str) -> str:
    modules = re.split(r"(?m)^(?=module )", verilog)
    shorter = "".join(_with_named_inputs(_inlined(module)) for module in modules)
    return _REPEATED.sub(lambda x: f"{{{(len(x[0]) + 2) // (len(x[1]) + 2)}{{{x[1]}}}}}", shorter)
