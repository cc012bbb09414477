"""A sequencer: it runs the words of several queues, and gives their instructions to one engine.

A queue runs until a wait is not met, and then sleeps until that counter changes. After each
instruction it makes way for any other queue that is awake.
"""

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value, signed
from amaranth.lib.fifo import SyncFIFO
from amaranth.lib.memory import Memory

from bitline.hardware.words import fields as names
from bitline.hardware.words.fields import Operation as Op
from bitline.hardware.words.pipeline import SIGNALS_AHEAD, WRAP_CYCLES
from bitline.hardware.words.shape import INDEX_BITS, NUMBER_BITS, OPERATION_BITS, CoreShape
from bitline.rtl.core.fields import Fields
from bitline.rtl.core.parts import (
    data_register,
    delayed,
    lanes_below,
    picked,
    widened,
    wire,
)

_TAG_BITS = 6  # to count the instructions that an engine has under way, twice over


def _rest(m: Module, name: str, partial: Value, digits: Value, divisor: Value) -> Value:
    """Go on with a long division by some more digits, and return what is then left."""
    for bit in reversed(range(len(digits))):
        doubled = Cat(digits[bit], partial)
        less = wire(m, f"{name}{bit}", doubled - divisor)
        partial = Mux(less < 0, doubled, less)[: len(divisor)]
    return partial


def _lowest_bit(bits: Value) -> Value:
    """Return the place of the lowest bit that is set, through a tree of multiplexers."""
    if len(bits) == 1:
        return Const(0, 0)
    place_bits = (len(bits) - 1).bit_length() - 1
    low, high = bits[: 1 << place_bits], bits[1 << place_bits :]
    place = Mux(low.any(), _lowest_bit(low), _lowest_bit(high)) if place_bits else Const(0, 0)
    return Cat(place, ~low.any())


