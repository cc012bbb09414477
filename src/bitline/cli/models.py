"""`bitline models`: list the library's models, get one as a program, or build a folder of them.

The list must come at once, so whatever needs NumPy is imported where it is used.
"""

import os
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from bitline.cli import terminal
from bitline.compiler.frontend.zoo.recipes import PREFIX, Recipe, all_recipes, recipe_named
from bitline.errors import BitlineError
from bitline.zoo.figures import PRESETS, Measured, Refused, read_figures, score_text

app = typer.Typer()
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the chip. Repeatable."),
]
ByPreset = Mapping[str, Measured | Refused]
_USUAL_CHIPS = "sram-cim", "npu-edge"
_NEXT_COMMANDS = {
    "image classification": "run {} --input PHOTO",
    "speech recognition": "run {} --input SOUND.wav",
    "text generation": "generate {} --prompt TEXT",
    "chat": "chat {}",
    "text to text": "generate {} --prompt TEXT",
}


def _preset_json(found: Measured | Refused | None) -> dict[str, Any]:
    if found is None:
        return {"status": "not measured"}
    return {"status": "does not fit" if isinstance(found, Refused) else "measured"} | asdict(found)


def _model_json(recipe: Recipe, figures: ByPreset) -> dict[str, Any]:
    facts = {key: getattr(recipe, key) for key in ("name", "domain", "task", "licence", "weights")}
    return facts | {"presets": {chip: _preset_json(figures.get(chip)) for chip in PRESETS}}


def _figure_rows(recipe: Recipe, figures: ByPreset) -> Iterator[list[str]]:
    """Yield a row for each measured preset, of which the first names the model."""
    heading = [recipe.name, recipe.task, recipe.licence]
    measured = {chip: x for chip in PRESETS if isinstance(x := figures.get(chip), Measured)}
    if not measured:
        yield [*heading, "", "not measured", "", ""]
    for chip, x in measured.items():
        yield [*heading, chip, score_text(x), f"{x.cycles:,}", terminal.figure(x.energy_uj)]
        heading = [""] * len(heading)


def _other_presets(figures: ByPreset) -> list[str]:
    refused = [chip for chip in PRESETS if isinstance(figures.get(chip), Refused)]
    unknown = [chip for chip in PRESETS if chip not in figures]
    return [", ".join(chips) or "-" for chips in (refused, unknown)]


@app.callback(invoke_without_command=True)
def models(context: typer.Context, as_json: Json = False) -> None:
    if context.invoked_subcommand:
        if as_json:
            raise BitlineError(f"--json goes after `{context.invoked_subcommand}`")
        return
    figures = read_figures()
    library = [(recipe, figures.get(name, {})) for name, recipe in all_recipes().items()]
    if as_json:
        terminal.say_json({"models": [_model_json(*model) for model in library]})
        return
    headings = ["model", "task", "licence", "preset", "accuracy", "cycles", "uJ"]
    terminal.table(headings, (row for model in library for row in _figure_rows(*model)), left=5)
    terminal.say("\nCycles and energy are for an image, or for the last token of a context.\n")
    rows = ([recipe.name, *_other_presets(found)] for recipe, found in library)
    terminal.table(["model", "does not fit", "not measured"], rows, left=3)
    terminal.say("\nTo get one: bitline models get NAME --chip CHIP")


def _free_file(name: str) -> Path:
    """Return NAME.blp, unless it exists: it may be the user's own program, or another chip's."""
    path = Path(f"{Path(name).name}.blp")
    if os.path.exists(path):
        raise BitlineError(f"{path} exists: give -o {path} to replace it, or -o with another name")
    return path


@app.command()
def get(
    name: Annotated[str, typer.Argument(help="A model of the list.")],
    chip: Annotated[str, typer.Option(help="A preset's name or a TOML file.")],
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The file to write. Default: NAME.blp, if it is new."),
    ] = None,
    source: Annotated[
        str | None,
        typer.Option(
            "--from", metavar="DIR|URL", help="Take it from a folder that `models build` wrote."
        ),
    ] = None,
    settings: Overrides = None,
    as_json: Json = False,
) -> None:
    """Compile and verify a model for a chip, or take its program from a served folder."""
    from bitline.cli import options
    from bitline.hardware.chip.load import load_chip
    from bitline.zoo.fetching import fetched
    from bitline.zoo.programs import FailedCheck, verified

    # A folder may be from a later Bitline, with models that this one has no recipe for.
    name = recipe_named(name).name if source is None else name.removeprefix(PREFIX)
    output = output or _free_file(name)
    options.check_output(output, chip)
    target = load_chip(chip, options.overrides(settings))
    try:
        with terminal.progress():
            if source is None:
                program = verified(recipe_named(name), target)
            else:
                program = fetched(source, name, target)
            program.save(output)
    except FailedCheck as error:
        terminal.complain("error", error)
        raise typer.Exit(1) from None
    card = program._card
    assert card
    if as_json:
        facts = {"name": name, "licence": card.licence, "weights": card.weights, "from": source}
        terminal.say_json(facts | {"chip": target.name, "file": str(output)})
        return
    how = "compiled and verified" if source is None else "with the checksum of the index"
    terminal.say(f"Wrote {output} for {target.name}, {how}")
    terminal.say(f"Its weights are those of {card.weights}, under the licence {card.licence}")
    if recipe := all_recipes().get(name):
        terminal.say(f"Next: bitline {_NEXT_COMMANDS[recipe.task].format(output)}")


@app.command()
def build(
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder to write or add to.")],
    names: Annotated[
        list[str] | None, typer.Option("--model", help="Repeatable. Default: all the models.")
    ] = None,
    chips: Annotated[
        list[str] | None,
        typer.Option("--chip", help=f"Repeatable. Default: {' and '.join(_USUAL_CHIPS)}."),
    ] = None,
    settings: Overrides = None,
    as_json: Json = False,
) -> None:
    """Precompile a folder of verified programs, with an index and checksums, to serve."""
    from bitline.cli import options
    from bitline.hardware.chip.load import load_chip
    from bitline.zoo import building

    recipes = [recipe_named(name) for name in names or all_recipes()]
    targets = [load_chip(chip, options.overrides(settings)) for chip in chips or _USUAL_CHIPS]
    outcomes = []
    with terminal.progress():
        for outcome in building.build(output, recipes, targets):
            outcomes.append(outcome)
            if not as_json:
                terminal.stream(
                    f"{outcome.model} for {outcome.chip}, {outcome.status}: {outcome.detail}\n"
                )
    statuses = {outcome.status for outcome in outcomes}
    if as_json:
        terminal.say_json({"programs": [*map(asdict, outcomes)]})
    if statuses == {"does not fit"}:
        raise BitlineError("none of those models fits any of those chips")
    raise typer.Exit(int("failed" in statuses))
