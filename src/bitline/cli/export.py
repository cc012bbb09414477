"""`bitline export`: write a program, or part of it, in a form for other tools."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline._base.files import make_folder, replacing
from bitline._base.units import show_bytes
from bitline.cli import options, terminal
from bitline.data.array_files import write_arrays
from bitline.export.arrays import to_arrays
from bitline.hardware.isa.validate import peak_bytes

_TARGETS = (
    "arrays: each array's cells, in a .npz file. "
    "pimsim: instructions for the simulator pimsim-nn, in a .json or .json.gz file. "
    "tosa: the integer graph as TOSA, in a .mlir file. "
    "c: the image and a C99 loader, in a folder, or in a .c file with its header beside it. "
    "board: what the development board's RAM and global memory start with, in a folder."
)
_PROGRAMS = "A .blp file. For c, there may be several for one chip."
_UNTIL = "For tosa: end at this layer, and give its integers. Repeat it for several."


class ExportFormat(StrEnum):
    arrays = "arrays"
    pimsim = "pimsim"
    tosa = "tosa"
    c = "c"
    board = "board"


def _firmware(paths: list[Path], output: Path) -> None:
    from bitline.export import firmware

    source, header = firmware.files_for(output, "programs" if paths[1:] else paths[0].stem)
    for path in source, header:
        firmware.check_generated(path)
    if source.parent.is_dir():
        options.check_outputs([source, header], *paths)
    named: dict[str, Path] = {}
    for path in paths:
        prefix = firmware.function_prefix(path.stem if paths[1:] else source.stem)
        if prefix in named:
            raise bitline.BitlineError(
                f"{named[prefix]} and {path} would both be {prefix}_run in C: rename one"
            )
        named[prefix] = path
    programs = firmware.c_programs({x: bitline.load(path)._chip for x, path in named.items()})
    image, arena = map(show_bytes, firmware.write_firmware(source, header, programs))
    terminal.say(f"Wrote {source} and {header}, with an image of {image} and an arena of {arena}")
    for prefix in named:
        terminal.say(f"Call {prefix}_load once, and then {prefix}_run for each sample")
    if rivals := [program.prefix for program in programs if program.rivals]:
        terminal.say(
            f"These share cores, so each change between them reloads one: {', '.join(rivals)}"
        )


def _board(path: Path, folder: Path) -> None:
    from bitline.rtl.board.firmware import firmware_of, global_image

    ram, constants = folder / "ram.bin", folder / "global.bin"
    if folder.is_dir():
        options.check_outputs([ram, constants], path)
    loaded = bitline.load(path)
    binary, firmware = loaded._binary, firmware_of(loaded._chip)
    make_folder(folder)
    with replacing(ram) as ram_file, replacing(constants) as constants_file:
        ram_file.write(firmware.image)
        constants_file.write(global_image(binary))
    terminal.say(f"Wrote {ram} and {constants}")
    terminal.say(
        f"The board needs {firmware.ram_bytes:,} bytes of RAM, and "
        f"{peak_bytes(binary)['global']:,} of global"
    )
    rows = [[name, f"{address:#010x}", size] for address, (name, size) in firmware.buffers.items()]
    terminal.table(["buffer", "address", "bytes"], rows)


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
    programs: Annotated[list[Path], typer.Argument(metavar="PROGRAM...", help=_PROGRAMS)],
    to: Annotated[ExportFormat, typer.Option(help=_TARGETS)],
    output: options.Output,
    until: Annotated[list[str] | None, typer.Option(metavar="LAYER", help=_UNTIL)] = None,
) -> None:
    if until and to is not ExportFormat.tosa:
        raise bitline.BitlineError("--until is for --to tosa")
    if to is ExportFormat.c:
        with terminal.progress():
            return _firmware(programs, output)
    program, *others = programs
    if others:
        raise bitline.BitlineError(f"--to {to} takes one program: only --to c takes several")
    if to is ExportFormat.board:
        with terminal.progress():
            return _board(program, output)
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
