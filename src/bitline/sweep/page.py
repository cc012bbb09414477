"""A sweep's page: what was studied, its points in charts, and all its rows."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from math import isfinite
from pathlib import PurePath
from typing import Any

from bitline._base.units import show_figure
from bitline._base.version import exact_version
from bitline.explore.html import render
from bitline.metrics.measures import measure_of
from bitline.sweep.limits import breach_text, within
from bitline.sweep.ranking import (
    OF_THE_CHIP_ALONE,
    leaning_on_the_host,
    measured,
    objectives,
    of_language_models,
    pareto_front,
    ranked,
)
from bitline.sweep.results import OK, SAMPLES, PointResult, doubts
from bitline.sweep.study import Study, value_text

_TITLES = {
    "latency_us": "latency (\N{MICRO SIGN}s)",
    "energy_uj": "energy (\N{MICRO SIGN}J)",
    "area_mm2": "area (mm\N{SUPERSCRIPT TWO})",
    "first_token_ms": "first token (ms)",
    "tokens_per_s": "tokens a second",
    "energy_per_token_uj": "energy a token (\N{MICRO SIGN}J)",
    "throughput_per_s": "throughput (a second)",
    "cores_used": "cores used",
    "arrays_used": "arrays used",
}
_ONLY_AS_AXES = "throughput_per_s", "cores_used", "arrays_used"


def title_of(objective: str) -> str:
    if (measure := measure_of(objective)) is None:
        return _TITLES[objective]
    return f"{measure.title} (dB)" if measure.unit == "decibels" else measure.title


def _unit(objective: str) -> str:
    measure = measure_of(objective)
    return measure.unit if measure else "amount"


def _text(key: str, value: float) -> str:
    return f"{value:.1%}" if _unit(key) == "share" else show_figure(value)


def figure_text(key: str, result: PointResult) -> str:
    """Return one figure of a point, with its interval, or a mark if it omits the host's work."""
    figures = result.figures
    text = _text(key, figures[key])
    if f"{key}_low" in figures:
        low, high = (_text(key, figures[f"{key}_{end}"]) for end in ("low", "high"))
        return f"{text} ({low} to {high})"
    return f"{text} + host" if result.on_host and key in OF_THE_CHIP_ALONE else text


def point_text(study: Study, number: int) -> str:
    return "\n".join(f"{k} = {value_text(x)}" for k, x in study.points[number].values.items())


def _setting_text(value: Any) -> str:
    """Return a value as text. A page is passed on, so of an absolute path it has only the name."""
    text = value_text(value)
    return PurePath(text).name if PurePath(text).is_absolute() else text


def _stated(study: Study, key: str) -> str:
    """Return the value that an option has at every point, or its values if the grid varies it."""
    values = study.grid.get(key) or [getattr(point.options, key) for point in study.points[:1]]
    return ", ".join(map(_setting_text, values))


def _samples_text(results: Mapping[int, PointResult]) -> str:
    """Return on how many samples the points were scored. Contexts cut a text differently."""
    counts = sorted({x.figures[SAMPLES] for x in results.values() if SAMPLES in x.figures})
    return " to ".join(f"{count:,}" for count in dict.fromkeys(counts[:1] + counts[-1:]))


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and isfinite(value)


def _chart_data(
    study: Study,
    results: Mapping[int, PointResult],
    keys: Sequence[str],
    kind: Callable[[int], str],
) -> dict[str, Any]:
    """Return the columns and the points, for the page's script. Each point has a value a column.

    For a key of the grid that is the place of its value among the key's. A share is in percent.
    """
    texts = {key: [*map(value_text, values)] for key, values in study.grid.items()}
    places = {key: {text: place for place, text in enumerate(own)} for key, own in texts.items()}
    columns: list[dict[str, Any]] = [
        {
            "key": key,
            "title": key,
            "texts": texts[key],
            "numbers": values if all(map(_is_number, values)) else None,
        }
        for key, values in study.grid.items()
    ]
    figures = [
        *keys,
        *(x for x in _ONLY_AS_AXES if any(r.figures.get(x) for r in results.values())),
    ]
    columns += [
        {"key": key, "title": title_of(key), "unit": "%" if _unit(key) == "share" else ""}
        for key in figures
    ]

    def shown(result: PointResult, key: str, ending: str = "") -> float | None:
        value = result.figures.get(key + ending)
        if value is None or not isfinite(value):
            return None
        return float(f"{value * (100 if _unit(key) == 'share' else 1):.9g}")

    points = {}
    for number, result in sorted(results.items()):
        values = [places[key][value_text(x)] for key, x in study.points[number].values.items()]
        points[number] = {
            "kind": kind(number),
            "values": [*values, *(shown(result, key) for key in figures)],
            "intervals": {
                key: [shown(result, key, "_low"), shown(result, key, "_high")]
                for key in keys
                if f"{key}_low" in result.figures
            },
        }
    return {"columns": columns, "points": points, "objectives": objectives(results)}


def sweep_page(study: Study, results: Mapping[int, PointResult]) -> str:
    """Return the HTML page of a sweep's results."""
    allowed = within(study.limits, results)
    front, leaning = pareto_front(allowed), leaning_on_the_host(results)
    keys = objectives(results) + of_language_models(results)
    good = {number for number, result in results.items() if result.status == OK}
    best = {key: ranked(results, front, key)[0] for key in keys if front}
    # The table sorts by these, so that it too ranks no point higher for the host's work.
    places = {
        key: {number: place for place, number in enumerate(ranked(results, good, key))}
        for key in OF_THE_CHIP_ALONE
    }

    def kind(number: int) -> str:
        if number in front:
            return "leaning" if number in leaning else "front"
        return "beaten" if number in allowed else "beyond" if number in good else "none"

    has_trials = any(study.points[number].options.trials > 1 for number in good)
    spreads = {
        key: max(results[number].figures.get(f"{key}_std", 0) for number in good)
        for key in measured(results.values())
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
        good=good,
        has_intervals=any(result.scatter for result in results.values()),
        keys=keys,
        best=best,
        places=places,
        version=exact_version(),
        uses_host=any(result.on_host for result in results.values()),
        titles={key: title_of(key) for key in keys},
        stated={key: _stated(study, key) for key in ("chip", "trials", "seed")},
        written={key: _setting_text(value) for key, value in study.written.items()},
        samples=_samples_text(results),
        spreads=spreads if has_trials else {},
        data=_chart_data(study, results, keys, kind),
        breach_text=breach_text,
        figure_text=figure_text,
        number_text=_text,
        point_text=point_text,
        value_text=value_text,
    )
