"""A sweep's page: its Pareto front in pictures, and all its rows."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from itertools import combinations

from bitline._units import show_figure
from bitline.report import charts
from bitline.report.charts import GREY, ORANGE, Axis, Chart, Point, Series
from bitline.report.html import render
from bitline.sweep.results import OBJECTIVES, OK, Result, doubts, pareto_front
from bitline.sweep.study import Study, value_text

TITLES = {
    "latency_us": "latency (\N{MICRO SIGN}s)",
    "energy_uj": "energy (\N{MICRO SIGN}J)",
    "area_mm2": "area (mm\N{SUPERSCRIPT TWO})",
    "top1": "top-1",
    "mse": "mean squared error",
    "perplexity": "perplexity",
}
_WIDE = 30  # a range of more than so many times gets a logarithmic axis
_MAX_MARKS = 2_000  # of points off the front, in a chart


def figure_text(key: str, value: float) -> str:
    return f"{value:.1%}" if key == "top1" else show_figure(value)


def point_text(study: Study, number: int) -> str:
    return "\n".join(f"{k} = {value_text(x)}" for k, x in study.points[number].values.items())


def objectives(results: Mapping[int, Result]) -> list[str]:
    return [key for key in OBJECTIVES if any(key in own.figures for own in results.values())]


def _axis(key: str, values: list[float]) -> Axis:
    low, high = min(values), max(values)
    if key != "top1" and low > 0 and high > _WIDE * low:
        return charts.logarithmic(TITLES[key], low, high)
    label: Callable[[float], str] = "{:.1%}".format if key == "top1" else charts.short
    return charts.linear(TITLES[key], low, high, label)


def _charts(study: Study, results: Mapping[int, Result], front: set[int]) -> Iterator[Chart]:
    good, keys = {n: x.figures for n, x in results.items() if x.status == OK}, objectives(results)
    others = sorted(good.keys() - front)
    groups = (
        ("beaten by another", GREY, others[:: len(others) // _MAX_MARKS + 1]),
        ("on the front", ORANGE, sorted(front)),
    )
    tips = {
        n: "\n".join([point_text(study, n), *(f"{TITLES[k]} {figure_text(k, x[k])}" for k in keys)])
        for n, x in good.items()
    }
    for x, y in combinations(keys, 2):
        series = [
            Series(name, colour, [Point(good[n][x], good[n][y], tips[n]) for n in own], "none")
            for name, colour, own in groups
            if own
        ]
        axes = (_axis(key, [own[key] for own in good.values()]) for key in (x, y))
        title = (
            f"{TITLES[y].partition(' (')[0].capitalize()} against {TITLES[x].partition(' (')[0]}"
        )
        yield Chart(title, next(axes), next(axes), series)


def sweep_page(study: Study, results: Mapping[int, Result]) -> str:
    front, keys = pareto_front(results), objectives(results)
    best = {
        key: min(sorted(front), key=lambda n: OBJECTIVES[key] * results[n].figures[key])
        for key in keys
    }
    return render(
        "sweep.html",
        study=study,
        results=results,
        order=sorted(results, key=lambda n: (n not in front, results[n].status != OK, n)),
        statuses=Counter(own.status for own in results.values()),
        doubts=doubts(results),
        front=front,
        keys=keys,
        best=best,
        titles=TITLES,
        charts=list(_charts(study, results, front)),
        figure_text=figure_text,
        point_text=point_text,
        value_text=value_text,
    )
