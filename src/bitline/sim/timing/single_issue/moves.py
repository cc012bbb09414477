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
    """Of a view, in order."""

    runs: list[tuple[int, int]]  # an address or OUTSIDE, and a number of elements
    stride_bytes: int
    item_bytes: int

    @property
    def total(self) -> int:
        return sum(length for _, length in self.runs)

    @property
    def address(self) -> int | None:
        """If all are side by side."""
        address, length = self.runs[0]
        adjacent = length == 1 or self.stride_bytes == self.item_bytes
        return address if len(self.runs) == 1 and adjacent and address != OUTSIDE else None

    def stretches(self) -> Iterator[tuple[int, int]]:
        """The address and size of each stretch of adjacent bytes."""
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
    """A copy, in stretches that are adjacent at both ends. What falls outside `dst` is dropped."""
    sources, source, left = src.stretches(), 0, 0
    for target, wanted in dst.stretches():
        while wanted:
            if not left:
                source, left = next(sources)
            size = min(wanted, left)
            if target != OUTSIDE:
                yield target, source, size
                target += size
            source += size * (source != OUTSIDE)
            wanted, left = wanted - size, left - size


def moves(name: str, own: list[Span]) -> list[Operation]:
    return [
        Operation("fill", to, 0, None, size)
        if source == OUTSIDE
        else Operation(name, to, source, None, size)
        for to, source, size in own
    ]


def _joined(own: list[Span]) -> list[Span]:
    result = own[:1]
    for to, source, size in own[1:]:
        last_to, last_source, last_size = result[-1]
        follows = OUTSIDE if last_source == OUTSIDE else last_source + last_size
        if (to, source) == (last_to + last_size, follows):
            result[-1] = last_to, last_source, last_size + size
        else:
            result.append((to, source, size))
    return result


def through(own: list[Span], address: int) -> tuple[list[Span], list[Span], int]:
    """A copy as two, by way of adjacent bytes from `address` on; and how many bytes those are."""
    inward, outward, at = [], [], address
    for to, source, size in own:
        inward.append((at, source, size))
        outward.append((to, at, size))
        at += size
    return _joined(inward), _joined(outward), at - address


def in_pieces(own: list[Span]) -> Iterator[list[Span]]:
    piece: list[Span] = []
    room = _PIECE_BYTES
    for to, source, size in own:
        while size:
            if not room:
                yield piece
                piece, room = [], _PIECE_BYTES
            part = min(size, room)
            piece.append((to, source, part))
            source += part * (source != OUTSIDE)
            to, size, room = to + part, size - part, room - part
    yield piece


def gathered(src: Elements, address: int) -> list[Operation]:
    """What puts the elements side by side from `address` on."""
    found, item = [], src.item_bytes
    for source, length in src.runs:
        if source == OUTSIDE:
            found.append(Operation("fill", address, 0, None, length * item))
        elif length == 1 or src.stride_bytes == item:
            found.append(Operation("move", address, source, None, length * item))
        else:
            found.append(Operation("pick", address, source, src.stride_bytes // item, length, item))
        address += length * item
    return found
