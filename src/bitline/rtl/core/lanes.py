"""The arithmetic of one lane of the vector unit, in three stages.

Programs compute in 64 bits. A narrow lane takes and gives 32, and only its product has more.
"""

from dataclasses import dataclass
from typing import get_args

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value, signed

from bitline.hardware.isa import instructions as isa
from bitline.hardware.words.pipeline import DIVIDE_CYCLES
from bitline.rtl.core.parts import chosen, data_register, delayed, is_one_of, wire

FUNCTIONS, REDUCTIONS = get_args(isa.Function), get_args(isa.Reduction)
ROUNDINGS = get_args(isa.Rounding)
WIDE, NARROW = 64, 32
_MOST_SHIFT, _FIRST_SHIFT = 62, 31  # the latter is the first of two roundings


@dataclass(frozen=True)
class Orders:
    """What all lanes do. The last three are those of the beat in the second stage."""

    opcode: Value
    fn: Value
    rounding: Value
    zero: Value
    low: Value
    high: Value
    is_crossed: Value  # `low` is above `high`, which then wins
    keeps: Value
    moves: Value  # the pipeline does not stall in this cycle
    division_cycle: Value
    has_term: Value
    is_first_term: Value

    def is_a(self, kind: type[isa.Instruction]) -> Value:
        return self.opcode == kind.opcode

    def computes(self, *functions: str) -> Value:
        return self.is_a(isa.Vec) & is_one_of(self.fn, FUNCTIONS, *functions)


def _decoded(m: Module, name: str, order: Value) -> Value:
    """Keep decoding out of the long paths. Orders come two cycles before the first operands."""
    return delayed(m, name, order, resets=False)


def _sum(a: Value, b: Value, carry: Value) -> Value:
    """Add two signed numbers and a bit, in one chain of carries."""
    return (Cat(carry, a).as_signed() + Cat(carry, b).as_signed())[1:].as_signed()


def _flipped(number: Value, flips: Value) -> Value:
    return (number ^ flips.replicate(len(number)))[: len(number)].as_signed()


def _negated(number: Value, negates: Value) -> Value:
    return (_flipped(number, negates) + negates)[: len(number)]


def _bit_length(number: Value) -> Value:
    """Find the highest bit by halving. The number has a power of two of bits."""
    place: list[Value] = []
    while half := len(number) // 2:
        place.insert(0, number[half:].any())
        number = Mux(place[0], number[half:], number[:half])
    return Cat(place) + number


