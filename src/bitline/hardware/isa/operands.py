"""What instructions are made of: affine numbers, views of memory, waits and conditions."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from bitline._base.stored import stored_as
from bitline.hardware.chip.schema import Scope

DType = Literal["bool", "int8", "uint8", "int16", "int32", "int64", "float32"]
ITEM_BYTES: dict[str, int] = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "int32": 4,
    "int64": 8,
    "float32": 4,
}


@dataclass(frozen=True)
class Affine:
    """A number that depends on the loops: min(cap, constant + steps[0] * i0 + ...).

    i0 is the outermost loop. Multiples of the launch's parameters p0, p1, ... join the constant,
    which then has a `floor`.
    """

    constant: int = 0
    steps: tuple[int, ...] = ()
    cap: int | None = None
    launch: tuple[int, ...] = ()
    floor: int | None = None

    def __post_init__(self) -> None:
        # One spelling for each value, so that text and bytes round-trip.
        while self.steps and not self.steps[-1]:
            object.__setattr__(self, "steps", self.steps[:-1])
        while self.launch and not self.launch[-1]:
            object.__setattr__(self, "launch", self.launch[:-1])

    @property
    def varies(self) -> bool:
        return bool(self.steps or self.launch)

    def base(self, launch: Sequence[int]) -> int:
        """Return the value for a launch's parameters, before the loops and the cap apply."""
        value = self.constant + sum(step * p for step, p in zip(self.launch, launch))
        return value if self.floor is None else max(value, self.floor)

    def at(self, index: Sequence[int], launch: Sequence[int] = ()) -> int:
        """Return the value at these loop indices and launch parameters."""
        value = self.base(launch) + sum(step * i for step, i in zip(self.steps, index))
        return value if self.cap is None else min(value, self.cap)


@dataclass(frozen=True)
class Dim:
    """A dimension of a view: `size` elements, each `step` further along one axis of the buffer.

    A step of 0 repeats an element. A size that shrinks in a loop's last round makes an edge tile.
    """

    size: Affine
    axis: int = 0
    step: int = 0


@dataclass(frozen=True)
class View:
    """Elements of a strided buffer at `base`, from the coordinates `start` along `dims`.

    Two dims on one axis make a convolution's overlapping windows. Outside `shape`, a view with a
    `fill` reads that value and writes nothing, and a view without one faults.

    With a `ring`, the buffer keeps only that many positions of `ring_axis`: coordinate c of
    inference n lies at (n * shape[ring_axis] + ring_start + c) % ring.

    With fewer than 8 `bits`, the buffer is packed weights, which a COPY widens to int8. Its
    `strides` then count elements.
    """

    scope: Scope
    core: int
    dtype: DType
    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    start: tuple[Affine, ...]
    dims: tuple[Dim, ...]
    fill: int | float | None = None
    ring: int = 0
    ring_axis: int = 0
    ring_start: int = 0
    bits: int = 8

    @property
    def is_packed(self) -> bool:
        return self.bits != 8

    @property
    def unpacked_bytes(self) -> int:
        """The bytes from `base` to the end of the buffer, if each element has whole bytes."""
        lengths = list(self.shape)
        if self.ring and 0 <= self.ring_axis < len(lengths):
            lengths[self.ring_axis] = self.ring
        last = sum((length - 1) * stride for length, stride in zip(lengths, self.strides))
        return last + ITEM_BYTES[self.dtype]


@stored_as("rect", refuses_others=True)
@dataclass(frozen=True)
class Rect:
    """A rectangle of an array, which adds its share of a product.

    It multiplies `rows` inputs from `input` on, into `columns` outputs from `output` on.
    `column` and `columns` count weights, not cells. An analog array may hold copies of these
    weights, `down` times `across` of them, whose errors average out. With two `signs`, each copy
    is followed by rows of the negated weights, which take the negative part of the inputs.
    """

    array: int
    row: int
    column: int
    rows: int
    columns: int
    input: int
    output: int
    down: int = 1
    across: int = 1
    signs: int = 1

    @property
    def height(self) -> int:
        return self.rows * self.signs * self.down

    @property
    def width(self) -> int:
        return self.columns * self.across


@dataclass(frozen=True)
class Counter:
    """A number by which queues synchronize.

    It has one writer and only rises. In inference n, a value v means n * period + v.
    """

    period: int
    start: int = 0


@dataclass(frozen=True)
class Wait:
    """The instruction starts once the counter has reached `value`."""

    counter: int
    value: Affine


@dataclass(frozen=True)
class Signal:
    """When the instruction is done, if the loops in `last` are in their last round, the counter
    rises to `value`."""

    counter: int
    value: Affine
    last: tuple[int, ...] = ()


@dataclass(frozen=True)
class Between:
    """This holds if one of the launch's parameters is from `low` to `high`."""

    parameter: int
    low: int
    high: int

    def holds(self, launch: Sequence[int]) -> bool:
        return self.low <= launch[self.parameter] <= self.high


@dataclass(frozen=True)
class Choice:
    """This holds if the byte `flag`, which the chip has computed, is not 0.

    Each core reads a flag in its own memory. In a launch, all flags of one `number` must agree.
    """

    number: int
    flag: View


Condition = Between | Choice
