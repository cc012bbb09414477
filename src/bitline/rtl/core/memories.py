"""A core's `shared` and `register`, and the order in which engines get their ports."""

from collections.abc import Sequence

from amaranth import Elaboratable, Module, Mux, Signal, Value

from bitline.hardware.chip.schema import Chip
from bitline.hardware.words.shape import CoreShape
from bitline.rtl.core import sram
from bitline.rtl.core.parts import (
    REGISTER,
    SHARED,
    SPACE_BITS,
    chosen,
    data_register,
    delayed,
    first_asking,
    widened,
    wire,
)


class Port:
    """A request for adjacent bytes of a local memory. It is served in the cycle of its grant."""

    def __init__(self, name: str, shape: CoreShape, size_bytes: int) -> None:
        self.name = name
        self.valid = Signal(name=f"{name}_valid")
        self.space = Signal(SPACE_BITS, name=f"{name}_space")
        self.address = Signal(shape.local_address_bits, name=f"{name}_address")
        self.granted = Signal(name=f"{name}_granted")
        self.data = Signal(8 * size_bytes, name=f"{name}_data")  # of a read, a cycle later
        self.mask = Signal(size_bytes, name=f"{name}_mask")  # the bytes that a write changes

    def asks(self, space: int) -> Value:
        return self.valid & (self.space == space)

    def held_data(self, m: Module) -> Signal:
        """Return the data of the last read, for an engine that may have to stall with it."""
        kept = data_register(len(self.data), f"{self.name}_kept")
        arrives = delayed(m, f"{self.name}_arrives", self.granted)
        data = wire(m, f"{self.name}_latest", Mux(arrives, self.data, kept))
        m.d.sync += kept.eq(data)
        return data


class Memories(Elaboratable):
    """`writers` and `readers` are in order of priority. At `shared`, any write goes first.

    `totals` is the matrix unit's port to the accumulators, which reads in every cycle.
    """

    def __init__(
        self,
        chip: Chip,
        shape: CoreShape,
        writers: Sequence[Port],
        readers: Sequence[Port],
        totals: Port,
    ) -> None:
        self._chip, self._shape = chip, shape
        self._writers, self._readers, self._totals = writers, readers, totals
        # What each memory writes in this cycle, for a trace.
        self.shared_write = Port("shared", shape, shape.shared_bytes)
        self.register_write = Port("register", shape, shape.register_bytes)

    def _write(self, m: Module, write: Port, grants: Sequence[Signal]) -> None:
        for part in "address", "data", "mask":
            signal = getattr(write, part)
            offers = (widened(getattr(port, part), len(signal)) for port in self._writers)
            m.d.comb += signal.eq(chosen(zip(grants, offers)))

    def elaborate(self, _: object) -> Module:
        m, memory, writers, readers = Module(), self._chip.memory, self._writers, self._readers
        shared, register = self.shared_write, self.register_write
        grants = first_asking(m, "shared_grant", [x.asks(SHARED) for x in (*writers, *readers)])
        shared_writes, shared_reads = grants[: len(writers)], grants[len(writers) :]
        writes = first_asking(m, "register_write_grant", [x.asks(REGISTER) for x in writers])
        reads = first_asking(m, "register_read_grant", [x.asks(REGISTER) for x in readers])
        self._write(m, shared, shared_writes)
        self._write(m, register, writes)

        addresses = [port.address for port in readers]
        address = wire(m, "shared_access", shared.address | chosen(zip(shared_reads, addresses)))
        shared_data = sram.one_port(
            m, "shared", memory.shared.size, address, shared.data, shared.mask, shared.address
        )
        # Accumulators lie at multiples of their four bytes, so their port has less to rotate.
        totals_address = self._totals.address[2:].shift_left(2)
        register_data, totals = sram.three_ports(
            m,
            "register",
            memory.register_.size,
            [wire(m, "register_access", chosen(zip(reads, addresses))), totals_address],
            register.address,
            register.data,
            register.mask,
        )
        m.d.comb += self._totals.data.eq(totals)
        for port, at_shared, at_register in zip(writers, shared_writes, writes):
            m.d.comb += port.granted.eq(at_shared | at_register)
        for port, at_shared, at_register in zip(readers, shared_reads, reads):
            from_register = delayed(m, f"{port.name}_from_register", at_register)
            m.d.comb += port.granted.eq(at_shared | at_register)
            m.d.comb += port.data.eq(Mux(from_register, register_data, shared_data))
        return m
