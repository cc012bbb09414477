"""`bitline sweep`: compile and run a model for a grid of chips and options."""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from bitline.cli import options, terminal
from bitline.errors import BitlineError
from bitline.sweep.outputs import complete_outputs, partial_outputs
from bitline.sweep.page import TITLES, figure_text
from bitline.sweep.ranking import objectives, pareto_front, ranked
from bitline.sweep.results import FAILED, OK
from bitline.sweep.run import Outcome, sweep
from bitline.sweep.study import Study, read_study, value_text

_SHOWN = 12  # points of the front


def _say(study: Study, outcome: Outcome) -> None:
    """Print a sweep's Pareto front, and what it ran, reused and wrote."""
    results = outcome.results
    keys = objectives(outcome.results)
    front = ranked(results, pareto_front(results), "latency_us")
    if front:
        which = f", the fastest {_SHOWN} of {len(front)} points" if len(front) > _SHOWN else ""
        terminal.say(f"The Pareto front{which}:")
        rows = (
            [*map(value_text, study.points[n].values.values())]
            + [figure_text(key, results[n]) for key in keys]
            for n in front[:_SHOWN]
        )
        terminal.table([*study.grid, *(TITLES[key] for key in keys)], rows, left=len(study.grid))
        terminal.say()
    for status, count in Counter(result.status for result in results.values()).items():
        reason = next(
            result.reason for _, result in sorted(results.items()) if result.status == status
        )
        example = "" if status == OK else f", such as: {reason}"
        terminal.say(f"{count:,} {status}{example}")
    if outcome.other_versions:
        versions = " and ".join(outcome.other_versions)
        terminal.say(f"The points that Bitline {versions} saved are kept, and not reused")
    if outcome.earlier:
        terminal.say(f"The earlier table and page are in {outcome.earlier}")
    terminal.say(f"Ran {outcome.ran:,} points, and reused {outcome.reused:,}")


def command(
    study: Annotated[Path, typer.Argument(help="A TOML file, as from `bitline new study`.")],
    output: Annotated[Path, typer.Option("--output", "-o", help="The folder for the results.")],
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler, whose workers to use.")
    ] = None,
    workers: Annotated[
        int | None,
        typer.Option(min=1, max=1024, help="Processes on this machine. By default, one a core."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    if scheduler and workers:
        raise BitlineError("--workers is for this machine, and a --scheduler has its own")
    files = complete_outputs(output)
    if output.is_dir():
        options.check_outputs([*files.paths, *partial_outputs(output).paths], study)
    with terminal.progress():
        given = read_study(study)
        outcome = sweep(given, output, scheduler, workers)
    statuses = Counter(result.status for result in outcome.results.values())
    if as_json:
        counts = {"points": len(given.points), "ran": outcome.ran, "reused": outcome.reused}
        paths = {"results": str(files.table), "page": str(files.page)}
        terminal.say_json(counts | {"statuses": statuses} | paths)
    else:
        _say(given, outcome)
        terminal.say(f"Wrote {files.table} and {files.page}")
    if statuses[FAILED]:
        raise typer.Exit(1)
