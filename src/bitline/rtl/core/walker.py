"""An engine's address generator. It follows a walk, a beat at a time."""

from collections.abc import Mapping, Sequence

from amaranth import Cat, Elaboratable, Module, Mux, Signal, Value

from bitline.hardware.words.fields import GUARDS, MODE_BITS
from bitline.rtl.core.fields import Field, Fields
from bitline.rtl.core.parts import any_of, chosen, item_shift, wire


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
        self.steps = [fields.add(f"{name}_step{slot}", bits).now for slot in range(slots)]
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
        self.steps = [fields.add(f"{name}_step{slot}", bits).now for slot in range(slots)]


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
        self._sizes = [fields.add(f"size{slot}", bits + 1, usual=1) for slot in range(slots)]
        self._chunks = {s: fields.add(name, lane_count, usual=1).now for s, name in chunks.items()}
        self._guards = [_Guard(fields, number, slots, bits + 2) for number in range(GUARDS)]
        self.operands = [Operand(fields, n, slots, bits, most_lanes) for n in range(operands)]
        self.advance = Signal()
        self.lanes = Signal(lane_count)
        self.busy = Signal()
        self.counts = {slot: Signal(lane_count, name=f"count{slot}") for slot in chunks}
        self.at_first = Signal(slots)  # a bit for each slot that is at its first element
        self.at_last = Signal(slots)

    def _inside(self, flags: Value, level: Value) -> Value:
        return Cat(flag | (level >= slot) for slot, flag in enumerate(flags)).all()

    def begins(self, level: Value) -> Value:
        """Tell whether this is the first beat of all slots inside that one."""
        return self._inside(self.at_first, level)

    def ends(self, level: Value) -> Value:
        return self._inside(self.at_last, level)

    @property
    def last(self) -> Value:
        return self.at_last.all()

    def _count(self, m: Module) -> tuple[list[Signal], list[Signal]]:
        """Return, for each slot, whether the next beat steps it, and whether it moves it at all."""
        steps, moves = [], []
        for slot, size in enumerate(self._sizes):
            left = Signal.like(size.now, name=f"left{slot}")
            chunk = self._chunks.get(slot, 1)
            m.d.comb += self.at_last[slot].eq(left <= chunk)
            if slot in self.counts:
                m.d.comb += self.counts[slot].eq(Mux(self.at_last[slot], left, chunk))
            moves.append(wire(m, f"moves{slot}", self.at_last[slot + 1 :].all()))
            steps.append(wire(m, f"steps{slot}", moves[slot] & ~self.at_last[slot]))
            with m.If(self._take):
                m.d.sync += [left.eq(size.next), self.at_first[slot].eq(1)]
            with m.Elif(self.advance & moves[slot]):
                m.d.sync += left.eq(Mux(steps[slot], left - chunk, size.now))
                m.d.sync += self.at_first[slot].eq(~steps[slot])
        return steps, moves

    def _pointer(
        self,
        m: Module,
        of: Operand | _Guard,
        steps: Sequence[Signal],
        moves: Sequence[Signal],
    ) -> Signal:
        """Return a number that grows with each slot. It is saved where each slot last stepped."""
        start: Field = of.start
        saved = [Signal.like(start.next, name=f"{of.name}_saved{n}") for n in range(len(steps))]
        grown = wire(
            m, f"{of.name}_grown", chosen(zip(steps, saved)) + chosen(zip(steps, of.steps))
        )
        if isinstance(of, Operand):
            grown = wire(m, f"{of.name}_wrapped", Mux(grown >= of.span, grown - of.span, grown))
        for pointer, moved in zip(saved, moves):
            with m.If(self._take):
                m.d.sync += pointer.eq(start.next)
            with m.Elif(self.advance & moved):
                m.d.sync += pointer.eq(grown)
        return saved[-1]

    def _held_to_lanes(self, number: Value) -> Value:
        held = Mux(number < 0, 0, Mux(number > self._most_lanes, self._most_lanes, number))
        return held[: len(self.lanes)]

    def _guarded(self, m: Module, guard: _Guard, pointer: Signal) -> tuple[Value, Value, Value]:
        """Return whether a guard bars the whole beat, or else its first lane and the one after."""
        place = pointer.as_signed()
        room = wire(m, f"{guard.name}_room", guard.length - place)
        bars = wire(m, f"{guard.name}_bars", ~guard.adjacent & ((place < 0) | (room <= 0)))
        first = wire(m, f"{guard.name}_first", self._held_to_lanes(-place))
        return bars, first, wire(m, f"{guard.name}_stop", self._held_to_lanes(room))

    def _place(
        self, m: Module, operand: Operand, offset: Signal, limits: Sequence[tuple[Value, ...]]
    ) -> None:
        bars, firsts, stops = zip(*limits)
        # A slot moves along one axis, so at most one of an operand's guards is adjacent.
        cuts = [operand.guards[n] & guard.adjacent for n, guard in enumerate(self._guards)]
        stop = wire(m, f"{operand.name}_cut", chosen(zip(cuts, stops)))
        stop = Mux(any_of(cuts) & (stop < self.lanes), stop, self.lanes)
        m.d.comb += operand.first.eq(chosen(zip(cuts, firsts)))
        m.d.comb += operand.stop.eq(Mux((operand.guards & Cat(bars)).any(), 0, stop))
        # A beat may start in padding before a ring's first row, which has wrapped to its end.
        wraps = offset + (operand.first << item_shift(operand.dtype)) >= operand.span
        m.d.comb += operand.address.eq(operand.base + offset - Mux(wraps, operand.span, 0))

    def elaborate(self, _: object) -> Module:
        m = Module()
        steps, moves = self._count(m)
        with m.If(self._take):
            m.d.sync += self.busy.eq(1)
        with m.Elif(self.advance & self.last):
            m.d.sync += self.busy.eq(0)
        limits = [self._guarded(m, x, self._pointer(m, x, steps, moves)) for x in self._guards]
        for operand in self.operands:
            self._place(m, operand, self._pointer(m, operand, steps, moves), limits)
            m.d.comb += operand.moved.eq(self.begins(operand.deepest))
        return m
