"""`bitline sweep`: compile and run a model for a grid of chips and options."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from bitline.cli import options, terminal
from bitline.errors import BitlineError
from bitline.sweep.limits import within
from bitline.sweep.outputs import complete_outputs, partial_outputs
from bitline.sweep.page import figure_text, title_of
from bitline.sweep.ranking import objectives, of_language_models, pareto_front, ranked
from bitline.sweep.results import FAILED, OK, PointResult, json_values
from bitline.sweep.run import Outcome, sweep
from bitline.sweep.study import Study, read_study, value_text

_SHOWN = 12  # points of the front


def _front(outcome: Outcome) -> list[int]:
    """Return the numbers of the Pareto front's points, the fastest first."""
    allowed = within(outcome.study.limits, outcome.results)
    return ranked(allowed, pareto_front(allowed), "latency_us")


def _say_limits(study: Study, results: Mapping[int, PointResult]) -> None:
    """Print how many points keep the limits and, if none does, how near any came to each."""
    allowed = within(study.limits, results)
    terminal.say(f"{len(allowed):,} within the limits")
    measured = {number for number, result in results.items() if result.status == OK}
    for limit in study.limits if measured and not allowed else ():
        best = limit.sign * min(limit.sign * results[n].figures[limit.figure] for n in measured)
        terminal.say(f"  {limit}, and the best is {terminal.figure(best)}")


def _as_json(outcome: Outcome) -> dict[str, Any]:
    study, results = outcome.study, outcome.results
    counts = {"points": len(study.points), "grid_points": study.grid_size}
    counts |= {"ran": outcome.ran, "reused": outcome.reused}
    counts["within_limits"] = len(within(study.limits, results))
    front = [
        {"point": json_values(study.points[n].values), **results[n].figures}
        for n in _front(outcome)
    ]
    statuses = Counter(result.status for result in results.values())
    return counts | {"statuses": statuses, "front": front}


def _say(outcome: Outcome) -> None:
    """Print a sweep's Pareto front, and what it ran, reused and wrote."""
    study, results = outcome.study, outcome.results
    keys = objectives(results) + of_language_models(results)
    front = _front(outcome)
    if front:
        which = f", the fastest {_SHOWN} of {len(front)} points" if len(front) > _SHOWN else ""
        terminal.say(f"The Pareto front{which}:")
        rows = (
            [*map(value_text, study.points[n].values.values())]
            + [figure_text(key, results[n]) for key in keys]
            for n in front[:_SHOWN]
        )
        terminal.table([*study.grid, *map(title_of, keys)], rows, left=len(study.grid))
        terminal.say()
    for status, count in Counter(result.status for result in results.values()).items():
        reason = next(
            result.reason for _, result in sorted(results.items()) if result.status == status
        )
        example = "" if status == OK else f", such as: {reason}"
        terminal.say(f"{count:,} {status}{example}")
    if study.limits:
        _say_limits(study, results)
    if study.search:
        terminal.say(f"The search chose {len(study.points):,} of {study.grid_size:,} points")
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
        outcome = sweep(read_study(study), output, scheduler, workers)
    if as_json:
        paths = {"results": str(files.table), "page": str(files.page)}
        terminal.say_json(_as_json(outcome) | paths)
    else:
        _say(outcome)
        terminal.say(f"Wrote {files.table} and {files.page}")
    if any(result.status == FAILED for result in outcome.results.values()):
        raise typer.Exit(1)
