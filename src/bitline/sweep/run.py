"""A sweep: the points that its folder lacks are run, and each is saved as it arrives."""

import warnings
from collections import defaultdict
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from bitline._base.extras import extra
from bitline._base.files import make_folder
from bitline._base.progress import report
from bitline.errors import BitlineError, BitlineWarning
from bitline.sweep import cluster, outputs, results
from bitline.sweep.inputs import check_apart, fingerprint, point_key, shipment
from bitline.sweep.results import FAILED, INVALID, POINTS, PointResult
from bitline.sweep.study import Study
from bitline.sweep.work import packed

_TABLE_SHARE = 0.05  # of the time, at most, goes to writing the table again and again


@dataclass(frozen=True)
class Outcome:
    results: dict[int, PointResult]  # by the point's number
    ran: int
    reused: int
    other_versions: list[str]  # of Bitline, whose results for these points were passed over
    earlier: Path | None  # where the table and the page that were replaced are kept


def _run(
    study: Study, missing: Mapping[str, list[int]], scheduler: str | None, workers: int | None
) -> Generator[dict[str, PointResult], None, None]:
    """Run the missing points, and yield their results by key as they arrive.

    The model is prepared once for each group of points that can share it.
    """
    groups = defaultdict[str, dict[str, cluster.Job]](dict)
    for key, (number, *_) in missing.items():
        point = study.points[number]
        assert point.request is not None
        groups[point.request.preparation][key] = point.request, point.options
    extra("distributed", "sweep")
    blobs = dict[str, bytes]()
    refusals = dict[str, PointResult]()
    for name, jobs in groups.items():
        try:
            blobs[name] = packed(shipment(study, next(iter(jobs.values()))[0]))
        except BitlineError as error:
            refusals |= dict.fromkeys(jobs, PointResult(INVALID, str(error)))
            if len(refusals) == sum(point.request is not None for point in study.points):
                raise
    yield refusals
    if blobs:
        report("Starting the workers")
        with cluster.connected(scheduler, workers, len(missing)) as client:
            futures: dict[object, str] = {}
            for name in list(blobs):
                futures |= cluster.submit(client, blobs.pop(name), groups[name])
            yield from cluster.arrivals(client, futures)


def _saved(study: Study, folder: Path) -> tuple[dict[int, PointResult], dict[str, list[int]]]:
    """Return the results that need no run, and the numbers of the other points by their keys."""
    shared = fingerprint(study)
    done = {}
    missing = defaultdict[str, list[int]](list)
    for number, point in enumerate(study.points):
        if point.request is None:
            done[number] = PointResult(INVALID, point.reason)
        elif known := results.saved(folder, key := point_key(shared, point)):
            done[number] = known
        else:
            missing[key].append(number)
    return done, missing


def sweep(study: Study, folder: Path, scheduler: str | None, workers: int | None) -> Outcome:
    """Run the points of a study that its folder lacks, and write the table and the page."""
    check_apart(study, folder)
    done, missing = _saved(study, folder)
    other_versions = results.other_versions(folder, set(missing))
    reused = sum(bool(result.bitline) for result in done.values())
    ran = 0
    due = 0.0  # when the table is next written
    make_folder(folder / POINTS)
    # Until every point has its row, the rows go where they replace nothing of an earlier run.
    so_far = outputs.complete_outputs(folder)
    is_first = not any(path.exists() for path in so_far.paths)
    if not is_first:
        so_far = outputs.partial_outputs(folder)
    arrivals = _run(study, missing, scheduler, workers)
    try:
        for arrived in arrivals if missing else ():
            for key, result in arrived.items():
                # What went wrong outside the point itself is tried again by the next run.
                if result.bitline and result.status != FAILED:
                    results.save(folder, key, study.points[missing[key][0]].values, result)
                done |= dict.fromkeys(missing[key], result)
                ran += len(missing[key])
            if arrived and (start := monotonic()) >= due:
                outputs.write_table(so_far.table, study, done)
                due = start + (monotonic() - start) / _TABLE_SHARE
            report("Running points", len(done), len(study.points))
    except BaseException:
        if ran:
            outputs.write_outputs(so_far, study, done)
        raise
    finally:
        arrivals.close()  # which stops the workers
    earlier = None
    if is_first:
        outputs.write_outputs(so_far, study, done)
    else:
        earlier = outputs.replace_outputs(folder, study, done)
    for doubt in results.doubts(done):
        warnings.warn(doubt, BitlineWarning, stacklevel=2)
    return Outcome(done, ran, reused, other_versions, earlier)
