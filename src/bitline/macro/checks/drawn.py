"""The GDS file of a macro's folder, as KLayout reads it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from bitline._base.files import read_bytes
from bitline.errors import BitlineError
from bitline.macro.design import Macro
from bitline.macro.folder import GDS
from bitline.macro.layout import DBU_UM
from bitline.macro.library import MAX_FILE_BYTES
from bitline.macro.tools import klayout

_MOST_STRAYS = 2000  # shapes looked at


@dataclass(frozen=True)
class Drawn:
    layout: Any
    top: Any
    layers: dict[str, int]


def read_layout(macro: Macro, folder: Path) -> Drawn:
    path = folder / GDS
    layout = klayout().Layout()
    try:
        layout.read_bytes(read_bytes(path, MAX_FILE_BYTES))
    except RuntimeError as error:
        raise BitlineError(f"{path} is no readable GDS file: {str(error)[:200]}") from None
    if not layout.has_cell(macro.name):
        raise BitlineError(f"{path} has no cell {macro.name}")
    if abs(layout.dbu / DBU_UM - 1) > 1e-6:
        raise BitlineError(f"{path} has a unit of {layout.dbu:g} um: save it with {DBU_UM} um")
    layers = {name: layout.layer(*layer.gds) for name, layer in macro.technology.layers.items()}
    return Drawn(layout, layout.cell(macro.name), layers)


def strays(macro: Macro, drawn: Drawn) -> list[str]:
    """Describe the shapes among the cells that are no part of the leaf cell."""
    db = klayout()
    across, up = macro.cell.size_nm
    inside = db.Box(0, 0, macro.size[1] * across, macro.size[0] * up)
    leaf = drawn.layout.cell(macro.cell.name)
    places = []
    left = _MOST_STRAYS
    placed = {drawn.top.cell_index(): db.ICplxTrans()}  # one placement of each cell
    for index in drawn.layout.each_cell_top_down():
        cell = drawn.layout.cell(index)
        if index not in placed or leaf is None or index == leaf.cell_index():
            continue
        for instance in cell.each_inst():
            placed.setdefault(instance.cell_index, placed[index] * instance.cplx_trans)
        for name, layer in drawn.layers.items():
            region = db.Region(cell.shapes(layer)).transformed(placed[index]) & inside
            for polygon in list(region.each())[:left]:
                box = polygon.bbox()
                left -= 1
                site = db.Vector(box.left // across * across, box.bottom // up * up)
                rest = db.Region(polygon) - db.Region(leaf.shapes(layer)).moved(site)
                if not rest.is_empty():
                    where = macro.where(rest.bbox().center().x, rest.bbox().center().y)
                    places.append(f"{name} in the GDS cell {cell.name} at {where}")
    return places
