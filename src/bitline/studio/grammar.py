"""The TextMate grammar of assembly, made from the instruction set.

`python -m bitline.studio.grammar` prints it.
"""

import json
from collections.abc import Iterable
from typing import Any

from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.assemble import DECLARATIONS, MNEMONICS, QUEUE_FIELDS, VIEW_FIELDS
from bitline.hardware.isa.codec import typed_fields
from bitline.hardware.isa.operands import ITEM_BYTES, Counter


def _any_of(words: Iterable[str]) -> str:
    return "|".join(sorted(set(words)))


def grammar() -> dict[str, Any]:
    records = [QUEUE_FIELDS, VIEW_FIELDS, *map(typed_fields, (Counter, *MNEMONICS.values()))]
    fields = ["last", *(name for record in records for name, _, _ in record)]
    rules = {
        "comment.line.number-sign": "#.*",
        "keyword.other.declaration": rf"^\s*(?i:{_any_of(DECLARATIONS)})\b",
        "keyword.control.instruction": rf"^\s*(?i:{_any_of(MNEMONICS)})\b",
        "storage.type.view": rf"\b({_any_of(SCOPES)})\.({_any_of(ITEM_BYTES)})\b",
        "entity.other.attribute-name": rf"\b({_any_of(fields)})(?=\s*=)",
        "variable.other.counter": r"\bc[0-9]+\b",
        "variable.parameter.index": r"\b[idp][0-9]+\b",
        "support.function": r"\b(min|max|rect|choice)(?=\s*\()",
        "constant.language": r"\b(None|inf|nan)\b",
        "constant.numeric": r"\b[0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?",
        "string.quoted": "'[^']*'|\"[^\"]*\"",
        "keyword.operator": "[<>]=|[-+*<=]",
    }
    patterns = [{"name": f"{scope}.bitline", "match": match} for scope, match in rules.items()]
    return {"name": "Bitline assembly", "scopeName": "source.bitline", "patterns": patterns}


if __name__ == "__main__":
    print(json.dumps(grammar(), indent=2))
