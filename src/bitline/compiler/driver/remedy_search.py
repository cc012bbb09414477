"""Keeping a model working on an analog chip: the cheapest program whose noisy outputs are near.

An estimate proposes remedies, and the program that is built with them is measured. The ratio of the
two then corrects the estimate for the next try.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import hypot, inf, sqrt

from bitline._base.progress import track
from bitline._base.units import show_seconds
from bitline.compiler.analog import LayerReport
from bitline.compiler.analog.choosing import Choice, Chooser
from bitline.compiler.debug import Debug, with_info
from bitline.compiler.driver.confine import Compiled
from bitline.compiler.driver.network import Network
from bitline.compiler.driver.noisy import Exam, Examined, Execute
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.quant.precision import listed
from bitline.compiler.quant.refine import Bound, bound_for
from bitline.errors import DoesNotFit

Build = Callable[[CompileOptions], Compiled]

_ENOUGH = 0.01  # for the goal accuracy, a smaller error at the outputs is not worth more cells
_RETREATS = 4  # cheaper choices to try, if one finds no room in `shared`
# What analog errors may add by default. Calibration data is often training data, on which a
# classifier is surer, and errs a third less, than on new data.
_USUAL_ALLOWANCE = 0.1
_TRIES = 4
_MARGIN = 1.1  # since a few samples and chips only estimate the error on all
_LAVISH = 0.6  # a program with less of the analog error than it may have is tried again for less
_SATURATED = 0.3  # outputs that are further off say little against the estimate
_CAUTION = 4  # an estimated variance may be so many times too large, and still set the first aim
_LEAST_SHARE = 0.15  # of the bound, that is left to analog errors however much rounding takes
_NOTICEABLE = 0.9  # short of the bound, a dearer program must have at most this much of the error
_CURVE_SHARES = 0.6, 0.35, 0.2, 0.08, 0.0  # of the fastest program's analog error
_MISSED, MISSED_SCORES = "with the chip's errors", "the scores are off by"
_TELLING_SAMPLES = 32  # with so many, the measured error corrects the estimates that are reported
_SUSPECTS = 3  # layers that are run alone, to name the worst


def wants_cells(options: CompileOptions) -> bool:
    """Tell whether the user asks for copies or signs, which must be chosen before any Plan is."""
    asked = {"replicate", "pn", "digital"} & {*options.switches.enabled}
    return not options.plan and (options.goal == "accuracy" or bool(asked))


def _retreating(ladder: Sequence[Choice]) -> Iterator[Choice]:
    places = {(len(ladder) - 1) * n // _RETREATS for n in range(_RETREATS + 1)}
    return (ladder[place] for place in sorted(places, reverse=True))


def as_asked(chooser: Chooser, build: Build) -> Compiled:
    """Build a program that spends spare cells as the goal accuracy or the switches ask."""
    options = chooser.options
    ladder = chooser.leading_to(_ENOUGH**2, "any" if options.goal == "accuracy" else "asked", False)
    *dearer, cheapest = _retreating(ladder)
    for choice in dearer:
        with suppress(DoesNotFit):
            return build(replace(options, remedies=choice.remedies))
    return build(replace(options, remedies=cheapest.remedies))


@dataclass(frozen=True)
class _Try:
    program: Examined
    error: float  # as measured
    variance: float  # of its analog errors, as estimated


def _tried(compiled: Compiled, chooser: Chooser, exam: Exam, execute: Execute) -> _Try:
    program, (binary, blobs) = Examined(compiled, exam, execute), compiled
    return _Try(program, program.noisy_error(), chooser.variance_of(Debug(blobs, binary).plan))


def _search(
    first: _Try,
    bare: float,
    limit: float,
    rounding: float,
    attempt: Callable[[float], _Try | None],
) -> _Try:
    """Return the cheapest try within the limit, or else the best.

    `attempt` makes a try for an estimated variance, or gives None if that is nothing new. Such
    an estimate knows no Plan, and so misses what its copies average out. `bare` is that of `first`.
    """
    allowed = max((limit / _MARGIN) ** 2 - rounding**2, (_LEAST_SHARE * limit) ** 2)

    def analog(tried: _Try) -> float:
        return max(tried.error**2 - rounding**2, (_LEAST_SHARE * limit) ** 2 / 4)

    best, wanted = first, allowed * min(first.variance / analog(first), 1)
    is_dear = first.program.exam.is_dear
    if first.error < _SATURATED:
        # A large model keeps the first try that is within the limit, so that must not be lavish.
        trusted = bare if is_dear else first.variance / _CAUTION
        wanted = max(wanted, allowed * trusted / analog(first))
    for _ in range(_TRIES // 2 if is_dear else _TRIES):
        if (last := attempt(wanted)) is None:
            break
        has_met, meets = best.error <= limit, last.error <= limit
        if meets or (not has_met and last.error < _NOTICEABLE * best.error):
            best = last
        if has_met or (meets and (is_dear or analog(last) > _LAVISH * allowed)):
            break
        reached = wanted if is_dear else min(wanted, last.variance or wanted)
        wanted = reached * allowed / analog(last)
    if best.error > limit and (last := attempt(0.0)):
        return last if last.error < max(limit, _NOTICEABLE * best.error) else best
    return best


def _remedies_text(layers: Sequence[LayerReport]) -> str:
    kinds = {
        "the vector units": [x.name for x in layers if x.digital],
        "copies": [x.name for x in layers if x.copies > 1],
        "pn": [x.name for x in layers if x.pn],
        "high-bit": [x.name for x in layers if x.high_bit],
    }
    return "; ".join(f"{kind} for {listed(names)}" for kind, names in kinds.items() if names)


def missed_bound(compiled: Compiled) -> list[str]:
    """Return the note that analog errors keep a program beyond its bound, if it has one."""
    binary, blobs = compiled
    return [
        note
        for note in Debug(blobs, binary).info.notes
        if note.startswith((_MISSED, MISSED_SCORES))
    ]


def _miss_text(best: _Try, layers: Sequence[LayerReport], chooser: Chooser, bound: Bound) -> str:
    """Say that the bound is missed, naming the layer and the source of error."""
    options, age = chooser.options, show_seconds(best.program.exam.chips[0].age_s)
    ranked = sorted((x for x in layers if not x.digital), key=lambda x: -x.error_after)
    text = (
        f"{_MISSED} at an age of {age}, the outputs are off by {best.error:.1%}, "
        f"which is beyond --max-error {bound.max_error:g}"
    )
    if ranked:
        layer, source = best.program.worst_of([x.name for x in ranked[:_SUSPECTS]])
        why = "the chip has no room for a remedy"
        if options.plan:
            why = "the Plan leaves no choice"
        elif chooser.chip.single_issue:
            why = "single-issue cores take no remedies"
        elif options.switches.keep_on_matrix(layer.partition("/pass")[0]):
            why = "a switch keeps that layer on the arrays"
        text += f": most arises in '{layer}', from {source}, and {why}"
    return text


def with_facts(
    compiled: Compiled,
    layers: Sequence[LayerReport],
    error: float | None,
    notes: Sequence[str] = (),
) -> Compiled:
    binary, blobs = compiled
    info = Debug(blobs, binary).info
    facts = replace(info, analog=tuple(layers), output_error=error, notes=(*info.notes, *notes))
    return binary, with_info(blobs, facts)


def _as_measured(layer: LayerReport, program: Examined) -> LayerReport:
    """Run a layer's errors alone. What its remedy wins is still the estimate's."""
    if layer.digital:
        return layer
    after, won = program.distance(layer.name), layer.error_before**2 - layer.error_after**2
    return replace(layer, error_before=sqrt(max(won, 0) + after**2), error_after=after)


def _reports(program: Examined, chooser: Chooser) -> Sequence[LayerReport]:
    """Return each layer's remedy and error, corrected by as much as can be measured.

    With state, a few frames in doubt hold all the error, and it is far from linear in its causes.
    So no one factor corrects all the layers' estimates.
    """
    (binary, blobs), exam = program.compiled, program.exam
    is_telling = exam.samples.count >= _TELLING_SAMPLES
    layers = chooser.reports(Debug(blobs, binary).plan, program.distance() if is_telling else None)
    on_arrays = sum(not layer.digital for layer in layers)
    if is_telling and chooser.calibration.graph.states and exam.affords_alone(on_arrays):
        return [_as_measured(x, program) for x in track("Running each layer's errors", layers)]
    return layers


def _allowance(bound: Bound, error: float) -> float:
    """Return what analog errors may add, to a model that is so far off without remedies."""
    return min(bound.tolerated, bound.aim(error) * _MARGIN)


def noisy_bound(max_error: float | None, network: Network) -> Bound:
    """Return the bound on an analog chip. By default it leaves a margin for new data.

    A stream needs more of one, since its frames are alike and so say less than as many samples.
    """
    bound = bound_for(max_error, network.quantized.is_delicate, network.quantized.accepted_error)
    if max_error is not None:
        return bound
    usual = _USUAL_ALLOWANCE / 2 if network.quantized.calibration.graph.states else _USUAL_ALLOWANCE
    return replace(bound, tolerated=min(bound.tolerated, usual))


def within_noisy_bound(
    start: Compiled, chooser: Chooser, build: Build, bound: Bound, exam: Exam, execute: Execute
) -> Compiled:
    """Return `start` with its measured error or, if that is too large, a program with remedies."""
    options, seen = chooser.options, list[Choice]()
    best = first = _tried(start, chooser, exam, execute)
    # A margin alone is no reason for a usual model to leave the arrays.
    may_be_digital = first.error > bound.max_error or bound.tolerated < _USUAL_ALLOWANCE

    def attempt(variance: float) -> _Try | None:
        for choice in _retreating(chooser.leading_to(variance, "any", may_be_digital)):
            if choice in seen:
                return None
            seen.append(choice)
            with suppress(DoesNotFit):
                compiled = build(replace(options, remedies=choice.remedies))
                return _tried(compiled, chooser, exam, execute)
        return None

    rounding = 0.0
    if first.error > bound.tolerated and first.variance:
        rounding = first.program.ideal_error()
        limit = min(hypot(rounding, _allowance(bound, first.error)), bound.max_error)
        # Where rounding alone is beyond the bound, analog errors should at least add little.
        limit = limit if rounding < bound.max_error else rounding * _MARGIN
        if first.error > limit and not (options.plan or chooser.chip.single_issue):
            bare = chooser.leading_to(inf, "any", may_be_digital)[0].variance
            best = _search(first, bare, limit, rounding, attempt)
    layers, notes = _reports(best.program, chooser), []
    if best is not first:
        notes.append(
            f"used {_remedies_text(layers) or 'other forms of the layers'}: without that, the "
            f"chip's errors left the outputs off by {first.error:.1%}"
        )
    if best.error > bound.max_error > rounding:
        notes.append(_miss_text(best, layers, chooser, bound))
    return with_facts(best.program.compiled, layers, best.error, notes)


def along_the_curve(chooser: Chooser, build: Build) -> Iterator[Compiled]:
    """Yield the program for the goal alone, and then ever dearer ones with less analog error."""
    binary, blobs = build(chooser.options)
    yield binary, blobs
    variance, seen = chooser.variance_of(Debug(blobs, binary).plan), []
    for share in _CURVE_SHARES if variance else ():
        choice = chooser.leading_to(variance * share**2, "any", may_be_digital=True)[-1]
        if choice not in seen:
            seen.append(choice)
            with suppress(DoesNotFit):
                yield build(replace(chooser.options, remedies=choice.remedies))
