"""Packing blocks of bytes that live from one group to another into one memory."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitline._base.types import Array
from bitline.compiler.plan.work import ALIGNMENT_BYTES

_MOST_TRIES, _PROMOTION = 8, 4  # tuned guesses


class Item(NamedTuple):
    earliest: int  # the group from which it would like its bytes, to be loaded early
    first: int  # the group from which it must have them
    last: int
    size_bytes: int


class Packing(NamedTuple):
    end: int  # the address after the last byte
    addresses: list[int]
    firsts: list[int]  # the group from which each item has its bytes


def aligned(size_bytes: int) -> int:
    return size_bytes + -size_bytes % ALIGNMENT_BYTES


def _gaps(addresses: Array, sizes: Array, floor: int, ceiling: float) -> tuple[Array, Array]:
    """Return where the gaps between some items start and stop, the lowest first."""
    order = np.argsort(addresses)
    starts = np.maximum.accumulate(np.append(floor, (addresses + sizes)[order]))
    return starts, np.append(addresses[order], ceiling)


def _first_fit(firsts: Array, lasts: Array, sizes: Array, floor: int) -> Array:
    """Return for each item in turn the lowest address that is free for all its life."""
    addresses = np.zeros(len(sizes), np.int64)
    for i in range(len(sizes)):
        rivals = np.flatnonzero((firsts[:i] <= lasts[i]) & (lasts[:i] >= firsts[i]))
        starts, stops = _gaps(addresses[rivals], sizes[rivals], floor, np.inf)
        addresses[i] = starts[np.argmax(stops - starts >= sizes[i])]
    return addresses


def _lowest(firsts: Array, lasts: Array, exact: Array, floor: int, limit: int, tries: int) -> Array:
    """Return addresses that end below the limit, or else the lowest that were found.

    The largest items go first. If that fails, the longest-lived do, and then those that are both.
    Those that still lie beyond the limit then move up in that order.
    """
    sizes, lives = exact + -exact % ALIGNMENT_BYTES, lasts - firsts + 1
    orders = [np.argsort(-exact, kind="stable"), np.lexsort((firsts, -lives))]
    urgency, found = np.sqrt(lives) * sizes, []
    for attempt in range(tries):
        order = orders[attempt] if attempt < len(orders) else np.argsort(-urgency, kind="stable")
        addresses = np.zeros(len(sizes), np.int64)
        addresses[order] = _first_fit(firsts[order], lasts[order], sizes[order], floor)
        found.append(addresses)
        if not (beyond := addresses + exact > limit).any():
            break
        if attempt >= len(orders):
            urgency[beyond] *= _PROMOTION
    return min(found, key=lambda addresses: (addresses + exact).max(initial=0))


def _as_early_as_fits(items: Array, floor: int, limit: int) -> tuple[Array, Array] | None:
    """Place what is not loaded early. The rest takes the gaps, each as early as one is free."""
    earliest, firsts, lasts, exact = items.T.copy()
    sizes, placed = exact + -exact % ALIGNMENT_BYTES, earliest == firsts
    addresses = np.zeros(len(items), np.int64)
    addresses[placed] = _lowest(firsts[placed], lasts[placed], exact[placed], floor, limit, 3)
    ceiling = limit - limit % ALIGNMENT_BYTES
    for i in sorted(np.flatnonzero(~placed).tolist(), key=lambda i: (firsts[i], -sizes[i])):
        rivals = np.flatnonzero(placed & (firsts <= lasts[i]) & (lasts >= earliest[i]))
        freed = np.unique(np.append(earliest[i], np.minimum(lasts[rivals] + 1, firsts[i])))
        for first in freed.tolist():
            rivals = rivals[lasts[rivals] >= first]
            starts, stops = _gaps(addresses[rivals], sizes[rivals], floor, ceiling)
            if (fits := stops - starts >= sizes[i]).any():
                tightest = np.argmin(np.where(fits, stops - starts, np.inf))
                addresses[i], firsts[i], placed[i] = stops[tightest] - sizes[i], first, True
                break
        else:
            return None
    return (addresses, firsts) if (addresses + exact).max() <= limit else None


@lru_cache(maxsize=64)  # cores often need the same
def packed(items: tuple[Item, ...], floor: int, limit: int) -> Packing:
    """Return the items' places from `floor` on. They end beyond the limit only if nothing fits."""
    table = np.array(items, np.int64).reshape(-1, len(Item._fields))
    earliest, firsts, lasts, sizes = table.T

    def packing(addresses: Array, starts: Array) -> Packing:
        end = int((addresses + sizes).max(initial=floor))
        return Packing(end, addresses.tolist(), starts.tolist())

    wished = packing(_lowest(earliest, lasts, sizes, floor, limit, 3), earliest)
    if wished.end <= limit or not items:
        return wished
    if (earliest < firsts).any() and (places := _as_early_as_fits(table, floor, limit)):
        return packing(*places)
    most_live = max(sizes[(firsts <= time) & (lasts >= time)].sum() for time in np.unique(firsts))
    tries = _MOST_TRIES if floor + most_live <= limit else 2
    return packing(_lowest(firsts, lasts, sizes, floor, limit, tries), firsts)
