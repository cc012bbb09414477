"""The points of a sweep, in rounds: one for a whole grid, and many for a search."""

import warnings
from collections.abc import Iterator, Mapping

from bitline._base.extras import extra
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.cost.area import area_mm2
from bitline.sweep.axes import Place, axes_of
from bitline.sweep.inputs import point_key
from bitline.sweep.results import PointResult
from bitline.sweep.search import next_round
from bitline.sweep.study import GridPoint, Search, Study


def _objection(study: Study, point: GridPoint) -> str:
    """Return what rules a point out before it has run, if anything does."""
    if point.request is None:
        return point.reason
    area = area_mm2(point.request.chip)
    for limit in study.limits:
        if limit.figure == "area_mm2" and not limit.allows(area):
            return f"a chip of {area:.4g} mm\N{SUPERSCRIPT TWO} breaks {limit}"
    return ""


def _searched(
    study: Study, search: Search, done: Mapping[int, PointResult]
) -> Iterator[list[GridPoint]]:
    extra("optuna", "sweep")
    axes = axes_of(study.grid)
    admitted = dict[Place, GridPoint]()
    refused = dict[Place, str]()
    invalid = list[str]()  # the reasons of the points that make no chip or no compile
    keys = set[str]()

    def admit(place: Place) -> bool:
        if place in admitted or place in refused:
            return False
        point = study.point_at({k: axis.values[n] for k, axis, n in zip(study.grid, axes, place)})
        # Other values can make the same point, such as "1 MiB" and "1024 KiB".
        if (reason := _objection(study, point)) or (key := point_key("", point)) in keys:
            refused[place] = reason
            if point.request is None:
                invalid.append(reason)
            return False
        keys.add(key)
        admitted[place] = point
        return True

    while (left := search.budget - len(admitted)) > 0:
        history = {place: done[number] for number, place in enumerate(admitted)}
        # The last round is cut short only after it is chosen, so a larger budget carries it on.
        if not (places := next_round(axes, search, study.limits, history, admit)):
            break
        yield [admitted[place] for place in places[:left]]
    if not admitted:
        raise BitlineError(
            f"none of the {len(refused):,} points that the search tried can be run: "
            + next(iter(refused.values()))
        )
    if invalid:  # they get no row, and a misspelt value would else go unnoticed
        warnings.warn(
            f"the search passed over {len(invalid):,} invalid points, such as: {invalid[0]}",
            BitlineWarning,
            stacklevel=2,
        )
    if len(admitted) < study.planned:
        warnings.warn(
            f"the search ends after {len(admitted):,} points, since all others that it tried are "
            "invalid, too large or repeats",
            BitlineWarning,
            stacklevel=2,
        )


def rounds(study: Study, done: Mapping[int, PointResult]) -> Iterator[list[GridPoint]]:
    """Yield the points of each round. They are numbered in turn, from 0.

    The caller puts each round's results into `done` before it asks for the next.
    """
    return _searched(study, study.search, done) if study.search else iter([list(study.points)])
