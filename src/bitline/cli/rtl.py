"""`bitline rtl`: write a core's Verilog, compare it with the virtual chip, and synthesize it."""

from dataclasses import asdict, astuple
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

import bitline
from bitline.cli import options, terminal
from bitline.errors import BitlineError

if TYPE_CHECKING:
    from bitline.rtl.compare import Comparison
    from bitline.rtl.synth.asic import Synthesis
    from bitline.rtl.synth.fpga import Routed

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


def _say_synthesis(result: "Synthesis") -> None:
    def shown(figure: float | None, form: str) -> str:
        return "-" if figure is None else format(figure, form)

    rows = [astuple(block) for block in result.blocks]
    whole = result.area_mm2, result.law_area_mm2, result.clock_mhz, result.power_mw, None
    terminal.say(f"{result.library}, with the laws at {result.node_nm:g} nm and {result.volts:g} V")
    terminal.say()
    terminal.table(
        ["block", "mm2", "by law", "ratio", "MHz", "mW", "by law"],
        (
            [
                name,
                f"{area:.4g}",
                shown(law_area, ".4g"),
                shown(area / law_area if law_area else None, ".2f"),
                shown(clock, ".0f"),
                f"{power:.1f}",
                shown(law_power, ".1f"),
            ]
            for name, area, law_area, clock, power, law_power in [*rows, ("all logic", *whole)]
        ),
    )
    terminal.say()
    terminal.say(f"SRAM is a black box, for which the laws give {result.law_sram_mm2:.4g} mm2.")
    terminal.say(
        f"Power is at {result.clock_mhz:.0f} MHz, with an activity of {result.activity:g} on each "
        "net. Nothing is placed, so there are no wires and no clock tree."
    )


def _say_routed(result: "Routed") -> None:
    terminal.table(
        [result.part, "used", "of", "share"],
        (
            [name, f"{x.used:,}", f"{x.available:,}", f"{x.used / x.available:.0%}"]
            for name, x in result.resources.items()
        ),
    )
    terminal.say()
    sizes = (f"{name} {size / 1024:g}" for name, size in result.memory_bytes.items())
    terminal.say(f"Its memories, in KiB: {', '.join(sizes)}.")
    terminal.say(
        f"It routes at {result.clock_mhz:.1f} MHz, and its clock is {result.board_clock_mhz:g} MHz."
    )
    terminal.say(f"Wrote {result.bitstream}. No physical board has run this design.")
    if not result.has_pins:
        terminal.say("The placer chose its pins: give --pins before you load it into a board.")


@app.command()
def synth(
    chip: ChipName,
    output: Folder,
    liberty: Annotated[
        Path | None, typer.Option(help="Standard cells. The default is the system's osu018.")
    ] = None,
    node: Annotated[
        float | None, typer.Option(min=1, max=1000, help="The node of those cells, in nm.")
    ] = None,
    fpga: Annotated[
        Literal["ecp5"] | None, typer.Option(help="Place and route the board, for a bitstream.")
    ] = None,
    pins: Annotated[Path | None, typer.Option(help="An LPF file with the FPGA's pins.")] = None,
    settings: options.Overrides = None,
    as_json: options.Json = False,
) -> None:
    """Synthesize a core and compare it with the laws, or route its board for an FPGA."""
    from bitline.rtl.synth.asic import synthesize
    from bitline.rtl.synth.fpga import route_board

    if fpga and (liberty or node):
        raise BitlineError("--liberty and --node are for standard cells, and not for --fpga")
    if pins and not fpga:
        raise BitlineError("--pins needs --fpga ecp5")
    loaded = bitline.load_chip(chip, options.overrides(settings))
    if fpga:
        with terminal.progress():
            routed = route_board(loaded, output, pins)
        if as_json:
            terminal.say_json(asdict(routed))
        else:
            _say_routed(routed)
        raise typer.Exit(0 if routed.clock_mhz >= routed.board_clock_mhz else 1)
    with terminal.progress():
        result = synthesize(loaded, output, liberty, node)
    if as_json:
        terminal.say_json(asdict(result))
    else:
        _say_synthesis(result)
