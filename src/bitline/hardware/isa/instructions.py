"""The instructions, each declared once. Both forms of code and the manual's table derive from this.

Stored programs must stay readable: never renumber an opcode, and add a field or a name only at
the end of its list, with a default. A field that all instructions gain says in its metadata when it
was `added`, and is then stored after their own.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Literal, TypeVar

from bitline.hardware.isa.operands import (
    Affine,
    Between,
    Choice,
    Condition,
    Counter,
    Rect,
    Signal,
    View,
    Wait,
)

# `load` and `store` are two queues of a core's one DMA engine.
Engine = Literal["load", "matrix", "vector", "store", "host"]
Operand = View | int | float

Function = Literal[
    "cast", "add", "sub", "mul", "div", "rem", "pow", "max", "min", "mad", "neg", "abs", "sign",
    "eq", "lt", "le", "select", "and", "or", "xor", "shl", "shr", "bits",
    "floor", "ceil", "round", "sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos", "atan",
]  # fmt: skip
Reduction = Literal["sum", "max", "min"]
Rounding = Literal["up", "away", "even", "twice"]


@dataclass(frozen=True)
class Instruction:
    opcode: ClassVar[int]
    engines: ClassVar[tuple[Engine, ...]]

    waits: tuple[Wait, ...] = field(default=(), kw_only=True)
    signals: tuple[Signal, ...] = field(default=(), kw_only=True)
    layer: int = field(default=0, kw_only=True)  # a tag by which profiles add up; it does nothing
    # Unless all of these hold, the instruction only waits and signals.
    when: tuple[Condition, ...] = field(default=(), kw_only=True, metadata={"added": 1})

    def runs(self, launch: Sequence[int], choices: Sequence[int]) -> bool:
        """Tell whether it does its work, in a launch with these parameters and choices."""
        return all(
            x.holds(launch) if isinstance(x, Between) else choices[x.number] for x in self.when
        )

    @property
    def flag(self) -> View | None:
        return next((x.flag for x in self.when if isinstance(x, Choice)), None)

    @property
    def writes(self) -> View | None:
        return getattr(self, "dst", None)

    @property
    def reads(self) -> tuple[Operand, ...]:
        return ()


OPCODES: dict[int, type[Instruction]] = {}
Declared = TypeVar("Declared", bound=type[Instruction])


def instruction(opcode: int, *engines: Engine) -> Callable[[Declared], Declared]:
    def declare(kind: Declared) -> Declared:
        kind.opcode, kind.engines = opcode, engines
        OPCODES[opcode] = kind
        return kind

    return declare


@instruction(1, "load", "matrix", "vector", "store", "host")
@dataclass(frozen=True)
class Loop(Instruction):
    """Repeat the instructions up to the matching END `count` times."""

    count: int


@instruction(2, "load", "matrix", "vector", "store", "host")
@dataclass(frozen=True)
class End(Instruction):
    """Close the innermost loop."""


@instruction(3, "load", "store")
@dataclass(frozen=True)
class Copy(Instruction):
    """Move every element of `src` to the same index of `dst`, between any two memories."""

    dst: View
    src: View

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src,)


@instruction(4, "load", "store")
@dataclass(frozen=True)
class Gather(Instruction):
    """`dst[i..., j...] = src[indices[i...], j...]`. A negative index counts from the end."""

    dst: View
    src: View
    indices: View

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src, self.indices)


@instruction(5, "matrix")
@dataclass(frozen=True)
class Matmul(Instruction):
    """`dst[m..., g..., n]` is the sum over k of `x[m..., g..., k...]` times a weight. There are
    `groups` dims g and `depth` dims k. The weights are the cells of `rects`, read under the
    program's `settings` of that number, or else `w[g..., n, k...]`, which goes into a systolic
    array or the core's work arrays. It adds to `dst` when `keep` is above 0. With fewer
    `weight_bits` than the chip's, the weights of `rects` take only the slices that they need."""

    dst: View
    x: View
    w: View | None
    groups: int
    depth: int
    keep: Affine = field(default_factory=Affine)
    rects: tuple[Rect, ...] = ()
    settings: int | None = None
    # These two are tags by which profiles count, and do nothing.
    share: float = 1.0  # of its products, which the model itself has
    reuse: int = 0  # how many of the model's products each weight is in, if it is a constant
    weight_bits: int = 8

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.x, self.w) if self.w else (self.x,)


