"""Layers files, which hold choices by layer for `--layers`."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path

from bitline.compiler.driver.choices import read_choices
from bitline.compiler.plan.switches import NAMES
from bitline.compiler.quant.precision import PRECISIONS
from bitline.errors import BitlineError, nearest
from bitline.studio.language.blame import judged
from bitline.studio.language.keys import Key, Keys, meanings
from bitline.studio.language.statements import Sheet
from bitline.studio.language.text import Problem
from bitline.studio.programs import Base, nearby

_MISSPELT = 0.8  # how alike two names are, at least, if one is a slip for the other


def _read(path: Path) -> None:
    _, precisions, _ = read_choices("latency", "search", 1, None, (), (), path)
    for layer, wanted in precisions.items():  # which `compile` checks once it has the model
        if wanted not in PRECISIONS:
            hint = nearest(wanted, PRECISIONS)
            raise BitlineError(f"layer '{layer}' cannot have precision '{wanted}': {hint}")


def _names_in(base: Base) -> list[str]:
    """Return a network's layers. Those of a language model go by patterns, and are left out."""
    facts = base.debug.optional_facts
    return (
        [] if base.binary.language else [*dict.fromkeys([*facts.fingerprints, *facts.layer_names])]
    )


def layer_names(sheet: Sheet) -> list[str]:
    """Return the layers of all the programs near a file."""
    return [*dict.fromkeys(x for base in nearby(sheet.document.path) for x in _names_in(base))]


def _unknown_layers(sheet: Sheet) -> Iterator[Problem]:
    """Warn of layers that no nearby program has, if the file seems to be for one of those."""
    used = {x.key.rpartition(".")[0]: x for x in reversed(sheet.pairs) if "." in x.key}
    used |= {x.name: x for x in sheet.statements if x.is_heading and x.name in used}
    known = layer_names(sheet)
    if any(difflib.get_close_matches(name, known, 1, _MISSPELT) for name in used):
        for name in [name for name in used if name not in known]:
            message = f"no program in this folder has a layer '{name}': {nearest(name, known)}"
            yield Problem(used[name].span, message, "warning")


def problems(sheet: Sheet) -> list[Problem]:
    return [*judged(sheet, _read).problems, *_unknown_layers(sheet)]


def keys(_sheet: Sheet, layer: str) -> Keys:
    values: dict[str, Sequence[object]] = dict.fromkeys(NAMES, (True, False))
    values |= {"precision": [*PRECISIONS], "weight_bits": range(2, 9)}
    texts = meanings("layers") if layer else {}
    return {f"{layer}.{key}": Key(text, values[key]) for key, text in texts.items()}
