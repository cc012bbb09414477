"""The hierarchical GDS and the LEF abstract."""

from typing import Any

from bitline.macro.design import Macro, runs
from bitline.macro.frame import MacroFrame
from bitline.macro.tools import klayout

DBU_UM = 0.001


def gds(macro: Macro, frame: MacroFrame) -> bytes:
    """Return the macro's layout as the bytes of a GDS file."""
    db = klayout()
    layout = db.Layout(False)  # not editable, which is faster to fill
    layout.dbu = DBU_UM
    layers = {
        name: layout.layer(db.LayerInfo(*layer.gds, name))
        for name, layer in macro.technology.layers.items()
    }
    across, up = macro.cell.size_nm
    cells: dict[tuple[int, int], Any] = {(1, 1): layout.create_cell(macro.cell.name)}
    for layer, box in macro.cell.boxes():
        cells[1, 1].shapes(layers[layer]).insert(db.Box(*box))
    cells |= {size: layout.create_cell(macro.block_name(size)) for size in macro.blocks()}
    top = layout.create_cell(macro.name)
    for size, parent in [*((size, cells[size]) for size in macro.blocks()), (macro.size, top)]:
        for run in runs(size):
            steps = db.Vector(0, run.size[0] * up), db.Vector(run.size[1] * across, 0)
            start = db.Trans(run.column * across, run.row * up)
            parent.insert(
                db.CellInstArray(cells[run.size].cell_index(), start, *steps, *run.counts)
            )
    for layer, box in frame.boxes:
        top.shapes(layers[layer]).insert(db.Box(*box))
    for pin in frame.pins:
        top.shapes(layers[pin.layer]).insert(db.Text(pin.name, db.Trans(*pin.centre)))
    options = db.SaveLayoutOptions()
    options.format, options.gds2_write_timestamps = "GDS2", False
    return bytes(layout.write_bytes(options))


def _um(*lengths_nm: int) -> str:
    return " ".join(f"{length / 1000:.3f}" for length in lengths_nm)


def obstructions(macro: Macro) -> dict[str, tuple[int, int, int, int]]:
    """Return the cells' area on each wiring layer that they use."""
    cells = 0, 0, macro.size[1] * macro.cell.size_nm[0], macro.size[0] * macro.cell.size_nm[1]
    used = {name for name, _ in macro.cell.boxes()}
    layers = macro.technology.layers
    return {name: cells for name, layer in layers.items() if layer.sheet_ohms and name in used}


def lef(macro: Macro, frame: MacroFrame) -> str:
    """Return the LEF abstract, in the same coordinates as the GDS."""
    left, bottom, right, top = frame.outline
    lines = ["VERSION 5.8 ;", 'BUSBITCHARS "[]" ;', 'DIVIDERCHAR "/" ;', f"MACRO {macro.name}"]
    lines += ["  CLASS BLOCK ;", f"  ORIGIN {_um(-left, -bottom)} ;"]
    lines += [f"  FOREIGN {macro.name} 0 0 ;", "  SYMMETRY X Y ;"]
    lines.append(f"  SIZE {_um(right - left)} BY {_um(top - bottom)} ;")
    for pin in frame.pins:
        use = {"vdd": "POWER", "vss": "GROUND"}.get(pin.name, "SIGNAL")
        direction = "INPUT" if pin.name.startswith(("wl", "rwl")) else "INOUT"
        lines += [f"  PIN {pin.name}", f"    DIRECTION {direction} ;", f"    USE {use} ;"]
        lines += ["    PORT", f"      LAYER {pin.layer} ;", f"      RECT {_um(*pin.box)} ;"]
        lines += ["    END", f"  END {pin.name}"]
    lines.append("  OBS")
    for name, box in obstructions(macro).items():
        lines += [f"    LAYER {name} ;", f"    RECT {_um(*box)} ;"]
    return "\n".join([*lines, "  END", f"END {macro.name}", "END LIBRARY", ""])
