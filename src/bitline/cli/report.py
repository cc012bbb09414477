"""`bitline report`: write a page that shows how a program does, or compares two."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import bitline
from bitline.cli import options, scoring, terminal
from bitline.errors import BitlineError
from bitline.metrics.options import Scoring

if TYPE_CHECKING:
    from bitline.report.accuracy import Accuracy
    from bitline.report.comparison import Comparison


def _titles(paths: Sequence[Path]) -> list[str]:
    """Return the files' own names or, if those are the same, the ends of their paths that differ.

    A page is passed on, so it shows no more of the user's folders than that takes.
    """
    stems = [path.stem for path in paths]
    if len(set(stems)) == len(stems):
        return stems
    all_parts = [Path(os.path.abspath(path)).parts for path in paths]
    for count in range(1, max(map(len, all_parts)) + 1):
        ends = [Path(*parts[-count:]).as_posix() for parts in all_parts]
        if len(set(ends)) == len(ends):
            return ends
    return stems  # it is one file, given twice


def _say_comparison(
    titles: Sequence[str], comparison: "Comparison", accuracies: Sequence["Accuracy | None"]
) -> None:
    rows = [[total.name, *total.texts, total.change] for total in comparison.totals]
    scored = [each for each in accuracies if each and each.measure]
    if len(scored) == len(titles):
        measures = " and ".join(dict.fromkeys(each.measure for each in scored))
        rows.append([measures, *(each.value for each in scored), ""])
    terminal.table(["", *titles, "change"], rows)
    if names := [match.a.name for match in comparison.movers if match.a]:
        terminal.say(f"The layers whose time differs most: {', '.join(names)}")
    a, b = comparison.sides
    if a.unit != b.unit:
        terminal.say(f"Note: {a.title} is timed for one {a.unit}, and {b.title} for one {b.unit}.")
    for side in comparison.sides:
        for caveat in side.caveats:
            terminal.say(f"Note on {side.title}: {caveat}.")


def command(
    programs: Annotated[
        list[Path],
        typer.Argument(metavar="PROGRAM [OTHER]", help="A .blp file, or two to compare."),
    ],
    output: options.Output,
    model: Annotated[
        str | None,
        typer.Option(help="The source model, to compare the score and each layer with float."),
    ] = None,
    data: Annotated[
        Path | None, typer.Option(help=f"For accuracy. {options.DATA_OR_TEXT_HELP}")
    ] = None,
    limit: Annotated[
        int | None, typer.Option(min=1, help="Samples to use. By default, about a minute's worth.")
    ] = None,
    curve: Annotated[
        bool | None,
        typer.Option(
            "--curve/--no-curve",
            help="Chart accuracy against cycles and energy, on an analog chip. It needs --model, "
            "and compiles it several times. By default, a small model gets it.",
            show_default=False,
        ),
    ] = None,
    trials: options.Trials = 3,
    seed: options.Seed = 0,
    age: options.Age = None,
    metric: scoring.Metric = None,
    labels: scoring.Labels = None,
    output_name: scoring.OutputName = None,
    decoder: scoring.Decoder = None,
    threshold: scoring.Threshold = None,
    positive: scoring.Positive = None,
    at: scoring.At = None,
    frame_ms: scoring.FrameMs = None,
    cooldown_ms: scoring.CooldownMs = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
) -> None:
    from bitline.explore.html import write_page
    from bitline.report.accuracy import measure_accuracy, measure_alike
    from bitline.report.comparison import compare
    from bitline.report.page import report_page

    asked = Scoring(
        metric, labels, output_name, decoder, threshold, positive, at, frame_ms, cooldown_ms
    )
    if len(programs) > 2:
        raise BitlineError(f"a report takes one program, or two to compare, not {len(programs)}")
    if len(programs) == 2 and curve:
        raise BitlineError("--curve is for the report on one program")
    options.check_output(output, *programs, data, labels, model=model)
    if data is None and (model or limit or age or curve):
        raise BitlineError(
            "--curve, --model, --limit and --age are for accuracy, which needs --data"
        )
    if data is None and asked != Scoring():
        raise BitlineError(
            "--metric, --labels and --output-name are for accuracy, which needs --data"
        )
    titles = _titles(programs)
    with terminal.progress():
        loaded = [*map(bitline.load, programs)]
        takes_text = {bool(each._binary.language) for each in loaded}
        if data and len(takes_text) > 1:
            raise BitlineError("--data cannot serve both a language model and a network")
        x = options.data(data, resize, mean, std) if data and not any(takes_text) else data
        scoring_run = x, model, limit, trials, seed, age, asked
        if len(loaded) == 2:
            accuracies = [*measure_alike(loaded, *scoring_run)] if data else [None, None]
            comparison = compare(loaded, titles, accuracies)
            page = comparison.page
        else:
            accuracy = measure_accuracy(loaded[0], *scoring_run, curve) if data else None
            page, limits = report_page(loaded[0], titles[0], accuracy)
        write_page(output, page)
    if len(loaded) == 2:
        terminal.say(f"Wrote {output}.")
        _say_comparison(titles, comparison, accuracies)
        return
    terminal.say(f"Wrote {output}. What limits the program most:")
    terminal.table(["", "", ""], ([x.what, x.evidence, f"Try {x.flag}"] for x in limits), left=3)
