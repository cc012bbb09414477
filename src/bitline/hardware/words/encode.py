"""An instruction as words: its waits, the fields of its engine, a start, and its signals."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.operands import Affine, Signal
from bitline.hardware.words import fields
from bitline.hardware.words.fields import BY_COLUMNS, BY_WEIGHTS, Operation
from bitline.hardware.words.shape import CoreShape
from bitline.hardware.words.walk import Ring, Stream, Walk

_HALF = 1 << 16  # a number that is too long for one word comes in two halves


class Word(NamedTuple):
    operation: Operation
    target: int | str  # a counter, an index, or a field's name
    constant: int


Words = Iterator[Word]


@dataclass(frozen=True)
class Encoder:
    shape: CoreShape

    @property
    def _one(self) -> int:
        return fields.inference_index(self.shape) + 1

    def _fits(self, number: int) -> bool:
        limit = 1 << self.shape.constant_bits - 1
        return -limit <= number < limit

    def add_constant(self, constant: int) -> Words:
        if constant:
            yield Word(Operation.ADD, self._one, constant)

    def _terms(self, value: Affine) -> Words:
        """Add all of a number but its constant. Its bounds move by as much."""
        for parameter, step in enumerate(value.launch):
            if step:
                yield Word(Operation.ADD, self._one + 1 + parameter, step)
        if value.floor is not None:
            yield Word(Operation.MAX, 0, value.floor - value.constant)
        for loop, step in enumerate(value.steps):
            if step:
                yield Word(Operation.ADD, loop, step)
        if value.cap is not None:
            yield Word(Operation.MIN, 0, value.cap - value.constant)

    def use(self, operation: Operation, target: int | str, value: Affine) -> Words:
        """Work out a number, and put it, wait for it or signal it."""
        if not value.varies:
            value = Affine(value.at(()))
        yield from self._terms(value)
        yield Word(operation, target, value.constant)

    def sync(self, operation: Operation, counter: int, value: Affine, period: int) -> Words:
        """Wait or signal. In inference n, a value v means n * period + v."""
        *terms, last = self.use(operation, counter, value)
        yield from terms
        yield Word(Operation.ADD, fields.inference_index(self.shape), period)
        yield last

    def _put_32_bits(self, name: str, number: int) -> Words:
        if not self._fits(number):
            upper, number = divmod(number, _HALF)
            yield from self.add_constant(upper)
            yield Word(Operation.SCALE, 0, _HALF)
        yield Word(Operation.PUT, name, number)

    def _put(self, name: str, value: int | float | Affine, usual: int = 0) -> Words:
        """Fill a field, unless it is to have the value that clearing gave it."""
        if isinstance(value, Affine) and value.varies:
            yield from self.use(Operation.PUT, name, value)
            return
        if isinstance(value, float):
            (number,) = struct.unpack("<i", struct.pack("<f", min(max(value, -3e38), 3e38)))
        else:
            number = value.at(()) if isinstance(value, Affine) else value
        lower = (number + (1 << 31)) % (1 << 32) - (1 << 31)
        if number != usual:
            yield from self._put_32_bits(name, lower)
        if number != lower:
            yield from self._put_32_bits(f"{name}_upper", number >> 32)

    def _wrapped(self, ring: Ring) -> tuple[list[Word], int]:
        """Return the words that work out a ring's position, or else none and its fixed value."""
        position, length = ring.position, ring.length
        steps, launch = (tuple(x % length for x in xs) for xs in (position.steps, position.launch))
        words = list(self._terms(Affine(0, steps, None, launch)))
        if ring.advance % length:
            inference = fields.inference_index(self.shape)
            words.append(Word(Operation.ADD, inference, ring.advance % length))
        if not words:
            return [], position.constant % length * ring.unit
        words += self.add_constant(position.constant % length)
        is_power_of_two = length & (length - 1) == 0
        wrap = (Operation.MASK, length - 1) if is_power_of_two else (Operation.WRAP, length)
        words.append(Word(wrap[0], 0, wrap[1]))
        return words + ([Word(Operation.SCALE, 0, ring.unit)] if ring.unit != 1 else []), 0

    def _address(self, prefix: str, stream: Stream) -> Words:
        if stream.ring is None:
            yield from self._put(f"{prefix}address", stream.address)
            return
        words, fixed = self._wrapped(stream.ring)
        start = Affine() if stream.ring.turns else stream.address
        yield from words
        start = replace(start, constant=start.constant + fixed)
        yield from self.use(Operation.PUT, f"{prefix}address", start)
        if stream.ring.turns:
            yield from self._put(f"{prefix}base", stream.address)
            yield from self._put(f"{prefix}span", stream.ring.length)

    def _operand(self, walk: Walk, number: int, first_slot: int, run: int) -> Words:
        stream, prefix = walk.streams[number], f"operand{number}_"
        parts = {
            "space": fields.SPACES.index(stream.space),
            "dtype": fields.DTYPES.index(stream.dtype),
            "adjacent": walk.slots[run].steps[number] != 0,
            "deepest": first_slot + walk.deepest(number),
            "guards": sum(1 << n for n, x in enumerate(walk.guards) if x.operand == number),
        }
        mode = 0
        for name, bits in reversed(fields.MODE_BITS.items()):
            mode = mode << bits | parts[name]
        if stream.space != "immediate" or stream.dtype == "int64":
            yield from self._put(f"{prefix}mode", mode)
        yield from self._put(f"{prefix}value", stream.value)
        yield from self._address(prefix, stream)
        for place, slot in enumerate(walk.slots, first_slot):
            step = slot.steps[number] * slot.chunk if slot.most > slot.chunk else 0
            if stream.ring and stream.turns:
                step %= stream.ring.length
            yield from self._put(f"{prefix}step{place}", step)

    def _walk(self, walk: Walk, engine: str) -> Words:
        """A transfer's runs lie in its engine's last slot, as do those of a vector for arrays."""
        is_transfer = engine not in ("matrix", "vector") or bool(walk.windows)
        first_slot = max(self.shape.slots(engine) - len(walk.slots), 0) if is_transfer else 0
        chunked = len(walk.slots) - 1 if is_transfer else 0
        has_runs = walk.fields.get("loading") in (BY_COLUMNS, BY_WEIGHTS)
        run = 1 if has_runs else chunked
        yield from self._put("chunk", walk.slots[chunked].chunk, usual=1)
        if has_runs:
            yield from self._put("run", walk.slots[run].chunk, usual=1)
        for place, slot in enumerate(walk.slots, first_slot):
            yield from self._put(f"size{place}", slot.size, usual=1)
        for number in range(len(walk.streams)):
            yield from self._operand(walk, number, first_slot, run)
        for number, guard in enumerate(walk.guards):
            prefix = f"guard{number}_"
            yield from self._put(f"{prefix}start", guard.start)
            yield from self._put(f"{prefix}length", guard.length)
            yield from self._put(f"{prefix}adjacent", walk.slots[run].guard_steps[number])
            for place, slot in enumerate(walk.slots, first_slot):
                step = slot.guard_steps[number] * slot.chunk if slot.most > slot.chunk else 0
                yield from self._put(f"{prefix}step{place}", step)
        for name, value in walk.fields.items():
            yield from self._put(name, value)
        for window in walk.windows:
            yield Word(Operation.PUT, "window_array", window.array)  # which the next are for
            for part, number in [*window._asdict().items()][1:]:
                yield from self._put(f"window_{part}", number)

    def body(self, step: isa.Instruction, walk: Walk, engine: str) -> Words:
        """Yield the words that give an engine its fields."""
        yield Word(Operation.BODY, 0, step.opcode)
        for name, choices in fields.scalar_fields(step.opcode).items():
            value = getattr(step, name)
            if name not in walk.fields:
                yield from self._put(name, choices.index(value) if choices else value)
        if walk.slots:
            yield from self._walk(walk, engine)

    def signal(self, signal: Signal, counts: tuple[int, ...], period: int) -> Words:
        for loop in signal.last:
            if counts[loop] > 1:
                yield Word(Operation.ONLY_AT, loop, counts[loop] - 1)
        yield from self.sync(Operation.SIGNAL, signal.counter, signal.value, period)
