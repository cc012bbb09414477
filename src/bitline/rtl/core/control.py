"""What the sequencers share: the memory of code, and the counters."""

from collections.abc import Sequence

from amaranth import Elaboratable, Module, Mux, Signal
from amaranth.lib.memory import Memory

from bitline.hardware.words.fields import turn_counter
from bitline.hardware.words.pipeline import CODE_BANKS
from bitline.hardware.words.shape import NUMBER_BITS, CoreShape
from bitline.rtl.core.parts import any_of, chosen, delayed, first_asking, picked, wire
from bitline.rtl.core.sequencer import Sequencer
from bitline.rtl.core.sram import sram

_BANK_BITS = (CODE_BANKS - 1).bit_length()


class Code(Elaboratable):
    """Words lie across banks in turn, so sequencers that collide once then keep out of step."""

    def __init__(self, shape: CoreShape, sequencers: Sequence[Sequencer]) -> None:
        self._shape, self._sequencers = shape, sequencers
        self.write = Signal()
        self.word = Signal(shape.word_bits)
        self.address = Signal(range(shape.code_words))

    def elaborate(self, _: object) -> Module:
        m, readers = Module(), self._sequencers[::-1]  # the matrix unit is the hardest to keep fed
        wanted = [(self.write, self.address), *((x.fetch, x.fetch_address) for x in readers)]
        words, grants = [], []
        for bank in range(CODE_BANKS):
            asking = [valid & (address[:_BANK_BITS] == bank) for valid, address in wanted]
            granted = first_asking(m, f"bank{bank}_grant", asking)
            row = chosen(zip(granted, (address[_BANK_BITS:] for _, address in wanted)))
            depth = -(-self._shape.code_words // CODE_BANKS)
            words.append(sram(m, f"bank{bank}", depth, row, granted[0], self.word))
            grants.append(granted[1:])
        for number, (reader, by_bank) in enumerate(zip(readers, zip(*grants))):
            bank_read = delayed(m, f"bank_read{number}", reader.fetch_address[:_BANK_BITS])
            m.d.comb += reader.fetch_granted.eq(any_of(by_bank))
            m.d.comb += reader.fetched.eq(picked(bank_read, words))
        return m


class Counters(Elaboratable):
    """One counter changes in a cycle. The host sets one, and a signal can only raise it."""

    def __init__(self, shape: CoreShape, sequencers: Sequence[Sequencer]) -> None:
        self._shape, self._sequencers = shape, sequencers
        self.set = Signal()
        self.counter = Signal(shape.target_bits)
        self.value = Signal(NUMBER_BITS)
        self.changed = Signal()

    def elaborate(self, _: object) -> Module:
        m, sequencers = Module(), self._sequencers[::-1]
        table = Memory(shape=NUMBER_BITS, depth=turn_counter(self._shape) + 1, init=[])
        m.submodules.table = table
        grants = first_asking(m, "grant", [self.set, *(x.raises for x in sequencers)])
        counters = [self.counter, *(x.raised_counter for x in sequencers)]
        values = [self.value, *(x.raised_value for x in sequencers)]
        counter = wire(m, "written_counter", chosen(zip(grants, counters)))
        value = wire(m, "written_value", chosen(zip(grants, values)))
        before, write = table.read_port(domain="comb"), table.write_port()
        falls = (value - before.data)[NUMBER_BITS - 1]
        m.d.comb += [before.addr.eq(counter), write.addr.eq(counter), write.data.eq(value)]
        m.d.comb += write.en.eq(Mux(self.set, 1, any_of(grants) & ~falls))
        # The news comes a cycle late, so that a queue which falls asleep just now hears it too.
        m.d.sync += self.changed.eq(write.en)
        changed_counter = delayed(m, "changed_counter", counter)
        for sequencer, granted in zip(sequencers, grants[1:]):
            read = table.read_port(domain="comb")
            m.d.comb += [
                read.addr.eq(sequencer.counter),
                sequencer.counter_value.eq(read.data),
                sequencer.raise_granted.eq(granted),
                sequencer.changed.eq(self.changed),
                sequencer.changed_counter.eq(changed_counter),
            ]
        return m
