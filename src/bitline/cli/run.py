"""`bitline run`: run a program on the virtual chip, and write or name its outputs."""

from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline._base.types import Array
from bitline.cli import answers, options, terminal
from bitline.data.array_files import write_arrays
from bitline.errors import BitlineError
from bitline.runtime.conditions import Service

_MONITOR = "A CSV file for every call to the chip's driver, or on the board every SPI transaction."
_OUTPUT = "A .npz file for the outputs. Labels and transcripts are printed, and need none."


def _storable(outputs: dict[str, Array]) -> dict[str, Array]:
    """Return the outputs as arrays that a .npz file can hold.

    An output whose shape differs from sample to sample becomes NAME/0, NAME/1 and so on.
    """
    arrays: dict[str, Array] = {}
    for name, value in outputs.items():
        ragged = value.dtype == object
        arrays |= {f"{name}/{i}": x for i, x in enumerate(value)} if ragged else {name: value}
    return arrays


def command(
    program: options.ProgramFile,
    data: Annotated[Path, typer.Option("--input", help=options.DATA_OR_TEXT_HELP)],
    output: Annotated[Path | None, typer.Option("--output", "-o", help=_OUTPUT)] = None,
    ideal: options.Ideal = False,
    seed: options.Seed = 0,
    age: options.Age = None,
    celsius: options.Celsius = None,
    trim_age: options.TrimAge = None,
    trim_celsius: options.TrimCelsius = None,
    threads: options.Threads = 1,
    order: options.Order = "consumers",
    monitor: Annotated[Path | None, typer.Option(help=_MONITOR)] = None,
    target: options.Target = "virtual",
    waves: options.Waves = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    hop: options.Hop = None,
    as_json: options.Json = False,
) -> None:
    options.check_outputs([output, monitor, waves], program, data)
    is_logged = monitor and target == "rtl"
    options.check_target(target, waves, order=order != "consumers", age=age, monitor=is_logged)
    service = Service(celsius, trim_age, trim_celsius)
    options.check_target(target, waves, **service.given())
    if output and output.suffix.lower() == ".npy":
        raise BitlineError(f"outputs go by name in a .npz file: write {output.with_suffix('.npz')}")
    if monitor and (threads, order) != (1, "consumers"):
        raise BitlineError("--monitor runs as one chip would, so it takes no --threads or --order")
    with terminal.progress():
        loaded = bitline.load(program)
        transcribes = answers.hears(loaded, data) and target == "virtual" and not monitor
        if not (output or transcribes or loaded.labels):
            raise BitlineError("give -o FILE.npz for the outputs: there are no labels to print")
        x = data if loaded._binary.language else options.data(data, resize, mean, std, hop)
        text = None
        counts: dict[str, int] = {}
        uart: list[str] = []
        if target != "virtual":
            from bitline.rtl.targets import outputs_on

            probes = {"monitor": monitor, "uart": uart.append} if target == "board" else {}
            outputs, counts = outputs_on(target, loaded, x, ideal, waves, **probes)
        elif transcribes:
            conditions = loaded._conditions(None, ideal, seed, age, service)
            text, tokens = answers.transcribed(loaded, data, conditions)
            outputs = {"token_ids": tokens}
        elif monitor:
            outputs = loaded._run_monitored(x, ideal, seed, age, monitor, service)
        else:
            outputs = loaded.run(
                x,
                ideal=ideal,
                seed=seed,
                age=age,
                threads=threads,
                order=order,
                **service._asdict(),
            )
        if output:
            write_arrays(output, _storable(outputs))
        samples = answers.labelled(loaded, x, outputs)
    if as_json:
        shapes = {name: list(y.shape) for name, y in outputs.items()}
        lists = {"uart": uart, "labels": answers.labels_json(samples)}
        found = {"outputs": shapes} | counts | {key: x for key, x in lists.items() if x}
        terminal.say_json(found if text is None else found | {"text": text})
    else:
        for line in uart:
            terminal.say(f"UART: {line}")
        if text is not None:
            terminal.say(text)
        if samples:
            answers.say_labels(samples, is_saved=bool(output))
        if output:
            shown = ", ".join(f"{name}: {y.dtype}{list(y.shape)}" for name, y in outputs.items())
            terminal.say(f"Wrote {output} with {shown}")
        terminal.say_counts(counts)
