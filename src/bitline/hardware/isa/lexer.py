"""A Pygments lexer for assembly. With Bitline installed, Pygments knows it as `bitline`."""

from typing import ClassVar

from pygments.lexer import RegexLexer, words
from pygments.token import Comment, Keyword, Name, Number, Operator, Punctuation, String, Whitespace

from bitline.hardware.chip.schema import SCOPES
from bitline.hardware.isa.instructions import OPCODES, mnemonic
from bitline.hardware.isa.operands import ITEM_BYTES


class AssemblyLexer(RegexLexer):  # type: ignore[misc]
    name = "Bitline assembly"
    aliases = ("bitline",)
    tokens: ClassVar[dict[str, list[object]]] = {
        "root": [
            (r"\s+", Whitespace),
            (r"#.*", Comment.Single),
            (words(("LAUNCH", "CHOICES", "COUNTER", "QUEUE"), suffix=r"\b"), Keyword.Declaration),
            (words(tuple(map(mnemonic, OPCODES.values())), suffix=r"\b"), Keyword),
            (rf"({'|'.join(SCOPES)})\.({'|'.join(ITEM_BYTES)})\b", Keyword.Type),
            (r"[a-z_]+=", Name.Attribute),
            (r"[cidp][0-9]+\b", Name.Variable),
            (r"(min|max|rect|choice)\b", Name.Builtin),
            (r"(None|inf|nan)\b", Keyword.Constant),
            (r"[0-9]+(\.[0-9]*)?(e[+-]?[0-9]+)?", Number),
            (r"'[^'\n]*'|\"[^\"\n]*\"", String),
            (r">=|[-+*<=]", Operator),
            (r"[][(),]+", Punctuation),
            (r"\w+", Name),
        ]
    }