@instruction(6, "vector")
@dataclass(frozen=True)
class Vec(Instruction):
    """`dst = fn(args)` on each element: in float32 if any operand is a float, else in int64."""

    dst: View
    fn: Function
    args: tuple[Operand, ...]

    @property
    def reads(self) -> tuple[Operand, ...]:
        return self.args


@instruction(7, "vector")
@dataclass(frozen=True)
class Reduce(Instruction):
    """Reduce the dims that `src` has beyond those of `dst`, in order, after multiplying it by
    `times` if that is given. It carries on from `dst` when `keep` is above 0."""

    dst: View
    fn: Reduction
    src: View
    times: View | None = None
    keep: Affine = field(default_factory=Affine)
    share: float = 1.0  # as for MATMUL

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src, self.times) if self.times else (self.src,)


@instruction(8, "vector")
@dataclass(frozen=True)
class Lut(Instruction):
    """`dst = table[src + offset]`, with the index held to the ends of the table."""

    dst: View
    src: Operand
    table: View
    offset: int

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src, self.table)


@instruction(9, "vector")
@dataclass(frozen=True)
class Rescale(Instruction):
    """`dst = clip(round((src + bias) * multiplier / 2**shift) + zero, low, high)`. If an operand
    is a float, there is no shift, and an integer result is rounded to even."""

    dst: View
    src: Operand
    bias: Operand
    multiplier: Operand
    shift: Operand
    zero: int | float
    low: int | float
    high: int | float
    rounding: Rounding

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src, self.bias, self.multiplier, self.shift)


@instruction(10, "host")
@dataclass(frozen=True)
class Write(Instruction):
    """The host writes its tensor `slot` to the chip. With a `scale`, it first quantizes it."""

    dst: View
    slot: int
    scale: float | None = None
    zero: int = 0


@instruction(11, "host")
@dataclass(frozen=True)
class Read(Instruction):
    """The host reads `src` into its tensor `slot`. With a `scale`, it then dequantizes it."""

    src: View
    slot: int
    scale: float | None = None
    zero: int = 0

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src,)


@instruction(12, "host")
@dataclass(frozen=True)
class Call(Instruction):
    """The host runs one of the program's segments, from its tensors `inputs` to `outputs`."""

    segment: int
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]


@instruction(13, "load")
@dataclass(frozen=True)
class Setw(Instruction):
    """Rewrite the core's arrays from `array` on, with the packed images in `src`, a constant."""

    array: int
    src: View

    @property
    def reads(self) -> tuple[Operand, ...]:
        return (self.src,)


@dataclass(frozen=True)
class Queue:
    """Instructions that one engine runs in order, once for each inference."""

    core: int
    context: int
    engine: Engine
    body: tuple[Instruction, ...]

    def __str__(self) -> str:
        owner = "host" if self.engine == "host" else f"core {self.core} {self.engine}"
        return f"{owner} queue {self.context}"

    def nested(self) -> Iterator[tuple[Instruction, tuple[int, ...]]]:
        """Yield each instruction that does work, with the counts of the loops around it."""
        counts: list[int] = []
        for step in self.body:
            if isinstance(step, Loop):
                counts.append(step.count)
            elif isinstance(step, End):
                counts.pop()
            else:
                yield step, tuple(counts)


@dataclass(frozen=True)
class Code:
    counters: tuple[Counter, ...]
    queues: tuple[Queue, ...]
    launch: tuple[int, ...] = ()  # for each parameter of a launch, the number that it stays below
    choices: tuple[int, ...] = ()  # for each, 1 if a profile takes it to hold, and else 0

    @property
    def stored_instructions(self) -> int:
        return sum(len(queue.body) for queue in self.queues)

    @property
    def arrays_used(self) -> int:
        products = ((q.core, s) for q in self.queues for s in q.body if isinstance(s, Matmul))
        return len({(core, rect.array) for core, step in products for rect in step.rects})

    @property
    def cores_used(self) -> int:
        return len({queue.core for queue in self.queues if queue.engine != "host"})


def mnemonic(kind: type[Instruction]) -> str:
    return kind.__name__.upper()
