"""A sweep: the points that its folder lacks are run, and each is saved as it arrives."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from time import monotonic

from bitline._base.files import make_folder
from bitline._base.progress import report
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.chip.complete import MODELLED_KEY
from bitline.hardware.words.scope import is_timed_as_core
from bitline.sweep import outputs, results
from bitline.sweep.inputs import check_apart, fingerprint, point_key
from bitline.sweep.limits import check_measured
from bitline.sweep.results import FAILED, INVALID, POINTS, PointResult
from bitline.sweep.rounds import rounds
from bitline.sweep.study import GridPoint, Study
from bitline.sweep.workers import Workers

_TABLE_SHARE = 0.05  # of the time, at most, goes to writing the table again and again


@dataclass
class Outcome:
    """An outcome holds what a sweep has found so far."""

    study: Study  # with the points that were chosen
    results: dict[int, PointResult] = field(default_factory=dict)  # by the point's number
    ran: int = 0
    reused: int = 0
    # Of Bitline, whose results in the folder were passed over.
    other_versions: list[str] = field(default_factory=list)
    earlier: Path | None = None  # where the table and the page that were replaced are kept


def _add_round(
    outcome: Outcome, points: list[GridPoint], shared: str, folder: Path
) -> dict[str, list[int]]:
    """Add points and the results that need no run, and return the others' numbers by their keys."""
    earlier = outcome.study.points
    outcome.study = replace(outcome.study, points=(*earlier, *points))
    missing = defaultdict[str, list[int]](list)
    for number, point in enumerate(points, len(earlier)):
        if point.request is None:
            outcome.results[number] = PointResult(INVALID, point.reason)
        elif known := results.saved(folder, key := point_key(shared, point)):
            check_measured(outcome.study.limits, known)
            outcome.results[number] = known
            outcome.reused += 1
        else:
            missing[key].append(number)
    return missing


def _run(study: Study, outcome: Outcome, workers: Workers, folder: Path) -> Iterator[None]:
    """Fill the outcome, round by round, and yield whenever new results have arrived."""
    shared = fingerprint(study)
    make_folder(folder / POINTS)
    for chosen in rounds(study, outcome.results):
        missing = _add_round(outcome, chosen, shared, folder)
        if missing and not outcome.ran:
            outcome.other_versions = results.other_versions(folder)
        points = {key: outcome.study.points[numbers[0]] for key, numbers in missing.items()}
        for arrived in workers.run(points) if points else ():
            requests = (point.request for point in outcome.study.points if point.request)
            if all(request.preparation in workers.refusals for request in requests):
                raise BitlineError(next(iter(workers.refusals.values())))
            for key, result in arrived.items():
                # What went wrong outside the point itself is tried again by the next run.
                if result.bitline and result.status != FAILED:
                    results.save(folder, key, points[key].values, result)
                check_measured(study.limits, result)
                outcome.results |= dict.fromkeys(missing[key], result)
                outcome.ran += len(missing[key])
            if arrived:
                yield
            report("Running points", len(outcome.results), study.planned)


def _warn_of_mixed_timing(study: Study) -> None:
    kinds = {is_timed_as_core(point.request.chip) for point in study.points if point.request}
    if len(kinds) > 1 and MODELLED_KEY not in study.grid:
        warnings.warn(
            "some points are timed as the Verilog core runs, and the others by ideal costs, which "
            f"flatter them: to compare them, put {MODELLED_KEY} = false under [set]",
            BitlineWarning,
            stacklevel=3,
        )


def sweep(study: Study, folder: Path, scheduler: str | None, workers: int | None) -> Outcome:
    """Run the points of a study that its folder lacks, and write the table and the page."""
    check_apart(study, folder)
    outcome = Outcome(replace(study, points=()))
    due = 0.0  # when the table is next written
    # Until every point has its row, the rows go where they replace nothing of an earlier run.
    so_far = outputs.complete_outputs(folder)
    is_first = not any(path.exists() for path in so_far.paths)
    if not is_first:
        so_far = outputs.partial_outputs(folder)
    with ExitStack() as stack:
        try:
            for _ in _run(study, outcome, Workers(study, scheduler, workers, stack), folder):
                if (start := monotonic()) >= due:
                    outputs.write_table(so_far.table, outcome.study, outcome.results)
                    due = start + (monotonic() - start) / _TABLE_SHARE
        except BaseException:
            if outcome.ran:
                outputs.write_outputs(so_far, outcome.study, outcome.results)
            raise
    if is_first:
        outputs.write_outputs(so_far, outcome.study, outcome.results)
    else:
        outcome.earlier = outputs.replace_outputs(folder, outcome.study, outcome.results)
    for doubt in results.doubts(outcome.results):
        warnings.warn(doubt, BitlineWarning, stacklevel=2)
    _warn_of_mixed_timing(outcome.study)
    return outcome
