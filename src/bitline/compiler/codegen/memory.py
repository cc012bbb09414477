"""Addresses: allocations whose lifetimes do not overlap may take the same bytes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from bitline._base.units import show_bytes, show_shortage
from bitline.compiler.codegen.pending import CELLS, Allocation
from bitline.compiler.plan.work import ALIGNMENT_BYTES
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip


def _by_memory(allocations: Iterable[Allocation]) -> Iterable[list[Allocation]]:
    memories = defaultdict(list)
    for allocation in allocations:
        memories[allocation.scope, allocation.core].append(allocation)
    return memories.values()


def _aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT_BYTES


def _first(allocation: Allocation) -> Allocation:
    """Return the first of a chain of allocations that overwrite each other in one ring."""
    while allocation.overwrites:
        allocation = allocation.overwrites
    return allocation


def _first_fit(allocations: list[Allocation], floor: int, ends: dict[Allocation, int]) -> list[int]:
    """Return for each allocation the lowest address that is free for all its live range."""
    starts, stops, size = np.array(
        [(s.first_group, ends[s], _aligned(s.size_bytes)) for s in allocations]
    ).T
    address = np.zeros(len(allocations), np.int64)
    for i in range(len(allocations)):
        rivals = np.flatnonzero((starts[:i] <= stops[i]) & (stops[:i] >= starts[i]))
        rivals = rivals[np.argsort(address[rivals])]
        free_from = np.maximum.accumulate(np.append(floor, address[rivals] + size[rivals]))
        fits = np.append(address[rivals] - free_from[:-1] >= size[i], True)
        address[i] = free_from[np.argmax(fits)]
    return list(address.tolist())


def allocate(allocations: Iterable[Allocation], chip: Chip) -> None:
    """Give every allocation its address, or raise DoesNotFit.

    Constants go first. The rest go largest first, or longest-lived first if that fails.
    """
    for in_memory in _by_memory(
        allocation for allocation in allocations if allocation.scope != CELLS
    ):
        scope = in_memory[0].scope
        floor = 0
        for allocation in (allocation for allocation in in_memory if allocation.data is not None):
            allocation.address = floor
            floor += _aligned(allocation.size_bytes)
        working = [allocation for allocation in in_memory if allocation.data is None]
        size = chip.memory[scope].size
        ends: dict[Allocation, int] = {}
        for allocation in working:  # allocations that share a ring are placed as one
            ends[_first(allocation)] = max(ends.get(_first(allocation), 0), allocation.last_group)
        orders = (
            sorted(ends, key=lambda allocation: -allocation.size_bytes),
            sorted(
                ends,
                key=lambda allocation: (
                    allocation.first_group - ends[allocation],
                    allocation.first_group,
                ),
            ),
        )
        needs = []
        for order in orders:
            addresses = dict(zip(order, _first_fit(order, floor, ends) if order else ()))
            for allocation in working:
                allocation.address = addresses[_first(allocation)]
            needs.append(
                max(allocation.address + allocation.size_bytes for allocation in in_memory)
            )
            if needs[-1] <= size:
                break
        else:
            largest = max(in_memory, key=lambda allocation: allocation.size_bytes)
            needed, present = show_shortage(min(needs), size)
            raise DoesNotFit(
                f"the model needs {needed} of {scope} memory"
                f"{'' if scope == 'global' else ' in a core'}, and the chip has {present} "
                f"(memory.{scope}.size); the largest part is '{largest.name}', with "
                f"{show_bytes(largest.size_bytes)}",
                {f"memory.{scope}.size": int(min(needs))},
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
