"""The area of a core with limits of control, from a count of what each of its blocks holds.

All areas are square microns at 28 nm. Each function lists the registers, adders and multiplexers
of a block of the Verilog core, at the widths that the chip gives them. Nothing here is fitted.
"""

from math import log2

from bitline.hardware.chip.schema import Chip
from bitline.hardware.laws import technology as tech
from bitline.hardware.words.fields import GUARDS, MODE_BITS, OPERANDS
from bitline.hardware.words.pipeline import (
    CODE_BANKS,
    DIVIDE_CYCLES,
    SIGNALS_AHEAD,
    WRAP_CYCLES,
)
from bitline.hardware.words.shape import INDEX_BITS, NUMBER_BITS, CoreShape, core_shape, row_bytes

_NARROW, _WIDE = 32, 64  # the bits of a lane
_ROUTER_PORTS, _ROUTER_FLITS = 5, 4  # assumed: four neighbours and the core, each with a buffer


def _gates(count: float) -> float:
    return count * tech.NAND.um2


def _adders(bits: float) -> float:
    """A comparison costs as much as an addition."""
    return bits * tech.FULL_ADDER.um2


def _choice(bits: float, ways: float = 2) -> float:
    """A multiplexer takes two gates for each bit and each further way."""
    return _gates(2 * bits * (ways - 1))


def _flip_flops(bits: float) -> float:
    return bits * tech.FLIP_FLOP.um2


def _registers(bits: float) -> float:
    """A register is a flip-flop with a multiplexer, by which it keeps its value."""
    return _flip_flops(bits) + _choice(bits)


def _table(words: int, bits: int, readers: int = 1) -> float:
    """A memory that is too small to be SRAM."""
    return _registers(words * bits) + readers * _choice(bits, words)


def _shifter(bits: int, places: int) -> float:
    return log2(places) * _choice(bits)


def _multiplier(bits: int, by_bits: int, product_bits: int) -> float:
    """A gate and an adder for each pair of bits that reaches the part of the product in use."""
    pairs = sum(min(bits, max(product_bits - row, 0)) for row in range(by_bits))
    return _gates(pairs) + _adders(pairs)


def _divider(bits: int, steps_in_a_cycle: int) -> float:
    return steps_in_a_cycle * (_adders(bits) + _choice(bits))


