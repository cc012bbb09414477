"""Continuing texts token by token on the virtual chip, each at its own position."""

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.isa.language import Language, Run
from bitline.runtime.generation.rules import Sampling, drawn, needs_scores, ruled
from bitline.runtime.generation.session import language_of, open_session
from bitline.runtime.generation.speed import Phase, Speed, speed_of, stated_round
from bitline.runtime.session import workers
from bitline.sim.analog import Conditions
from bitline.sim.chip import VirtualChip

_UNKNOWN = -1  # the token of a language that is yet to be found out


@dataclass(frozen=True)
class Prompt:
    tokens: Sequence[int]
    source: Array | None = None  # for an encoder


def encoder_prompt(language: Language, source: Array, spoken: str | None = None) -> Prompt:
    """Return the prompt for a source. Unless `spoken` names its language, the model finds that."""
    encoder = language.serving.encoder
    assert encoder
    known = dict(encoder.languages)
    if spoken is not None and spoken not in known:
        choices = f"one of {', '.join(sorted(known))}" if known else "not for this model"
        raise BitlineError(f"--language is {choices}, and it was given '{spoken}'")
    usual = next(iter(known.values())) if len(known) == 1 else _UNKNOWN
    middle = [known[spoken] if spoken else usual] if known else []
    return Prompt([encoder.prompt[0], *middle, *encoder.prompt[1:]], source)


def room_for(context: int, prompt_tokens: int, wanted: int | None) -> int:
    """Return how many of the wanted tokens fit after a prompt. None wants all that do.

    The last one is never fed back, so it takes no room.
    """
    if not prompt_tokens:
        raise BitlineError("the prompt is empty")
    if prompt_tokens > context:
        raise BitlineError(
            f"the prompt has {prompt_tokens:,} tokens, and the program's context is {context:,}: "
            "shorten it, or compile with a larger --context"
        )
    room = context - prompt_tokens + 1
    if wanted is not None and wanted > room:
        message = f"after the prompt, the context of {context:,} tokens has room for {room:,} more"
        warnings.warn(message, BitlineWarning, stacklevel=2)
    return min(wanted or room, room)


@dataclass
class _Text:
    """This is one of the batch's texts, and what its cache holds."""

    random: np.random.Generator
    tokens: list[int] = field(default_factory=list)
    cached: list[int] = field(default_factory=list)
    reached: int = 0  # the most tokens that the cache has held since it last started afresh
    is_long: bool = False  # by which rotations the cache was filled
    new: int = 0  # of its tokens, which follow the prompt
    most: int = 0  # likewise


