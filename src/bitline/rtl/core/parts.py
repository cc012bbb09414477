"""Small pieces of logic that several blocks use."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_

from amaranth import Cat, Const, Module, Mux, Signal, Value
from amaranth.hdl import ShapeLike

from bitline.hardware.isa.operands import ITEM_BYTES
from bitline.hardware.words.fields import DTYPES, SPACES

IMMEDIATE, SHARED, REGISTER, GLOBAL, LINK, ARRAYS = range(len(SPACES))
SPACE_BITS = (len(SPACES) - 1).bit_length()


def wire(m: Module, name: str, value: Value) -> Signal:
    """Give a value a name, by which the Verilog and the waveforms show it."""
    signal = Signal(Value.cast(value).shape(), name=name)
    m.d.comb += signal.eq(value)
    return signal


def data_register(shape: ShapeLike, name: str) -> Signal:
    """Return a register that is always written before it is used, and so needs no reset."""
    return Signal(shape, name=name, reset_less=True)


def delayed(m: Module, name: str, value: Value, cycles: int = 1, resets: bool = True) -> Value:
    for cycle in range(cycles):
        suffix = f"_{cycle + 1}" if cycles > 1 else ""
        later = Signal(Value.cast(value).shape(), name=name + suffix, reset_less=not resets)
        m.d.sync += later.eq(value)
        value = later
    return value


def any_of(values: Iterable[Value]) -> Value:
    return reduce(or_, values, Const(0))


def chosen(choices: Iterable[tuple[Value, Value]]) -> Value:
    """Return the value whose condition holds, or 0. At most one may hold."""
    return any_of(Mux(condition, value, 0) for condition, value in choices)


def picked(index: Value, values: Sequence[Value]) -> Value:
    """Return the value at a place, through a tree of multiplexers."""
    for bit in range((len(values) - 1).bit_length()):
        pairs = [values[n : n + 2] for n in range(0, len(values), 2)]
        values = [Mux(index[bit], pair[1], pair[0]) if pair[1:] else pair[0] for pair in pairs]
    return values[0]


def total(values: Sequence[Value]) -> Value:
    """Add values through a tree of adders."""
    half = len(values) // 2
    return total(values[:half]) + total(values[half:]) if half else values[0]


def is_one_of(value: Value, names: Sequence[str], *wanted: str) -> Value:
    """Tell whether a field, which holds a place among `names`, names one of `wanted`."""
    return any_of(value == names.index(name) for name in wanted)


def item_shift(dtype: Value) -> Value:
    """Return the logarithm of the bytes of one element."""
    return picked(dtype, [Const(ITEM_BYTES[name].bit_length() - 1, 2) for name in DTYPES])


def extended(dtype: Value, data: Value) -> Value:
    """Return the integer in the low bytes of `data`."""
    byte = Mux(dtype == DTYPES.index("int8"), data[:8].as_signed(), data[:8])
    wider = [data[: 8 << shift].as_signed() for shift in (1, 2, 3) if 8 << shift <= len(data)]
    return picked(item_shift(dtype), [byte, *wider])


def lanes_below(stop: Value, lanes: int) -> Value:
    """Return a bit for each lane, which is set if the lane's number is less than `stop`."""
    bits = lanes.bit_length()
    some = ~(Const((1 << lanes) - 1, lanes) << stop[:bits])[:lanes]
    return some | stop[bits:].any().replicate(lanes)


def lanes_between(first: Value, stop: Value, lanes: int) -> Value:
    return lanes_below(stop, lanes) & ~lanes_below(first, lanes)


def rotated_down(data: Value, lanes: Value, lane_bits: int = 8) -> Value:
    """Rotate so that the lane of that number comes first. The number of lanes is a power of two."""
    for bit in range((len(data) // lane_bits - 1).bit_length()):
        data = Mux(lanes[bit], data.rotate_right(lane_bits << bit), data)
    return data


def rotated_up(data: Value, lanes: Value, lane_bits: int = 8) -> Value:
    """Rotate so that the first lane goes to the lane of that number."""
    return rotated_down(data, -lanes, lane_bits)


def widened(value: Value, bits: int) -> Value:
    """Return the low bits of a value, with zeros above if it has too few."""
    return Cat(value, Const(0, max(bits - len(value), 0)))[:bits]


def first_asking(m: Module, name: str, requests: Sequence[Value]) -> list[Signal]:
    """Return a grant for each request. The earliest in the list wins."""
    grants, taken = [], Const(0)
    for number, request in enumerate(requests):
        grants.append(wire(m, f"{name}{number}", request & ~taken))
        taken = taken | request
    return grants
