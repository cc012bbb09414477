"""A sweep: the points that its folder lacks are run, and each is saved as it arrives."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from time import monotonic

from bitline._extras import extra
from bitline._files import make_folder
from bitline._progress import report
from bitline.errors import BitlineError, BitlineWarning
from bitline.report.html import write_page
from bitline.sweep import cluster, results
from bitline.sweep.inputs import fingerprint, point_key, shipment
from bitline.sweep.page import sweep_page
from bitline.sweep.results import FAILED, INVALID, Result
from bitline.sweep.study import Study
from bitline.sweep.work import packed

TABLE, PAGE = "results.csv", "results.html"
_TABLE_SHARE = 0.05  # of the time, at most, goes to writing the table again and again


@dataclass(frozen=True)
class Outcome:
    results: dict[int, Result]  # by the point's number
    ran: int
    reused: int


def _run(
    study: Study, missing: Mapping[str, list[int]], scheduler: str | None, workers: int | None
) -> Iterator[dict[str, Result]]:
    groups = defaultdict[str, dict[str, cluster.Job]](dict)
    for key, (number, *_) in missing.items():
        point = study.points[number]
        assert point.request is not None
        groups[point.request.preparation][key] = point.request, point.options
    extra("distributed", "sweep")
    blobs, refusals = dict[str, bytes](), dict[str, Result]()
    for name, jobs in groups.items():
        try:
            blobs[name] = packed(shipment(study, next(iter(jobs.values()))[0]))
        except BitlineError as error:
            refusals |= dict.fromkeys(jobs, Result(INVALID, str(error)))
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


def sweep(study: Study, folder: Path, scheduler: str | None, workers: int | None) -> Outcome:
    shared, missing, found = fingerprint(study), defaultdict[str, list[int]](list), {}
    for number, point in enumerate(study.points):
        if point.request is None:
            found[number] = Result(INVALID, point.reason)
        elif known := results.saved(folder, key := point_key(shared, point)):
            found[number] = known
        else:
            missing[key].append(number)
    reused, ran, due = sum(bool(own.bitline) for own in found.values()), 0, 0.0
    make_folder(folder / "points")
    try:
        for arrived in _run(study, missing, scheduler, workers) if missing else ():
            for key, own in arrived.items():
                # What went wrong outside the point itself is tried again by the next run.
                if own.bitline and own.status != FAILED:
                    results.save(folder, key, study.points[missing[key][0]].values, own)
                found |= dict.fromkeys(missing[key], own)
                ran += len(missing[key])
            if arrived and (start := monotonic()) >= due:
                results.write_table(folder / TABLE, study, found)
                due = start + (monotonic() - start) / _TABLE_SHARE
            report("Running points", len(found), len(study.points))
    finally:
        if ran or not missing:  # else an earlier table is worth more
            results.write_table(folder / TABLE, study, found)
            write_page(folder / PAGE, sweep_page(study, found))
    for doubt in results.doubts(found):
        warnings.warn(doubt, BitlineWarning, stacklevel=2)
    return Outcome(found, ran, reused)
