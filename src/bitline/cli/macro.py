"""`bitline macro`: build, verify and characterize the circuit of an array."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from bitline._base.units import show_seconds
from bitline.cli import options, terminal
from bitline.errors import BitlineError

app = typer.Typer(no_args_is_help=True)
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A folder from `macro build`.")]
Seed = Annotated[int, typer.Option(min=0, help="Picks the random draws.")]


@app.command()
def build(
    chip: Annotated[str, typer.Option(help="A preset's name or a TOML file.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")],
    settings: options.Overrides = None,
    cell: Annotated[
        str | None,
        typer.Option(help="sram, rram, pcm, flash or a cell file. By default it suits the chip."),
    ] = None,
    technology: Annotated[str, typer.Option(help="A technology file.")] = "generic",
    as_json: options.Json = False,
) -> None:
    """Assemble one array as GDS, LEF, Liberty, SPICE and Verilog, with its datasheet."""
    from bitline.hardware.chip.load import load_chip
    from bitline.macro import folder

    summary = folder.build(load_chip(chip, options.overrides(settings)), output, cell, technology)
    if as_json:
        terminal.say_json(summary)
        return
    shown = "width_um", "height_um", "area_um2", "read_pj", "settling_ns", "pass_ns"
    width, height, area, read_pj, settling_ns, ns = (terminal.figure(summary[key]) for key in shown)
    rows = [
        ["array", f"{summary['rows']} x {summary['cols']} {summary['cell']} cells"],
        ["area", f"{area} um2 ({width} x {height} um)"],
        ["wires", f"{terminal.figure(summary['wire_ohms'])} ohms from cell to cell"],
        ["one read", f"about {read_pj} pJ, and {settling_ns} ns to settle"],
        ["one vector", f"{summary['pass_cycles']:,} cycles, {ns} ns"],
    ]
    terminal.table(["", ""], rows, left=2)
    terminal.say(f"\nWrote {output} with {', '.join(summary['files'])}")


@app.command()
def verify(
    folder: Folder,
    program: Annotated[
        Path | None, typer.Option(help="A .blp file, one layer of which is replayed.")
    ] = None,
    data: Annotated[
        Path | None, typer.Option("--input", help=f"{options.DATA_HELP} Its first sample is used.")
    ] = None,
    layer: Annotated[
        str | None, typer.Option(help="The layer to replay. By default, that with most weights.")
    ] = None,
    vectors: Annotated[
        int | None, typer.Option(min=1, help="The most input vectors of the layer to replay.")
    ] = None,
    seed: Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Check the files in a macro's folder: design rules, connections, circuit and Verilog."""
    from bitline.macro.checks.replay import Replay
    from bitline.macro.verify import verify as run_checks

    if bool(program) != bool(data) or ((layer or vectors) and not program):
        raise BitlineError("to replay a layer, give both --program and --input")
    with terminal.progress():
        replay = Replay(program, data, layer, vectors) if program and data else None
        checks = run_checks(folder, replay, seed)
    ok = all(check.ok for check in checks)
    if as_json:
        terminal.say_json({"ok": ok, "checks": [*map(asdict, checks)]})
    else:
        rows = ([check.name, "ok" if check.ok else "FAILED", check.summary] for check in checks)
        terminal.table(["check", "result", "on"], rows, left=3)
        faults = [f"{check.name}: {fault}" for check in checks for fault in check.faults]
        terminal.say("\n" + ("\n".join(faults) or "All checks pass."))
    raise typer.Exit(0 if ok else 1)


@app.command()
def characterize(
    folder: Folder,
    output: options.Output,
    samples: Annotated[
        int, typer.Option(min=16, max=10_000, help="Analog: cells for each target.")
    ] = 100,
    variation: Annotated[
        float, typer.Option(help="Analog: multiplies each sigma of the cell.")
    ] = 1.0,
    seed: Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Simulate a read and the cell's variation in ngspice, and write the chip that they give."""
    from bitline.hardware.chip.measurements import COLUMNS
    from bitline.macro.characterize import characterize as simulate
    from bitline.macro.folder import checked_files

    options.check_output(output, *checked_files(folder))
    with terminal.progress():
        found = simulate(folder, output, samples, variation, seed)
    figures, device = found.figures(), found.chip.matrix.device
    is_analog = found.chip.matrix.is_analog
    if as_json:
        table = [dict(zip(COLUMNS, row)) for row in device.table]
        errors = {"samples": samples, "wire_ohms": device.wire_ohms, "table": table}
        terminal.say_json(figures | errors if is_analog else figures)
        return
    _show_read(figures)
    ending = ""
    if is_analog:
        new = (row[1:] for row in device.table if row[0] == device.table[0][0])
        terminal.say("")
        terminal.table(COLUMNS[1:], ([*map(terminal.figure, row)] for row in new), left=0)
        oldest = show_seconds(device.table[-1][0])
        ending = f", with ages up to {oldest} and wires of {device.wire_ohms:g} ohms"
    terminal.say(f"\nWrote {output}{ending}")


def _show_read(figures: dict[str, Any]) -> None:
    """Print a read's figures beside the datasheet's, and the chip's keys before and after."""
    pulse = f"read energy, pJ in {terminal.figure(figures['read_ns'])} ns"
    names = {"read_pj": pulse, "settling_ns": "settling time, ns"}
    rows = (
        [name, terminal.figure(figures[key]), terminal.figure(figures["datasheet"][key])]
        for key, name in names.items()
    )
    terminal.table(["", "ngspice", "datasheet"], rows)
    terminal.say("")
    rows = (
        [f"matrix.{key}", terminal.figure(figures[key]), terminal.figure(before)]
        for key, before in figures["before"].items()
    )
    terminal.table(["", "now", "before"], rows)
