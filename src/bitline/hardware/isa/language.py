"""What the runtime must know of a language model, and what a launch's parameters mean."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import Literal

from bitline._base.stored import stored_as

MAX_BATCH = 32
Launch = tuple[int, ...]
Parameter = Literal[
    "last_row",  # the launch's tokens, less one
    "scores",  # 1 if the host wants all scores, and 0 for the likeliest tokens alone
    # For each text of a batch:
    "position",  # of its first token in the launch
    "count",  # of its tokens in the launch, which may be 0
    "slot",  # where that position lies in the ring of a window's cache
    "long",  # 1 if it takes the rotations of a long text
    "last_heard",  # the positions of its source, less one
    # For an encoder:
    "stage",  # 0 is the decoder, 1 takes the source from the host, and the others encode it
    "row",  # the first of the stage's rows that the launch works on
    "text",  # whose source it is
    "last_source",  # the positions of that source, less one
]
Values = dict[tuple[Parameter, int], int]  # by the parameter and its text


@stored_as("token rules")
@dataclass(frozen=True)
class TokenRules:
    """How the host changes a language model's scores before it takes a token.

    The fields are named and defined as in a generation_config.json.
    """

    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    suppress_tokens: tuple[int, ...] = ()
    min_length: int = 0
    min_new_tokens: int = 0
    begin_suppress_tokens: tuple[int, ...] = ()


@stored_as("mel")
@dataclass(frozen=True)
class Mel:
    """How the host turns sound into an encoder's frames. Sizes are in samples."""

    rate_hz: int
    window: int
    hop: int


@stored_as("encoder")
@dataclass(frozen=True)
class Encoder:
    """The part of a model that reads a source, once for each text that is to follow from it."""

    length: int  # the most positions of a source
    stages: tuple[int, ...]  # for each, its rows for one position
    prompt: tuple[int, ...]  # the decoder's first tokens
    languages: tuple[tuple[str, int], ...] = ()  # one of which follows the prompt's first token
    mel: Mel | None = None  # if the source is sound


@stored_as("serving")
@dataclass(frozen=True)
class Serving:
    """What a program can do beyond continuing one text."""

    batch: int = 1  # texts, each with a cache of its own
    in_flight: int = 1  # launches that share those texts, and that overlap on the chips
    ring: int = 0  # positions that the cache of a sliding window keeps
    long_from: int = 0  # a text with more tokens takes other rotations, at all its positions
    suppresses: bool = False  # the likeliest token is never one of `suppress_tokens`
    encoder: Encoder | None = None

    @property
    def texts_at_once(self) -> int:
        return -(-self.batch // self.in_flight)

    def groups(self, texts: int) -> list[range]:
        """Return the texts of each launch, when so many get their next tokens."""
        count = min(self.in_flight, texts)
        ends = (-(-texts * number // count) for number in range(count + 1))
        return [range(first, stop) for first, stop in pairwise(ends)]


@dataclass(frozen=True)
class Language:
    context: int
    end_tokens: tuple[int, ...]
    tokenizer: bytes = field(repr=False)  # its JSON, if the model has one
    rules: TokenRules | None = None
    serving: Serving = field(default_factory=Serving)
    chat: bytes = field(default=b"", repr=False)  # the chat template and its tokens, as JSON


@dataclass(frozen=True)
class Run:
    """A run is some consecutive tokens of one text."""

    text: int
    position: int
    count: int
    is_long: bool = False
    heard: int = 1  # the positions of its source


class Launches:
    """This numbers the parameters of a language model's launch, and gives their values.

    A launch takes runs of tokens end to end, and gives the likeliest token after each of them.
    """

    def __init__(self, context: int, tokens: int, serving: Serving) -> None:
        self.context, self.tokens, self.serving = context, tokens, serving
        encoder = serving.encoder
        limits: Values = {
            ("position", 0): context,
            ("last_row", 0): tokens,
            ("scores", 0): 2,
        }
        of_a_text: dict[Parameter, int] = {
            "position": context,
            "count": tokens + 1 if serving.batch > 1 else 0,
            "slot": serving.ring,
            "long": 2 if serving.long_from else 0,
            "last_heard": encoder.length if encoder else 0,
        }
        for text in range(serving.batch):
            limits |= {(name, text): limit for name, limit in of_a_text.items() if limit}
        if encoder:
            limits["stage", 0] = 2 + len(encoder.stages)
            limits["row", 0] = encoder.length * max(encoder.stages)
            limits["text", 0], limits["last_source", 0] = serving.batch, encoder.length
        self.numbers = {key: number for number, key in enumerate(limits)}
        self.limits = tuple(limits.values())

    def _launch(self, values: Values) -> Launch:
        return tuple(values.get(key, 0) for key in self.numbers)

    def of_runs(self, runs: Sequence[Run], with_scores: bool) -> Launch:
        """Return the launch for at most one run of each text, in the order of the texts."""
        values: Values = {
            ("last_row", 0): sum(run.count for run in runs) - 1,
            ("scores", 0): int(with_scores),
        }
        for run in runs:
            values["position", run.text], values["count", run.text] = run.position, run.count
            values["slot", run.text] = run.position % max(self.serving.ring, 1)
            values["long", run.text] = int(run.is_long)
            values["last_heard", run.text] = run.heard - 1
        return self._launch(values)

    def packed(self, runs: Sequence[Run]) -> list[list[Run]]:
        """Cut runs of any length into those of full launches."""
        launches: list[list[Run]] = []
        room = 0
        for run in runs:
            position, stop = run.position, run.position + run.count
            while position < stop:
                if not room:
                    launches.append([])
                    room = self.tokens
                count = min(room, stop - position)
                launches[-1].append(replace(run, position=position, count=count))
                position, room = position + count, room - count
        return launches

    def of_source(self, text: int, length: int) -> list[Launch]:
        """Return the launches that encode a text's source, which has so many positions."""
        assert self.serving.encoder
        source: Values = {("text", 0): text}
        source["last_source", 0] = length - 1
        launches = [self._launch(source | {("stage", 0): 1})]
        for stage, rows_each in enumerate(self.serving.encoder.stages, 2):
            for row in range(0, rows := length * rows_each, self.tokens):
                last = min(self.tokens, rows - row) - 1
                part: Values = {("stage", 0): stage, ("row", 0): row, ("last_row", 0): last}
                launches.append(self._launch(source | part))
        return launches

    def is_long(self, length: int) -> bool:
        return 0 < self.serving.long_from < length

    def usual(self) -> list[Launch]:
        """Return the launches that give every text the last token of its context."""
        serving, is_long = self.serving, self.is_long(self.context)
        heard = serving.encoder.length if serving.encoder else 1
        return [
            self.of_runs([Run(text, self.context - 1, 1, is_long, heard) for text in group], False)
            for group in serving.groups(serving.batch)
        ]
