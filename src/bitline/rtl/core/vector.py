"""The vector unit: it fetches what has changed since the last beat, computes, and writes.

It makes one access in a cycle. An operand that is the same as in the last beat, such as a
channel's bias, stays in the lanes.
"""

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value, signed

from bitline.hardware.isa import instructions as isa
from bitline.hardware.words.fields import DTYPES, OPERANDS
from bitline.hardware.words.pipeline import DIVIDE_CYCLES
from bitline.hardware.words.shape import CoreShape
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.lanes import FUNCTIONS, NARROW, ROUNDINGS, WIDE, Lane, Orders
from bitline.rtl.core.memories import Port
from bitline.rtl.core.parts import (
    IMMEDIATE,
    REGISTER,
    any_of,
    chosen,
    data_register,
    delayed,
    extended,
    first_asking,
    item_shift,
    lanes_between,
    picked,
    widened,
    wire,
)
from bitline.rtl.core.walker import Operand, Walker

_TABLE = 1  # the place of a LUT's table among the operands that are read
_ITEM_SHIFTS = range(4)


class _Beat:
    """A beat in one stage of the pipeline."""

    def __init__(self, stage: str, shape: CoreShape) -> None:
        flags = "valid", "is_first_term", "is_last_term", "is_last"
        self.valid, self.is_first_term, self.is_last_term, self.is_last = (
            Signal(name=f"{stage}_{flag}") for flag in flags
        )
        self.address = Signal(shape.local_address_bits, name=f"{stage}_address")
        self.first = Signal(range(shape.lanes + 1), name=f"{stage}_first")
        self.stop = Signal.like(self.first, name=f"{stage}_stop")
        self.bits = Cat(*vars(self).values())


class _Access:
    """A read whose data goes into the lanes."""

    def __init__(self, stage: str, shape: CoreShape) -> None:
        self.operands = Signal(OPERANDS - 1, name=f"{stage}_operands")  # a bit for the one it is
        self.dtype = Signal(range(len(DTYPES)), name=f"{stage}_dtype")
        self.adjacent = Signal(name=f"{stage}_adjacent")
        self.from_register = Signal(name=f"{stage}_from_register")
        self.lanes = Signal(shape.lanes, name=f"{stage}_lanes")  # which take it
        self.inside = Signal(shape.lanes, name=f"{stage}_inside")  # the others take padding
        self.bits = Cat(*vars(self).values())


