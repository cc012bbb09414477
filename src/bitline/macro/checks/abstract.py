"""The LEF abstract and the Liberty file against the layout."""

import re
from collections.abc import Iterable
from pathlib import Path

from bitline._base.files import read_text
from bitline.macro.checks.drawn import Drawn
from bitline.macro.checks.liberty import liberty_faults
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.design import Macro
from bitline.macro.folder import LEF, LIBERTY
from bitline.macro.layout import obstructions
from bitline.macro.library import MAX_FILE_BYTES
from bitline.macro.replacing import was_built_with
from bitline.macro.tools import klayout

_LENGTH = r"\s+(-?\d{1,7}(?:\.\d*)?)"
_PIN = re.compile(rf"\bPIN\s+(\S+).{{0,200}}?\bLAYER\s+(\S+)\s*;\s*RECT{_LENGTH * 4}", re.S)
_SIZE = re.compile(rf"\bSIZE{_LENGTH}\s+BY{_LENGTH}")
_ORIGIN = re.compile(rf"\bORIGIN{_LENGTH * 2}")
_RECT = re.compile(rf"\bRECT{_LENGTH * 4}")


def _nm(lengths: Iterable[str]) -> list[int]:
    return [round(float(n) * 1000) for n in lengths]


def _outline_faults(macro: Macro, drawn: Drawn, text: str) -> list[str]:
    faults = []
    bounds = drawn.top.bbox()
    if re.findall(r"\bMACRO\s+(\S+)", text) != [macro.name]:
        faults.append(f"the LEF must hold one MACRO, called {macro.name}")
    size = _SIZE.search(text)
    wanted = [bounds.width(), bounds.height()]
    if not size or _nm(size.groups()) != wanted:
        faults.append(f"the LEF's SIZE is not the layout's {wanted[0] / 1e3} BY {wanted[1] / 1e3}")
    origin = _ORIGIN.search(text)
    wanted = [-bounds.left, -bounds.bottom]
    if (_nm(origin.groups()) if origin else [0, 0]) != wanted:
        faults.append(f"the LEF's ORIGIN is not the layout's {wanted[0] / 1e3} {wanted[1] / 1e3}")
    return faults


def _obstruction_faults(macro: Macro, text: str) -> list[str]:
    db = klayout()
    section = re.search(r"\bOBS\b(.*?)\bEND\b", text, re.S)
    parts = re.split(r"\bLAYER\s+([^\s;]+)", section[1] if section else "")
    faults = []
    for name, box in obstructions(macro).items():
        on_layer = " ".join(part for layer, part in zip(parts[1::2], parts[2::2]) if layer == name)
        covered = db.Region(
            [db.Polygon(db.Box(*_nm(corners))) for corners in _RECT.findall(on_layer)]
        )
        if not (bare := db.Region(db.Box(*box)) - covered).is_empty():
            at = bare.bbox().center()
            faults.append(
                f"the LEF's OBS leaves the cells' {name} open at {macro.where(at.x, at.y)}"
            )
    return faults


def abstract(macro: Macro, drawn: Drawn, folder: Path) -> MacroCheck:
    """Check the LEF against the layout. Each pin must cover its label, and lie on drawn metal."""
    db = klayout()
    text = read_text(folder / LEF, MAX_FILE_BYTES)
    faults = []
    pins = {name: (layer, corners) for name, layer, *corners in _PIN.findall(text)}
    labels = {
        (shape.text_string, name): shape.text_pos
        for name, layer in drawn.layers.items()
        for shape in drawn.top.shapes(layer).each(db.Shapes.STexts)
    }
    for name in macro.pins(macro.size):
        if name not in pins:
            faults.append(f"the LEF lacks the pin {name}")
            continue
        layer, corners = pins[name]
        box = db.Box(*_nm(corners))
        where = f"the LEF has {name} on {layer} at {macro.where(box.center().x, box.center().y)}"
        if (name, layer) not in labels or not box.contains(db.Point() + labels[name, layer]):
            faults.append(f"{where}, and the layout's label is not there")
            continue
        metal = db.Region(drawn.top.begin_shapes_rec_overlapping(drawn.layers[layer], box))
        if not (db.Region(box) - metal).is_empty():
            faults.append(f"{where}, and the layout's metal does not fill it")
    for name in sorted(pins.keys() - set(macro.pins(macro.size))):
        faults.append(f"the LEF has a pin {name}, and the macro has none")
    faults += _outline_faults(macro, drawn, text) + _obstruction_faults(macro, text)
    summary = f"{len(pins):,} pins, the outline and the obstructions"
    if was_built_with(folder, LIBERTY):
        faults += liberty_faults(macro, folder)
        summary += ", and the Liberty file"
    return checked("abstract", summary, faults)
