"""An engine's address generator. It follows a walk, a beat at a time."""

from collections.abc import Mapping, Sequence

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value
from amaranth.lib.memory import Memory

from bitline.hardware.words.fields import GUARDS, MODE_BITS
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.parts import any_of, chosen, data_register, item_shift, wire


def _mode_part(mode: Value, wanted: str) -> Value:
    names = list(MODE_BITS)
    first = sum(MODE_BITS[name] for name in names[: names.index(wanted)])
    return mode[first : first + MODE_BITS[wanted]]


class Operand:
    """Where an operand's elements of this beat are.

    Those of the lanes from `first` up to `stop` lie in its buffer, and the others are padding.
    """

    def __init__(self, fields: Fields, number: int, slots: int, bits: int, lanes: int) -> None:
        self.name = name = f"operand{number}"
        mode = fields.add(f"{name}_mode", sum(MODE_BITS.values())).now
        self.space, self.dtype = _mode_part(mode, "space"), _mode_part(mode, "dtype")
        self.adjacent = _mode_part(mode, "adjacent")  # if not, all lanes take one element
        self.deepest, self.guards = _mode_part(mode, "deepest"), _mode_part(mode, "guards")
        self.start = fields.add(f"{name}_address", bits, is_kept=False)
        self.base = fields.add(f"{name}_base", bits).now  # of a ring that turns
        self.span = fields.add(f"{name}_span", bits).now  # its bytes, or 0 for no such ring
        self.steps = fields.add_table(f"{name}_step", slots, bits)
        self.address = Signal(bits, name=f"{name}_at")
        self.moved = Signal(name=f"{name}_moved")  # since the last beat
        self.first = Signal(range(lanes + 1), name=f"{name}_first")
        self.stop = Signal(range(lanes + 1), name=f"{name}_stop")


class _Guard:
    """A coordinate that may stray into padding."""

    def __init__(self, fields: Fields, number: int, slots: int, bits: int) -> None:
        self.name = name = f"guard{number}"
        self.start = fields.add(f"{name}_start", bits, is_kept=False)
        self.length = fields.add(f"{name}_length", bits - 1).now
        self.adjacent = fields.add(f"{name}_adjacent", 1).now  # it grows from lane to lane
        self.steps = fields.add_table(f"{name}_step", slots, bits)


def _exceeds(number: Value, small: Value | int, bits: int) -> Value:
    """Compare with what has only so many bits, which needs no long chain of carries."""
    if isinstance(small, int) and small == (1 << bits) - 1:  # which lint would call constant
        return number[bits:].any()
    return number[bits:].any() | (number[:bits] > small)


