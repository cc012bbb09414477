"""`bitline verify`: compare a program with its source model, layer by layer."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.compiler.frontend.zoo.inputs import own_data, resolved
from bitline.compiler.frontend.zoo.recipes import recipe_of
from bitline.compiler.llm import is_language_model
from bitline.errors import BitlineError


def _ideal_text(measured_error: float | None) -> str:
    """Say what these checks leave out on an analog chip, so that passing them misleads nobody."""
    text = "They use an ideal chip, and `bitline evaluate` one with analog errors."
    if measured_error is None:
        return text
    return f"{text} `compile` measured an output error of {measured_error:.1%}."


def command(
    program: options.ProgramFile,
    model: Annotated[str, typer.Option(help="The model that it was compiled from.")],
    data: Annotated[
        Path | None,
        typer.Option(help=f"{options.DATA_OR_TEXT_HELP} A model of the library has its own."),
    ] = None,
    limit: Annotated[int, typer.Option(min=1, help="Use only the first samples.")] = 6,
    kernels: options.Kernels = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    as_json: options.Json = False,
) -> None:
    from bitline.explore.verify import verify
    from bitline.explore.verify_language import verify_language

    if data is None:
        if (recipe := recipe_of(model)) is None:
            raise BitlineError("give --data, the samples on which to compare the two")
        data = own_data(recipe)
    options.register_kernels(kernels)
    with terminal.progress():
        loaded = bitline.load(program)
        if loaded._binary.language:
            count = 1
            checks = verify_language(loaded._chip, loaded._debug, resolved(model), data)
        elif is_language_model(resolved(model)):
            raise BitlineError(f"{model} is a language model, and the program is none")
        else:
            samples, _ = loaded._samples(options.data(data, resize, mean, std), limit)
            count = samples.count
            checks = verify(loaded._chip, loaded._debug, model, samples)
    ok = all(check.ok for check in checks)
    if as_json:
        terminal.say_json({"ok": ok, "samples": count, "checks": [*map(asdict, checks)]})
    else:
        rows = []
        for check in checks:
            worst = max(check.layers, key=lambda layer: layer.error, default=None)
            error = f"{worst.error:.2g} at {worst.name}" if worst and worst.error else "0"
            rows.append([check.name, "ok" if check.ok else "FAILED", len(check.layers), error])
        terminal.table(["check", "result", "layers", "largest relative error"], rows, left=4)
        failed = next((check for check in checks if not check.ok), None)
        what = "the data's first tokens" if loaded._binary.language else f"{count} samples"
        terminal.say(
            f"\n{failed.name}: the first layer that differs is {failed.first_difference}"
            if failed
            else f"\nAll checks pass on {what}."
        )
        if loaded._binary.chip.matrix.is_analog:
            terminal.say(_ideal_text(loaded._debug.optional_facts.output_error))
    raise typer.Exit(0 if ok else 1)
