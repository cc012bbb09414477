"""A macro's folder: building it, and opening it again. It needs nothing outside itself."""

import json
import os
import warnings
from pathlib import Path
from typing import Any

from bitline._base.files import read_bytes, read_text
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.chip.keys import Table, describe, flatten
from bitline.hardware.chip.load import from_description, from_stated_keys, stated_keys
from bitline.hardware.chip.schema import Chip
from bitline.macro import library
from bitline.macro.cell import Cell
from bitline.macro.datasheet import datasheet, figures
from bitline.macro.design import Macro, supplied_cell
from bitline.macro.frame import frame
from bitline.macro.layout import gds, lef
from bitline.macro.liberty import liberty
from bitline.macro.library import MAX_FILE_BYTES
from bitline.macro.netlist import netlist
from bitline.macro.picture import png
from bitline.macro.replacing import MANIFEST, write_folder
from bitline.macro.technology import Technology
from bitline.macro.verilog import verilog

GDS, LEF, SPICE, VERILOG = "macro.gds", "macro.lef", "macro.sp", "macro.v"
LIBERTY = "macro.lib"
CELL, TECHNOLOGY = "cell.toml", "technology.toml"


def build(
    chip: Chip, folder: Path, cell: str | None = None, technology: str = "generic"
) -> dict[str, Any]:
    """Write a macro's folder, and return the datasheet's figures and the files' names."""
    if not chip.matrix.holds_weights:
        raise BitlineError(
            f"{chip.name} has a systolic matrix unit, which has no array of memory cells: a macro "
            "needs an analog or digital chip, such as rram-mesh or sram-cim"
        )
    sources = {
        CELL: library.find("cell", cell or supplied_cell(chip.matrix), library.DATA / "cells"),
        TECHNOLOGY: library.find("technology", technology, library.DATA),
    }
    parts = library.read(Cell, sources[CELL]), library.read(Technology, sources[TECHNOLOGY])
    macro = Macro(chip, *parts)
    around = frame(macro)
    summary = figures(macro, around)
    manifest = {"format": library.FORMAT, "figures": summary, "chip": describe(chip)}
    manifest["stated"] = stated_keys(chip)
    files = {
        GDS: gds(macro, around),
        LEF: lef(macro, around).encode(),
        LIBERTY: liberty(macro, around).encode(),
        SPICE: netlist(macro).encode(),
        VERILOG: verilog(macro).encode(),
        "macro.png": png(macro, around),
        "datasheet.md": datasheet(macro, summary).encode(),
    }
    files |= {name: read_bytes(path, MAX_FILE_BYTES) for name, path in sources.items()}
    write_folder(folder, manifest, files, sources)
    if summary["settling_ns"] > summary["read_ns"]:
        warnings.warn(
            f"the array takes about {summary['settling_ns']:.3g} ns to settle, "
            f"and matrix.read_cycles allows {summary['read_ns']:.3g} ns",
            BitlineWarning,
            stacklevel=2,
        )
    return summary | {"files": [MANIFEST, *files]}


def _manifest(folder: Path) -> tuple[Chip, Table]:
    """Return a folder's chip, and the keys that were stated for it, which were once all of them."""
    if not os.path.isfile(path := folder / MANIFEST):
        raise BitlineError(f"{folder} has no {MANIFEST}: give a folder from `bitline macro build`")
    try:
        manifest = json.loads(read_text(path, MAX_FILE_BYTES))
        library.check_format(manifest["format"], path)
        stated = dict(flatten(dict(manifest.get("stated", manifest["chip"]))))
        return from_description(dict(manifest["chip"])), stated
    except (ValueError, TypeError, KeyError, RecursionError):
        raise BitlineError(f"{path} is damaged: build the macro again, in a new folder") from None


def open_macro(folder: Path) -> Macro:
    chip, _ = _manifest(folder)
    return Macro(
        chip, library.read(Cell, folder / CELL), library.read(Technology, folder / TECHNOLOGY)
    )


def chip_keys(folder: Path) -> Table:
    """Return the keys that make a folder's chip, even if its preset has changed since."""
    chip, stated = _manifest(folder)
    today = dict(flatten(describe(from_stated_keys(stated))))
    return stated | {key: x for key, x in flatten(describe(chip)) if today.get(key) != x}


def checked_files(folder: Path) -> list[Path]:
    """Return the files of a macro that the checks read."""
    names = MANIFEST, CELL, TECHNOLOGY, GDS, LEF, LIBERTY, SPICE, VERILOG
    return [folder / name for name in names]
