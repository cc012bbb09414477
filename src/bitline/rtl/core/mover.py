"""The engine that moves data. One is the core's DMA, and another its end of the host's link."""

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value, signed
from amaranth.lib.fifo import SyncFIFO

from bitline.hardware.isa.instructions import Gather
from bitline.hardware.words.shape import CoreShape
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.memories import Port
from bitline.rtl.core.parts import (
    ARRAYS,
    GLOBAL,
    IMMEDIATE,
    LINK,
    REGISTER,
    SHARED,
    SPACE_BITS,
    extended,
    item_shift,
    lanes_between,
    picked,
    wire,
)
from bitline.rtl.core.walker import Walker


class Channel:
    """Requests to what lies outside: `global`, or the host if `is_link`.

    A request is for the bytes of the lanes from `first` up to `stop`, where lane 0 is at `address`.
    It goes when `valid` and `ready` are both set.
    """

    def __init__(self, name: str, shape: CoreShape) -> None:
        self.valid = Signal(name=f"{name}_valid")
        self.ready = Signal(name=f"{name}_ready")
        self.is_link = Signal(name=f"{name}_is_link")
        self.address = Signal(shape.address_bits, name=f"{name}_address")
        self.first = Signal(range(shape.beat_bytes + 1), name=f"{name}_first")
        self.stop = Signal.like(self.first, name=f"{name}_stop")
        self.data = Signal(8 * shape.beat_bytes, name=f"{name}_data")


class _Beat:
    """What a beat's write needs to know, once its data has come."""

    def __init__(self, name: str, shape: CoreShape) -> None:
        self.source = Signal(SPACE_BITS, name=f"{name}_source")
        self.target = Signal(SPACE_BITS, name=f"{name}_target")
        self.address = Signal(shape.address_bits, name=f"{name}_address")
        edges = "read_first", "read_stop", "first", "stop"
        self.edges = [Signal(range(shape.beat_bytes + 1), name=f"{name}_{x}") for x in edges]
        self.is_index = Signal(name=f"{name}_is_index")
        self.is_last = Signal(name=f"{name}_is_last")
        self.bits = Cat(
            self.source, self.target, self.address, *self.edges, self.is_index, self.is_last
        )


def _is_local(space: Value) -> Value:
    return space.matches(SHARED, REGISTER)


def _is_far(space: Value) -> Value:
    return space.matches(GLOBAL, LINK)


