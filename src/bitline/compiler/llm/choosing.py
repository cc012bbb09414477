"""Choosing a decoder's layout, its batch, and how many launches share that batch.

An estimate ranks the layouts. Those that come near the best are timed on the virtual chip, as far
as that can be afforded, so the choice among them is exact.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from math import ceil

from bitline._base.progress import report
from bitline.compiler.llm import planner
from bitline.compiler.llm.check import check_layout
from bitline.compiler.llm.layout import DecoderLayout, Job
from bitline.compiler.llm.lower import lower
from bitline.errors import DoesNotFit
from bitline.hardware.isa.language import Language, Launches

_NEAR = 1.5  # times the least estimate, and for a batch, whose launches may overlap, its square
_TIMED_BLOCKS, _MOST_BLOCKS = 1500, 20_000  # of all rivals together, and of one
_DOUBT = 0.03  # in an estimate: without timing, more chips are taken only for a greater gain
_BATCHES = 1, 2, 4, 8  # that the goal throughput tries


@dataclass(frozen=True)
class Chosen:
    job: Job
    layout: DecoderLayout
    token_cycles: float | None = None  # if it was timed


def _ranked(job: Job, rivals: list[DecoderLayout]) -> list[DecoderLayout]:
    """Return the layouts that may be the fastest. The best of each split come first."""
    if len(rivals) == 1:
        return rivals
    estimates = [planner.estimated_cycles(job, layout) for layout in rivals]
    least, best_of = min(estimates), dict[str, int]()
    for number, (layout, cycles) in enumerate(zip(rivals, estimates)):
        if layout.split not in best_of or cycles < estimates[best_of[layout.split]] * (1 - _DOUBT):
            best_of[layout.split] = number
    order = sorted(range(len(rivals)), key=lambda n: (n not in best_of.values(), estimates[n]))
    return [rivals[n] for n in order if estimates[n] <= least * _NEAR ** min(job.batch, 2)]


def _timed(job: Job, layout: DecoderLayout, language: Language) -> Iterator[Chosen]:
    """Time a layout, with its batch shared among ever more launches."""
    from bitline.sim.chip import VirtualChip  # which imports Numba

    report("Timing layouts")
    binary, _ = lower(job, layout, language, None)
    assert binary.language
    timer, serving = VirtualChip(binary).timer, binary.language.serving
    counts = {ceil(job.batch / (1 << power)) for power in range(job.batch.bit_length() + 1)}
    for count in sorted({max(count, layout.in_flight) for count in counts}):
        launches = Launches(job.context, layout.tokens, replace(serving, in_flight=count))
        yield Chosen(job, replace(layout, in_flight=count), timer.token_cycles(launches))


def _untimed(job: Job, layout: DecoderLayout) -> Chosen:
    """Let each chip of a chain have a launch to work on, unless every launch streams weights."""
    chips = len({home // job.chip.cores_per_chip for home in layout.homes})
    count = 1 if layout.streamed_weights else min(chips, job.batch)
    return Chosen(job, replace(layout, in_flight=max(count, layout.in_flight)))


def candidates(job: Job, language: Language, must_time: bool = False) -> Iterator[Chosen]:
    """Yield the fastest layout first, and then ones that take less of `shared`."""
    for rivals in planner.layouts(job):
        rivals = _ranked(job, rivals)
        blocks = rivals[0].block_count
        rivals = rivals[: max(_TIMED_BLOCKS // blocks, 1)]
        may_overlap = job.batch > 1 and job.chip.matrix.holds_weights
        timed: list[Chosen] = []
        if blocks <= _MOST_BLOCKS and (len(rivals) > 1 or may_overlap or must_time):
            for layout in rivals:
                with suppress(DoesNotFit):
                    timed += _timed(job, layout, language)
        best = min(timed, key=lambda x: x.token_cycles or 0) if timed else _untimed(job, rivals[0])
        check_layout(job, best.layout)
        yield best


def batch_for_throughput(job: Job, language: Language) -> int:
    """Return the batch with the most tokens a second. Of equals, the smallest."""
    found = {}
    for batch in _BATCHES:
        for chosen in candidates(replace(job, batch=batch), language, must_time=True):
            if chosen.token_cycles:
                found[batch] = chosen.token_cycles
                break
            if chosen.layout.block_count > _MOST_BLOCKS:  # and so too large to time
                return _BATCHES[-1]
    return min(found, key=found.__getitem__, default=1)
