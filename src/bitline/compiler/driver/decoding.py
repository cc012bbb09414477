"""The second stage for a language model: building it, measuring its scores, and adding copies."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from math import hypot, inf, sqrt

from bitline._base.progress import report
from bitline._base.units import show_seconds
from bitline.compiler.analog.trial import planned_age_s
from bitline.compiler.driver.confine import Compiled, rectangle
from bitline.compiler.driver.noisy import Execute
from bitline.compiler.driver.placing import placed
from bitline.compiler.driver.remedy_search import MISSED_SCORES, with_facts
from bitline.compiler.driver.request import Request
from bitline.compiler.llm.copies import Ladder
from bitline.compiler.llm.decoder import Contents, Decoder
from bitline.compiler.llm.layout import Job
from bitline.compiler.llm.pipeline import compile_decoder, job_for
from bitline.compiler.llm.reference import centred_error
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.quant.refine import DEFAULT_MAX_ERROR
from bitline.data.samples import Samples
from bitline.sim.analog import Conditions

_ENOUGH = 0.01  # for the goal accuracy, a smaller analog error is not worth more cells
_MARGIN = 1.1  # since a few tokens on one chip only estimate the error
_TRIES = 2


def _built(decoder: Decoder, job: Job, request: Request) -> Compiled:
    return placed(lambda _, options: compile_decoder(decoder, job, options), request)


def _examiner(
    compiled: Compiled, contents: Contents, execute: Execute
) -> Callable[[Conditions | None], float]:
    """Load a program, and return what measures the error of its scores on a chip."""
    run, exam, ports = execute(compiled), contents.exam, compiled[0].inputs
    values = {port.name: x for port, x in zip(ports, (exam.tokens, exam.sources)) if x is not None}

    @cache
    def error(chip: Conditions | None) -> float:
        report("Measuring the scores")
        return centred_error(run(Samples(values, 1, "stacked"), chip)["logits"], contents.wanted)

    return error


@dataclass(frozen=True)
class _Try:
    compiled: Compiled
    height: int  # on the ladder
    error: float


def _bound(request: Request, decoder: Decoder, rounding: float) -> float:
    """The default is for what comes on top of the rounding to bits that the user has set."""
    is_accepted = decoder.wishes.bits != "auto" and (
        decoder.wishes.bits < 8 or decoder.wishes.bits_by_layer
    )
    return request.max_error or hypot(DEFAULT_MAX_ERROR, rounding if is_accepted else 0)


def _miss_text(error: float, bound: float, why: str) -> str:
    return f"{MISSED_SCORES} {error:.1%}, which is beyond --max-error {bound:.3g}: {why}"


def _wants_copies(options: CompileOptions) -> bool:
    """Tell whether the user asks for as many copies as help, whatever the bound."""
    tables = options.switches.everywhere, *options.switches.by_layer.values()
    return options.goal == "accuracy" or any(table.get("replicate") is True for table in tables)


def _on_analog_chip(decoder: Decoder, job: Job, request: Request, execute: Execute) -> Compiled:
    """Measure a program with the chip's errors, and give it copies if it is beyond the bound."""
    contents, options = decoder.contents, request.options
    assert contents and contents.harms
    ladder, chip = (
        Ladder(job, contents.harms, options.switches),
        Conditions(0, planned_age_s(job.chip.matrix)),
    )
    compiled = _built(decoder, job, request)
    error_on = _examiner(compiled, contents, execute)
    rounding, best = error_on(None), _Try(compiled, 0, error_on(chip))
    del error_on  # whose virtual chip is large
    first_error, bound = best.error, _bound(request, decoder, rounding)
    allowed = sqrt(max(bound**2 - rounding**2, (bound / 4) ** 2))
    if _wants_copies(options):
        allowed = min(allowed, _ENOUGH)

    def analog(tried: _Try) -> float:
        return sqrt(max(tried.error**2 - rounding**2, 0))

    def wanted_height(tried: _Try) -> int:
        return ladder.height_for(
            ladder.variance(tried.height) * (allowed / _MARGIN / analog(tried)) ** 2
        )

    for _ in range(_TRIES):
        if (
            analog(best) <= allowed
            or (height := ladder.highest_that_fits(wanted_height(best))) <= best.height
        ):
            break
        compiled = _built(decoder, ladder.job(height), request)
        if (error := _examiner(compiled, contents, execute)(chip)) >= best.error:
            break
        best = _Try(compiled, height, error)
    reports, notes = ladder.reports(best.height, analog(best)), []
    if best.height:
        count = sum(x.copies > 1 or x.pn for x in reports)
        notes.append(
            f"used spare arrays for {count} of {len(reports)} matrices: without that, the chip's "
            f"errors left the scores off by {first_error:.1%}"
        )
    if best.error > bound:
        worst = max(reports, key=lambda x: x.error_after).name
        why = f"at an age of {show_seconds(chip.age_s)}, most arises in the arrays of '{worst}'"
        if rounding > analog(best):
            why = "most arises from rounding"
        elif (chips := ladder.chips_for(wanted_height(best)) or 0) > job.chip.chips:
            why += f". With --set chips={chips} there is room for more copies"
        notes.append(_miss_text(best.error, bound, why))
    return with_facts(best.compiled, reports, best.error, notes)


def finished_decoder(decoder: Decoder, request: Request, execute: Execute) -> Compiled:
    """Compile a language model, and measure its scores by executing it, unless speed is all."""
    job = job_for(decoder, rectangle(request.chip, request.cores), request.options)
    if not decoder.contents or (request.max_error == inf and not _wants_copies(request.options)):
        return _built(decoder, job, request)
    if job.chip.matrix.is_analog:
        return _on_analog_chip(decoder, job, request, execute)
    compiled = _built(decoder, job, request)
    error = _examiner(compiled, decoder.contents, execute)(None)
    bound = _bound(request, decoder, error)
    why = (
        "the weights' bits leave that much" if decoder.wishes.bits != 8 else "no remedy mends that"
    )
    return with_facts(compiled, (), error, [_miss_text(error, bound, why)] if error > bound else [])
