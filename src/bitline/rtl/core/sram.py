"""Memories with a bank for each byte of a port, so that an access may start at any address."""

from collections.abc import Sequence

from amaranth import Cat, ClockSignal, Instance, Module, Mux, Signal, Value

from bitline.rtl.core.parts import delayed, rotated_down, rotated_up, widened, wire


def _address_bits(depth: int) -> int:
    return max((depth - 1).bit_length(), 1)


def _instance(m: Module, kind: str, name: str, bits: int, depth: int, **ports: Value) -> None:
    sizes = {"p_BITS": bits, "p_DEPTH": depth, "p_ADDRESS_BITS": _address_bits(depth)}
    m.submodules[name] = Instance(kind, i_clk=ClockSignal(), **sizes, **ports)


def sram(m: Module, name: str, depth: int, address: Value, write: Value, data: Value) -> Signal:
    """Add a memory with one port, and return the word that was addressed a cycle ago."""
    word = Signal(len(data), name=f"{name}_data")
    ports = {"i_address": widened(address, _address_bits(depth)), "i_write": write}
    _instance(
        m, "bitline_sram", name, len(data), depth, **ports, i_write_data=data, o_read_data=word
    )
    return word


def _rows(m: Module, name: str, address: Value, banks: int, depth: int) -> list[Value]:
    """Return the row that each bank gives to an access. Banks before its first give the next."""
    bank_bits, bits = (banks - 1).bit_length(), _address_bits(depth)
    row = wire(m, f"{name}_row", widened(address[bank_bits:], bits))
    following = wire(m, f"{name}_next_row", (row + 1)[:bits])
    return [*(Mux(address[:bank_bits] > n, following, row) for n in range(banks - 1)), row]


def _in_order(m: Module, name: str, address: Value, lanes: Sequence[Value]) -> Signal:
    first_bank = delayed(m, f"{name}_first_bank", address[: (len(lanes) - 1).bit_length()])
    return wire(m, name, rotated_down(Cat(lanes), first_bank, len(lanes[0])))


def one_port(
    m: Module,
    name: str,
    size: int,
    address: Value,
    data: Value,
    mask: Value,
    write_address: Value | None = None,
) -> Signal:
    """Add a memory of `size` lanes that writes those of `mask`, and return what it reads.

    `write_address` equals `address` in a write. If it settles sooner, the data need not wait.
    """
    start = address if write_address is None else write_address
    banks = len(mask)
    lane_bits, depth = len(data) // banks, -(-size // banks)
    spread = wire(m, f"{name}_bank_data", rotated_up(data, start, lane_bits))
    writes = wire(m, f"{name}_bank_writes", rotated_up(mask, start, 1))
    lanes = [
        sram(m, f"{name}_bank{n}", depth, row, writes[n], spread.word_select(n, lane_bits))
        for n, row in enumerate(_rows(m, name, address, banks, depth))
    ]
    return _in_order(m, f"{name}_read_data", address, lanes)


def three_ports(
    m: Module,
    name: str,
    size: int,
    reads: Sequence[Value],
    address: Value,
    data: Value,
    mask: Value,
) -> list[Signal]:
    """Add a memory of `size` bytes, and return what it reads at each of two addresses."""
    banks = len(mask)
    depth = -(-size // banks)
    spread = wire(m, f"{name}_bank_data", rotated_up(data, address))
    writes = wire(m, f"{name}_bank_writes", rotated_up(mask, address, 1))
    read_rows = [_rows(m, f"{name}_read{n}", x, banks, depth) for n, x in enumerate(reads)]
    lanes = [[Signal(8, name=f"{name}_bank{b}_data{n}") for b in range(banks)] for n in range(2)]
    for bank, row in enumerate(_rows(m, f"{name}_write", address, banks, depth)):
        ports = {"i_write_address": row, "i_write": writes[bank]}
        ports["i_write_data"] = spread.word_select(bank, 8)
        for n in range(2):
            ports |= {f"i_address{n}": read_rows[n][bank], f"o_read_data{n}": lanes[n][bank]}
        _instance(m, "bitline_register_file", f"{name}_bank{bank}", 8, depth, **ports)
    return [_in_order(m, f"{name}_read_data{n}", x, lanes[n]) for n, x in enumerate(reads)]
