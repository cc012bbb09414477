"""What a virtual chip holds between launches: the bytes written to it, and its programs."""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from typing import TYPE_CHECKING
from weakref import ref

from bitline.errors import Fault
from bitline.hardware.isa import bus

if TYPE_CHECKING:
    from bitline.sim.chip import VirtualChip


class DeviceMemory:
    """The bytes written to a chip, and its programs.

    Only what was written is kept, so a large chip costs no more than what is put into it.
    """

    def __init__(self) -> None:
        self._starts: list[int] = []
        self._data: list[bytes] = []
        self._lock = threading.Lock()
        self.loading = threading.Lock()  # for whoever loads a program unless it is there
        # With its base, by address. The reference is weak, since a chip has a board of its own.
        self.programs: dict[int, tuple[ref[VirtualChip], int]] = {}

    def write(self, address: int, data: bytes) -> None:
        starts, stop = self._starts, address + len(data)
        with self._lock:
            first, last = max(bisect_right(starts, address) - 1, 0), bisect_left(starts, stop)
            parts = [(address, data)]
            for start, old in zip(starts[first:last], self._data[first:last]):
                parts += [(start, old[: max(address - start, 0)]), (stop, old[stop - start :])]
            parts = sorted(part for part in parts if part[1])
            starts[first:last] = [start for start, _ in parts]
            self._data[first:last] = [piece for _, piece in parts]

    def read(self, address: int, size_bytes: int) -> bytes:
        parts, stop = [], address + size_bytes
        with self._lock:
            while address < stop:
                place = bisect_right(self._starts, address) - 1
                start, data = (self._starts[place], self._data[place]) if place >= 0 else (0, b"")
                if not (part := data[address - start : stop - start]):
                    raise Fault(f"read of unwritten memory, at the address {address:#x}")
                parts.append(part)
                address += len(part)
        return b"".join(parts)

    def holds(self, known: VirtualChip, outline: bytes, base: int) -> bool:
        """Return whether memory has exactly the bytes of a program that is already decoded."""
        pieces = bus.contents(known.program.binary, base)
        return outline == known.outline and all(self.read(a, len(x)) == x for a, x in pieces)