class Lane(Elaboratable):
    def __init__(self, orders: Orders, bits: int) -> None:
        self._orders, self._bits = orders, bits
        self.a, self.b, self.c, self.d = (Signal(signed(bits), name=name) for name in "abcd")
        self.result = Signal(signed(bits))  # two cycles after the operands

    def _divided(self, m: Module, magnitude: Value) -> Value:
        """Return the quotient or the remainder, which is ready after DIVIDE_CYCLES more."""
        a, b, cycle = self.a, self.b, self._orders.division_cycle
        digits, rest, divisor = (data_register(WIDE, x) for x in ("digits", "rest", "divisor"))
        quotient, partial = digits, rest
        for bit in range(WIDE // DIVIDE_CYCLES):
            doubled = Cat(quotient[-1], partial)
            less = wire(m, f"less{bit}", doubled - divisor)
            quotient, partial = Cat(~less[-1], quotient[:-1]), Mux(less[-1], doubled, less)[:WIDE]
        with m.If(cycle == 0):
            m.d.sync += [digits.eq(magnitude), rest.eq(0), divisor.eq(_negated(b, b[-1]))]
        with m.Elif(cycle <= DIVIDE_CYCLES):
            m.d.sync += [digits.eq(quotient), rest.eq(partial)]
        divides = self._orders.computes("div")
        return Mux(b == 0, 0, _negated(Mux(divides, digits, rest), a[-1] ^ (divides & b[-1])))

    def _added(self, m: Module) -> Signal:
        """One adder adds, subtracts, compares and negates. For other functions it passes `a` on."""
        a, b, orders = self.a, self.b, self._orders
        subtracts = orders.computes("sub", "max", "min", "lt", "le")
        takes_b = subtracts | orders.computes("add") | orders.is_a(isa.Rescale)
        subtracts, takes_b = _decoded(m, "subtracts", subtracts), _decoded(m, "takes_b", takes_b)
        drops_sign = _decoded(m, "drops_sign", orders.computes("abs", "div", "rem", "bits"))
        negates = _decoded(m, "flips_sign", orders.computes("neg")) | (drops_sign & a[-1])
        term = Mux(takes_b, _flipped(b, subtracts), 0)
        return wire(m, "added", _sum(_flipped(a, negates), term, subtracts | negates))

    def _plain_results(self, m: Module, added: Value) -> dict[tuple[str, ...], Value]:
        """Return each function of VEC that needs no multiplier and no shift to the right."""
        a, b, c, orders = self.a, self.b, self.c, self._orders
        is_less, is_equal = added[-1], wire(m, "is_equal", a == b)
        takes_a = Mux(orders.computes("min"), is_less, ~is_less)
        results = {
            ("cast", "shr", "add", "sub", "neg", "abs"): added,
            ("max", "min"): Mux(takes_a, a, b),
            ("sign",): Mux(a[-1], -1, a != 0),
            ("eq",): is_equal,
            ("lt",): is_less,
            ("le",): is_less | is_equal,
            ("select",): Mux(a != 0, b, c),
            ("and",): a & b,
            ("or",): a | b,
            ("xor",): a ^ b,
        }
        if self._bits == WIDE:
            results["div", "rem"] = self._divided(m, added[:WIDE])
            results["shl",] = Mux(b[6:].any(), 0, (a << b[:6])[:WIDE])
            results["bits",] = _bit_length(added[:WIDE])
        return results

    def _first_stage(self, m: Module) -> tuple[Signal, Signal, Signal]:
        """Return a value, what is to be added to it, and the bits by which to shift it."""
        b, c, d, orders = self.b, self.c, self.d, self._orders
        rescales, added = _decoded(m, "rescales", orders.is_a(isa.Rescale)), self._added(m)
        factor = added[:WIDE].as_signed()
        product = wire(m, "product", (factor * Mux(rescales, c, b))[:WIDE].as_signed())
        results = [
            (orders.computes(*names), x) for names, x in self._plain_results(m, added).items()
        ]
        plain = Signal(signed(self._bits))
        m.d.comb += plain.eq(chosen([*results, (orders.is_a(isa.Lut), b)]))
        multiplies = rescales | orders.is_a(isa.Reduce) | orders.computes("mul", "mad")
        held_shift = Mux(d[-1], 0, Mux(d[6:].any() | d[:6].all(), _MOST_SHIFT, d[:6]))
        shifts = [(rescales, held_shift), (orders.computes("shr"), Mux(b[6:].any(), 63, b[:6]))]
        value = data_register(signed(WIDE), "value")
        addend = data_register(signed(self._bits), "addend")
        shift = data_register(6, "shift")
        with m.If(orders.moves):
            m.d.sync += value.eq(Mux(multiplies, product, plain))
            m.d.sync += addend.eq(Mux(orders.is_a(isa.Reduce) | orders.computes("mad"), c, 0))
            m.d.sync += shift.eq(chosen(shifts))
        return value, addend, shift

    def _shifted(self, m: Module, value: Signal, shift: Signal) -> tuple[Value, Value]:
        """Return the value shifted right, and whether a RESCALE is to round that up.

        For a RESCALE, a narrow lane saturates at 33 bits, so that the clip still sees it.
        """
        orders, bits = self._orders, min(self._bits + 1, WIDE)

        def rounds(name: str) -> Value:
            return is_one_of(orders.rounding, ROUNDINGS, name)

        is_second = wire(m, "is_second", rounds("twice") & (shift > _FIRST_SHIFT))
        upper = value[_FIRST_SHIFT:] + (is_second & value[_FIRST_SHIFT - 1])
        exact = wire(m, "exact", Cat(value[:_FIRST_SHIFT], upper)[:WIDE])
        # One more bit below the result is the half, and any bit that falls beyond it breaks a tie.
        kept, sign = Cat(0, exact).as_signed(), exact[-1]
        lost = overflows = Const(0)
        for bit in reversed(range(len(shift))):
            distance = 1 << bit
            is_rounded_off = is_second if distance > _FIRST_SHIFT else Const(0)
            lost = lost | (shift[bit] & ~is_rounded_off & kept[:distance].any())
            needed = bits + distance  # by the shifts that are still to come
            if needed < len(kept):
                overflows = overflows | (~shift[bit] & _flipped(kept[needed - 1 :], sign).any())
            kept = Mux(shift[bit], kept >> distance, kept)[:needed].as_signed()
        kept, rescales = wire(m, "shifted", kept), orders.is_a(isa.Rescale)
        tie_goes_down = Mux(rounds("even"), ~kept[1], (rounds("away") | is_second) & sign)
        goes_up = wire(m, "round_up", rescales & kept[0] & (lost | ~tie_goes_down))
        limit = Cat((~sign).replicate(bits - 1), sign)
        return Mux(rescales & overflows, limit, kept[1:]).as_signed(), goes_up

    def _second_stage(self, m: Module, value: Signal, addend: Signal, shift: Signal) -> Signal:
        """One adder rounds and sums. For a REDUCE's max or min, it gets only the winner."""
        orders, term = self._orders, value[: self._bits].as_signed()
        total = data_register(signed(min(self._bits + 2, WIDE)), "total")
        shifted, goes_up = self._shifted(m, value, shift)
        reduces, so_far = orders.is_a(isa.Reduce), total[: self._bits].as_signed()
        before = wire(m, "before", Mux(reduces & ~orders.is_first_term, so_far, addend))
        starts = reduces & orders.is_first_term & ~orders.keeps
        compares = reduces & ~starts & ~is_one_of(orders.fn, REDUCTIONS, "sum")
        term_wins = (term > before) == is_one_of(orders.fn, REDUCTIONS, "max")
        new = Mux(compares & ~term_wins, 0, shifted)
        old = Mux(starts | (compares & term_wins), 0, before)
        with m.If(orders.moves & orders.has_term):
            m.d.sync += total.eq(_sum(new, old, goes_up))
        return total

    def elaborate(self, _: object) -> Module:
        m, orders = Module(), self._orders
        total = self._second_stage(m, *self._first_stage(m))
        zero, low, high = (
            x[: self._bits].as_signed() for x in (orders.zero, orders.low, orders.high)
        )
        rescales = orders.is_a(isa.Rescale)
        moved = wire(m, "moved", total + zero)  # only a RESCALE has a zero
        raised = Mux(rescales & (moved < low), low, moved)
        is_high = orders.is_crossed | (moved > high)
        m.d.comb += self.result.eq(Mux(rescales & is_high, high, raised))
        return m
