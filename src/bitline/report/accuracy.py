"""The report's part that needs data: the score, its course with age, and the error by layer."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from bitline._base.types import Array
from bitline.compiler.graph.evaluate import trace, with_states
from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.plan.work import holder
from bitline.data.samples import Samples
from bitline.explore.explain import Explanation, explain, runs_to_explain
from bitline.explore.layer_values import WrittenValues, layer_values, real_values
from bitline.explore.scoring import (
    Scorer,
    check_for_text,
    network_scorer,
    read_task,
    text_scorer,
    trial_chips,
)
from bitline.explore.verify import relative_error
from bitline.hardware.isa.workload import macs_on_chip
from bitline.metrics.choice import has_score, judges_of
from bitline.metrics.measures import Measure, detail_texts
from bitline.metrics.options import Scoring
from bitline.report.charts import BLUE, ORANGE, Chart, Point, Series, linear, of_scores
from bitline.report.curve import curve_charts, wants_curve
from bitline.report.drift import age_chart, age_text, ages_s
from bitline.runtime.conditions import conditions_of, warn_of_caveats
from bitline.sim.analog import Conditions

if TYPE_CHECKING:
    from bitline._program import Program

_WORK = 2e12  # multiplications in all, which is about a minute
_MUCH = 0.01  # a loss of one point of a share, or of that part of another figure
_MUCH_DB = 1
_LEAST_SAMPLES, _MOST_SAMPLES, _LAYER_SAMPLES = 16, 1000, 4


@dataclass(frozen=True)
class Blame:
    """A blame ranks error sources and layers as `evaluate --explain` does."""

    explanation: Explanation
    measure: Measure
    flags: str  # with which that command runs the same samples and chips


@dataclass(frozen=True)
class Accuracy:
    """This is what the report says about accuracy, as text and charts."""

    measure: str = ""  # empty if the data has no labels
    value: str = ""
    beside: str = ""
    analog_cost: str = ""  # what analog errors do to the score, if that is much
    charts: tuple[Chart, ...] = ()
    age: str = ""  # of the cells behind the score, on an analog chip
    blame: Blame | None = None


def _usual_limit(program: "Program", runs: int) -> int:
    """Return how many samples, or windows of text, take about a minute in so many runs."""
    binary, matrix = program._binary, program._binary.chip.matrix
    passes = runs * matrix.slices * matrix.input_steps if matrix.is_analog else 1
    affordable = int(_WORK / max(macs_on_chip(program._binary) * passes, 1))
    if binary.language:
        return max(affordable // binary.language.context // 4, 1)
    return min(max(affordable, _LEAST_SAMPLES), _MOST_SAMPLES)


def _errors(
    integer: Graph, seen: Mapping[Node, WrittenValues], references: Mapping[Node, Array]
) -> dict[str, float]:
    """Return each layer's relative error against its reference, over the values that it wrote."""
    errors = {}
    for node, layer in seen.items():
        if node in references and layer.written.any():
            real = real_values(integer, node, layer.values)
            wanted = references[node]
            errors[node.name] = relative_error(real[:, layer.written], wanted[:, layer.written])
    return errors


def _float_values(graph: Graph, integer: Graph, samples: Samples) -> dict[Node, Array]:
    """Return the float model's values, by the node of the integer graph that holds them."""
    twins = {node.origin: node for node in integer.nodes if node.origin}
    values = {}
    for node, value in trace(graph, with_states(graph, samples.values, samples.starts)):
        twin = twins.get(node.origin) if node.origin else None
        if not twin or (node.shape, graph.steps(node)) != (twin.shape, integer.steps(twin)):
            continue
        if node.dtype == "float32" and -1 not in node.shape:
            rows = samples.count * graph.steps(node)
            whole = np.broadcast_to(value, (rows, *node.shape))
            values[holder(twin)] = whole.reshape(rows, *holder(twin).shape)
    return values


def _percent(share: float, decimals: int) -> str:
    return f"{share:.{decimals}%}"


def _layer_chart(
    program: "Program", samples: Samples, graph: Graph | None, chip: Conditions | None
) -> Iterator[Chart]:
    """Yield the chart of error by layer, if there is a float model or analog noise to compare."""
    if not program._debug.optional_facts.addresses or not (graph or chip):
        return
    given = program._chip, program._debug, samples.values, samples.count, "consumers"
    watched = partial(layer_values, *given, starts=samples.starts)  # type: ignore[arg-type]
    integer, ideal = program._debug.graph, watched()[0]
    if graph:
        references = _float_values(graph, integer, samples)
    else:
        references = {
            node: real_values(integer, node, layer.values) for node, layer in ideal.items()
        }
    curves = {("quantization alone", BLUE): _errors(integer, ideal, references)} if graph else {}
    if chip:
        noisy = watched(chip)[0]
        curves["with analog errors", ORANGE] = _errors(integer, noisy, references)
    names = [n.name for n in integer.nodes if n.name in next(iter(curves.values()))]
    tag_of = {name: tag for tag, name in enumerate(program._debug.info.layer_names)}

    def points(errors: Mapping[str, float]) -> list[Point]:
        return [
            Point(n, errors[x], f"{x}: {errors[x]:.1%}", layer=tag_of.get(x))
            for n, x in enumerate(names)
        ]

    series = [Series(*key, points(errors)) for key, errors in curves.items()]
    if names:
        # A layer's error includes what it is handed, so for analog errors only `Blame` names one.
        steepest = names[np.diff([0, *(point.y for point in series[0].points)]).argmax()]
        remark = (
            "Each has the errors of those before it" if chip else f"It rises most at {steepest}"
        )
        yield Chart(
            "Error by layer",
            linear("layers, in the model's order", 0, max(len(names) - 1, 5)),
            of_scores("relative error", 0, max(p.y for s in series for p in s.points), _percent),
            series,
            f"Of the binary's values on {samples.count} samples, against "
            f"{'the float model' if graph else 'an ideal chip'}. {remark}.",
        )


