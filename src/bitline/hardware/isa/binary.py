"""All that a chip and its runtime need to run a model."""

from dataclasses import dataclass, field
from functools import cache, cached_property

import numpy as np

from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.hardware.chip.schema import Chip, Matrix, Scope
from bitline.hardware.isa.compensation import Compensation
from bitline.hardware.isa.flow import LayerFlow
from bitline.hardware.isa.instructions import Code
from bitline.hardware.isa.language import Language, Launches
from bitline.hardware.isa.settings import Settings


@stored_as("header port")
@dataclass(frozen=True)
class Port:
    """An input or output in the source model's terms. The host keeps it in its tensor `slot`.

    With a `scale`, the model's own type is quantized, and the slot holds the real values. An input
    that steered the model's control flow takes no value but the `fixed` one.
    """

    name: str
    shape: Shape
    dtype: str
    slot: int
    scale: float | None = None
    zero: int = 0
    fixed: int | None = None


@dataclass(frozen=True)
class Segment:
    """Bytes that are put in memory once, at load."""

    scope: Scope
    core: int
    address: int
    data: bytes = field(repr=False)


@stored_as("state")
@dataclass(frozen=True)
class State:
    """Bytes that last from one launch to the next. Writing a command block starts them anew."""

    scope: Scope
    core: int
    address: int
    size_bytes: int


@dataclass(frozen=True)
class Binary:
    """A compiled program: its chip, its code, and all that is loaded before it runs."""

    chip: Chip
    code: Code = field(repr=False)
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    constants: tuple[Segment, ...] = ()
    # The packed cells of each array in use, by core and array.
    images: dict[tuple[int, int], bytes] = field(default_factory=dict, repr=False)
    host_models: tuple[bytes, ...] = field(default=(), repr=False)
    synthetic: bool = False  # its ranges come from made-up data
    settings: tuple[Settings, ...] = field(default=(), repr=False)
    uncalibrated: bool = False  # its settings come from made-up data
    state: tuple[State, ...] = field(default=(), repr=False)
    language: Language | None = None
    timing_only: bool = False  # it lacks its weights, or its ranges if it is also `synthetic`
    flow: tuple[LayerFlow, ...] = field(default=(), repr=False)  # by the instructions' tag
    initial_states: tuple[bytes, ...] = field(default=(), repr=False)  # without these, all are 0
    compensations: dict[tuple[int, int], Compensation] = field(default_factory=dict, repr=False)

    @property
    def targets(self) -> dict[tuple[int, int], bytes]:
        """What each array is programmed with: its image, unless that is compensated."""
        return self.images | {place: x.targets for place, x in self.compensations.items()}

    @property
    def lacks_weights(self) -> bool:
        return self.timing_only and not self.synthetic

    @property
    def is_stream(self) -> bool:
        """Tell whether samples are consecutive frames. A language model's are whole texts."""
        return bool(self.state) and not self.language

    def states_at_start(self) -> list[Segment]:
        initial = self.initial_states or (bytes(x.size_bytes) for x in self.state)
        return [Segment(x.scope, x.core, x.address, data) for x, data in zip(self.state, initial)]

    @cached_property
    def launches(self) -> Launches:
        """The launches of a language model. Its first port has room for the most tokens of one."""
        assert self.language
        return Launches(self.language.context, self.inputs[0].shape[0], self.language.serving)

    @cached_property
    def usual_launch(self) -> tuple[int, ...]:
        """The parameters that profiles take: for a language model, its context's last token."""
        if self.language:
            return self.launches.usual()[0]
        return (0,) * len(self.code.launch)

    @property
    def usual_count(self) -> int:
        """The inferences in that launch: one, or a token for each of its texts."""
        return self.language.serving.texts_at_once if self.language else 1

    @cached_property
    def constants_end(self) -> int:
        """The address just past the last constant in `global`."""
        return max(
            (s.address + len(s.data) for s in self.constants if s.scope == "global"), default=0
        )


def stored_bits(matrix: Matrix) -> int:
    return 1 << (matrix.cell_bits - 1).bit_length()


def image_bytes(matrix: Matrix) -> int:
    return -(-matrix.rows * matrix.cols * stored_bits(matrix) // 8)


def pack_image(matrix: Matrix, levels: Array) -> bytes:
    """Pack cells row after row, at 1, 2, 4 or 8 bits each, the first in a byte's low bits."""
    bits = stored_bits(matrix)
    cells = np.zeros((image_bytes(matrix), 8 // bits), np.uint8)
    cells.reshape(-1)[: levels.size] = levels.reshape(-1)
    packed = cells[:, 0].copy()
    for place in range(1, 8 // bits):
        packed |= cells[:, place] << (place * bits)
    return packed.tobytes()


@cache
def _levels_by_byte(stored: int, cell_bits: int) -> Array:
    """Return the levels that each byte of an image holds, joined into one integer to look up."""
    levels = (np.arange(256)[:, None] >> np.arange(0, 8, stored)) & ((1 << cell_bits) - 1)
    return np.asarray(levels.astype(np.uint8).view(f"u{8 // stored}").ravel())


def unpack_image(matrix: Matrix, image: bytes) -> Array:
    """Return the level of each cell, as uint8 [rows, cols]."""
    table = _levels_by_byte(stored_bits(matrix), matrix.cell_bits)
    cells = table.take(np.frombuffer(image, np.uint8)).view(np.uint8)
    return cells[: matrix.rows * matrix.cols].reshape(matrix.rows, matrix.cols)
