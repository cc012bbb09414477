"""`bitline profile`: time one inference, and count its energy and memory."""

from dataclasses import asdict, astuple, fields
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline._base.csv import csv_rows
from bitline.cli import options, terminal
from bitline.cli.compile import memory_text, say_host_ops
from bitline.cli.terminal import figure


def command(
    program: options.ProgramFile,
    csv: Annotated[Path | None, typer.Option(help="A CSV file for the table of layers.")] = None,
    trace: Annotated[Path | None, typer.Option(help="A JSON file for Perfetto.")] = None,
    as_json: options.Json = False,
) -> None:
    from bitline.explore.buffers import layer_name
    from bitline.explore.profile import Layer
    from bitline.export.trace import write_trace

    options.check_outputs([csv, trace], program)
    with terminal.progress():
        loaded = bitline.load(program)
        profile = loaded.profile()
        if csv:
            with csv_rows(csv) as write:
                for row in [field.name for field in fields(Layer)], *map(astuple, profile.layers):
                    write(row)
        if trace:
            write_trace(trace, loaded._chip, partial(layer_name, loaded._debug))
    if as_json:
        terminal.say_json(asdict(profile))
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
    parts = sorted(profile.energy_by_part_uj.items(), key=lambda part: -part[1])
    shares = ", ".join(f"{name} {uj / profile.energy_uj:.0%}" for name, uj in parts if uj)
    arrays = f", with {profile.arrays_used:,} arrays" if profile.arrays_used else ""
    most = figure(profile.bound_throughput_per_s)
    rows = [
        ["chip", profile.chip],
        ["latency", f"{figure(profile.latency_us)} us"],
        ["cycles", f"{profile.cycles:,} (no schedule can take under {profile.bound_cycles:,})"],
        ["throughput", f"{figure(profile.throughput_per_s)} a second (the bound is {most})"],
        ["energy", f"{figure(profile.energy_uj)} uJ ({shares})"],
        ["on the chip", f"{profile.macs_on_chip:,} of {profile.macs:,} multiply-accumulates"],
        ["cores", f"{profile.cores_used}{arrays}"],
        ["memory", memory_text(profile.peak_bytes)],
        ["area", f"{figure(profile.area_mm2)} mm2, estimated for the whole chip"],
        ["instructions", f"{profile.instructions:,}"],
    ]
    if language := loaded._binary.language:
        rows.insert(1, ["timed", f"one token, the last of a context of {language.context:,}"])
    terminal.say()
    terminal.table(["", ""], rows, left=2)
    say_host_ops(profile.host_ops)
