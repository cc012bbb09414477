"""Texts on a virtual chip, whose KV cache lasts from one launch to the next."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bitline._base.progress import track
from bitline._base.types import Array
from bitline.data.mel import read_frames
from bitline.data.text import Tokenizer, read_tokens
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.bus import Driver
from bitline.hardware.isa.language import Language, Launch, Run
from bitline.runtime.link import ProgramLink, Slots
from bitline.runtime.session import connect
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.driver import VirtualDriver
from bitline.sim.timing.overlap import Launched
from bitline.sim.values.batch import AnalogArrays, Meter
from bitline.sim.values.watch import Watch

_FIRST_ENCODING = 1 << 40  # the sample of an encoder's first launch, which no token has


def language_of(binary: Binary) -> Language:
    if binary.language is None:
        raise BitlineError("this program is no language model: compile one from hf:OWNER/NAME")
    return binary.language


def tokenizer_of(binary: Binary) -> Tokenizer:
    return Tokenizer(language_of(binary).tokenizer, binary.outputs[0].shape[1])


def check_source(binary: Binary, tokens: Array) -> Array:
    """Return a source's tokens, or refuse them if the encoder has no room for them."""
    (most,) = binary.inputs[1].shape
    if not tokens.shape[-1]:
        raise BitlineError("the source is empty")
    if tokens.shape[-1] > most:
        raise BitlineError(
            f"the source has {tokens.shape[-1]:,} tokens, and the program takes 1 to {most:,}: "
            "compile with a larger --context for more"
        )
    return tokens


def read_sources(binary: Binary, data: Any, limit: int | None = None) -> Array:
    """Return what an encoder reads, with a row for each source: its frames, or its tokens.

    With a `limit`, a text is cut to so many tokens, or to what fits.
    """
    encoder = language_of(binary).serving.encoder
    assert encoder
    if encoder.mel:
        return read_frames(data, encoder.mel, binary.inputs[1].shape)
    tokens = np.atleast_2d(read_tokens(data, tokenizer_of(binary), marked=True))
    return check_source(binary, tokens[:, : min(limit, encoder.length) if limit else None])


class Session:
    """Runs the program on several chips side by side. `numbers` tell those apart, for read noise.

    Each of them is a lane, and arrays have a row for each.
    """

    def __init__(self, link: ProgramLink, driver: Driver, numbers: Array) -> None:
        self.binary, self.position = link.chip.program.binary, 0
        self.launches = self.binary.launches
        self.heard = [1] * self.launches.serving.batch  # the positions of each text's source
        self.log: list[Launched] = []  # with the choices of the first lane
        self._link, self._driver = link, driver
        self._numbers = numbers[None] * self.launches.context * self.launches.serving.batch

    def play(self, launch: Launch, slots: Slots, sample: int) -> None:
        self._link.play(self._driver, [slots], self._numbers + sample, launch)
        choices = None
        if self.binary.code.choices and isinstance(self._driver, VirtualDriver):
            choices = self._driver.choices(self._link.address)[0, 0].tolist()
        self.log.append(Launched(launch, choices))

    def encode(self, text: int, sources: Array, first_sample: int = _FIRST_ENCODING) -> None:
        """Run the encoder on a text's source, which leaves its keys and values on the chip."""
        encoder, port = self.launches.serving.encoder, self.binary.inputs[1]
        assert encoder
        self.heard[text] = encoder.length if encoder.mel else sources.shape[1]
        whole = np.zeros((len(sources), *port.shape), port.dtype)
        whole[:, : sources.shape[1]] = sources
        launches = self.launches.of_source(text, self.heard[text])
        for sample, launch in enumerate(track("Encoding", launches), first_sample):
            self.play(launch, {port.slot: whole}, sample)

    def launch(
        self, runs: Sequence[Run], tokens: Array, with_scores: bool
    ) -> tuple[Array, Array | None]:
        """Run tokens [lanes, rows]. Returns the likeliest after each, and any scores."""
        slots: Slots = {self.binary.inputs[0].slot: tokens}
        sample = runs[0].text * self.launches.context + runs[0].position
        self.play(self.launches.of_runs(runs, with_scores), slots, sample)
        scores, likeliest = (slots.get(port.slot) for port in self.binary.outputs)
        if scores is None or likeliest is None:
            raise BitlineError("the program does not give the host its outputs")
        return likeliest, scores if with_scores else None

    def feed(self, tokens: Array, with_scores: bool, length: int | None = None) -> Iterator[Array]:
        """Feed the first text, and yield each launch's scores, or its likeliest tokens.

        `length` is that of the whole text, if more is to come.
        """
        first, count = self.position, tokens.shape[1]
        whole = Run(0, first, count, self.launches.is_long(length or first + count), self.heard[0])
        for (run,) in self.launches.packed([whole]):
            part = tokens[:, run.position - first :][:, : run.count]
            likeliest, scores = self.launch([run], part, with_scores)
            self.position += run.count
            yield likeliest if scores is None else scores


def open_session(
    chip: VirtualChip,
    numbers: Array,
    analog: AnalogArrays | None,
    pace: ExecutionOrder | None = None,
    meter: Meter | None = None,
    watch: Watch | None = None,
) -> Session:
    link = ProgramLink(chip, pace or ExecutionOrder())
    return Session(link, connect(link, analog, watch, meter=meter), numbers)