class Generator:
    """This keeps a batch's caches from call to call, and feeds a text only where it has changed."""

    def __init__(
        self, chip: VirtualChip, conditions: Conditions | None, sampling: Sampling
    ) -> None:
        binary = chip.program.binary
        if binary.timing_only:
            raise BitlineError(
                "this program was compiled with --timing-only, so it has no weights: "
                "`bitline profile` times it"
            )
        self.chip, self.language, self.sampling = chip, language_of(binary), sampling
        with workers(1):
            analog = chip.analog(conditions) if conditions else None
        self._session, self._launches = (
            open_session(chip, np.zeros(1, int), analog),
            binary.launches,
        )
        randoms = (
            np.random.default_rng((sampling.seed, n)) for n in range(self.language.serving.batch)
        )
        self._texts = [_Text(random) for random in randoms]
        self._first: list[Phase] = []
        self._later: list[Phase] = []
        self._count = 0  # of the texts in use
        self.fed_tokens = 0  # of the last prompts, which the caches did not hold already

    def _kept(self, text: _Text) -> int:
        """Return how many of a text's first tokens its cache holds. The last is always fed."""
        same = [a == b for a, b in zip(text.cached, text.tokens[:-1])]
        kept, ring = [*same, False].index(False), self.language.serving.ring
        if text.is_long != self._launches.is_long(len(text.tokens)):
            return 0
        # Round a ring, tokens that are taken back may have overwritten keys that are needed again.
        is_overwritten = 0 < ring < text.reached and text.reached - kept >= self._launches.tokens
        return 0 if is_overwritten else kept

    def _run_of(self, number: int) -> Run:
        """Return the tokens of a text that must be fed, and count them as cached."""
        text = self._texts[number]
        kept = self._kept(text)
        text.reached = max(text.reached if kept else 0, len(text.tokens))
        text.cached, text.is_long = [*text.tokens], self._launches.is_long(len(text.tokens))
        return Run(number, kept, len(text.tokens) - kept, text.is_long, self._session.heard[number])

    def _feed(self, launches: list[list[Run]], with_scores: bool) -> dict[int, Array]:
        """Run launches, and return each text's scores for its next token, or else the likeliest."""
        results: dict[int, Array] = {}
        for runs in launches:
            parts = [self._texts[run.text].tokens[run.position :][: run.count] for run in runs]
            ends = [run.position + run.count == len(self._texts[run.text].tokens) for run in runs]
            tokens = np.concatenate(parts).astype(np.int32)[None]
            with workers(1):
                likeliest, scores = self._session.launch(runs, tokens, with_scores and any(ends))
            last_rows = np.cumsum([run.count for run in runs]) - 1
            given = (likeliest if scores is None else scores)[0]
            results |= {
                run.text: given[row] for run, row, ends in zip(runs, last_rows, ends) if ends
            }
        return results

    def _phase(self, in_flight: int | None = None, tokens: int = 0) -> Phase:
        """Return the launches since the last phase."""
        launches, self._session.log = self._session.log, []
        return Phase(launches, in_flight, tokens)

    def _find_languages(self, numbers: Sequence[int]) -> None:
        """Give each of these texts the language that is likeliest after its first token."""
        assert self.language.serving.encoder
        known = np.array([token for _, token in self.language.serving.encoder.languages])
        rests = {number: self._texts[number].tokens[2:] for number in numbers}
        for number in numbers:
            del self._texts[number].tokens[1:]
        launches = self._launches.packed([*map(self._run_of, numbers)])
        for number, scores in self._feed(launches, with_scores=True).items():
            self._texts[number].tokens += [int(known[scores[known].argmax()]), *rests[number]]
        self._first.append(self._phase())

    def _start(self, prompts: Sequence[Prompt], wanted: int | None) -> None:
        self._first, self._later, self._count = [], [], len(prompts)
        rooms = [room_for(self.language.context, len(prompt.tokens), wanted) for prompt in prompts]
        for number, (text, prompt, room) in enumerate(zip(self._texts, prompts, rooms)):
            text.tokens, text.new, text.most = [*map(int, prompt.tokens)], 0, room
            if prompt.source is not None:
                text.cached = []
                with workers(1):
                    self._session.encode(number, prompt.source[None])
        if unknown := [n for n, prompt in enumerate(prompts) if _UNKNOWN in prompt.tokens]:
            self._find_languages(unknown)

    def _next_tokens(self, numbers: Sequence[int]) -> dict[int, int]:
        """Feed what is new of these texts, and choose the token that follows each."""
        runs, new = [*map(self._run_of, numbers)], self._texts[numbers[0]].new
        is_round = new and all(run.count == 1 for run in runs)
        groups = self.language.serving.groups(len(runs))
        launches = (
            [[runs[n] for n in x] for x in groups] if is_round else self._launches.packed(runs)
        )
        with_scores = needs_scores(self.language, self.sampling, new)
        results = self._feed(launches, with_scores)
        if new:
            self._later.append(self._phase(len(groups) if is_round else None, len(runs)))
        else:
            self._first.append(self._phase())
            self.fed_tokens = sum(run.count for run in runs)
        if not with_scores:
            return {number: int(token) for number, token in results.items()}
        texts = {number: self._texts[number] for number in results}
        scores = {n: ruled(results[n], x.tokens, new, self.language) for n, x in texts.items()}
        return {n: drawn(scores[n], self.sampling, text.random) for n, text in texts.items()}

    def continued(self, prompts: Sequence[Prompt], wanted: int | None) -> Iterator[tuple[int, int]]:
        """Yield the number of a prompt and its next token, until each text has ended."""
        assert 0 < len(prompts) <= len(self._texts)
        self._start(prompts, wanted)
        while numbers := [n for n, x in enumerate(self._texts[: len(prompts)]) if x.new < x.most]:
            for number, token in self._next_tokens(numbers).items():
                text = self._texts[number]
                text.tokens.append(token)
                text.new += 1
                if token in self.language.end_tokens:
                    self.end(number)
                yield number, token

    def end(self, number: int) -> None:
        self._texts[number].most = 0

    def prompt_of(self, number: int) -> list[int]:
        text = self._texts[number]
        return text.tokens[: len(text.tokens) - text.new]

    def speed(self) -> Speed:
        """Time the last prompts and their tokens. After a single token, time one more."""
        later, last = self._later, self.language.context - 1
        if not later:
            texts = enumerate(self._texts[: self._count])
            runs = [
                Run(n, min(len(x.cached), last), 1, x.is_long, self._session.heard[n])
                for n, x in texts
            ]
            later = [stated_round(self.chip, runs, self.sampling)]
        return speed_of(self.chip, self._first, later)
