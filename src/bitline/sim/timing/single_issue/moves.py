"""A single-issue core's operations, and those that move the elements of a view."""

from collections.abc import Iterator
from typing import NamedTuple

from bitline.sim.decode.walk import OUTSIDE

_PIECE_BYTES = 1 << 13  # of a copy within `global`, which passes through a core


class Operation(NamedTuple):
    """Work on adjacent elements. Its name is a vector function, or one of these:

    `fill` sets elements to a constant, and `move` copies them. `pick` copies those `second`
    elements apart. `load` and `store` cross to `global`, and `send` to the other core. `pass` takes
    a vector through the arrays of the core's group number `second`, for `length` sums.
    """

    name: str
    to: int
    first: int
    second: int | None
    length: int
    item_bytes: int = 1


class Elements(NamedTuple):
    """The elements of a view, in order, as runs of addresses."""

    runs: list[tuple[int, int]]  # an address or OUTSIDE, and a number of elements
    stride_bytes: int
    item_bytes: int

    @property
    def total(self) -> int:
        return sum(length for _, length in self.runs)

    @property
    def address(self) -> int | None:
        """The first element's address if all lie side by side, and otherwise None."""
        address, length = self.runs[0]
        adjacent = length == 1 or self.stride_bytes == self.item_bytes
        return address if len(self.runs) == 1 and adjacent and address != OUTSIDE else None

    def stretches(self) -> Iterator[tuple[int, int]]:
        """Yield the address and size of each stretch of adjacent bytes."""
        for address, length in self.runs:
            if address == OUTSIDE or self.stride_bytes == self.item_bytes:
                yield address, length * self.item_bytes
            else:
                for i in range(length):
                    yield address + i * self.stride_bytes, self.item_bytes


Span = tuple[int, int, int]  # to, from or OUTSIDE, bytes


def side_by_side(address: int, count: int, item_bytes: int) -> Elements:
    return Elements([(address, count)], item_bytes, item_bytes)


def spans(dst: Elements, src: Elements) -> Iterator[Span]:
    """Cut a copy into stretches that are adjacent at both ends.

    What falls outside `dst` is dropped.
    """
    sources, source, left = src.stretches(), 0, 0
    for target, wanted in dst.stretches():
        while wanted:
            if not left:
                source, left = next(sources)
            size = min(wanted, left)
            if target != OUTSIDE:
                yield target, source, size
                target += size
            if source != OUTSIDE:
                source += size
            wanted, left = wanted - size, left - size


def moves(name: str, copy: list[Span]) -> list[Operation]:
    """Return an operation called `name` for each span, or a fill where it has no source."""
    return [
        Operation("fill", to, 0, None, size)
        if source == OUTSIDE
        else Operation(name, to, source, None, size)
        for to, source, size in copy
    ]


def _joined(copy: list[Span]) -> list[Span]:
    """Merge the spans that continue each other at both ends."""
    result = copy[:1]
    for to, source, size in copy[1:]:
        last_to, last_source, last_size = result[-1]
        follows = OUTSIDE if last_source == OUTSIDE else last_source + last_size
        if (to, source) == (last_to + last_size, follows):
            result[-1] = last_to, last_source, last_size + size
        else:
            result.append((to, source, size))
    return result


def through(copy: list[Span], address: int) -> tuple[list[Span], list[Span], int]:
    """Split a copy in two, by way of adjacent bytes from `address` on.

    Returns the spans into those bytes, the spans out of them, and how many bytes they are.
    """
    inward, outward, at = [], [], address
    for to, source, size in copy:
        inward.append((at, source, size))
        outward.append((to, at, size))
        at += size
    return _joined(inward), _joined(outward), at - address


def in_pieces(copy: list[Span]) -> Iterator[list[Span]]:
    """Cut a copy into pieces that are small enough to pass through a core."""
    piece: list[Span] = []
    room = _PIECE_BYTES
    for to, source, size in copy:
        while size:
            if not room:
                yield piece
                piece, room = [], _PIECE_BYTES
            part = min(size, room)
            piece.append((to, source, part))
            if source != OUTSIDE:
                source += part
            to, size, room = to + part, size - part, room - part
    yield piece


def gathered(src: Elements, address: int) -> list[Operation]:
    """Return the operations that put the elements side by side from `address` on."""
    operations, item = [], src.item_bytes
    for source, length in src.runs:
        if source == OUTSIDE:
            operations.append(Operation("fill", address, 0, None, length * item))
        elif length == 1 or src.stride_bytes == item:
            operations.append(Operation("move", address, source, None, length * item))
        else:
            operations.append(
                Operation("pick", address, source, src.stride_bytes // item, length, item)
            )
        address += length * item
    return operations
