"""The board's pins: the levels that send bytes over SPI, and the decoding of what a probe saw.

A capture has a row for each change of any pin: its cycle, and the levels from then on.
"""

from collections.abc import Iterator
from enum import IntFlag
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.rtl.board.system import UART_BIT_CYCLES, Command

LEVEL_CYCLES = 4  # so SPI's clock has an eighth of the board's rate
ADDRESS_BYTES = 4
_HEADER_BYTES = {Command.RUN: 1, Command.WRITE: 1 + ADDRESS_BYTES, Command.READ: 2 + ADDRESS_BYTES}


class Pin(IntFlag):
    CS_N = 1
    SCK = 2
    MOSI = 4
    RST = 8
    MISO = 16
    UART_TX = 32
    READY = 64
    TRAPPED = 128


class Transaction(NamedTuple):
    cycle: int  # in which the chip select fell
    command: Command
    address: int | None
    data: bytes  # from the master for a WRITE, and from the board for a READ


def spi_levels(command: Command, address: int, data: bytes) -> bytes:
    """Return the levels of one transaction in SPI's mode 0, where each lasts LEVEL_CYCLES."""
    header = bytes([command]) + address.to_bytes(ADDRESS_BYTES, "big") + bytes(1)
    sent = header[: _HEADER_BYTES[command]] + data
    mosi = np.unpackbits(np.frombuffer(sent, np.uint8)) * Pin.MOSI.value
    clocked = np.stack([mosi, mosi | Pin.SCK.value], axis=1)
    return clocked.tobytes() + bytes([0, Pin.CS_N, Pin.CS_N])


def _is_high(capture: Array, pin: Pin) -> Array:
    return np.asarray(capture[:, 1] & pin.value != 0)


def _edges(is_high: Array, was_high: bool) -> tuple[Array, Array]:
    """Return the rows in which a pin rises, and those in which it falls."""
    steps = np.diff(is_high.astype(int), prepend=int(was_high))
    return np.flatnonzero(steps > 0), np.flatnonzero(steps < 0)


def spi_transactions(capture: Array) -> Iterator[Transaction]:
    """Decode a capture that starts and ends between transactions."""
    ends, starts = _edges(_is_high(capture, Pin.CS_N), was_high=True)
    for start, end in zip(starts, ends, strict=True):
        rows = capture[start:end]
        clocked = rows[_edges(_is_high(rows, Pin.SCK), was_high=False)[0]]
        mosi, miso = (np.packbits(_is_high(clocked, x)).tobytes() for x in (Pin.MOSI, Pin.MISO))
        command, address_bytes = Command(mosi[0]), mosi[1 : 1 + ADDRESS_BYTES]
        address = int.from_bytes(address_bytes, "big") if address_bytes else None
        data = (miso if command == Command.READ else mosi)[_HEADER_BYTES[command] :]
        yield Transaction(int(rows[0, 0]), command, address, data)


def uart_bytes(capture: Array) -> bytes:
    """Decode a capture that starts and ends with the UART at rest."""
    cycles, is_high = capture[:, 0], _is_high(capture, Pin.UART_TX)
    # The 8 bits and the stop bit are read at their middles.
    middles = UART_BIT_CYCLES * np.arange(1, 10) + UART_BIT_CYCLES // 2
    received, busy_until = bytearray(), -1
    for start in cycles[_edges(is_high, was_high=True)[1]]:
        if start > busy_until:
            bits = is_high[np.searchsorted(cycles, start + middles[:8], side="right") - 1]
            received += np.packbits(bits, bitorder="little").tobytes()
            busy_until = start + middles[-1]
    return bytes(received)