class Walker(Elaboratable):
    """Counts through nested slots, outermost first, and starts as its engine takes its fields.

    `chunks` names, by slot, the field that holds how many of its elements a beat takes. The engine
    says in `lanes` how many lanes a beat has.
    """

    def __init__(
        self,
        fields: Fields,
        slots: int,
        operands: int,
        bits: int,
        chunks: Mapping[int, str],
        most_lanes: int,
    ) -> None:
        self._take, self._most_lanes = fields.take, most_lanes
        lane_count = range(most_lanes + 1)
        self._sizes = fields.add_table("size", slots, bits + 1, usual=1)
        self._chunked_sizes = {x: fields.add(f"size{x}", bits + 1, usual=1) for x in chunks}
        self._chunks = {s: fields.add(name, lane_count, usual=1).now for s, name in chunks.items()}
        self._guards = [_Guard(fields, number, slots, bits + 2) for number in range(GUARDS)]
        self.operands = [Operand(fields, n, slots, bits, most_lanes) for n in range(operands)]
        self.advance = Signal()
        self.lanes = Signal(lane_count)
        self.busy = Signal()
        self.counts = {slot: Signal(lane_count, name=f"count{slot}") for slot in chunks}
        self.at_first = Signal(slots)  # a bit for each slot that is at its first element
        self.at_last = Signal(slots)
        self._stepping = Signal(range(slots), name="stepping")  # the slot that the next beat steps

    def _inside(self, flags: Value, level: Value) -> Value:
        return Cat(flags[slot] | (level >= slot) for slot in range(1, len(flags))).all()

    def begins(self, level: Value) -> Value:
        """Tell whether this is the first beat of all slots inside that one."""
        return self._inside(self.at_first, level)

    def ends(self, level: Value) -> Value:
        return self._inside(self.at_last, level)

    @property
    def last(self) -> Value:
        return self.at_last.all()

    def _count_chunks(self, m: Module, slot: int, steps: Value, moves: Value) -> None:
        size, chunk = self._chunked_sizes[slot], self._chunks[slot]
        left = Signal.like(size.now, name=f"left{slot}")
        m.d.comb += self.at_last[slot].eq(~_exceeds(left, chunk, len(chunk)))
        m.d.comb += self.counts[slot].eq(Mux(self.at_last[slot], left, chunk))
        with m.If(self._take):
            m.d.sync += left.eq(size.next)
        with m.Elif(self.advance & moves):
            m.d.sync += left.eq(Mux(steps, left - chunk, size.now))

    def _count_down(self, m: Module, is_fresh: Value) -> Value:
        """Count the slot that steps, and tell whether it will then have more to go."""
        sizes, slots = self._sizes, len(self.at_last)
        m.submodules.left = memory = Memory(shape=len(sizes.entry), depth=slots, init=[])
        read, write = memory.read_port(domain="comb"), memory.write_port()
        left = wire(m, "elements_left", Mux(is_fresh, sizes.entry, read.data))
        m.d.comb += [x.eq(self._stepping) for x in (sizes.place, read.addr, write.addr)]
        m.d.comb += [write.en.eq(self.advance), write.data.eq(left - 1)]
        return wire(m, "goes_on", _exceeds(left, 2, 2))

    def _count(self, m: Module) -> Signal:
        """Move the slots on. Return the place of the saved pointers from which the step goes.

        Those are the ones of the innermost slot that has stepped, among this and those around it.
        If none has, they are the first pointers, whose place is after those of all slots.
        """
        slots, is_long = range(len(self.at_last)), self._sizes.given
        moves = [wire(m, f"moves{n}", self.at_last[n + 1 :].all()) for n in slots]
        steps = [wire(m, f"steps{n}", moves[n] & ~self.at_last[n]) for n in slots]
        m.d.comb += self._stepping.eq(chosen(zip(steps, slots)))
        goes_on = self._count_down(m, chosen(zip(steps, self.at_first)))
        origin = Signal(range(len(slots) + 1), init=len(slots))
        for slot in slots:
            has_more = Signal(name=f"has_more{slot}")
            with m.If(self._take):
                m.d.sync += [self.at_first[slot].eq(1), has_more.eq(is_long.next[slot])]
            with m.Elif(self.advance & moves[slot]):
                m.d.sync += self.at_first[slot].eq(~steps[slot])
                m.d.sync += has_more.eq(Mux(steps[slot], goes_on, is_long.now[slot]))
            if slot in self._chunks:
                self._count_chunks(m, slot, steps[slot], moves[slot])
            else:
                m.d.comb += self.at_last[slot].eq(~has_more)
            with m.If(~self.at_first[slot] & ~self.at_last[slot:].all()):
                m.d.comb += origin.eq(slot)
        return origin

    def _pointer(self, m: Module, of: Operand | _Guard, origin: Signal) -> tuple[Signal, Signal]:
        """Return a number that grows with each slot, and what it will be in the next beat.

        It is saved where each slot last stepped.
        """
        slots, bits = len(self.at_last), len(of.start.next)
        pointer = data_register(bits, f"{of.name}_pointer")
        m.submodules[f"{of.name}_saved"] = saved = Memory(shape=bits, depth=slots + 1, init=[])
        read, write = saved.read_port(domain="comb"), saved.write_port()
        grown = wire(m, f"{of.name}_grown", read.data + of.steps.entry)
        if isinstance(of, Operand):
            beyond = wire(m, f"{of.name}_beyond", grown - of.span)
            grown = Mux(beyond[-1], grown, beyond)
        m.d.comb += [
            of.steps.place.eq(self._stepping),
            read.addr.eq(origin),
            write.en.eq(self._take | self.advance),
            write.addr.eq(Mux(self.busy, self._stepping, slots)),
            write.data.eq(Mux(self.busy, grown, of.start.next)),
        ]
        with m.If(write.en):
            m.d.sync += pointer.eq(write.data)
        return pointer, write.data

    def _held_to_lanes(self, number: Value) -> Value:
        most, bits = self._most_lanes, len(self.lanes)
        return Mux(number[-1], 0, Mux(_exceeds(number, most, bits), most, number[:bits]))

    def _guarded(self, m: Module, guard: _Guard, origin: Signal) -> tuple[Value, Value, Value]:
        """Return whether a guard bars the whole beat, or else its first lane and the one after."""
        pointer, coming = self._pointer(m, guard, origin)
        place, bits = pointer.as_signed(), len(self.lanes)
        room = wire(m, f"{guard.name}_room", guard.length - place)
        is_outside = place[-1] | room[-1] | ~room.any()
        bars = wire(m, f"{guard.name}_bars", ~guard.adjacent & is_outside)
        # Only a place just below 0 needs negating. Further below, all lanes are padding.
        near = self._held_to_lanes(-Cat(coming[:bits], 1).as_signed())
        before = Mux(coming[bits:].all(), near, self._most_lanes)
        first = data_register(bits, f"{guard.name}_first")  # a beat ahead, as addresses wait for it
        with m.If(self._take | self.advance):
            m.d.sync += first.eq(Mux(coming[-1], before, 0))
        return bars, first, wire(m, f"{guard.name}_stop", self._held_to_lanes(room))

    def _place(
        self, m: Module, operand: Operand, offset: Signal, limits: Sequence[tuple[Value, ...]]
    ) -> None:
        bars, firsts, stops = zip(*limits)
        # A slot moves along one axis, so at most one of an operand's guards is adjacent.
        cuts = [operand.guards[n] & guard.adjacent for n, guard in enumerate(self._guards)]
        stop = wire(m, f"{operand.name}_cut", chosen(zip(cuts, stops)))
        stop = Mux(any_of(cuts) & (stop < self.lanes), stop, self.lanes)
        first = wire(m, f"{operand.name}_skipped", chosen(zip(cuts, firsts)))
        m.d.comb += operand.first.eq(Mux(first < self.lanes, first, self.lanes))
        m.d.comb += operand.stop.eq(Mux((operand.guards & Cat(bars)).any(), 0, stop))
        # A beat may start in padding before a ring's first row, which has wrapped to its end.
        skipped = first[: len(self.lanes)] << item_shift(operand.dtype)
        over, bits = wire(m, f"{operand.name}_over", offset - operand.span), len(skipped)
        reaches = (over >> bits).all() & ((over & (1 << bits) - 1)[:bits] + skipped)[bits]
        m.d.comb += operand.address.eq(operand.base + Mux(~over[-1] | reaches, over, offset))

    def elaborate(self, _: object) -> Module:
        m = Module()
        origin = self._count(m)
        with m.If(self._take):
            m.d.sync += self.busy.eq(1)
        with m.Elif(self.advance & self.last):
            m.d.sync += self.busy.eq(0)
        limits = [self._guarded(m, guard, origin) for guard in self._guards]
        for operand in self.operands:
            offset, _ = self._pointer(m, operand, origin)
            self._place(m, operand, offset, limits)
            m.d.comb += operand.moved.eq(self.begins(operand.deepest))
        return m
