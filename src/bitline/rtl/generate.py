"""A core's Verilog, from its chip file."""

from collections.abc import Mapping
from pathlib import Path

from bitline._base.extras import extra
from bitline._base.files import make_folder, read_text, replacing
from bitline._base.progress import report
from bitline.hardware.chip.schema import Chip
from bitline.macro import library
from bitline.macro.cell import Cell
from bitline.macro.design import Macro, supplied_cell
from bitline.macro.technology import Technology
from bitline.macro.verilog import verilog as macro_verilog
from bitline.rtl.readable import readable
from bitline.rtl.scope import check_chip

DATA = Path(__file__).parent / "data"
TOP = "bitline_core"
CORE, SRAM, ARRAY, MACRO = "core.v", "sram.v", "array.v", "macro.v"
_DIGITAL_MODULE = "bitline_digital_array"
_IDEAL_ADC_BITS = 32
_MOST_FILE_BYTES = 256 << 20


def _with_ideal_converters(chip: Chip) -> Chip:
    """Return a chip whose converters lose nothing, and take as long as the real ones."""
    matrix = chip.matrix
    input_bits = -(-8 // matrix.input_steps)
    keys = {
        "adc": matrix.adc.model_copy(update={"bits": _IDEAL_ADC_BITS}),
        "dac": matrix.dac.model_copy(update={"bits": input_bits * matrix.input_steps}),
        "input_bits": input_bits,
    }
    return chip.model_copy(update={"matrix": matrix.model_copy(update=keys)})


def _analog_macro(chip: Chip) -> Macro:
    cell = library.find("cell", supplied_cell(chip.matrix), library.DATA / "cells")
    technology = library.find("technology", "generic", library.DATA)
    named = _with_ideal_converters(chip).model_copy(update={"name": "macro"})
    return Macro(named, library.read(Cell, cell), library.read(Technology, technology))


def verilog_files(chip: Chip) -> dict[str, str]:
    """Return the text of each file of a core, by its name."""
    check_chip(chip)
    backend = extra("amaranth.back.verilog", "rtl")
    from bitline.rtl.core.cim import ARRAY_MODULE, Cim
    from bitline.rtl.core.top import Core

    report("Writing the core's Verilog")
    macro = _analog_macro(chip) if chip.matrix.is_analog else None
    core = Core(chip, macro.name if macro else _DIGITAL_MODULE)
    # The places in the Python source would name paths of the machine that made it.
    plain = {"emit_src": False, "strip_internal_attrs": True}
    files = {CORE: readable(backend.convert(core, name=TOP, ports=list(core.ports()), **plain))}
    files[SRAM] = (DATA / SRAM).read_text(encoding="utf-8")
    if isinstance(core.matrix, Cim):
        files[ARRAY] = readable(backend.convert(core.matrix.array, name=ARRAY_MODULE, **plain))
        digital = (DATA / "digital_array.v").read_text(encoding="utf-8")
        files[MACRO] = macro_verilog(macro) if macro else digital
    return files


def write_files(files: Mapping[str, str], folder: Path) -> None:
    for name, text in files.items():
        with replacing(folder / name) as file:
            file.write(text.encode())


def write_verilog(chip: Chip, folder: Path) -> list[str]:
    """Write a core's files to a folder, and return their names."""
    check_chip(chip)
    make_folder(folder)
    files = verilog_files(chip)
    write_files(files, folder)
    return list(files)


def read_verilog(chip: Chip, folder: Path) -> dict[str, str]:
    """Return the files of a core that a user may have edited."""
    names = (CORE, SRAM, ARRAY, MACRO) if chip.matrix.holds_weights else (CORE, SRAM)
    return {name: read_text(folder / name, _MOST_FILE_BYTES) for name in names}