class Mover(Elaboratable):
    """It asks for beats ahead of their writes, which hides the latency of `global`."""

    def __init__(self, name: str, shape: CoreShape) -> None:
        self._shape, self.fields = shape, Fields(name, shape)
        slots, bits = shape.slots(name), shape.address_bits
        self._walker = Walker(self.fields, slots, 3, bits, {slots - 1: "chunk"}, shape.beat_bytes)
        self._can_gather = name == "dma"  # if not, synthesis drops all that serves it
        self._fill = self.fields.add("operand1_value", 64).now
        self._overlaps = self.fields.add("overlaps", 1)
        self._rows = self.fields.add("length", bits).now  # among which a GATHER picks
        self._pitch = self.fields.add("pitch", bits).now
        self.read = Port(f"{name}_local_read", shape, shape.beat_bytes)
        self.write = Port(f"{name}_local_write", shape, shape.beat_bytes)
        self.far_read = Channel(f"{name}_read", shape)  # whose answers come in order
        self.answer_valid = Signal(name=f"{name}_answer_valid")
        self.answer_ready = Signal(name=f"{name}_answer_ready")
        self.far_write = Channel(f"{name}_write", shape)
        self.cells_valid = Signal(name=f"{name}_cells_valid")  # `far_write` is for the arrays
        self.cells_ready = Signal(name=f"{name}_cells_ready")
        self.fault = Signal(name=f"{name}_fault")  # an index lay beyond its table

    def _ask(self, m: Module, beats: SyncFIFO, row_offset: Signal, has_index: Signal) -> None:
        walker, beat = self._walker, _Beat("asked", self._shape)
        result, source, indices = walker.operands
        asked_index = Signal()
        gathers = (self.fields.opcode.now == Gather.opcode) & self._can_gather
        needs_index = wire(m, "needs_index", gathers & indices.moved & ~has_index)
        shift = item_shift(source.dtype)
        edges = [x << shift for x in (source.first, source.stop, result.first, result.stop)]
        m.d.comb += [
            beat.source.eq(Mux(needs_index, indices.space, source.space)),
            beat.target.eq(Mux(needs_index, IMMEDIATE, result.space)),
            beat.address.eq(result.address),
            *(edge.eq(value) for edge, value in zip(beat.edges, edges)),
            beat.is_index.eq(needs_index),
            beat.is_last.eq(walker.last & ~needs_index),
        ]
        with m.If(needs_index):
            m.d.comb += [beat.edges[0].eq(0), beat.edges[1].eq(1 << item_shift(indices.dtype))]
        address = Mux(needs_index, indices.address, source.address + Mux(gathers, row_offset, 0))
        may_ask = wire(m, "may_ask", walker.busy & beats.w_rdy & ~(needs_index & asked_index))
        # The data of a local read has only one place to wait in.
        is_next = (beats.level == 0) | ((beats.level == 1) & beats.r_en)
        far = self.far_read
        asks = self.read.granted | (far.valid & far.ready) | (may_ask & (beat.source == IMMEDIATE))
        m.d.comb += [
            self.read.valid.eq(may_ask & is_next),
            self.read.space.eq(beat.source),
            self.read.address.eq(address),
            far.valid.eq(may_ask & _is_far(beat.source)),
            far.is_link.eq(beat.source == LINK),
            far.address.eq(address),
            far.first.eq(beat.edges[0]),
            far.stop.eq(beat.edges[1]),
            beats.w_data.eq(beat.bits),
            beats.w_en.eq(asks),
            walker.advance.eq(asks & ~needs_index),
            walker.lanes.eq(*walker.counts.values()),
        ]
        with m.If(asks):
            m.d.sync += asked_index.eq(needs_index)
        with m.If(walker.advance):
            m.d.sync += has_index.eq(0)

    def _padded(self, m: Module, beat: _Beat, data: Value) -> Value:
        lanes, shift = self._shape.beat_bytes, item_shift(self._walker.operands[1].dtype)
        patterns = [self._fill[: 8 << n].replicate(8 >> n) for n in range(4)]
        fill = wire(m, "fill", picked(shift, patterns))
        is_read = wire(m, "is_read", lanes_between(beat.edges[0], beat.edges[1], lanes))
        return Cat(
            Mux(is_read[n], data.word_select(n, 8), fill.word_select(n % 8, 8))
            for n in range(lanes)
        )

    def _write(self, m: Module, beats: SyncFIFO, beat: _Beat) -> Signal:
        """Write the oldest beat once its data is there, and return that data."""
        write, far, is_far = self.write, self.far_write, _is_far(beat.source)
        came = wire(m, "came", Mux(is_far, self.far_read.data, self.read.held_data(m)))
        has_data = wire(m, "has_data", beats.r_rdy & (~is_far | self.answer_valid))
        data = wire(m, "moved_data", self._padded(m, beat, came))
        first, stop = beat.edges[2:]
        written = write.granted | (far.valid & far.ready) | (self.cells_valid & self.cells_ready)
        m.d.comb += [
            beat.bits.eq(beats.r_data),
            write.valid.eq(has_data & _is_local(beat.target)),
            write.space.eq(beat.target),
            write.address.eq(beat.address),
            write.data.eq(data),
            write.mask.eq(lanes_between(first, stop, self._shape.beat_bytes)),
            far.valid.eq(has_data & _is_far(beat.target)),
            far.is_link.eq(beat.target == LINK),
            far.address.eq(beat.address),
            far.first.eq(first),
            far.stop.eq(stop),
            far.data.eq(data),
            self.cells_valid.eq(has_data & (beat.target == ARRAYS)),
            beats.r_en.eq(written | (has_data & (beat.target == IMMEDIATE))),
            self.answer_ready.eq(beats.r_en & is_far),
            self.fields.done.eq(beats.r_en & beat.is_last),
        ]
        return came

    def _pick_row(self, m: Module, arrives: Value, data: Value, row_offset: Signal) -> Signal:
        """Turn a GATHER's index into an offset, and return a flag that is set once that is done."""
        index = Signal(signed(64))
        is_new = Signal()
        has_index = Signal()
        m.d.sync += is_new.eq(arrives)
        with m.If(arrives):
            m.d.sync += index.eq(extended(self._walker.operands[2].dtype, data))
        row = wire(m, "row", Mux(index < 0, index + self._rows, index))
        with m.If(is_new):
            m.d.sync += [row_offset.eq(row[: len(row_offset)] * self._pitch), has_index.eq(1)]
            m.d.sync += self.fault.eq(self.fault | (row < 0) | (row >= self._rows))
        return has_index

    def elaborate(self, _: object) -> Module:
        m, fields, oldest = Module(), self.fields, _Beat("oldest", self._shape)
        m.submodules.fields, m.submodules.walker = fields, self._walker
        m.submodules.beats = beats = SyncFIFO(width=len(oldest.bits), depth=self._shape.beats_ahead)
        row_offset = Signal(self._shape.address_bits)
        data = self._write(m, beats, oldest)
        index_arrives = beats.r_en & oldest.is_index & self._can_gather
        has_index = self._pick_row(m, index_arrives, data, row_offset)
        self._ask(m, beats, row_offset, has_index)
        may_follow = ~beats.r_rdy | (self._overlaps.now & self._overlaps.next)
        m.d.comb += fields.take.eq(fields.pending & ~self._walker.busy & may_follow)
        return m
