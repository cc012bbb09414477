"""Texts on a virtual chip, whose KV cache lasts from one launch to the next."""

from collections.abc import Iterator

from bitline._base.types import Array
from bitline.data.text import Tokenizer
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Binary, Language
from bitline.hardware.isa.bus import Driver
from bitline.runtime.link import ProgramLink, Slots
from bitline.runtime.session import connect
from bitline.sim.chip import ExecutionOrder, VirtualChip
from bitline.sim.values.batch import AnalogArrays, Meter

Launch = tuple[int, int, int]  # the position, the tokens less one, and whether scores are wanted


def language_of(binary: Binary) -> Language:
    if binary.language is None:
        raise BitlineError("this program is no language model: compile one from hf:OWNER/NAME")
    return binary.language


def tokenizer_of(binary: Binary) -> Tokenizer:
    return Tokenizer(language_of(binary).tokenizer, binary.outputs[0].shape[1])


def launches(binary: Binary, position: int, count: int, with_scores: bool) -> list[Launch]:
    """Return the launches that feed `count` tokens from `position` on."""
    most, stop = binary.inputs[0].shape[0], position + count
    return [(at, min(most, stop - at) - 1, int(with_scores)) for at in range(position, stop, most)]


class Session:
    """Runs several texts side by side. `numbers` tell them apart, for read noise."""

    def __init__(self, link: ProgramLink, driver: Driver, numbers: Array) -> None:
        self.binary, self.position = link.chip.program.binary, 0
        self._link, self._driver = link, driver
        self._numbers = numbers[None] * language_of(self.binary).context

    def feed(self, tokens: Array, with_scores: bool) -> Iterator[Array]:
        """Feed [texts, count] tokens, and yield each launch's scores, or its likeliest tokens."""
        (given,) = self.binary.inputs
        scores, likeliest = self.binary.outputs
        output = scores if with_scores else likeliest
        first = self.position
        for launch in launches(self.binary, first, tokens.shape[1], with_scores):
            count = launch[1] + 1
            slots: Slots = {given.slot: tokens[:, self.position - first :][:, :count]}
            self._link.play(self._driver, [slots], self._numbers + self.position, launch)
            self.position += count
            if (result := slots.get(output.slot)) is None:
                raise BitlineError("the program gives the host none of its outputs")
            yield result


def open_session(
    chip: VirtualChip,
    numbers: Array,
    analog: AnalogArrays | None,
    pace: ExecutionOrder | None = None,
    meter: Meter | None = None,
) -> Session:
    link = ProgramLink(chip, pace or ExecutionOrder())
    return Session(link, connect(link, analog, meter=meter), numbers)
