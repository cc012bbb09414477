"""Verilog with one small fault, made by rules that know nothing of macros."""

import re
from dataclasses import dataclass

OPERAND = r"!?\b\w+(?:\[\d+\])?(?: [=<>]=? \w+(?: - 1)?)?"
# A pattern, and what may take its place.
RULES = [
    (r" \+ ", [" - "]),
    (r" - ", [" + "]),
    (r"&&", ["||"]),
    (r"\|\|", ["&&"]),
    (r" & ", [" | "]),
    (r"==", ["!="]),
    (r"!=", ["=="]),
    (r" < ", [" <= "]),
    (r" > ", [" >= "]),
    (r" >= ", [" > "]),
    (r"<<<?", [">>"]),
    (r">>", ["<<"]),
    (r"!(?=[\w(])", [""]),
    (r"(?<=[ (])-(?=[\w(])", [""]),
    (r"\bsigned ", [""]),
    (r"posedge", ["negedge"]),
    (r"(?<=posedge clk)", [" or posedge reset"]),
    (rf" (?:&&|\|\|) {OPERAND}(?= [&|?]|[;)])", [""]),  # a term of a condition is dropped
    (rf"(?:(?<=[(])|(?<=\s=\s)|(?<=<=\s)){OPERAND} (?:&&|\|\|) ", [""]),
    (r"(?<=if \()[^()]+(?=\))", ["0", "1"]),
    (r"(?<=[a-z]\()(?:written|write|add|first)(?=\))", ["1'b0", "1'b1"]),  # a port is tied off
    (r"(?<![ (]wire )\bwritten\b", ["write"]),
]
NUMBER = r"(?<![\w'{])\d+(?![\w'{])"


@dataclass(frozen=True)
class Mutant:
    change: str  # the text around the fault, with the fault as {old>new}
    source: str


def _edits(line):
    for pattern, replacements in RULES:
        for match in re.finditer(pattern, line):
            yield from ((match, new) for new in replacements)
    for match in re.finditer(NUMBER, line):
        number = int(match[0])
        yield match, str(number - 1 if number else 1)


def mutants(source):
    """Yield every mutant, but for those of a loop's header, which might never end."""
    lines = [line.partition("//")[0].rstrip() for line in source.splitlines()]
    for number, line in enumerate(lines):
        if line.lstrip().startswith("for "):
            continue
        for match, new in _edits(line):
            before, after = line[: match.start()], line[match.end() :]
            change = f"{before[-24:]}{{{match[0]}>{new}}}{after[:24]}".strip()
            edited = [*lines[:number], before + new + after, *lines[number + 1 :]]
            yield Mutant(change, "\n".join(edited) + "\n")