def _analog_cost(measure: Measure, ideal: float, value: float) -> str:
    """Say what analog errors do to a score, or nothing if that is little."""
    loss = measure.sign * (value - ideal)
    if measure.unit == "decibels":
        return f"cost {loss:.1f} dB of {measure.title}" if loss > _MUCH_DB else ""
    if measure.unit == "share":
        points = f"{100 * loss:.1f} points of {measure.title}"
        return "" if loss <= _MUCH else f"{'add' if measure.is_lower_better else 'cost'} {points}"
    if loss <= _MUCH * ideal:
        return ""
    return f"raise {measure.title} " + (f"by {loss / ideal:.0%}" if ideal else "from 0")


def _scored(
    program: "Program", scorer: Scorer, chips: Mapping[float, Conditions | None], trials: int
) -> Accuracy:
    """Score the chips of each age, and chart them. The first of `chips` gives the headline."""
    figures = {age: scorer(trial_chips(chip, trials))[0] for age, chip in chips.items()}
    age_s, first = next(iter(figures.items()))
    has_errors, measure = any(chips.values()), first.judge.measure
    text = partial(measure.text, decimals=1)
    levels = {"ideal chip": scorer([None])[0].mean} if has_errors else {}
    if (float_score := scorer.float_score()) is not None:
        levels["float model"] = float_score
    parts = [f"on {scorer.count} {'windows' if scorer.samples is None else 'samples'}"]
    if has_errors and trials > 1:
        parts.append(f"± {text(first.spread)} over {trials} chips")
    age = age_text(program._binary, age_s) if has_errors else ""
    parts += filter(None, [age, *detail_texts(first.details)])
    parts += [f"{name} {text(level)}" for name, level in levels.items()]
    cost = _analog_cost(measure, levels.get("ideal chip", first.mean), first.mean)
    charts = (age_chart(figures, levels),) if len(figures) > 1 else ()
    return Accuracy(first.judge.title, text(first.mean), "; ".join(parts), cost, charts, age)


def _blame(program: "Program", scorer: Scorer, first: Conditions, trials: int) -> Blame | None:
    """Rank the causes of analog error, unless no layer uses the arrays."""
    chips = [*filter(None, trial_chips(first, trials))]
    found = explain(program._binary, program._debug.optional_facts.layer_names, chips, scorer)
    flags = f"--limit {scorer.count} --trials {trials} --seed {first.seed}"
    flags += f" --age {first.age_s:.12g}s" if first.age_s else ""
    return Blame(found, scorer.judges[0].measure, flags) if found.layers else None


def _scorer(
    program: "Program", data: Any, model: Any, limit: int, age: str | None, options: Scoring
) -> tuple[Scorer | None, Samples | None, Graph | None]:
    """Read the data. Return its scorer if it has a score, a network's samples, and float graph."""
    binary = program._binary
    if binary.language:
        check_for_text(options, model)
        warn_of_caveats(binary, None, False, age)
        return text_scorer(program, data, limit), None, None
    task, graph = read_task(program, data, limit, options, model)
    warn_of_caveats(binary, task.samples, False, age)
    if not has_score(task):
        return None, task.samples, graph
    judges = judges_of(task, prefers_agreement=True)[:1]
    return network_scorer(program, task.samples, judges, floats=task.floats), task.samples, graph


def measure_accuracy(
    program: "Program",
    data: Any,
    model: Any,
    limit: int | None,
    trials: int,
    seed: int,
    age: str | None,
    options: Scoring | None = None,
    curve: bool | None = None,
) -> Accuracy:
    """Score a program on data at several ages, and compare its layers with `model` if given.

    `curve` asks for the model's accuracy against its cost. By default a small model gets that.
    """
    binary = program._binary
    first = conditions_of(binary.chip, False, seed, age)
    ages = ages_s(binary, first.age_s if first else 0)
    chips = {age_s: replace(first, age_s=age_s) if first else None for age_s in ages}
    has_curve = wants_curve(binary, model, curve)
    # A language model would run its whole text again for each of hundreds of layers.
    explained = None if binary.language else first
    runs = len(chips) + (runs_to_explain(binary, explained) if explained else 0)
    limit = limit or _usual_limit(program, runs * trials)
    scorer, samples, graph = _scorer(program, data, model, limit, age, options or Scoring())
    # Explaining comes first, since it scores the headline's chips on its way.
    blame = _blame(program, scorer, explained, trials) if scorer and explained else None
    accuracy = _scored(program, scorer, chips, trials) if scorer else Accuracy()
    charts = list(accuracy.charts)
    if scorer and has_curve and first:
        charts += curve_charts(program, model, scorer, first)
    if samples is not None:
        charts += _layer_chart(program, samples.first(_LAYER_SAMPLES), graph, first)
    return replace(accuracy, charts=tuple(charts), blame=blame)


def measure_alike(
    programs: Sequence["Program"],
    data: Any,
    model: Any,
    limit: int | None,
    trials: int,
    seed: int,
    age: str | None,
    options: Scoring,
) -> Iterator[Accuracy]:
    """Yield the score alone of each program, on the same samples and at the same age."""
    limit = limit or min(_usual_limit(program, len(programs) * trials) for program in programs)
    for program in programs:
        first = conditions_of(program._binary.chip, False, seed, age)
        scorer = _scorer(program, data, model, limit, age, options)[0]
        chips = {first.age_s if first else 0: first}
        yield _scored(program, scorer, chips, trials) if scorer else Accuracy()
