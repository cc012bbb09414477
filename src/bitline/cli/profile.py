"""`bitline profile`: time one inference, and count its energy and memory."""

from dataclasses import asdict, astuple, fields
from functools import partial
from itertools import zip_longest
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bitline
from bitline._base.csv import csv_rows
from bitline.cli import options, terminal
from bitline.cli.compile import memory_text, say_host_ops
from bitline.cli.profile_together import percent, say_together
from bitline.cli.terminal import figure
from bitline.errors import BitlineError
from bitline.hardware.isa.language import Language

if TYPE_CHECKING:
    from bitline.explore.profile import Profile

_PROGRAMS = "A .blp file, or several that are to share a chip, each on its own cores."
_OF_A_RATE = "rate_hz", "power_mw", "leakage_mw", "duty", "in_time"


def _bound_rows(profile: "Profile") -> list[list[str]]:
    """Return the rows that tell what sets the bound, and where the cycles above it go."""

    def listed(cycles: dict[str, int]) -> str:
        largest_first = sorted(cycles.items(), key=lambda part: -part[1])
        return ", ".join(f"{name} {count:,}" for name, count in largest_first)

    rows = [
        ["bound", f"set by the {profile.bound_set_by} ({listed(profile.bound_demands_cycles)})"]
    ]
    if above := profile.above_bound_cycles:
        rows.append(["above it", f"{sum(above.values()):,} ({listed(above)})"])
    return rows


def _power_rows(profile: "Profile") -> list[list[str]]:
    """Return the rows that tell how the chip does at a rate, if one is given."""
    rate_hz, power_mw, leakage_mw = profile.rate_hz, profile.power_mw, profile.leakage_mw
    if rate_hz is None or power_mw is None or leakage_mw is None or profile.duty is None:
        return []
    power = f"{figure(power_mw)} mW at {rate_hz:,.10g} a second"
    frame = f"a frame takes {figure(profile.latency_us)} us of its {figure(1e6 / rate_hz)}"
    late = f"NO: {frame}, though the chip keeps up by overlapping frames"
    return [
        ["power", f"{power}, of which {figure(leakage_mw)} leaks"],
        ["duty", percent(profile.duty)],
        ["in time", f"yes: {frame}" if profile.in_time else late],
    ]


def _energy_rows(profile: "Profile") -> list[list[str]]:
    """Return the rows that tell of energy and power."""
    parts = sorted(profile.energy_by_part_uj.items(), key=lambda part: -part[1])
    shares = ", ".join(f"{name} {uj / profile.energy_uj:.0%}" for name, uj in parts if uj)
    rows = [["energy", f"{figure(profile.energy_uj)} uJ ({shares})"]]
    if span := _span(profile.energy_range_uj):
        rows.append(["energy range", f"{span} uJ"])
    if profile.activity.inputs or profile.activity.samples:
        rows.append(["activity", str(profile.activity)])
    rows += _power_rows(profile)
    if profile.programming_uj:
        count = profile.break_even_inferences
        repaid = f", repaid by inference {count:,}" if count else ""
        rows.append(["programming", f"{figure(profile.programming_uj)} uJ at load{repaid}"])
    return rows


def _span(ends: list[float]) -> str:
    """Return a range as text, or nothing if it is a single figure."""
    low, high = map(figure, ends)
    return "" if low == high else f"{low} to {high}"


def _check_one_each(flag: str, given: int, programs: int) -> None:
    if given != programs:
        raise BitlineError(
            f"give {flag} once for each program, in their order: here that is {programs} and not "
            f"{given}"
        )


def _launch_text(language: Language, has_experts: bool) -> str:
    count, batch = language.serving.texts_at_once, language.serving.batch
    text = f"one token, the last of a context of {language.context:,}"
    if batch > 1:
        text += f", for {'each' if count == batch else count} of {batch} texts"
    if has_experts:
        text += ", with the first experts" if count == 1 else ", each with other experts"
    return text


