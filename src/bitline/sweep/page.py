"""A sweep's page: its Pareto front in pictures, and all its rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations

from bitline._base.units import show_figure
from bitline._base.version import exact_version
from bitline.explore.html import render
from bitline.metrics.measures import measure_of
from bitline.report import charts
from bitline.report.charts import BLUE, GREY, ORANGE, Axis, Chart, Point, Series
from bitline.sweep.limits import breach_text, within
from bitline.sweep.ranking import (
    OF_THE_CHIP_ALONE,
    leaning_on_the_host,
    objectives,
    of_language_models,
    pareto_front,
    ranked,
)
from bitline.sweep.results import OK, PointResult, doubts
from bitline.sweep.study import Study, value_text

_TITLES = {
    "latency_us": "latency (\N{MICRO SIGN}s)",
    "energy_uj": "energy (\N{MICRO SIGN}J)",
    "area_mm2": "area (mm\N{SUPERSCRIPT TWO})",
    "first_token_ms": "first token (ms)",
    "tokens_per_s": "tokens a second",
    "energy_per_token_uj": "energy a token (\N{MICRO SIGN}J)",
}
_PALE = "#d9c7e8"
_WIDE = 30  # a range of more than so many times gets a logarithmic axis
_MAX_MARKS = 2_000  # of points off the front, in a chart


def title_of(objective: str) -> str:
    if (measure := measure_of(objective)) is None:
        return _TITLES[objective]
    return f"{measure.title} (dB)" if measure.unit == "decibels" else measure.title


def _unit(objective: str) -> str:
    measure = measure_of(objective)
    return measure.unit if measure else "amount"


def figure_text(key: str, result: PointResult) -> str:
    """Return one figure of a point, with its interval, or a mark if it omits the host's work."""
    show: Callable[[float], str] = "{:.1%}".format if _unit(key) == "share" else show_figure
    figures = result.figures
    text = show(figures[key])
    if f"{key}_low" in figures:
        return f"{text} ({show(figures[f'{key}_low'])} to {show(figures[f'{key}_high'])})"
    return f"{text} + host" if result.on_host and key in OF_THE_CHIP_ALONE else text


def point_text(study: Study, number: int) -> str:
    return "\n".join(f"{k} = {value_text(x)}" for k, x in study.points[number].values.items())


def _axis(key: str, values: list[float]) -> Axis:
    low, high = min(values), max(values)
    if _unit(key) == "amount" and low > 0 and high > _WIDE * low:
        return charts.logarithmic(title_of(key), low, high)
    label: Callable[[float], str] = "{:.1%}".format if _unit(key) == "share" else charts.short
    return charts.linear(title_of(key), low, high, label)


def _charts(study: Study, results: Mapping[int, PointResult], front: set[int]) -> Iterator[Chart]:
    """Yield a scatter chart of the points for each pair of objectives."""
    good = {n: x.figures for n, x in results.items() if x.status == OK}
    keys = objectives(results)
    allowed = within(study.limits, results).keys()
    others, beyond = sorted(allowed - front), sorted(good.keys() - allowed)
    leaning = leaning_on_the_host(results)
    groups = (
        ("beyond the limits", _PALE, beyond[:: len(beyond) // _MAX_MARKS + 1]),
        ("beaten by another", GREY, others[:: len(others) // _MAX_MARKS + 1]),
        ("on the front", ORANGE, sorted(front - leaning)),
        ("on it, with more on the host", BLUE, sorted(front & leaning)),
    )
    tips = {}
    for number in good:
        figures = (f"{title_of(key)} {figure_text(key, results[number])}" for key in keys)
        tips[number] = "\n".join([point_text(study, number), *figures])
    for x, y in combinations(keys, 2):
        series = [
            Series(name, colour, [Point(good[n][x], good[n][y], tips[n]) for n in numbers], "none")
            for name, colour, numbers in groups
            if numbers
        ]
        axes = (_axis(key, [point[key] for point in good.values()]) for key in (x, y))
        across, up = (title_of(key).partition(" (")[0] for key in (x, y))
        title = f"{up[0].upper() + up[1:] if up.islower() else up} against {across}"
        yield Chart(title, next(axes), next(axes), series)


def sweep_page(study: Study, results: Mapping[int, PointResult]) -> str:
    """Return the HTML page of a sweep's results."""
    allowed = within(study.limits, results)
    front = pareto_front(allowed)
    keys = objectives(results) + of_language_models(results)
    good = {number for number, result in results.items() if result.status == OK}
    best = {key: ranked(results, front, key)[0] for key in keys if front}
    # The table sorts by these, so that it too ranks no point higher for the host's work.
    places = {
        key: {number: place for place, number in enumerate(ranked(results, good, key))}
        for key in OF_THE_CHIP_ALONE
    }
    return render(
        "bitline.sweep",
        "sweep.html",
        study=study,
        results=results,
        order=sorted(results, key=lambda n: (n not in front, n not in allowed, n not in good, n)),
        statuses=Counter(result.status for result in results.values()),
        doubts=doubts(results),
        front=front,
        allowed=allowed,
        has_intervals=any(result.scatter for result in results.values()),
        breach_text=breach_text,
        keys=keys,
        best=best,
        places=places,
        version=exact_version(),
        uses_host=any(result.on_host for result in results.values()),
        titles={key: title_of(key) for key in keys},
        charts=list(_charts(study, results, front)),
        figure_text=figure_text,
        point_text=point_text,
        value_text=value_text,
    )
