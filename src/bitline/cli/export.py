"""`bitline export`: write a program, or part of it, in a form for other tools."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline._base.units import show_bytes
from bitline.cli import options, terminal
from bitline.data.loading import write_arrays
from bitline.export.arrays import to_arrays

_TARGETS = (
    "arrays: each array's cells, in a .npz file. "
    "pimsim: instructions for the simulator pimsim-nn, in a .json or .json.gz file. "
    "tosa: the integer graph as TOSA, in a .mlir file. "
    "c: the image and a C99 loader, in a folder, or in a .c file with its header beside it."
)
_UNTIL = "For tosa: end at this layer, and give its integers. Repeat it for several."


class ExportFormat(StrEnum):
    arrays = "arrays"
    pimsim = "pimsim"
    tosa = "tosa"
    c = "c"


def _firmware(program: Path, output: Path) -> None:
    from bitline.export.firmware import check_generated, files_for, write_firmware

    source, header = files_for(output, program.stem)
    for path in source, header:
        check_generated(path)
    if source.parent.is_dir():
        options.check_outputs([source, header], program)
    loaded = bitline.load(program)
    host_nodes = [op.node for op in loaded._debug.optional_facts.host_ops]
    prefix, size = write_firmware(source, header, loaded._chip, host_nodes)
    terminal.say(f"Wrote {source} and {header}, with an image of {show_bytes(size)}")
    terminal.say(f"Call {prefix}_load once, and then {prefix}_run for each sample")


def _tosa(loaded: bitline.Program, output: Path, until: list[str]) -> None:
    from bitline.export.tosa import write_tosa

    module = write_tosa(output, loaded._binary, loaded._debug, until)
    terminal.say(f"Wrote {output} with the function main")
    for verb, ports in (("takes", module.inputs), ("gives", module.outputs)):
        for name, value in ports:
            terminal.say(f"  {verb} {name}: {value.dtype}{list(value.shape)}")
    if wide := module.wide_layers:
        names = ", ".join(wide[:5]) + (", ..." if len(wide) > 5 else "")
        terminal.say(f"These layers need the int64 extension of TOSA 1.1: {names}")


def command(
    program: options.ProgramFile,
    to: Annotated[ExportFormat, typer.Option(help=_TARGETS)],
    output: options.Output,
    until: Annotated[list[str] | None, typer.Option(metavar="LAYER", help=_UNTIL)] = None,
) -> None:
    if until and to is not ExportFormat.tosa:
        raise bitline.BitlineError("--until is for --to tosa")
    if to is ExportFormat.c:
        with terminal.progress():
            return _firmware(program, output)
    options.check_output(output, program)
    loaded = bitline.load(program)
    if to is ExportFormat.tosa:
        return _tosa(loaded, output, until or [])
    if to is ExportFormat.pimsim:
        from bitline.export.pimsim import write_pimsim  # Numba is slow to import

        count = write_pimsim(output, loaded._chip)
        terminal.say(f"Wrote {output} with {count:,} instructions")
        return
    arrays = to_arrays(loaded._binary)
    write_arrays(output, arrays)
    terminal.say(f"Wrote {output} with {len(arrays):,} {to}")
