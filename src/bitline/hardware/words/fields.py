"""The operations of a word, and the fields of an engine that words fill."""

from dataclasses import fields
from enum import IntEnum
from functools import cache
from typing import Literal, get_args, get_origin, get_type_hints

from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine, DType
from bitline.hardware.words.shape import CoreShape
from bitline.hardware.words.walk import Window


class Operation(IntEnum):
    """A sequencer works out each number in its accumulator, which is 0 after it is used."""

    PUT = 0  # the accumulator plus the constant goes to a field
    ADD = 1  # add the constant times an index
    MIN = 2
    MAX = 3
    MASK = 4
    WRAP = 5  # take the accumulator modulo the constant
    SCALE = 6
    WAIT = 7  # until a counter has reached the accumulator plus the constant
    SIGNAL = 8  # raise a counter to that, once the instruction is done
    ONLY_AT = 9  # drop the next signal, unless an index equals the constant
    BODY = 10  # the waits are over: clear the fields. The constant is the opcode
    START = 11  # hand the fields to the engine. The constant numbers the instruction
    LOOP = 12
    END = 13  # go to the constant, unless the loop has had as many rounds as the accumulator says
    FINISH = 14  # begin the next inference at the constant


SPACES = "immediate", "shared", "register", "global", "link", "arrays"
DTYPES: tuple[str, ...] = get_args(DType)
# How a systolic array takes a tile of weights: a column at a time, a weight at a time, or one
# weight for each column, on its diagonal. If those lie side by side, it takes them all at once.
BY_COLUMNS, BY_WEIGHTS, DIAGONAL, DIAGONAL_AT_ONCE = range(4)
OPERANDS, GUARDS = 5, 4
# The parts of an operand's `mode`, lowest first, with their bits.
MODE_BITS = {"space": 3, "dtype": 3, "adjacent": 1, "deepest": 5, "guards": GUARDS}
# These fields of instructions are for the host, for profiles, or go into the walk.
_NOT_FOR_ENGINES = (
    "waits", "signals", "layer", "share", "reuse", "slot", "scale", "segment", "inputs", "outputs",
    "count", "groups", "depth", "array", "rects", "settings",
)  # fmt: skip
_OF_WALKS = "chunk", "run", "level", "summed", "loading", "length", "pitch", "row_pitch", "overlaps"
LONG_FIELDS = "zero", "low", "high", "value"  # with a second field for their upper 32 bits


def inference_index(shape: CoreShape) -> int:
    """The indices are those of the loops, then this one, then 1, then a launch's parameters."""
    return shape.loops


def launch_counter(shape: CoreShape) -> int:
    """This counter holds the number of launches."""
    return shape.counters


def turn_counter(shape: CoreShape) -> int:
    """The host writes here which of its instructions goes next, so a wait needs the very value."""
    return shape.counters + 1


@cache
def scalar_fields(opcode: int) -> dict[str, tuple[str, ...] | None]:
    """Return the fields that an instruction declares beside its operands.

    One that names a choice comes with all the names, and is stored as its place among them.
    """
    kind = isa.OPCODES[opcode]
    hints = get_type_hints(kind)
    found: dict[str, tuple[str, ...] | None] = {}
    for name in (field.name for field in fields(kind) if field.name not in _NOT_FOR_ENGINES):
        if get_origin(hints[name]) is Literal:
            found[name] = get_args(hints[name])
        elif hints[name] in (Affine, int, int | float) and "host" not in kind.engines:
            found[name] = None
    return found


@cache
def field_numbers(shape: CoreShape) -> dict[str, int]:
    """Number every field that any engine has."""
    slots = range(shape.slots("matrix"))
    names = [name for opcode in isa.OPCODES for name in scalar_fields(opcode)]
    names += [*_OF_WALKS, *(f"size{slot}" for slot in slots)]
    steps = [f"step{slot}" for slot in slots]
    for operand in range(OPERANDS):
        parts = ["mode", "address", "base", "span", "value", *steps]
        names += [f"operand{operand}_{part}" for part in parts]
    for guard in range(GUARDS):
        names += [f"guard{guard}_{part}" for part in ("start", "length", "adjacent", *steps)]
    names += [f"window_{part}" for part in Window._fields]
    names += [f"{name}_upper" for name in names if name.endswith(LONG_FIELDS)]
    return {name: number for number, name in enumerate(dict.fromkeys(names))}
