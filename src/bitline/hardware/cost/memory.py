"""A memory, which has one port."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from bitline._base.types import Array
from bitline.hardware.cost.sizes import Amount, Sizes, ceil_div

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Memory


@dataclass(frozen=True)
class MemoryPort:
    memory: Memory
    delay_cycles: int = 0  # from a request to its first byte

    @property
    def burst_bytes(self) -> float:
        """The most adjacent bytes that one cycle serves."""
        return self.memory.bytes_per_cycle

    def cycles(self, size_bytes: Amount, sharers: int = 1) -> Amount:
        """Return the time for so many bytes, where `sharers` cores take turns at the port."""
        return size_bytes / (self.memory.bytes_per_cycle / sharers)

    def bursts(self, size_bytes: Sizes) -> Array:
        """Return the whole cycles for one stretch of adjacent bytes."""
        return ceil_div(size_bytes, self.memory.bytes_per_cycle)

    def bytes_in(self, cycles: Amount) -> Amount:
        """Return the bytes that the port can move in so many cycles."""
        return cycles * self.memory.bytes_per_cycle

    def energy(self, size_bytes: Amount) -> Amount:
        """Return the picojoules that it takes to read or to write so many bytes."""
        return size_bytes * self.memory.pj_per_byte