def _sequencer(shape: CoreShape, queues: int) -> float:
    place_bits, constant_bits = (shape.code_words - 1).bit_length(), shape.constant_bits
    # Each queue has its loops' indices, its place in the code, and the counter that it awaits.
    queue_bits = (shape.loops + 1) * INDEX_BITS + place_bits
    return (
        _table(queues, queue_bits)
        + queues * (_registers(shape.target_bits + 1) + _gates(3 * shape.target_bits))
        + _table(SIGNALS_AHEAD, shape.target_bits + NUMBER_BITS)
        + _registers(NUMBER_BITS + shape.word_bits + constant_bits + 2 * place_bits)
        + _multiplier(NUMBER_BITS, constant_bits, NUMBER_BITS)
        + _divider(constant_bits, NUMBER_BITS // WRAP_CYCLES)
        + _adders(4 * NUMBER_BITS + INDEX_BITS + 2 * place_bits)
        + _choice(NUMBER_BITS, 6)
        + _choice(INDEX_BITS, shape.loops + 1)
    )


def _counters(shape: CoreShape) -> float:
    """Each sequencer reads them, and so does the one port that raises them."""
    sequencers = len(shape.sequencers)
    table = _table(shape.counters + 2, NUMBER_BITS, readers=sequencers + 1)
    return table + _choice(NUMBER_BITS + shape.target_bits, sequencers + 1) + _adders(NUMBER_BITS)


def _address_generator(slots: int, operands: int, bits: int) -> float:
    """Whatever a sequencer gives is held twice: for this instruction, and for the next."""

    def pointer(bits: int) -> float:
        steps, saved = _table(2 * slots, bits) + _registers(2 * slots), _table(slots + 1, bits)
        return steps + saved + _registers(2 * bits) + _adders(bits) + _choice(bits, 3)

    ring = _registers(4 * bits) + _adders(3 * bits) + _choice(bits, 3)
    operand = pointer(bits) + ring + _registers(2 * sum(MODE_BITS.values()))
    guard = pointer(bits + 2) + _registers(2 * (bits + 2)) + _adders(bits + 2)
    sizes = pointer(bits + 1) + _registers(bits + 1) + _adders(bits + 1)
    return operands * operand + GUARDS * guard + sizes


def _address_generators(shape: CoreShape) -> float:
    """With each engine's generator go its other settings, such as the values of its immediates."""
    far, local = shape.address_bits, shape.local_address_bits
    transfer = _address_generator(shape.slots("dma"), 3, far) + _registers(2 * (_WIDE + 2 * far))
    vector = _address_generator(shape.slots("vector"), OPERANDS, local)
    vector += _registers(2 * ((OPERANDS + 2) * _WIDE + 2 * NUMBER_BITS + 2 * local))
    matrix = _address_generator(shape.slots("matrix"), 3, local)
    matrix += _registers(2 * (NUMBER_BITS + 2 * local))
    return 2 * transfer + vector + shape.matrix_sequencers * matrix


def _transfers(shape: CoreShape) -> float:
    """The DMA and the host's link each have a queue of beats. Only the DMA gathers."""
    bits, data_bits = shape.address_bits, 8 * shape.beat_bytes
    beats = _table(shape.beats_ahead, bits + 4 * shape.beat_bytes.bit_length() + 8)
    data = _registers(data_bits) + _choice(data_bits, 3) + _choice(_WIDE, 4)
    gather = _registers(_WIDE + bits) + _adders(2 * _WIDE + bits) + _multiplier(bits, bits, bits)
    return 2 * (beats + data) + gather


def _memory_ports(shape: CoreShape) -> float:
    """Each port rotates its bytes to their banks, and gives each bank one of two rows."""

    def ports(count: int, size_bytes: int) -> float:
        row_bits = shape.local_address_bits - log2(size_bytes)
        return count * _shifter(8 * size_bytes, size_bytes) + _choice(size_bytes * row_bits)

    engines, sequencers = 4, len(shape.sequencers)
    writes = _choice(9 * (shape.shared_bytes + shape.register_bytes), engines)  # with their masks
    reads = engines * _choice(8 * shape.shared_bytes)
    code = sequencers * _choice(shape.word_bits, CODE_BANKS)
    code += CODE_BANKS * _choice(log2(max(shape.code_words, 1)), sequencers + 1)
    status = 4 * (_registers(NUMBER_BITS) + _choice(NUMBER_BITS))
    banks = ports(2, shape.shared_bytes) + ports(3, shape.register_bytes)
    return banks + writes + reads + code + status


def _matrix_feed(chip: Chip, shape: CoreShape) -> float:
    """What gives the matrix unit its inputs, and adds its sums to the accumulators."""
    matrix, bits = chip.matrix, shape.local_address_bits
    if matrix.holds_weights:
        sum_bits = 8 * shape.register_bytes
        jobs = shape.matrix_sequencers * (_registers(7 * bits) + _choice(7 * bits))
        sums = _adders(matrix.arrays * sum_bits) + _gates((matrix.arrays + 1) * sum_bits)
        return jobs + sums + _registers(8 * row_bytes(matrix))
    sum_bits = NUMBER_BITS * matrix.cols
    # A vector's address waits while the vector crosses the grid.
    waiting = _flip_flops((matrix.rows + matrix.cols) * (bits + 8))
    inputs = _registers(9 * matrix.rows)
    return waiting + inputs + _adders(sum_bits + 4 * bits) + _gates(sum_bits)


def _router(chip: Chip) -> float:
    bits = round(8 * chip.mesh_link.bytes_per_cycle)
    return _ROUTER_PORTS * (_table(_ROUTER_FLITS, bits) + _choice(bits, _ROUTER_PORTS - 1))


def control_blocks_um2(chip: Chip) -> dict[str, float]:
    """Return the area of each block of a core, but for its lanes, matrix unit and SRAM."""
    shape = core_shape(chip)
    blocks = {
        "sequencers": sum(_sequencer(shape, shape.queues(name)) for name in shape.sequencers),
        "counters": _counters(shape),
        "address generators": _address_generators(shape),
        "transfers": _transfers(shape),
        "memory ports": _memory_ports(shape),
        "matrix feed": _matrix_feed(chip, shape),
    }
    return blocks | ({"router": _router(chip)} if chip.cores > 1 else {})


def _lane(bits: int) -> float:
    """Each of four operands is unpacked from a port, held, and may give way to an immediate."""
    operands = _choice(bits, 4) + 4 * (_registers(bits) + _choice(bits))
    functions = _adders(bits) + _gates(6 * bits) + _choice(bits, 8)
    product = _multiplier(bits, bits, _WIDE) + _choice(bits) + _registers(_WIDE + bits)
    rounding = _shifter(_WIDE, _WIDE) + _adders(2 * bits) + _choice(bits, 4) + _registers(bits)
    clip = _adders(3 * bits) + _choice(bits, 3)
    lane = operands + functions + product + rounding + clip
    if bits == _WIDE:
        lane += _divider(bits, bits // DIVIDE_CYCLES) + _registers(3 * bits) + _adders(2 * bits)
        lane += _shifter(bits, bits)
    return lane


def lanes_um2(chip: Chip) -> float:
    """Return the area of all integer lanes of one core, with the port that feeds them."""
    shape = core_shape(chip)
    port_bits = 8 * max(shape.shared_bytes, shape.register_bytes)
    port = _registers(port_bits) + _choice(port_bits, 3)
    wide = shape.wide_lanes
    return wide * _lane(_WIDE) + (shape.lanes - wide) * _lane(_NARROW) + port
