"""An engine's fields. A sequencer fills one copy while the engine works from the other."""

from typing import NamedTuple

from amaranth import Elaboratable, Module, Shape, Signal, signed

from bitline.hardware.words.fields import LONG_FIELDS, field_numbers
from bitline.hardware.words.shape import NUMBER_BITS, CoreShape

_OPCODE_BITS = 4


class Field(NamedTuple):
    next: Signal  # of the instruction that the sequencer is preparing
    now: Signal


class Fields(Elaboratable):
    """All that passes between a sequencer and its engine."""

    def __init__(self, name: str, shape: CoreShape) -> None:
        self.name, self.numbers = name, field_numbers(shape)
        self.clear = Signal(name=f"{name}_clear")  # `value` then holds the opcode
        self.put = Signal(name=f"{name}_put")
        self.target = Signal(shape.target_bits, name=f"{name}_target")
        self.value = Signal(signed(NUMBER_BITS), name=f"{name}_value")
        self.pending = Signal(name=f"{name}_pending")  # the next instruction is complete
        self.take = Signal(name=f"{name}_take")  # the engine starts it
        self.done = Signal(name=f"{name}_done")  # the oldest that it took has written its result
        self._fields: dict[str, Field] = {}
        self.opcode = self.add("opcode", _OPCODE_BITS)

    def add(self, name: str, shape: int | Shape, usual: int = 0, is_kept: bool = True) -> Field:
        """Declare a field. One that the engine reads only as it starts needs no second copy."""
        coming = Signal(shape, name=f"next_{name}", init=usual)
        self._fields[name] = Field(coming, Signal(shape, name=name) if is_kept else coming)
        return self._fields[name]

    def elaborate(self, _: object) -> Module:
        m = Module()
        for name, field in self._fields.items():
            if field.now is not field.next:
                with m.If(self.take):
                    m.d.sync += field.now.eq(field.next)
            with m.If(self.clear):
                m.d.sync += field.next.eq(self.value if name == "opcode" else field.next.init)
            if name != "opcode":
                with m.Elif(self.put & (self.target == self.numbers[name])):
                    m.d.sync += field.next.eq(self.value)
            if name.endswith(LONG_FIELDS) and len(field.next) > NUMBER_BITS:
                with m.Elif(self.put & (self.target == self.numbers[f"{name}_upper"])):
                    m.d.sync += field.next[NUMBER_BITS:].eq(self.value)
        return m
