"""Telling what a file is, by its content first. Other tools' files are left alone."""

import difflib
import re
from collections.abc import Collection
from typing import Literal

from bitline.hardware.chip.keys import documented_keys
from bitline.hardware.isa.assemble import MNEMONICS
from bitline.studio.language.keys import meanings
from bitline.studio.language.statements import Sheet, read_sheet
from bitline.studio.language.text import Document
from bitline.studio.programs import ASSEMBLY_SUFFIXES

TomlKind = Literal["chip", "study", "layers"]
Kind = Literal["chip", "study", "layers", "plan", "assembly"]

_ASSEMBLY = re.compile(
    rf"^[ \t]*(QUEUE[ \t]+\w+[ \t]*=|COUNTER[ \t]+c\d|({'|'.join(MNEMONICS)})[ \t]+(dst|src)=)",
    re.MULTILINE | re.IGNORECASE,
)
_PLAN_KEYS = re.compile(r'"(buffers|groups|tensor|scope|layer|tile|box)"\s*:')
_OTHER_SUFFIXES = ".md", ".py", ".c", ".cpp", ".h", ".js", ".html", ".ipynb", ".yml", ".yaml"
_NAMED: dict[TomlKind, str] = {"study": "study|sweep", "layers": "layers", "chip": "chip"}
_MISSPELT = 0.8  # how alike two keys are, at least, if one is a slip for the other
_MOST_VOTES = 40
_MOST_TOML_CHARACTERS = 1 << 20


def _vote(key: str, known: Collection[str]) -> float:
    if key in known:
        return 1
    return 0.75 if difflib.get_close_matches(key, known, 1, _MISSPELT) else 0


def _by_keys(sheet: Sheet) -> TomlKind | None:
    """Return the kind that has most of a file's keys, or their near misses."""
    used = [x.key for x in sheet.pairs[:_MOST_VOTES]]
    tops = {x.key.partition(".")[0] for x in sheet.statements}
    if "grid" in tops and tops & {"model", "chip"}:
        return "study"
    if "extends" in used:
        return "chip"
    # Many a file has a name, or a model alone.
    used = [key for key in used if key != "name"]
    varied = [f"{table}.{key}" for table in ("set", "grid") for key in documented_keys()]
    shares: dict[TomlKind, float] = {
        "chip": sum(_vote(key, ["extends", *documented_keys()]) for key in used),
        "study": sum(_vote(key, [*meanings("study"), *varied]) for key in used),
        "layers": sum(_vote(k.rpartition(".")[2], meanings("layers")) for k in used if "." in k),
    }
    if not tops & {"chip", "grid", "calib", "set"}:
        del shares["study"]
    best = max(shares, key=shares.__getitem__)
    return best if used and shares[best] >= len(used) / 2 else None


def _toml_kind(document: Document) -> TomlKind | None:
    if "bitline-chip.schema" in document.lines[0]:
        return "chip"
    if kind := _by_keys(read_sheet(document)):
        return kind
    words = re.split(r"[^a-z]+", f"{document.path.name} {document.language}".lower())
    named = (kind for kind, names in _NAMED.items() if set(names.split("|")) & set(words))
    return next(named, None) if "toml" in words or "bitline" in words else None


def kind_of(document: Document) -> Kind | None:
    text, suffix = document.text, document.path.suffix.lower()
    if suffix in _OTHER_SUFFIXES:
        return None
    if suffix == ".json" or text.lstrip().startswith("{"):
        keys = set(_PLAN_KEYS.findall(text))
        is_named = re.search(r"(?<![a-z])plan(?![a-z])", document.path.name.lower())
        is_plan = len(keys) >= 4 or {"buffers", "groups"} <= keys
        return "plan" if is_plan or (is_named and (keys or not text.count(":"))) else None
    if suffix != ".toml" and (document.language == "bitline" or _ASSEMBLY.search(text)):
        return "assembly"
    if suffix in ASSEMBLY_SUFFIXES:  # which is for another processor, unless it is only begun
        return "assembly" if re.fullmatch(r"(\s*#.*\n)*\s*[A-Z]*\s*", text) else None
    return _toml_kind(document) if len(text) <= _MOST_TOML_CHARACTERS else None
