"""The geometry of small charts, in percent of their size. A template draws them as SVG."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import ceil, floor, log10

# The style sheet gives each a light and a dark shade.
BLUE, ORANGE, GREEN, GREY = "var(--blue)", "var(--orange)", "var(--green)", "var(--grey)"
_NARROW_CHARACTERS = 36  # of labels and gaps that fit under a chart on a phone
_MOST_DECIMALS = 8
Label = Callable[[float], str]


def short(value: float) -> str:
    """Return a number in short form, such as 1.5 M for 1,500,000."""
    for power, suffix in (12, " T"), (9, " G"), (6, " M"), (3, " k"):
        if abs(value) >= 10**power:
            return f"{value / 10**power:.4g}{suffix}"
    return f"{value:.4g}"


@dataclass(frozen=True)
class Axis:
    title: str
    ticks: Sequence[float]  # from its first value to its last
    label: Label = short
    is_log: bool = False

    @property
    def is_crowded(self) -> bool:
        """Tell whether a narrow chart has room for only every other label."""
        return sum(len(self.label(tick)) + 1 for tick in self.ticks) > _NARROW_CHARACTERS

    def share(self, value: float) -> float:
        """Return how far along the axis a value lies, from 0 to 1."""
        scale = log10 if self.is_log else float
        low, high = scale(self.ticks[0]), scale(self.ticks[-1])
        return (scale(min(max(value, self.ticks[0]), self.ticks[-1])) - low) / ((high - low) or 1)


def linear(title: str, low: float, high: float, label: Label = short, unit: float = 1) -> Axis:
    """Return a linear axis whose ticks are round numbers of `unit`."""
    low = high - abs(high) / 10 if low == high else low  # never upwards, since 100% may be all
    span = ((high - low) or unit) / unit
    power = 10.0 ** floor(log10(span / 5))
    step = unit * next(power * n for n in (1, 2, 5, 10) if span / (power * n) <= 6)
    first = floor(round(low / step, 9))
    last = ceil(round(high / step, 9))
    return Axis(title, [n * step for n in range(first, max(last, first + 1) + 1)], label)


def of_scores(title: str, low: float, high: float, text: Callable[..., str]) -> Axis:
    """Return a linear axis whose labels have enough `decimals` to tell its ticks apart."""
    axis = linear(title, low, high)
    for decimals in range(1, _MOST_DECIMALS):
        label = partial(text, decimals=decimals)
        if len({*map(label, axis.ticks)}) == len(axis.ticks):
            return replace(axis, label=label)
    return replace(axis, label="{:.10g}".format)


def logarithmic(title: str, low: float, high: float) -> Axis:
    first = floor(log10(low))
    decades = max(ceil(log10(high)) - first, 1)
    step = ceil(decades / 7)
    ticks = [10.0 ** (first + n) for n in range(0, decades + step, step)]
    return Axis(title, ticks, is_log=True)


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    tip: str = ""  # a point with one is marked
    colour: str = ""
    layer: int | None = None  # the tag of the layer that its mark selects
    y_range: tuple[float, float] | None = None  # the ends of its error bar


@dataclass(frozen=True)
class Series:
    name: str
    colour: str
    points: Sequence[Point]
    line: str = "solid"  # or dashed, dotted, area or none


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]
    note: str = ""

    def across(self, x: float) -> float:
        return round(100 * self.x.share(x), 2)

    def down(self, y: float) -> float:
        return round(100 - 100 * self.y.share(y), 2)
