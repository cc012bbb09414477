"""Where the ranges of chip memory that a program uses lie in the simulator's own two arenas.

Global constants are in one arena. Everything else is in the other, which exists once for each
sample of a batch.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from bitline.errors import Fault
from bitline.hardware.isa.binary import Binary, Segment, State
from bitline.hardware.isa.operands import View
from bitline.hardware.isa.validate import end_address

_LINE_BYTES = 64
Memory = tuple[str, int]  # scope and core
Range = tuple[int, int, int]  # start, stop, offset in the arena


@dataclass(frozen=True)
class Arena:
    ranges: dict[Memory, list[Range]]
    size_bytes: int

    def offset(self, memory: Memory, start: int, stop: int) -> int | None:
        """Of an address, if the arena holds all bytes from it up to `stop`."""
        ranges = self.ranges.get(memory, [])
        index = bisect_right(ranges, start, key=lambda r: r[0]) - 1
        if index < 0 or stop > ranges[index][1]:
            return None
        return ranges[index][2] + start - ranges[index][0]

    def place(self, part: Segment | State) -> slice | None:
        size = len(part.data) if isinstance(part, Segment) else part.size_bytes
        offset = self.offset((part.scope, part.core), part.address, part.address + size)
        return None if offset is None else slice(offset, offset + size)

    def describe(self, offset: int) -> str:
        (scope, core), address = next(
            (memory, start + offset - first)
            for memory, ranges in self.ranges.items()
            for start, stop, first in ranges
            if first <= offset < first + stop - start
        )
        return f"byte {address} of " + (scope if scope == "global" else f"core {core}'s {scope}")


def _arena(spans: Iterable[tuple[Memory, int, int]]) -> Arena:
    ranges: dict[Memory, list[Range]] = defaultdict(list)
    size = 0
    for memory, start, stop in sorted(set(spans)):
        own = ranges[memory]
        if own and start <= own[-1][1]:
            first, last, offset = own.pop()
            start, stop = first, max(last, stop)
        else:
            offset = size + (start - size) % _LINE_BYTES  # keeps the address's alignment
        own.append((start, stop, offset))
        size = offset + stop - start
    return Arena(dict(ranges), size + -size % _LINE_BYTES)


@dataclass(frozen=True)
class Layout:
    constants: Arena
    working: Arena

    def locate(self, view: View) -> tuple[bool, int]:
        """Whether a view's buffer is among the constants, and its offset in that arena."""
        span = (view.scope, view.core), view.base, end_address(view)
        if (offset := self.working.offset(*span)) is not None:
            return False, offset
        if (offset := self.constants.offset(*span)) is None:
            raise Fault(f"read of unwritten memory: global bytes from {view.base} are no constant")
        return True, offset


def lay_out(binary: Binary, views: Iterable[View]) -> Layout:
    loaded = [((s.scope, s.core), s.address, s.address + len(s.data)) for s in binary.constants]
    fixed = [span for span in loaded if span[0][0] == "global"]
    fixed_end = max((stop for _, _, stop in fixed), default=0)
    loaded += [((s.scope, s.core), s.address, s.address + s.size_bytes) for s in binary.state]
    used = [
        ((view.scope, view.core), view.base, end_address(view))
        for view in views
        if view.scope != "global" or view.base >= fixed_end
    ]
    return Layout(
        _arena(fixed),
        _arena([*used, *(s for s in loaded if s[0][0] != "global" or s[1] >= fixed_end)]),
    )
