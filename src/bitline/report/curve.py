"""The report's curve of accuracy against cycles and energy, as remedies are added."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from bitline._program import Program
from bitline.compiler.driver.finishing import Builder
from bitline.compiler.driver.network import Network
from bitline.compiler.driver.remedy_search import along_the_curve
from bitline.compiler.driver.request import prepare, read_request
from bitline.data.samples import Samples
from bitline.errors import BitlineError
from bitline.explore.scoring import Scorer, network_scorer
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.container import pack
from bitline.hardware.isa.workload import macs_on_chip
from bitline.report.charts import BLUE, ORANGE, Chart, Point, Series, linear, logarithmic, of_scores
from bitline.sim.analog import Conditions

_SMALL_MACS = 2e7  # a larger model's curve takes minutes, so it must be asked for
_CALIBRATION_SAMPLES, _CALIBRATION_FRAMES = 128, 512
_WIDE = 10  # costs that differ by more get a logarithmic axis


@dataclass(frozen=True)
class _Figures:
    score: float
    cycles: int
    energy_uj: float


def wants_curve(binary: Binary, model: Any, asked: bool | None) -> bool:
    """Tell whether to draw the curve, or refuse one that is asked for and cannot be."""
    can_have = bool(binary.chip.matrix.is_analog and model and not binary.language)
    if asked and not can_have:
        raise BitlineError("--curve needs --model, and a network's program for an analog chip")
    return can_have and (macs_on_chip(binary) <= _SMALL_MACS if asked is None else asked)


def _rivals(program: Program, model: Any, samples: Samples) -> Iterator[Program]:
    """Compile the model anew, as it was read for this program, with ever less analog error."""
    binary, reading = program._binary, program._debug.optional_facts.reading
    shapes = {port.name: port.shape for port in binary.inputs} | dict(reading.shapes)
    request = replace(read_request(model, binary.chip, shapes=shapes), reading=reading)
    count = _CALIBRATION_FRAMES if binary.is_stream else _CALIBRATION_SAMPLES
    network = prepare(model, samples.first(count).values, request)
    assert isinstance(network, Network)
    builder = Builder(network, request)
    return (Program(pack(*compiled)) for compiled in along_the_curve(builder.chooser, builder))


def _chart(what: str, own: _Figures, rivals: Sequence[_Figures], scorer: Scorer) -> Chart:
    judge = scorer.judges[0]
    text = partial(judge.measure.text, decimals=1)

    def point(x: _Figures) -> Point:
        tip = f"{text(x.score)} in {x.cycles:,} cycles, for {x.energy_uj:.3g} µJ"
        return Point(x.cycles if what == "cycles" else x.energy_uj, x.score, tip)

    series = [
        Series("ever more remedies", BLUE, [*map(point, rivals)]),
        Series("this program", ORANGE, [point(own)], "none"),
    ]
    costs, scores = zip(*((p.x, p.y) for each in series for p in each.points))
    is_wide = max(costs) > _WIDE * min(costs) > 0
    title = "cycles" if what == "cycles" else "µJ an inference"
    return Chart(
        f"Accuracy against {what}",
        (logarithmic if is_wide else linear)(title, min(costs), max(costs)),
        of_scores(judge.title, min(scores), max(scores), judge.measure.text),
        series,
        "The line runs from the program with no remedies to the one with the least analog error, "
        "as a smaller --max-error does. Each is calibrated on the first of these samples, and "
        "scored on one chip.",
    )


def curve_charts(program: Program, model: Any, scorer: Scorer, chip: Conditions) -> list[Chart]:
    """Return the charts of the score against cycles and against energy."""
    samples = scorer.samples
    assert samples is not None

    def figures(one: Program) -> _Figures:
        profile = one.profile()
        score = network_scorer(one, samples, scorer.judges[:1])([chip])[0].mean
        return _Figures(score, profile.cycles, profile.energy_uj)

    rivals, own = [*map(figures, _rivals(program, model, samples))], figures(program)
    return [_chart(what, own, rivals, scorer) for what in ("cycles", "energy")]
