"""The simulated speed of generation, from timing the launches that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from bitline.hardware.isa.language import Launch, Run
from bitline.runtime.generation.rules import Sampling, needs_scores
from bitline.runtime.generation.session import language_of
from bitline.sim.chip import VirtualChip
from bitline.sim.timing.overlap import Launched

_STATED_PROMPT = 128  # tokens


@dataclass(frozen=True)
class Speed:
    """The last two figures are for the tokens after the first, of all texts together."""

    first_token_ms: float
    tokens_per_s: float
    energy_per_token_uj: float


@dataclass(frozen=True)
class Phase:
    """A phase is launches that need the results of the phase before, and none of each other's."""

    launches: Sequence[Launched]
    in_flight: int | None = None  # unless each gives some texts a token: then their number
    tokens: int = 0  # that it gives, if those come after the first


def _cycles_and_pj(chip: VirtualChip, phases: Sequence[Phase]) -> tuple[int, float]:
    """Time phases in turn. A text's next launch waits only for its own, so rounds overlap."""
    cycles, energy_pj = 0, 0.0
    for in_flight, alike in groupby(phases, lambda phase: phase.in_flight):
        each = [phase.launches for phase in alike]
        for launches in [[x for part in each for x in part]] if in_flight else each:
            timed = chip.timer.in_turn(launches, in_flight, chip.activities)
            cycles, energy_pj = cycles + timed[0], energy_pj + timed[1]
    return cycles, energy_pj


def speed_of(chip: VirtualChip, first: Sequence[Phase], later: Sequence[Phase]) -> Speed:
    """Time the phases up to the first token, and those after it."""
    clock, tokens = chip.program.binary.chip.cost, sum(phase.tokens for phase in later)
    first_ms = clock.microseconds(_cycles_and_pj(chip, first)[0]) / 1e3
    cycles, energy_pj = _cycles_and_pj(chip, later)
    return Speed(first_ms, clock.times_a_second(cycles / tokens), energy_pj / 1e6 / tokens)


def _stated(launches: Sequence[Launch]) -> list[Launched]:
    return [Launched(launch) for launch in launches]


def stated_round(chip: VirtualChip, runs: Sequence[Run], sampling: Sampling) -> Phase:
    """Return a round that gives each of these runs' texts a token, with the stated experts."""
    binary = chip.program.binary
    launches, with_scores = binary.launches, needs_scores(language_of(binary), sampling, 1)
    groups = launches.serving.groups(len(runs))
    each = [launches.of_runs([runs[n] for n in group], with_scores) for group in groups]
    return Phase(_stated(each), len(groups), len(runs))


def stated_speed(chip: VirtualChip) -> Speed:
    """Return the speed of a full batch, which needs no weights.

    The first token follows a prompt or a source of a stated length. The others end the context.
    """
    launches = chip.program.binary.launches
    serving, count, heard = launches.serving, min(_STATED_PROMPT, launches.context), 1
    prompt: list[Launch] = []
    if encoder := serving.encoder:
        heard = encoder.length if encoder.mel else count
        count = min(len(encoder.prompt) + bool(encoder.languages), launches.context)
        prompt += [x for text in range(serving.batch) for x in launches.of_source(text, heard)]
    runs = [Run(text, 0, count, launches.is_long(count), heard) for text in range(serving.batch)]
    prompt += [launches.of_runs(packed, False) for packed in launches.packed(runs)]
    one_round = Phase(_stated(launches.usual()), serving.in_flight, serving.batch)
    clock = chip.program.binary.chip.cost
    first_ms = clock.microseconds(_cycles_and_pj(chip, [Phase(_stated(prompt))])[0]) / 1e3
    # What a further round adds is its cost once the chain is full.
    (_, two_pj), (_, one_pj) = (_cycles_and_pj(chip, [one_round] * n) for n in (2, 1))
    tokens_per_s = clock.times_a_second(chip.timing.interval_cycles)
    return Speed(first_ms, tokens_per_s, (two_pj - one_pj) / 1e6 / serving.batch)
