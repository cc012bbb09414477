"""Addresses for the buffers of one memory, and the waits between those that share bytes.

A buffer has one address, however often it is freed and allocated again, so that the rounds of a
loop stay alike. It may grow with any allocation, so addresses are chosen once the kernel has run.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import inf

from bitline.hardware.isa.instructions import Engine
from bitline.kernel._build.tensor import KernelBuffer

QueueId = tuple[int, Engine]  # its core and engine
Counts = dict[QueueId, int]  # of each queue's operations
Conflicts = Mapping[KernelBuffer, set[KernelBuffer]]


@dataclass
class LiveRange:
    """A live range is a buffer from its allocation until it is freed."""

    buffer: KernelBuffer
    end: float = inf  # how many ranges of its memory had begun when it was freed
    first_use: Counts = field(default_factory=dict)  # the operations before it, in each queue
    last_use: Counts = field(default_factory=dict)  # the operations up to it and with it
    is_written: bool = False


@dataclass
class _Span:
    """A span is bytes that no buffer begins or ends within."""

    owner: KernelBuffer | None = None
    all_uses: Counts = field(default_factory=dict)
    earlier_uses: Counts = field(default_factory=dict)  # those before it came to this owner


def raise_to(counts: Counts, others: Counts) -> None:
    """Raise each of the counts to that in `others`, where that is higher."""
    for queue_id, count in others.items():
        counts[queue_id] = max(counts.get(queue_id, 0), count)


def _conflicts(ranges: Sequence[LiveRange]) -> Conflicts:
    """Return, for each buffer, those that are ever live at the same time."""
    conflicts: dict[KernelBuffer, set[KernelBuffer]] = defaultdict(set)
    live: list[LiveRange] = []
    # Any core may use a buffer in `global` at any time, so it counts as live from the start.
    lasting = [x.buffer for x in ranges if x.buffer.scope == "global"]
    for number, current in enumerate(ranges):
        live = [x for x in live if x.end > number]
        for other in (*lasting, *(x.buffer for x in live)):
            conflicts[current.buffer].add(other)
            conflicts[other].add(current.buffer)
        live.append(current)
    return conflicts


def _first_fit(order: Iterable[KernelBuffer], conflicts: Conflicts) -> dict[KernelBuffer, int]:
    """Give each buffer in turn the lowest address at which it meets none of its conflicts."""
    addresses: dict[KernelBuffer, int] = {}
    for buffer in order:
        taken = sorted((addresses[x], x.size_bytes) for x in conflicts[buffer] if x in addresses)
        address = 0
        for start, size_bytes in taken:
            if address + buffer.size_bytes <= start:
                break
            address = max(address, start + size_bytes)
        addresses[buffer] = address
    return addresses


def _end(addresses: Mapping[KernelBuffer, int]) -> int:
    return max(address + buffer.size_bytes for buffer, address in addresses.items())


def place(ranges: Sequence[LiveRange]) -> int:
    """Give each buffer of one memory its address, and return the bytes that they take in all."""
    buffers = list(dict.fromkeys(x.buffer for x in ranges))
    if all(x.end == inf for x in ranges):
        end = 0
        for buffer in buffers:
            buffer.address = end
            end += buffer.size_bytes
        return end
    conflicts = _conflicts(ranges)
    orders = (
        buffers,
        sorted(buffers, key=lambda x: -x.size_bytes),
        sorted(buffers, key=lambda x: (-len(conflicts[x]), -x.size_bytes)),
    )
    addresses = min((_first_fit(order, conflicts) for order in orders), key=_end)
    for buffer, address in addresses.items():
        buffer.address = address
    return _end(addresses)


def handovers(ranges: Sequence[LiveRange]) -> Iterator[tuple[LiveRange, Counts]]:
    """Yield each range whose bytes another buffer had, with the operations that it must follow."""
    buffers = {x.buffer for x in ranges}
    edges = sorted({edge for x in buffers for edge in (x.address, x.address + x.size_bytes)})
    spans = [_Span() for _ in edges]
    for current in ranges:
        buffer = current.buffer
        first = bisect_left(edges, buffer.address)
        stop = bisect_left(edges, buffer.address + buffer.size_bytes)
        needs: Counts = {}
        for span in spans[first:stop]:
            # A buffer that gets its own bytes back has the finer waits of its slots.
            if span.owner is not buffer:
                span.owner, span.earlier_uses = buffer, dict(span.all_uses)
            raise_to(needs, span.earlier_uses)
            raise_to(span.all_uses, current.last_use)
        if needs:
            yield current, needs
