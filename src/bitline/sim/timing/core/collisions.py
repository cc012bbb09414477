"""How often the vector unit's writes to `shared` hold up its own reads there.

That depends on where in a beat each write lands, so the first beats are stepped through.
"""

from functools import lru_cache
from itertools import islice, product

from bitline.hardware.words.pipeline import VECTOR_LATENCY_CYCLES

_STEPPED_BEATS = 128
# An operand's deepest slot, the accesses that it takes, and whether they are to `shared`.
Fetch = tuple[int, int, bool]


@lru_cache(maxsize=1024)
def lost_cycles_a_write(counts: tuple[int, ...], fetches: tuple[Fetch, ...], level: int) -> float:
    """Return the mean for a walk with so many beats in each slot. It sums those inside `level`."""
    writes: set[int] = set()  # the cycles in which they take the port
    cycle = lost = 0
    rounds = (range(min(count, _STEPPED_BEATS)) for count in counts)
    for index in islice(product(*rounds), _STEPPED_BEATS):
        moved = (fetch for fetch in fetches if not any(index[fetch[0] + 1 :]))
        accesses = [is_shared for _, pieces, is_shared in moved for _ in range(pieces)]
        for is_shared in accesses or [False]:
            cycle += 1
            while is_shared and cycle in writes:
                cycle, lost = cycle + 1, lost + 1
        if all(place + 1 == count for place, count in zip(index[level + 1 :], counts[level + 1 :])):
            writes.add(cycle + VECTOR_LATENCY_CYCLES)
    return lost / max(len(writes), 1)
