"""The report's chart of the score against the age of the cells."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from bitline._base.units import parse_seconds, show_seconds
from bitline.explore.scoring import Figure
from bitline.hardware.analog.checked_model import CheckedModel
from bitline.hardware.analog.devices import sources_of
from bitline.hardware.isa.binary import Binary
from bitline.report.charts import BLUE, GREEN, ORANGE, Axis, Chart, Point, Series, of_scores

_AGES_S = [parse_seconds(age) for age in ("1min", "1h", "1d", "30d", "1y")]


def _name(age_s: float) -> str:
    return show_seconds(age_s) if age_s else "new"


def ages_s(binary: Binary, first_s: float) -> list[float]:
    """Return the ages at which to score: `first_s`, and then others if the cells drift."""
    device = binary.chip.matrix.device
    if not binary.chip.matrix.is_analog or not binary.images:
        return [first_s]
    model = CheckedModel(device)
    youngest, oldest = model.youngest_s, model.oldest_s
    ages = [age for age in (*_AGES_S, oldest) if youngest < age <= oldest and age < np.inf]
    if not ages or "drift" not in sources_of(device, ages[-1]):
        return [first_s]
    # Ages that are too close for their labels to differ count as one.
    others = {_name(age): age for age in (0, *ages) if _name(age) != _name(first_s)}
    return [first_s, *others.values()]


def age_text(binary: Binary, age_s: float) -> str:
    """Say how old the cells are. A measured device is never younger than its first measurement."""
    age_s = max(age_s, CheckedModel(binary.chip.matrix.device).youngest_s)
    return f"aged {show_seconds(age_s)}" if age_s else "newly programmed"


def _error_bar(figure: Figure) -> tuple[float, float]:
    low, high = figure.mean - figure.spread, figure.mean + figure.spread
    unit = figure.judge.measure.unit
    return low if unit == "decibels" else max(low, 0), min(high, 1) if unit == "share" else high


def age_chart(figures: Mapping[float, Figure], levels: Mapping[str, float]) -> Chart:
    """Return the chart of the figures by age, of which the first is the page's headline."""
    headline_s, headline = next(iter(figures.items()))
    ages, judge, chips = sorted(figures), headline.judge, len(headline.scores)
    text = partial(judge.measure.text, decimals=1)
    points = []
    for place, age in enumerate(ages):
        figure = figures[age]
        tip = f"{_name(age)}: {text(figure.mean)}" + f" ± {text(figure.spread)}" * (chips > 1)
        bar = _error_bar(figure) if chips > 1 else None
        points.append(Point(place, figure.mean, tip, y_range=bar))
    # The two levels are often equal, and each must then show through the other.
    styles = (BLUE, "dashed"), (GREEN, "dotted")
    lines = [
        Series(f"{name}, {text(level)}", colour, [Point(0, level), Point(len(ages), level)], line)
        for (name, level), (colour, line) in zip(levels.items(), styles)
    ]
    values = [*levels.values(), *(y for point in points for y in point.y_range or [point.y])]
    if chips > 1:
        note = f"Each mark is the mean of {chips} chips, and its bar their standard deviation."
    else:
        note = "Each mark is one chip; with more --trials it gets an error bar."
    return Chart(
        "Accuracy against age",
        Axis("time since programming", range(len(ages)), lambda n: _name(ages[int(n)])),
        of_scores(judge.title, min(values), max(values), judge.measure.text),
        [Series("this chip", ORANGE, points), *lines],
        f"{note} A chip is trimmed at each age. The headline is the mark at “{_name(headline_s)}”.",
    )
