"""The LEF abstract against the layout."""

import re
from pathlib import Path

from bitline._files import read_text
from bitline.macro.checks.drawn import Drawn
from bitline.macro.checks.result import Check, checked
from bitline.macro.design import Macro
from bitline.macro.folder import LEF, MAX_FILE_BYTES
from bitline.macro.tools import klayout

_LENGTH = r"\s+(-?\d{1,7}(?:\.\d*)?)"
_PIN = re.compile(rf"\bPIN\s+(\S+).{{0,200}}?\bLAYER\s+(\S+)\s*;\s*RECT{_LENGTH * 4}", re.S)
_SIZE = re.compile(rf"\bSIZE{_LENGTH}\s+BY{_LENGTH}")


def abstract(macro: Macro, drawn: Drawn, folder: Path) -> Check:
    """Each pin must cover its label, and lie on the metal that is drawn there."""
    db, text, faults = klayout(), read_text(folder / LEF, MAX_FILE_BYTES), []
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
        box = db.Box(*(round(float(n) * 1000) for n in corners))
        where = f"the LEF has {name} on {layer} at {macro.where(box.center().x, box.center().y)}"
        if (name, layer) not in labels or not box.contains(db.Point() + labels[name, layer]):
            faults.append(f"{where}, and the layout's label is not there")
            continue
        metal = db.Region(drawn.top.begin_shapes_rec_overlapping(drawn.layers[layer], box))
        if not (db.Region(box) - metal).is_empty():
            faults.append(f"{where}, and the layout's metal does not fill it")
    size, bounds = _SIZE.search(text), drawn.top.bbox()
    wanted = [bounds.width(), bounds.height()]
    if not size or [round(float(n) * 1000) for n in size.groups()] != wanted:
        faults.append(f"the LEF's SIZE is not the layout's {wanted[0] / 1e3} BY {wanted[1] / 1e3}")
    return checked("abstract", f"{len(pins):,} pins and the outline", faults)
