"""Addresses: allocations whose lifetimes do not overlap may take the same bytes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

from bitline._base.units import show_bytes, show_shortage
from bitline.compiler.codegen.packing import Item, aligned, packed
from bitline.compiler.codegen.pending import CELLS, Allocation
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip


def _by_memory(allocations: Iterable[Allocation]) -> Iterable[list[Allocation]]:
    memories = defaultdict(list)
    for allocation in allocations:
        memories[allocation.scope, allocation.core].append(allocation)
    return memories.values()


def _first(allocation: Allocation) -> Allocation:
    """Return the first of a chain of allocations that overwrite each other in one ring."""
    while allocation.overwrites:
        allocation = allocation.overwrites
    return allocation


def allocate(allocations: Iterable[Allocation], chip: Chip) -> None:
    """Give every allocation its address, or raise DoesNotFit. Constants go first."""
    for in_memory in _by_memory(
        allocation for allocation in allocations if allocation.scope != CELLS
    ):
        scope = in_memory[0].scope
        floor = 0
        for allocation in (allocation for allocation in in_memory if allocation.data is not None):
            allocation.address = floor
            floor += aligned(allocation.size_bytes)
        working = [allocation for allocation in in_memory if allocation.data is None]
        size = chip.memory[scope].size
        ends: dict[Allocation, int] = {}
        for allocation in working:  # allocations that share a ring are placed as one
            ends[_first(allocation)] = max(ends.get(_first(allocation), 0), allocation.last_group)
        items = tuple(
            Item(min(x.earliest_group, x.first_group), x.first_group, end, x.size_bytes)
            for x, end in ends.items()
        )
        packing = packed(items, floor, size)
        for allocation, address, first in zip(ends, packing.addresses, packing.firsts):
            allocation.address, allocation.first_group = address, first
        for allocation in working:
            allocation.address = _first(allocation).address
        needed_bytes = max(allocation.address + allocation.size_bytes for allocation in in_memory)
        if needed_bytes > size:
            largest = max(in_memory, key=lambda allocation: allocation.size_bytes)
            needed, present = show_shortage(needed_bytes, size)
            raise DoesNotFit(
                f"the model needs {needed} of {scope} memory"
                f"{'' if scope == 'global' else ' in a core'}, and the chip has {present} "
                f"(memory.{scope}.size); the largest part is '{largest.name}', with "
                f"{show_bytes(largest.size_bytes)}",
                {f"memory.{scope}.size": needed_bytes},
            )


def successions(allocations: Iterable[Allocation]) -> Iterator[tuple[Allocation, Allocation, bool]]:
    """Yield an allocation, one that had its bytes last, and whether that was an inference ago."""
    for in_memory in _by_memory(
        allocation for allocation in allocations if allocation.data is None
    ):
        edges: list[int] = [0]
        owners: list[tuple[Allocation, int] | None] = [None]  # of the bytes from each edge on
        for lap in range(2):
            for allocation in sorted(in_memory, key=lambda allocation: allocation.first_group):
                start, stop = allocation.address, allocation.address + allocation.size_bytes
                first, last = bisect_right(edges, start) - 1, bisect_right(edges, stop) - 1
                for owner in dict.fromkeys(owners[first : bisect_left(edges, stop)]):
                    if lap and owner and owner[0] is not allocation:
                        yield allocation, owner[0], owner[1] == 0
                kept = first + 1 if edges[first] < start else first
                owners[kept : last + 1] = (allocation, lap), owners[last]
                edges[kept : last + 1] = start, stop
