"""`bitline rtl`: write a core's Verilog, and compare it with the virtual chip."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bitline
from bitline.cli import options, terminal

if TYPE_CHECKING:
    from bitline.rtl.compare import Comparison

app = typer.Typer(no_args_is_help=True)
ChipName = Annotated[str, typer.Option("--chip", help="A preset's name or a TOML file.")]
Folder = Annotated[Path, typer.Option("--output", "-o", help="The folder to write.")]


@app.command()
def build(
    chip: ChipName,
    output: Folder,
    settings: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Write the Verilog of one core of a chip."""
    from bitline.rtl.generate import TOP, write_verilog

    with terminal.progress():
        files = write_verilog(bitline.load_chip(chip, options.overrides(settings)), output)
    if as_json:
        terminal.say_json({"top": TOP, "files": files})
    else:
        terminal.say(f"Wrote {output} with {', '.join(files)}. The top module is {TOP}.")


def _say_comparison(result: "Comparison") -> None:
    if result.rtl_cycles is not None:
        rows = [(x.name, x.rtl_cycles, x.model_cycles) for x in result.layers]
        rows.append(("one inference", result.rtl_cycles, result.model_cycles))
        terminal.table(
            ["layer", "core", "profile", "error"],
            (
                [name, f"{rtl:,}", f"{model:,}", f"{model / max(rtl, 1) - 1:+.1%}"]
                for name, rtl, model in rows
            ),
        )
        terminal.say()
    if result.fault:
        terminal.say(f"The core did not finish: {result.fault}")
    for name, count in result.outputs_differing.items():
        if count:
            terminal.say(f"{name}: {count:,} values differ")
    if first := result.first_difference:
        terminal.say(f"The first difference is in sample {first.sample}, layer {first.layer}:")
        started = f", from cycle {first.cycle:,}" if first.cycle >= 0 else ""
        terminal.say(f"  {first.instruction}, in rounds {first.rounds} of its loops{started}")
        terminal.say(f"  {first.problem}\n  {first.assembly}")
    if result.ok:
        samples = f"{result.samples} sample{'s' * (result.samples > 1)}"
        terminal.say(f"On {samples}, every instruction wrote the same bytes on both.")


@app.command()
def compare(
    program: options.ProgramFile,
    data: Annotated[Path, typer.Option("--input", help=options.DATA_HELP)],
    limit: Annotated[int, typer.Option(min=1, help="Use only the first samples.")] = 4,
    verilog: Annotated[
        Path | None, typer.Option(help="A folder from `rtl build`, whose files you have edited.")
    ] = None,
    ideal: Annotated[
        bool, typer.Option("--ideal", help="Analog arrays are always ideal here.")
    ] = False,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    as_json: options.Json = False,
) -> None:
    """Run a program on the core and on the virtual chip, and find where they first differ."""
    from bitline.rtl.compare import compare as compared
    from bitline.rtl.generate import read_verilog
    from bitline.rtl.session import check_runs_on_hardware

    with terminal.progress():
        loaded = bitline.load(program)
        check_runs_on_hardware(loaded._binary, ideal=True)
        edited = read_verilog(loaded._binary.chip, verilog) if verilog else None
        samples, _ = loaded._samples(options.data(data, resize, mean, std), limit)
        loaded._conditions(samples, True, 0, None)  # which warns of made-up ranges
        result = compared(loaded._chip, samples, loaded._debug.optional_facts.layer_names, edited)
    if as_json:
        terminal.say_json(asdict(result))
    else:
        _say_comparison(result)
    raise typer.Exit(0 if result.ok else 1)