class Vector(Elaboratable):
    def __init__(self, shape: CoreShape) -> None:
        self._shape, self.fields = shape, Fields("vector", shape)
        fields, slots, bits = self.fields, shape.slots("vector"), shape.local_address_bits
        self._walker = Walker(fields, slots, OPERANDS, bits, {0: "chunk"}, shape.lanes)
        self._result, *self._sources = self._walker.operands
        self._values = [
            fields.add(f"operand{n}_value", signed(WIDE)).now for n in range(1, OPERANDS)
        ]
        self._level = fields.add("level", range(slots)).now  # a REDUCE sums the slots inside it
        self._entries, self._pitch = (fields.add(x, bits + 1).now for x in ("length", "pitch"))
        self._offset = fields.add("offset", signed(NARROW)).now
        low, high = (fields.add(x, signed(WIDE)).now for x in ("low", "high"))
        self._orders = Orders(
            fields.opcode.now,
            fields.add("fn", range(len(FUNCTIONS))).now,
            fields.add("rounding", range(len(ROUNDINGS))).now,
            zero=fields.add("zero", signed(WIDE)).now,
            low=low,
            high=high,
            is_crossed=low > high,
            keeps=fields.add("keep", signed(NARROW)).now > 0,
            moves=Signal(name="moves"),
            division_cycle=Signal(range(DIVIDE_CYCLES + 2), name="division_cycle"),
            has_term=Signal(name="has_term"),
            is_first_term=Signal(name="is_first_term"),
        )
        widths = (WIDE if lane < shape.wide_lanes else NARROW for lane in range(shape.lanes))
        self._lanes = [Lane(self._orders, width) for width in widths]
        size_bytes = max(shape.shared_bytes, shape.register_bytes)
        self.read = Port("vector_read", shape, size_bytes)
        self.write = Port("vector_write", shape, size_bytes)

    def _lanes_in_a_read(self, source: Operand) -> Value:
        shape = self._shape

        def through(port_bytes: int) -> Value:
            by_size = [Const(min(port_bytes >> shift, shape.lanes)) for shift in _ITEM_SHIFTS]
            return picked(item_shift(source.dtype), by_size)

        ports = through(shape.register_bytes), through(shape.shared_bytes)
        return Mux(source.adjacent, Mux(source.space == REGISTER, *ports), shape.lanes)

    def _fetch_operands(self, m: Module, access: _Access) -> tuple[Value, Value]:
        """Read each operand that has moved. Return whether any is left, and whether this is all."""
        shape, walker, read = self._shape, self._walker, self.read
        fetched = Signal(len(self._sources))
        piece = Signal(range(shape.lanes + 1))
        wanted = [
            x.moved & (x.space != IMMEDIATE) & ~done for x, done in zip(self._sources, fetched)
        ]
        wanted[_TABLE] &= ~self._orders.is_a(isa.Lut)
        turns = first_asking(m, "fetches", wanted)

        def of_turn(part: str) -> Value:
            return wire(
                m, f"fetched_{part}", chosen(zip(turns, (getattr(x, part) for x in self._sources)))
            )

        space, dtype, adjacent = of_turn("space"), of_turn("dtype"), of_turn("adjacent")
        # A port may be too narrow for all lanes, which then come in pieces. `piece` counts lanes.
        ends = [piece + self._lanes_in_a_read(x) for x in self._sources]
        beyond = wire(m, "beyond", chosen(zip(turns, ends)))
        is_whole = wire(m, "is_whole", chosen(zip(turns, (x >= walker.lanes for x in ends))))
        m.d.comb += [
            read.valid.eq(walker.busy & self._orders.moves & any_of(wanted)),
            read.space.eq(space),
            read.address.eq(of_turn("address") + (piece << item_shift(dtype))),
            access.operands.eq(Mux(read.granted, Cat(turns), 0)),
            access.dtype.eq(dtype),
            access.adjacent.eq(adjacent),
            access.from_register.eq(space == REGISTER),
            access.lanes.eq(lanes_between(piece, beyond, shape.lanes)),
            access.inside.eq(lanes_between(of_turn("first"), of_turn("stop"), shape.lanes)),
        ]
        with m.If(read.granted & any_of(wanted)):
            m.d.sync += piece.eq(Mux(is_whole, 0, beyond))
            m.d.sync += fetched.eq(fetched | Mux(is_whole, Cat(turns), 0))
        with m.If(walker.advance):
            m.d.sync += fetched.eq(0)
        return any_of(wanted), read.granted & is_whole & (Cat(wanted) == Cat(turns))

    def _look_up(self, m: Module, access: _Access, has_source: Value, next_a: Value) -> Value:
        """Read a LUT's entries, a lane at a time. Return whether this is the last.

        Each place is worked out a cycle ahead. The first is from `next_a`, as lane 0 takes that.
        """
        walker, table, lanes = self._walker, self._sources[_TABLE], self._shape.lanes
        lane = Signal(range(lanes + 1), name="table_lane")
        is_reading = Signal()
        place = data_register(signed(WIDE + 1), "table_place")
        held = Mux(place < 0, 0, Mux(place >= self._entries, self._entries - 1, place))
        entry = wire(m, "table_entry", held[: len(self._entries)])
        m.d.comb += is_reading.eq(walker.busy & self._orders.is_a(isa.Lut) & has_source)
        with m.If(is_reading):
            m.d.comb += [
                self.read.valid.eq(self._orders.moves),
                self.read.space.eq(table.space),
                self.read.address.eq(table.address + entry * self._pitch),
                access.operands.eq(self.read.granted << _TABLE),
                access.dtype.eq(table.dtype),
                access.from_register.eq(table.space == REGISTER),
                access.lanes.eq(1 << lane),
                access.inside.eq(-1),
            ]
        is_last = lane + 1 == walker.lanes
        with m.If(is_reading & self.read.granted):
            m.d.sync += lane.eq(Mux(is_last, 0, lane + 1))
        following = picked(lane, [x.a for x in self._lanes[1:]] or [next_a])
        with m.If(~is_reading | self.read.granted):
            m.d.sync += place.eq(Mux(is_reading & ~is_last, following, next_a) + self._offset)
        return is_reading & self.read.granted & is_last

    def _element(self, data: Value, access: _Access, lane: int) -> Value:
        """Return a lane's bytes of what was read, and whatever follows them."""
        shape, bits = self._shape, len(self._lanes[lane].a)

        def at(shift: int) -> Value:
            ports = shape.register_bytes, shape.shared_bytes
            of_register, of_shared = (
                data[8 * ((lane << shift) % x) :][: 8 << shift] for x in ports
            )
            return Mux(access.from_register, of_register, of_shared)

        by_size = [at(shift) for shift in _ITEM_SHIFTS if 8 << shift <= bits]
        return Mux(access.adjacent, picked(item_shift(access.dtype), by_size), data[:bits])

    def _unpack(self, m: Module, access: _Access) -> Value:
        """Give the lanes their operands. Return the `a` that lane 0 has in the next cycle."""
        data, next_operands = self.read.held_data(m), []
        for number, lane in enumerate(self._lanes):
            raw = wire(m, f"lane{number}_bytes", self._element(data, access, number))
            element = Signal.like(lane.a, name=f"lane{number}_element")
            m.d.comb += element.eq(extended(access.dtype, raw))
            for n, given in enumerate((lane.a, lane.b, lane.c, lane.d)):
                held = data_register(given.shape(), f"lane{number}_operand{n + 1}")
                # An operand's value is the immediate itself, or else what pads its view.
                is_immediate = self._sources[n].space == IMMEDIATE
                is_read = access.inside[number] & ~is_immediate
                arrives = self._orders.moves & access.operands[n] & access.lanes[number]
                new = Mux(is_read, element, self._values[n][: len(held)].as_signed())
                next_operands.append(Mux(arrives | is_immediate, new, held))
                with m.If(arrives | is_immediate):
                    m.d.sync += held.eq(new)
                m.d.comb += given.eq(held)
        return next_operands[0]

    def _write(self, m: Module, beat: _Beat) -> Value:
        """Pack the lanes' results and write them. Return whether the memory keeps them waiting."""
        write = self.write
        shift = item_shift(self._result.dtype)
        written = Signal()
        results = [lane.result for lane in self._lanes]
        is_bool = self._result.dtype == DTYPES.index("bool")
        packed = [Cat(Mux(is_bool, x != 0, x[:8]) for x in results)]
        packed += [Cat(x[: 8 << n] for x in results if 8 << n <= len(x)) for n in _ITEM_SHIFTS[1:]]
        inside = wire(m, "written_lanes", lanes_between(beat.first, beat.stop, len(results)))
        masks = [Cat(bit.replicate(1 << n) for bit in inside) for n in _ITEM_SHIFTS]
        m.d.comb += [
            write.valid.eq(beat.valid & beat.is_last_term & ~written),
            write.space.eq(self._result.space),
            write.address.eq(beat.address),
            write.data.eq(picked(shift, [widened(x, len(write.data)) for x in packed])),
            write.mask.eq(picked(shift, [widened(x, len(write.mask)) for x in masks])),
        ]
        m.d.sync += written.eq(~self._orders.moves & (written | write.granted))
        return write.valid & ~write.granted

    def elaborate(self, _: object) -> Module:
        m, walker, orders, fields = Module(), self._walker, self._orders, self.fields
        m.submodules.fields, m.submodules.walker = fields, walker
        for number, lane in enumerate(self._lanes):
            m.submodules[f"lane{number}"] = lane
        stages = "fetch", "arrive", "first", "second", "write"
        fetch, *later = beats = [_Beat(stage, self._shape) for stage in stages]
        asked, arriving = _Access("asked", self._shape), _Access("arriving", self._shape)
        is_wanting, completes = self._fetch_operands(m, asked)
        is_starting = delayed(m, "is_starting", fields.take)  # as immediates enter the lanes
        has_source = ~is_wanting & ~arriving.operands[0] & ~is_starting
        has_entries = self._look_up(m, asked, has_source, self._unpack(m, arriving))
        is_complete = Mux(orders.is_a(isa.Lut), has_entries, completes | ~is_wanting)
        reduces = orders.is_a(isa.Reduce)
        m.d.comb += [
            walker.lanes.eq(walker.counts[0]),
            walker.advance.eq(walker.busy & orders.moves & is_complete),
            fetch.valid.eq(walker.advance),
            fetch.is_first_term.eq(walker.begins(self._level)),
            fetch.is_last_term.eq(~reduces | walker.ends(self._level)),
            fetch.is_last.eq(walker.last),
            fetch.address.eq(self._result.address),
            fetch.first.eq(self._result.first),
            fetch.stop.eq(self._result.stop),
        ]
        with m.If(orders.moves):
            m.d.sync += arriving.bits.eq(asked.bits)
            m.d.sync += [beat.bits.eq(before.bits) for before, beat in zip(beats, later)]

        _, first, second, write = later
        cycle = orders.division_cycle
        divides = first.valid & orders.computes("div", "rem") & (cycle <= DIVIDE_CYCLES)
        m.d.sync += cycle.eq(Mux(orders.moves, 0, cycle + divides))
        is_empty = ~walker.busy & ~any_of(beat.valid for beat in later)
        m.d.comb += [
            orders.moves.eq(~divides & ~self._write(m, write)),
            orders.has_term.eq(second.valid),
            orders.is_first_term.eq(second.is_first_term),
            fields.done.eq(orders.moves & write.valid & write.is_last),
            # The next instruction may read what this one writes.
            fields.take.eq(fields.pending & is_empty),
        ]
        return m
