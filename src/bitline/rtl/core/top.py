"""A whole core: its sequencers and engines, its memories, and the bus by which a host loads it."""

from collections.abc import Iterator

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value

from bitline.hardware.chip.schema import Chip
from bitline.hardware.words.shape import NUMBER_BITS, core_shape
from bitline.rtl.core.cim import Cim
from bitline.rtl.core.control import Code, Counters
from bitline.rtl.core.memories import Memories, Port
from bitline.rtl.core.mover import Mover
from bitline.rtl.core.parts import REGISTER, SHARED, any_of, lanes_between, picked
from bitline.rtl.core.sequencer import Sequencer
from bitline.rtl.core.systolic import Systolic
from bitline.rtl.core.vector import Vector
from bitline.rtl.registers import QUEUE_BITS, REGION_SHIFT, Control, Region

NO_WRITER = 0xFF  # in a trace


class Core(Elaboratable):
    def __init__(self, chip: Chip, macro_name: str = "") -> None:
        self.shape = shape = core_shape(chip)
        self.host, self.dma, self.vector = Mover("host", shape), Mover("dma", shape), Vector(shape)
        matrix = chip.matrix
        self.matrix = (
            Cim(matrix, shape, macro_name) if matrix.holds_weights else Systolic(matrix, shape)
        )
        engines = [self.host.fields, self.dma.fields, self.vector.fields, *self.matrix.units]
        self._sequencers = [
            Sequencer(shape, shape.queues(name), fields)
            for name, fields in zip(shape.sequencers, engines)
        ]
        self._code = Code(shape, self._sequencers)
        self._counters = Counters(shape, self._sequencers)
        self._bus_write = Port("bus_memory", shape, 4)
        # The matrix unit's writes come first, because its pipeline cannot stall.
        writers = [
            self.matrix.write,
            self._bus_write,
            self.vector.write,
            self.dma.write,
            self.host.write,
        ]
        readers = [self.host.read, self.vector.read, self.dma.read, self.matrix.read]
        self._memories = Memories(chip, shape, writers, readers, self.matrix.totals)

        # A write ends in the cycle in which `bus_ready` is set. A read needs only its address.
        self.bus_write = Signal()
        self.bus_ready = Signal()
        self.bus_mask = Signal(4)
        self.bus_address = Signal(32)
        self.bus_data = Signal(32)
        self.bus_read_data = Signal(32)
        self.busy = Signal()
        # These are for tracing in a simulation, and have a bit or a word for each sequencer.
        self.trace_starts = Signal(len(engines))
        self.trace_ends = Signal(len(engines))
        self.trace_numbers = Signal(32 * len(engines))
        self.trace_shared_writer = Signal(8)
        self.trace_register_writer = Signal(8)

    def ports(self) -> Iterator[Signal]:
        yield from (x for name, x in vars(self).items() if name.startswith(("bus", "trace_")))
        for mover in self.host, self.dma:
            yield from (*vars(mover.far_read).values(), mover.answer_valid, mover.answer_ready)
            yield from vars(mover.far_write).values()
        for write in self._memories.shared_write, self._memories.register_write:
            yield from (write.address, write.data, write.mask)

    def _writes(self, region: Region) -> Value:
        return self.bus_write & (self.bus_address[REGION_SHIFT:] == region)

    @property
    def _word_number(self) -> Value:
        return self.bus_address[2:REGION_SHIFT]

    def _sets(self, register: Control) -> Value:
        return self._writes(Region.CONTROL) & (self._word_number == register)

    def _load(self, m: Module) -> None:
        """Let the bus write the memories, the code, the counters and the queues."""
        memory = self._bus_write
        code = self._code
        counters = self._counters
        number = self._word_number
        code_upper = Signal(self.shape.word_bits - 32)
        with m.If(self._sets(Control.CODE_UPPER)):
            m.d.sync += code_upper.eq(self.bus_data)
        m.d.comb += [
            memory.valid.eq(self._writes(Region.SHARED) | self._writes(Region.REGISTER)),
            memory.space.eq(Mux(self._writes(Region.SHARED), SHARED, REGISTER)),
            memory.address.eq(4 * number),
            memory.data.eq(self.bus_data),
            memory.mask.eq(self.bus_mask),
            self.bus_ready.eq(~memory.valid | memory.granted),
            code.write.eq(self._writes(Region.CODE)),
            code.address.eq(number),
            code.word.eq(Cat(self.bus_data, code_upper)),
            counters.set.eq(self._writes(Region.COUNTERS)),
            counters.counter.eq(number),
            counters.value.eq(self.bus_data),
        ]
        for place, sequencer in enumerate(self._sequencers):
            m.d.comb += [
                sequencer.install.eq(self._writes(Region.QUEUES) & (number[QUEUE_BITS:] == place)),
                sequencer.install_queue.eq(number),
                sequencer.install_address.eq(self.bus_data),
            ]

    def _load_arrays(self, m: Module, cim: Cim) -> None:
        """Let the bus, or else a SETW, write the cells."""
        cells, setw, lanes = cim.cells, self.dma.far_write, self.shape.beat_bytes
        m.d.comb += [
            cim.write_scale.eq(self._writes(Region.SCALES)),
            cim.scale_address.eq(self._word_number),
            cim.scale.eq(self.bus_data),
        ]
        with m.If(self._writes(Region.CELLS)):
            lane = self._word_number[: (lanes // 4 - 1).bit_length()]
            m.d.comb += [
                cells.valid.eq(1),
                cim.cells_address.eq(4 * self._word_number),
                cells.data.eq(self.bus_data.replicate(lanes // 4)),
                cells.mask.eq(self.bus_mask << 4 * lane),
                self.bus_ready.eq(cells.granted),
            ]
        with m.Else():
            m.d.comb += [
                cells.valid.eq(self.dma.cells_valid),
                cim.cells_address.eq(setw.address),
                cells.data.eq(setw.data),
                cells.mask.eq(lanes_between(setw.first, setw.stop, lanes)),
                self.dma.cells_ready.eq(cells.granted),
            ]

    def _status(self, m: Module) -> None:
        sequencers = self._sequencers
        m.d.comb += self.busy.eq(any_of(x.busy for x in sequencers) | self._counters.changed)
        rises = {
            "cycles": self.busy,
            "finishes": sum(x.finishes for x in sequencers),
            "host_started": self.host.fields.take,
            "host_done": self.host.fields.done,
        }
        counts = {name: Signal(NUMBER_BITS, name=name) for name in rises}
        m.d.sync += [counts[name].eq(counts[name] + rise) for name, rise in rises.items()]
        with m.If(self._sets(Control.CYCLES)):
            m.d.sync += counts["cycles"].eq(0)
        status = Cat(self.busy, self.dma.fault)
        m.d.comb += self.bus_read_data.eq(picked(self._word_number, [status, *counts.values()]))

    def _trace(self, m: Module) -> None:
        engines = [x.fields for x in self._sequencers]
        m.d.comb += [
            self.trace_starts.eq(Cat(x.take for x in engines)),
            self.trace_ends.eq(Cat(x.done for x in engines)),
            *(
                self.trace_numbers.word_select(n, 32).eq(x.number)
                for n, x in enumerate(self._sequencers)
            ),
        ]
        writers = [(self.host.write, 0), (self.dma.write, 1), (self.vector.write, 2)]
        writers.append((self.matrix.write, len(writers) + self.matrix.writer))
        for space, writer in (
            (SHARED, self.trace_shared_writer),
            (REGISTER, self.trace_register_writer),
        ):
            m.d.comb += writer.eq(NO_WRITER)
            for port, number in writers:
                with m.If(port.granted & (port.space == space)):
                    m.d.comb += writer.eq(number)

    def elaborate(self, _: object) -> Module:
        m = Module()
        blocks = {"host": self.host, "dma": self.dma, "vector": self.vector, "matrix": self.matrix}
        blocks |= {"memories": self._memories, "code": self._code, "counters": self._counters}
        blocks |= {f"{x.fields.name}_sequencer": x for x in self._sequencers}
        for name, block in blocks.items():
            m.submodules[name] = block
        self._load(m)
        if isinstance(self.matrix, Cim):
            self._load_arrays(m, self.matrix)
        self._status(m)
        self._trace(m)
        return m
