"""The arithmetic of one lane of the vector unit, in three stages.

Programs compute in 64 bits. A narrow lane takes and gives 32, and only its product has more.
"""

from dataclasses import dataclass
from typing import get_args

from amaranth import Cat, Const, Elaboratable, Module, Mux, Signal, Value, signed

from bitline.hardware.isa import instructions as isa
from bitline.hardware.words.pipeline import DIVIDE_CYCLES
from bitline.rtl.core.parts import chosen, is_one_of, wire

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
    keeps: Value
    moves: Value  # the pipeline does not stall in this cycle
    division_cycle: Value
    has_term: Value
    is_first_term: Value

    def is_a(self, kind: type[isa.Instruction]) -> Value:
        return self.opcode == kind.opcode

    def computes(self, *functions: str) -> Value:
        return self.is_a(isa.Vec) & is_one_of(self.fn, FUNCTIONS, *functions)


def _magnitude(number: Value) -> Value:
    return Mux(number < 0, -number, number)[: len(number)]


def _bit_length(number: Value) -> Value:
    highest = ((number[bit:] == 1, bit + 1) for bit in range(len(number)))
    return chosen(highest)


class Lane(Elaboratable):
    def __init__(self, orders: Orders, bits: int) -> None:
        self._orders, self._bits = orders, bits
        self.a, self.b, self.c, self.d = (Signal(signed(bits), name=name) for name in "abcd")
        self.result = Signal(signed(bits))  # two cycles after the operands

    def _divided(self, m: Module) -> tuple[Value, Value]:
        """Return the quotient and the remainder, which are ready after DIVIDE_CYCLES more."""
        a, b, cycle = self.a, self.b, self._orders.division_cycle
        digits = Signal(WIDE)
        rest = Signal(WIDE)
        divisor = Signal(WIDE)
        quotient, partial = digits, rest
        for bit in range(WIDE // DIVIDE_CYCLES):
            doubled = Cat(quotient[-1], partial)
            less = wire(m, f"less{bit}", doubled - divisor)
            quotient, partial = Cat(less >= 0, quotient[:-1]), Mux(less < 0, doubled, less)[:WIDE]
        with m.If(cycle == 0):
            m.d.sync += [digits.eq(_magnitude(a)), rest.eq(0), divisor.eq(_magnitude(b))]
        with m.Elif(cycle <= DIVIDE_CYCLES):
            m.d.sync += [digits.eq(quotient), rest.eq(partial)]
        signed_quotient = Mux(a[-1] ^ b[-1], -digits, digits)
        return Mux(b == 0, 0, signed_quotient), Mux(b == 0, 0, Mux(a < 0, -rest, rest))

    def _plain_results(self, m: Module, added: Value) -> dict[tuple[str, ...], Value]:
        """Return each function of VEC that needs no multiplier and no shift to the right."""
        a, b, c, orders = self.a, self.b, self.c, self._orders
        is_less, is_equal = wire(m, "is_less", a < b), wire(m, "is_equal", a == b)
        takes_a = Mux(orders.computes("min"), is_less, ~is_less)
        results = {
            ("cast", "shr"): a,
            ("add", "sub"): added,
            ("max", "min"): Mux(takes_a, a, b),
            ("neg", "abs"): Mux(orders.computes("neg") | (a < 0), -a, a),
            ("sign",): Mux(a < 0, -1, a != 0),
            ("eq",): is_equal,
            ("lt",): is_less,
            ("le",): is_less | is_equal,
            ("select",): Mux(a != 0, b, c),
            ("and",): a & b,
            ("or",): a | b,
            ("xor",): a ^ b,
        }
        if self._bits == WIDE:
            results["div",], results["rem",] = self._divided(m)
            results["shl",] = Mux(b[6:].any(), 0, (a << b[:6])[:WIDE])
            results["bits",] = _bit_length(wire(m, "magnitude", _magnitude(a)))
        return results

    def _first_stage(self, m: Module) -> tuple[Signal, Signal, Signal]:
        """Return a value, what is to be added to it, and the bits by which to shift it."""
        a, b, c, d, orders = self.a, self.b, self.c, self.d, self._orders
        rescales, subtracts = orders.is_a(isa.Rescale), orders.computes("sub")
        added = wire(m, "added", (a + Mux(subtracts, ~b, b) + subtracts)[: self._bits + 1])
        factor = wire(m, "factor", Mux(rescales, added.as_signed(), a)[:WIDE].as_signed())
        product = wire(m, "product", (factor * Mux(rescales, c, b))[:WIDE].as_signed())
        results = [
            (orders.computes(*names), x) for names, x in self._plain_results(m, added).items()
        ]
        plain = Signal(signed(self._bits))
        m.d.comb += plain.eq(chosen([*results, (orders.is_a(isa.Lut), b)]))
        multiplies = rescales | orders.is_a(isa.Reduce) | orders.computes("mul", "mad")
        held_shift = Mux(d < 0, 0, Mux(d > _MOST_SHIFT, _MOST_SHIFT, d))
        shifts = [(rescales, held_shift), (orders.computes("shr"), Mux(b[6:].any(), 63, b[:6]))]
        value = Signal(signed(WIDE))
        addend = Signal(signed(self._bits))
        shift = Signal(6)
        with m.If(orders.moves):
            m.d.sync += value.eq(Mux(multiplies, product, plain))
            m.d.sync += addend.eq(Mux(orders.is_a(isa.Reduce) | orders.computes("mad"), c, 0))
            m.d.sync += shift.eq(chosen(shifts))
        return value, addend, shift

    def _shifted(self, m: Module, value: Signal, shift: Signal) -> Value:
        """Return the value shifted right, and for a RESCALE rounded."""
        orders = self._orders

        def rounds(name: str) -> Value:
            return is_one_of(orders.rounding, ROUNDINGS, name)

        is_second = wire(m, "is_second", rounds("twice") & (shift > _FIRST_SHIFT))
        once = (value[_FIRST_SHIFT:] + value[_FIRST_SHIFT - 1])[: WIDE - _FIRST_SHIFT]
        exact = wire(m, "exact", Mux(is_second, Cat(Const(0, _FIRST_SHIFT), once), value[:]))
        # One more bit below the result is the half, and any bit that falls beyond it breaks a tie.
        kept, lost = Cat(0, exact).as_signed(), Const(0)
        for bit in reversed(range(len(shift))):
            lost = lost | (shift[bit] & kept[: 1 << bit].any())
            kept = Mux(shift[bit], kept >> (1 << bit), kept)
        kept = wire(m, "shifted", kept)
        tie_goes_down = Mux(rounds("even"), ~kept[1], (rounds("away") | is_second) & exact[-1])
        goes_up = orders.is_a(isa.Rescale) & kept[0] & (lost | ~tie_goes_down)
        return kept[1:].as_signed() + wire(m, "round_up", goes_up)

    def _second_stage(self, m: Module, value: Signal, addend: Signal, shift: Signal) -> Signal:
        orders, term = self._orders, value[: self._bits].as_signed()
        # A narrow lane saturates a little beyond 32 bits, so that the clip still sees it.
        total = Signal(signed(min(self._bits + 2, WIDE)))
        rounded = wire(m, "rounded", self._shifted(m, value, shift))
        upper, limit = rounded[len(total) - 1 :], 1 << len(total) - 1
        held = Mux(upper.all() | ~upper.any(), rounded, Mux(rounded < 0, -limit, limit - 1))
        reduces, so_far = orders.is_a(isa.Reduce), total[: self._bits].as_signed()
        before = wire(m, "before", Mux(reduces & ~orders.is_first_term, so_far, addend))
        starts = reduces & orders.is_first_term & ~orders.keeps
        term_wins = (term > before) == is_one_of(orders.fn, REDUCTIONS, "max")
        with m.If(orders.moves & orders.has_term):
            with m.If(orders.is_a(isa.Rescale) | orders.computes("shr")):
                m.d.sync += total.eq(held)
            with m.Elif(starts | (reduces & ~is_one_of(orders.fn, REDUCTIONS, "sum"))):
                m.d.sync += total.eq(Mux(starts | term_wins, term, before))
            with m.Else():
                m.d.sync += total.eq(term + before)
        return total

    def elaborate(self, _: object) -> Module:
        m, orders = Module(), self._orders
        total = self._second_stage(m, *self._first_stage(m))
        zero, low, high = (
            x[: self._bits].as_signed() for x in (orders.zero, orders.low, orders.high)
        )
        moved = wire(m, "moved", total + zero)
        raised = Mux(moved < low, low, moved)
        clipped = Mux(raised > high, high, raised)
        m.d.comb += self.result.eq(Mux(orders.is_a(isa.Rescale), clipped, total))
        return m
