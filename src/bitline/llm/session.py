"""Texts on a virtual chip, whose KV cache lasts from one launch to the next."""

from collections.abc import Iterator

import numpy as np

from bitline._types import Array
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary, Language
from bitline.llm.text import Tokenizer
from bitline.runtime.session import Slots, host_turn
from bitline.sim.chip import VirtualChip
from bitline.sim.order import Order, schedule
from bitline.sim.values import Analog, Batch

Launch = tuple[int, int, int]  # the position, the tokens less one, and whether scores are wanted


def language_of(binary: Binary) -> Language:
    if binary.language is None:
        raise BitlineError("this program is no language model: compile one from hf:OWNER/NAME")
    return binary.language


def tokenizer_of(binary: Binary) -> Tokenizer:
    return Tokenizer(language_of(binary).tokenizer, binary.outputs[0].shape[1])


def launches(binary: Binary, position: int, count: int, with_scores: bool) -> list[Launch]:
    most, stop = binary.inputs[0].shape[0], position + count
    return [(at, min(most, stop - at) - 1, int(with_scores)) for at in range(position, stop, most)]


class Session:
    """Several texts side by side. `numbers` tell them apart, for read noise."""

    def __init__(
        self,
        chip: VirtualChip,
        numbers: Array,
        analog: Analog | None,
        order: Order = "consumers",
        seed: int = 0,
    ) -> None:
        self.chip, self.binary, self.position = chip, chip.program.binary, 0
        self._numbers = numbers[None] * language_of(self.binary).context
        self._batch = Batch(chip.loaded, self._numbers, analog)
        self._order = schedule(chip.program, chip.events, 1, order, seed)

    def feed(self, tokens: Array, with_scores: bool) -> Iterator[Array]:
        """For each launch that [texts, count] tokens take: the scores, or the likeliest tokens."""
        (given,), outputs, first = self.binary.inputs, self.binary.outputs, self.position
        unwatched = np.zeros(len(self.chip.program.steps), bool)
        for launch in launches(self.binary, first, tokens.shape[1], with_scores):
            self._batch.launch(launch, self._numbers + self.position)
            slots: Slots = {given.slot: tokens[:, self.position - first :][:, : launch[1] + 1]}
            for turn in self._batch.run(self._order, unwatched):
                host_turn(self.binary, self._batch, turn, slots)
            self.position += launch[1] + 1
            if (result := slots.get(outputs[not with_scores].slot)) is None:
                raise BitlineError("the program gives the host none of its outputs")
            yield result
