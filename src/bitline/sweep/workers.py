"""A sweep's workers, which start when a point first needs them and serve all its rounds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

from bitline._base.extras import extra
from bitline._base.progress import report
from bitline.errors import BitlineError
from bitline.sweep import cluster
from bitline.sweep.inputs import shipment
from bitline.sweep.results import INVALID, PointResult
from bitline.sweep.study import GridPoint, Study
from bitline.sweep.work import packed


@dataclass
class Workers:
    study: Study
    scheduler: str | None
    count: int | None
    stack: ExitStack  # which stops them
    client: Any = None
    # By a request's `preparation`: the model that the workers hold, or why there is none.
    models: dict[str, Any] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)

    def run(self, points: Mapping[str, GridPoint]) -> Iterator[dict[str, PointResult]]:
        """Run points, and yield their results by key as they arrive.

        The model is prepared once for each group of points that can share it.
        """
        extra("distributed", "sweep")
        groups = defaultdict[str, dict[str, cluster.Job]](dict)
        for key, point in points.items():
            assert point.request is not None
            groups[point.request.preparation][key] = point.request, point.options
        blobs = dict[str, bytes]()
        for name, jobs in groups.items():
            if name not in self.models and name not in self.refusals:
                try:
                    blobs[name] = packed(shipment(self.study, next(iter(jobs.values()))[0]))
                except BitlineError as error:
                    self.refusals[name] = str(error)
        yield {
            key: PointResult(INVALID, self.refusals[name])
            for name, jobs in groups.items()
            if name in self.refusals
            for key in jobs
        }
        if blobs and self.client is None:
            report("Starting the workers")
            most = self.study.search.widest_round if self.study.search else len(points)
            self.client = self.stack.enter_context(
                cluster.connected(self.scheduler, self.count, most)
            )
        for name in list(blobs):
            self.models[name] = cluster.share(self.client, blobs.pop(name))
        futures: dict[object, str] = {}
        for name, jobs in groups.items():
            if name in self.models:
                futures |= cluster.submit(self.client, self.models[name], jobs)
        if futures:
            yield from cluster.arrivals(self.client, futures)
