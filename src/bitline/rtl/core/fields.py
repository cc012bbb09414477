"""An engine's fields. A sequencer fills one copy while the engine works from the other."""

from typing import NamedTuple

from amaranth import Cat, Elaboratable, Module, Mux, Shape, Signal, signed
from amaranth.lib.memory import Memory

from bitline.hardware.words.fields import LONG_FIELDS, field_numbers
from bitline.hardware.words.shape import NUMBER_BITS, CoreShape
from bitline.rtl.core.parts import chosen, data_register, picked, wire

_OPCODE_BITS = 4


class Field(NamedTuple):
    next: Signal  # of the instruction that the sequencer is preparing
    now: Signal


class Table:
    """Fields of which the engine reads one at a time, so that a small memory can hold them.

    A memory cannot be cleared, so `given` has a bit for each field that is above `usual`, 0 or 1.
    """

    def __init__(self, name: str, count: int, bits: int, usual: int) -> None:
        self.name, self.usual = name, usual
        self.given = Field(*(Signal(count, name=f"{x}{name}s_given") for x in ("next_", "")))
        self.place = Signal(range(count), name=f"{name}_place")
        self.entry = Signal(bits, name=name)  # at that place, for the instruction under way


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
        self._tables: list[Table] = []
        self.opcode = self.add("opcode", _OPCODE_BITS)

    def add(self, name: str, shape: int | Shape, usual: int = 0, is_kept: bool = True) -> Field:
        """Declare a field. One that the engine reads only as it starts needs no second copy."""
        coming = Signal(shape, name=f"next_{name}", init=usual)
        self._fields[name] = Field(coming, data_register(shape, name) if is_kept else coming)
        return self._fields[name]

    def add_table(self, name: str, count: int, bits: int, usual: int = 0) -> Table:
        """Declare the fields that have this name and a number below `count`."""
        self._tables.append(Table(name, count, bits, usual))
        return self._tables[-1]

    def _hold(self, m: Module, table: Table, side: Signal) -> None:
        """The engine reads one side of the memory while the sequencer fills the other."""
        given, count, bits = table.given, len(table.given.now), len(table.entry)
        m.submodules[f"{table.name}s"] = memory = Memory(shape=bits, depth=2 * count, init=[])
        read, write = memory.read_port(domain="comb"), memory.write_port()
        named = Cat(self.target == self.numbers[f"{table.name}{n}"] for n in range(count))
        puts = wire(m, f"{table.name}_puts", Mux(self.put, named, 0))
        m.d.comb += [
            write.en.eq(puts.any()),
            write.addr.eq(Cat(~side, chosen(zip(puts, range(count))))),
            write.data.eq(self.value),
            read.addr.eq(Cat(side, table.place)),
            table.entry.eq(Mux(picked(table.place, [*given.now]), read.data, table.usual)),
        ]
        with m.If(self.take):
            m.d.sync += given.now.eq(given.next)
        with m.If(self.clear):
            m.d.sync += given.next.eq(0)
        with m.Elif(self.value[table.usual : bits].any()):
            m.d.sync += given.next.eq(given.next | puts)

    def elaborate(self, _: object) -> Module:
        m = Module()
        side = Signal()
        m.d.sync += side.eq(side ^ self.take)
        for table in self._tables:
            self._hold(m, table, side)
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