def command(
    programs: Annotated[list[Path], typer.Argument(metavar="PROGRAM...", help=_PROGRAMS)],
    data: Annotated[
        list[Path] | None,
        typer.Option(help=f"For the energy on these inputs. {options.DATA_OR_TEXT_HELP}"),
    ] = None,
    rate: Annotated[
        list[float] | None,
        typer.Option(
            metavar="HZ", help="For the power at so many inferences a second. One for each program."
        ),
    ] = None,
    threads: options.Threads = 1,
    csv: Annotated[Path | None, typer.Option(help="A CSV file for the table of layers.")] = None,
    trace: Annotated[Path | None, typer.Option(help="A JSON file for Perfetto.")] = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    as_json: options.Json = False,
) -> None:
    from bitline.explore.buffers import layer_name
    from bitline.explore.profile import Layer
    from bitline.export.trace import write_trace
    from bitline.hardware.words.scope import is_timed_as_core

    data, rates, is_shared = data or [], rate or [], len(programs) > 1
    options.check_outputs([csv, trace], *programs, *data)
    if not data and (resize or mean or std):
        raise BitlineError("--resize, --mean and --std prepare the images of --data")
    if is_shared and (csv or trace):
        raise BitlineError("--csv and --trace are for one program")
    if rates or is_shared:
        _check_one_each("--rate", len(rates), len(programs))
    if data:
        _check_one_each("--data", len(data), len(programs))
    with terminal.progress():
        all_loaded = [*map(bitline.load, programs)]
        inputs = [
            path if loaded._binary.language else options.data(path, resize, mean, std)
            for loaded, path in zip_longest(all_loaded, data)
        ]
    if is_shared:
        names = [*map(str, programs)]
        with terminal.progress():
            shared = bitline.profile_together(
                all_loaded, rates, data=inputs, names=names, threads=threads
            )
        say_together(shared, as_json)
        return
    (loaded,) = all_loaded
    with terminal.progress():
        profile = loaded.profile(inputs[0], rate=rates[0] if rates else None, threads=threads)
        if csv:
            with csv_rows(csv) as write:
                for row in [field.name for field in fields(Layer)], *map(astuple, profile.layers):
                    write(row)
        if trace:
            write_trace(trace, loaded._chip, partial(layer_name, loaded._debug))
    if as_json:
        unasked = () if rates else _OF_A_RATE
        terminal.say_json({key: x for key, x in asdict(profile).items() if key not in unasked})
        return
    terminal.table(
        ["layer", "limited by", "start", "cycles", "matrix cycles", "energy (uJ)"],
        (
            [
                x.name,
                x.limited_by,
                f"{x.start_cycle:,}",
                f"{x.cycles:,}",
                f"{x.matrix_cycles:,}",
                figure(x.energy_uj),
            ]
            for x in profile.layers
        ),
        left=2,
    )
    area_range = f" ({span})" if (span := _span(profile.area_range_mm2)) else ""
    arrays = f", with {profile.arrays_used:,} arrays" if profile.arrays_used else ""
    most = figure(profile.bound_throughput_per_s)
    rows = [
        ["chip", profile.chip],
        ["latency", f"{figure(profile.latency_us)} us"],
        ["cycles", f"{profile.cycles:,} (no schedule can take under {profile.bound_cycles:,})"],
        *_bound_rows(profile),
        ["throughput", f"{figure(profile.throughput_per_s)} a second (the bound is {most})"],
        *_energy_rows(profile),
        ["on the chip", f"{profile.macs_on_chip:,} of {profile.macs:,} multiply-accumulates"],
        ["cores", f"{profile.cores_used}{arrays}"],
        *([["cells", f"{profile.cells_used:,}"]] if profile.cells_used else []),
        ["memory", memory_text(profile.peak_bytes)],
        ["area", f"{figure(profile.area_mm2)} mm2{area_range}, estimated for the whole chip"],
        ["instructions", f"{profile.instructions:,}"],
    ]
    if is_timed_as_core(loaded._binary.chip):
        rows.insert(1, ["timed", "as the Verilog core runs it, and not by ideal costs"])
    if language := loaded._binary.language:
        rows.insert(1, ["timed", _launch_text(language, bool(loaded._binary.code.choices))])
    terminal.say()
    terminal.table(["", ""], rows, left=2)
    say_host_ops(profile.host_ops)
