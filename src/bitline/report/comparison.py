"""The page that compares two programs, in all and layer by layer."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from bitline._base.progress import report
from bitline._base.units import show_figure, show_joules, show_time
from bitline.explore.html import render
from bitline.explore.profile import Profile
from bitline.report.accuracy import Accuracy
from bitline.report.facts import Facts, facts_of
from bitline.report.matching import Match, matches, source_layers
from bitline.runtime.caveats import caveats
from bitline.sim.analog import Conditions

if TYPE_CHECKING:
    from bitline._program import Program

_SAME = 0.0005  # a smaller change would be shown as 0.0%
_MOVERS = 3


@dataclass(frozen=True)
class Side:
    """A side is one of the two programs."""

    letter: str
    title: str
    facts: Facts
    profile: Profile
    unit: str  # what is timed
    caveats: list[str]
    accuracy: Accuracy | None


@dataclass(frozen=True)
class Total:
    name: str
    texts: list[str]  # of each side
    change: str
    verdict: str  # better, worse or nothing


@dataclass(frozen=True)
class Comparison:
    page: str
    sides: list[Side]
    totals: list[Total]
    movers: list[Match]  # the layers whose time differs most


def change_text(before: float, after: float) -> str:
    """Return a change in percent or, from double or a tenth on, as a factor."""
    if abs(after - before) <= _SAME * before:
        return "same"
    if not before:
        return "from 0"
    ratio = after / before
    if ratio >= 2:
        return f"\N{MULTIPLICATION SIGN}{show_figure(round(ratio, 2))}"
    if 0 < ratio <= 0.1:  # in percent, a thousandth and a millionth would look alike
        return f"\N{DIVISION SIGN}{show_figure(round(1 / ratio, 2))}"
    return f"{ratio - 1:+.1%}"


def verdict(before: float, after: float) -> str:
    """Judge the change of a cost."""
    if change_text(before, after) == "same":
        return ""
    return "better" if after < before else "worse"


def _totals(a: Profile, b: Profile) -> list[Total]:
    def total(name: str, key: str, show: Callable[[float], str], sign: int = 1) -> Total:
        judged = verdict(*(a[key], b[key])[::sign])
        return Total(name, [show(a[key]), show(b[key])], change_text(a[key], b[key]), judged)

    return [
        total("latency", "latency_us", show_time),
        total("throughput", "throughput_per_s", lambda x: f"{show_figure(x)}/s", sign=-1),
        total("energy", "energy_uj", show_joules),
        total("area", "area_mm2", lambda x: f"{show_figure(x)} mm²"),
        total("cycles", "cycles", "{:,}".format),
        total("cores used", "cores_used", "{:,}".format),
        total("instructions", "instructions", "{:,}".format),
    ]


def _side(letter: str, title: str, program: "Program", accuracy: Accuracy | None) -> Side:
    binary, profile = program._binary, program.profile()
    doubts = list(caveats(binary, None, False, Conditions()))
    if profile.host_ops:
        doubts.append(f"the host runs {len(profile.host_ops)} of its operators, which is not timed")
    unit = "inference"
    if binary.language:
        unit = f"token, the last of a context of {binary.language.context:,}"
    return Side(letter, title, facts_of(program), profile, unit, doubts, accuracy)


def compare(
    programs: Sequence["Program"], titles: Sequence[str], accuracies: Sequence[Accuracy | None]
) -> Comparison:
    """Compare two programs. They may be for different chips, so layers' times are not in cycles."""
    sides = a, b = [*map(_side, "AB", titles, programs, accuracies)]
    report("Drawing the comparison")
    rows = matches(*(source_layers(x, side.profile) for x, side in zip(programs, sides)))
    changed = [row for row in rows if row.a and row.b and verdict(row.a.time_us, row.b.time_us)]
    movers = sorted(changed, key=lambda row: -abs(row.gained("time_us")))[:_MOVERS]
    keys_a, keys_b = a.facts.chip_keys, b.facts.chip_keys
    totals = _totals(a.profile, b.profile)
    page = render(
        "bitline.report",
        "comparison.html",
        sides=sides,
        totals=totals,
        rows=rows,
        movers=movers,
        longest_us=max(a.profile.latency_us, b.profile.latency_us) or 1,
        parts_of_energy=[*(a.profile.energy_by_part_uj | b.profile.energy_by_part_uj)],
        differing=[key for key in keys_a | keys_b if keys_a.get(key) != keys_b.get(key)],
        change_text=change_text,
        verdict=verdict,
    )
    return Comparison(page, sides, totals, movers)
