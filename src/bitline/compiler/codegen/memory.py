"""Addresses: stores whose lifetimes do not overlap may take the same bytes."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from bitline._base.units import show_bytes, show_shortage
from bitline.compiler.codegen.tasks import CELLS, Store
from bitline.compiler.plan.work import ALIGNMENT_BYTES
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip


def _by_memory(stores: Iterable[Store]) -> Iterable[list[Store]]:
    memories = defaultdict(list)
    for store in stores:
        memories[store.scope, store.core].append(store)
    return memories.values()


def _aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT_BYTES


def _first(store: Store) -> Store:
    while store.overwrites:
        store = store.overwrites
    return store


def _first_fit(stores: list[Store], floor: int, ends: dict[Store, int]) -> list[int]:
    """Each store at the lowest address that is free for all its life."""
    born, dies, size = np.array([(s.born, ends[s], _aligned(s.size_bytes)) for s in stores]).T
    address = np.zeros(len(stores), np.int64)
    for i in range(len(stores)):
        rivals = np.flatnonzero((born[:i] <= dies[i]) & (dies[:i] >= born[i]))
        rivals = rivals[np.argsort(address[rivals])]
        free_from = np.maximum.accumulate(np.append(floor, address[rivals] + size[rivals]))
        fits = np.append(address[rivals] - free_from[:-1] >= size[i], True)
        address[i] = free_from[np.argmax(fits)]
    return list(address.tolist())


def allocate(stores: Iterable[Store], chip: Chip) -> None:
    """Constants go first. The rest go largest first, or longest-lived first if that fails."""
    for own in _by_memory(store for store in stores if store.scope != CELLS):
        scope, floor = own[0].scope, 0
        for store in (store for store in own if store.data is not None):
            store.address, floor = floor, floor + _aligned(store.size_bytes)
        working, size = [store for store in own if store.data is None], chip.memory[scope].size
        ends: dict[Store, int] = {}
        for store in working:  # stores that share a ring are placed as one
            ends[_first(store)] = max(ends.get(_first(store), 0), store.dies)
        orders = (
            sorted(ends, key=lambda store: -store.size_bytes),
            sorted(ends, key=lambda store: (store.born - ends[store], store.born)),
        )
        needs = []
        for order in orders:
            addresses = dict(zip(order, _first_fit(order, floor, ends) if order else ()))
            for store in working:
                store.address = addresses[_first(store)]
            needs.append(max(store.address + store.size_bytes for store in own))
            if needs[-1] <= size:
                break
        else:
            largest = max(own, key=lambda store: store.size_bytes)
            needed, present = show_shortage(min(needs), size)
            raise DoesNotFit(
                f"the model needs {needed} of {scope} memory"
                f"{'' if scope == 'global' else ' in a core'}, and the chip has {present} "
                f"(memory.{scope}.size); the largest part is '{largest.name}', with "
                f"{show_bytes(largest.size_bytes)}",
                {f"memory.{scope}.size": int(min(needs))},
            )


def successions(stores: Iterable[Store]) -> Iterator[tuple[Store, Store, bool]]:
    """A store, one that had some of its bytes last, and whether that was an inference ago."""
    for own in _by_memory(store for store in stores if store.data is None):
        edges: list[int] = [0]
        owners: list[tuple[Store, int] | None] = [None]  # of the bytes from each edge on
        for lap in range(2):
            for store in sorted(own, key=lambda store: store.born):
                start, stop = store.address, store.address + store.size_bytes
                first, last = bisect_right(edges, start) - 1, bisect_right(edges, stop) - 1
                for owner in dict.fromkeys(owners[first : bisect_left(edges, stop)]):
                    if lap and owner and owner[0] is not store:
                        yield store, owner[0], owner[1] == 0
                kept = first + (edges[first] < start)
                owners[kept : last + 1] = (store, lap), owners[last]
                edges[kept : last + 1] = start, stop