class Sequencer(Elaboratable):
    def __init__(self, shape: CoreShape, queues: int, fields: Fields) -> None:
        self._shape, self._queues, self.fields = shape, queues, fields
        address, counter = range(shape.code_words), shape.target_bits
        # The loader gives each queue its first word.
        self.install = Signal()
        self.install_queue = Signal(range(max(queues, 2)))
        self.install_address = Signal(address)
        self.fetch = Signal()
        self.fetch_address = Signal(address)
        self.fetch_granted = Signal()
        self.fetched = Signal(shape.word_bits)  # a cycle after its grant
        self.counter = Signal(counter)
        self.counter_value = Signal(NUMBER_BITS)
        self.changed = Signal()
        self.changed_counter = Signal(counter)
        self.raises = Signal()
        self.raise_granted = Signal()
        self.raised_counter = Signal(counter)
        self.raised_value = Signal(NUMBER_BITS)
        self.finishes = Signal()
        self.busy = Signal()
        self.number = Signal(shape.constant_bits)  # of the instruction that is pending

        self._active = Signal(name="active")
        self._queue = Signal.like(self.install_queue, name="queue")
        self._awake = Signal(queues, name="awake")
        self._executes = Signal(name="executes")
        self._word = Signal(shape.word_bits, name="word")
        self._kept = data_register(shape.word_bits, "kept")  # the word of the last cycle
        self._accumulator = Signal(signed(NUMBER_BITS), name="accumulator")
        self._target = self._word[OPERATION_BITS:][: shape.target_bits]
        self._constant = self._word[OPERATION_BITS + shape.target_bits :].as_signed()

    def _is(self, *operations: Op) -> Value:
        return self._word[:OPERATION_BITS].matches(*map(int, operations))

    def _does(self, *operations: Op) -> Value:
        return self._executes & self._is(*operations)

    def _indices(self, m: Module, number: Value) -> tuple[Signal, Signal]:
        """Return the index that the word names, and whether its loop has another round."""
        count = names.inference_index(self._shape) + 1
        table = Memory(shape=count * INDEX_BITS, depth=self._queues, init=[])
        m.submodules.indices = table
        read, write = table.read_port(domain="comb"), table.write_port(granularity=INDEX_BITS)
        held = [read.data.word_select(n, INDEX_BITS) for n in range(count)]
        index = wire(m, "index", picked(self._target, [*held, 1]))
        following = wire(m, "following", (index + 1)[:INDEX_BITS])
        m.d.comb += [read.addr.eq(self._queue), write.addr.eq(self._queue)]
        with m.If(self.install):
            m.d.comb += [write.addr.eq(self.install_queue), write.en.eq(-1)]
        with m.Elif(self._does(Op.LOOP, Op.END, Op.FINISH)):
            m.d.comb += write.en.eq(Cat(self._target == n for n in range(count)))
            m.d.comb += write.data.eq(Mux(self._is(Op.LOOP), 0, following).replicate(count))
        return index, wire(m, "repeats", following != number[:INDEX_BITS])

    def _remainder(self, m: Module, has_word: Value) -> tuple[Value, Value]:
        """Divide the accumulator by the constant, some bits a cycle. Return the rest, and when."""
        rest = Signal(self._shape.constant_bits - 1, name="rest")
        cycle = Signal(range(WRAP_CYCLES), name="wrap_cycle")
        bits = NUMBER_BITS // WRAP_CYCLES
        digits = wire(m, "digits", self._accumulator.word_select(~cycle, bits))
        divisor = self._kept[-len(self._constant) : -1]
        partial = _rest(m, "less", rest, digits, divisor)
        # In the first cycle the word comes late, from SRAM. Only a small divisor can then go in.
        top, small = self._accumulator[-bits:], self._constant[:bits]
        first = _rest(m, "first_less", Const(0, bits), top, small)
        first = Mux(self._constant[bits:].any(), top, first)
        with m.If(has_word & self._is(Op.WRAP)):
            m.d.sync += [rest.eq(Mux(cycle == 0, first, partial)), cycle.eq(cycle + 1)]
        return partial, cycle == WRAP_CYCLES - 1

    def _accumulate(self, m: Module, index: Value, remainder: Value) -> None:
        accumulator, constant, scales = self._accumulator, self._constant, self._is(Op.SCALE)
        product = wire(m, "product", (Mux(scales, accumulator, index) * constant)[:NUMBER_BITS])
        with m.If(self._executes), m.Switch(self._word[:OPERATION_BITS]):
            with m.Case(Op.ADD, Op.SCALE):
                m.d.sync += accumulator.eq(Mux(scales, 0, accumulator) + product)
            with m.Case(Op.MIN):
                m.d.sync += accumulator.eq(Mux(accumulator < constant, accumulator, constant))
            with m.Case(Op.MASK):
                m.d.sync += accumulator.eq(accumulator & constant)
            with m.Case(Op.WRAP):
                m.d.sync += accumulator.eq(remainder)
            with m.Default():
                m.d.sync += accumulator.eq(0)

    def _signals(self, m: Module, number: Value, index: Value) -> tuple[Value, Value]:
        """Hold each signal until its instruction is done. Return whether full, and whether busy."""
        started = Signal(_TAG_BITS, name="started")
        done = Signal(_TAG_BITS, name="finished")
        m.d.sync += started.eq(started + self._does(Op.START))
        m.d.sync += done.eq(done + self.fields.done)
        drops = Signal(name="drops")
        tag = Signal(_TAG_BITS, name="tag")
        with m.If(self._does(Op.ONLY_AT) & (index != self._constant)):
            m.d.sync += drops.eq(1)
        with m.If(self._does(Op.SIGNAL)):
            m.d.sync += drops.eq(0)
        entry = Cat(started, self._target, number)
        m.submodules.signals = held = SyncFIFO(width=len(entry), depth=SIGNALS_AHEAD)
        m.d.comb += [
            held.w_data.eq(entry),
            held.w_en.eq(self._does(Op.SIGNAL) & ~drops),
            Cat(tag, self.raised_counter, self.raised_value).eq(held.r_data),
            self.raises.eq(held.r_rdy & ~(done - tag)[_TAG_BITS - 1]),
            held.r_en.eq(self.raise_granted),
        ]
        return ~held.w_rdy & ~drops, held.r_rdy | (started != done)

    def _sleep_and_wake(self, m: Module, sleeps: Value) -> None:
        for queue in range(self._queues):
            # No counter has the number of all ones, so a queue that is not installed never wakes.
            awaited = Signal.like(
                self.counter, name=f"awaited{queue}", init=2 ** len(self.counter) - 1
            )
            is_installed = self.install & (self.install_queue == queue)
            with m.If(is_installed | (self.changed & (self.changed_counter == awaited))):
                m.d.sync += self._awake[queue].eq(1)
            with m.If(sleeps & (self._queue == queue)):
                m.d.sync += [self._awake[queue].eq(0), awaited.eq(self._target)]

    def _next_queue(self, m: Module) -> Signal:
        """Return the first queue that is awake after the last one that ran, going round."""
        is_later = ~lanes_below(self._queue, self._queues) << 1
        later = wire(m, "later_awake", (self._awake & is_later)[: self._queues])
        number = Mux(later.any(), _lowest_bit(later), _lowest_bit(self._awake))
        return wire(m, "next_queue", widened(number, len(self._queue)))

    def _fetch(self, m: Module, has_word: Signal, stalls: Value, jumps: Value) -> Signal:
        """Keep the next word coming, and return the address of this one."""
        address = Signal.like(self.fetch_address, name="address")
        arrives = delayed(m, "arrives", self.fetch_granted)
        m.d.sync += self._kept.eq(self._word)
        m.d.comb += [
            self._word.eq(Mux(arrives, self.fetched, self._kept)),
            self.fetch.eq(self._active & ~stalls),
            self.fetch_address.eq(address + has_word),
        ]
        m.d.sync += has_word.eq((self.fetch_granted | stalls) & ~jumps)
        m.d.sync += address.eq(Mux(jumps, self._constant, address + self._executes))
        return address

    def _switch(
        self, m: Module, has_word: Signal, address: Signal, sleeps: Value, yields: Value
    ) -> None:
        """Leave a queue, and take up another. One that sleeps will work out its wait anew."""
        m.submodules.places = places = Memory(shape=len(address), depth=self._queues, init=[])
        read, write = places.read_port(domain="comb"), places.write_port()
        within = Signal(name="within_phrase")
        phrase = Signal.like(address, name="phrase")
        start = Mux(within, phrase, address)
        with m.If(self._executes):
            m.d.sync += [phrase.eq(start), within.eq(self._is(Op.ADD, Op.MIN))]
        next_queue = self._next_queue(m)
        m.d.comb += [
            read.addr.eq(next_queue),
            write.en.eq(self.install | sleeps | yields),
            write.addr.eq(Mux(self.install, self.install_queue, self._queue)),
            write.data.eq(Mux(self.install, self.install_address, start)),
        ]
        with m.If(sleeps | yields):
            m.d.sync += [self._active.eq(0), has_word.eq(0)]
        with m.If(~self._active & self._awake.any()):
            m.d.sync += [self._active.eq(1), self._queue.eq(next_queue), address.eq(read.data)]

    def _hand_over(self, m: Module, number: Value) -> None:
        fields = self.fields
        m.d.comb += [
            fields.clear.eq(self._does(Op.BODY)),
            fields.put.eq(self._does(Op.PUT)),
            fields.target.eq(self._target),
            fields.value.eq(number),
        ]
        with m.If(self._does(Op.START)):
            m.d.sync += [fields.pending.eq(1), self.number.eq(self._constant)]
        with m.If(fields.take):
            m.d.sync += fields.pending.eq(0)

    def elaborate(self, _: object) -> Module:
        m = Module()
        has_word = Signal()
        had_turn = Signal()
        number = wire(m, "operand", (self._accumulator + self._constant)[:NUMBER_BITS].as_signed())
        index, repeats = self._indices(m, self._accumulator)
        remainder, has_remainder = self._remainder(m, has_word)
        self._accumulate(m, index, remainder)
        is_full, is_owing = self._signals(m, number, index)
        self._hand_over(m, number)

        others = wire(m, "others_awake", (self._awake & ~(1 << self._queue)).any())
        at_body = has_word & self._is(Op.BODY)
        yields = wire(m, "yields", at_body & had_turn & others)
        is_held = (self._is(Op.WRAP) & ~has_remainder) | (self._is(Op.SIGNAL) & is_full)
        stalls = wire(m, "stalls", (at_body & self.fields.pending) | yields | (has_word & is_held))
        m.d.comb += self._executes.eq(has_word & ~stalls)
        m.d.sync += had_turn.eq(self._active & (had_turn | self._does(Op.START)))

        # Counters wrap, so one has reached a value if it is less than half its range ahead.
        ahead = wire(m, "ahead", (self.counter_value - number)[:NUMBER_BITS])
        is_turn = self._target == names.turn_counter(self._shape)
        wait_met = wire(m, "wait_met", Mux(is_turn, ahead == 0, ~ahead[-1]))
        sleeps = wire(m, "sleeps", self._does(Op.WAIT) & ~wait_met)
        jumps = wire(m, "jumps", (self._does(Op.END) & repeats) | self._does(Op.FINISH))
        self._switch(m, has_word, self._fetch(m, has_word, stalls, jumps), sleeps, yields)
        self._sleep_and_wake(m, sleeps)
        m.d.comb += [
            self.counter.eq(self._target),
            self.finishes.eq(self._does(Op.FINISH)),
            self.busy.eq(self._awake.any() | is_owing),
        ]
        return m
