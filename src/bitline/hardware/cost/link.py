"""Links: between the cores of a mesh, between chips, and to the host."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil
from typing import TYPE_CHECKING

from bitline._base.types import Array
from bitline.hardware.cost.sizes import Amount, Sizes, ceil_div

if TYPE_CHECKING:
    from bitline.hardware.chip.schema import Flit, Link


@dataclass(frozen=True)
class LinkCost:
    link: Link

    def cycles(self, size_bytes: Amount, links: int = 1) -> Amount:
        """Return the time for so many bytes, if they are spread over `links` such links."""
        return size_bytes / (self.link.bytes_per_cycle * links)

    def whole_cycles(self, size_bytes: Sizes) -> Array:
        """Return the cycles for which one transfer holds the link."""
        return ceil_div(size_bytes, self.link.bytes_per_cycle)

    def delay_cycles(self, hops: Amount) -> Amount:
        """Return the cycles by which the first byte is late after so many hops."""
        return hops * self.link.latency_cycles

    def energy(self, byte_hops: Amount) -> Amount:
        """Return the picojoules for a number of bytes times the hops that they make."""
        return byte_hops * self.link.pj_per_byte


@dataclass(frozen=True)
class FlitCost:
    """The mesh of single-issue cores, on which a core's flits go one after another."""

    flit: Flit

    def count(self, size_bytes: int) -> int:
        """Return the flits that carry so many bytes."""
        return ceil(size_bytes / self.flit.size)

    def to_core_cycles(self, hops: int) -> float:
        """Return the cycles of one flit to a core that is so many hops away."""
        return self.flit.cycles + hops * self.flit.hop_cycles

    def to_global_cycles(self, flits: float) -> float:
        return flits * self.flit.global_cycles
