"""A chip as its host sees it: four calls, a map of addresses, and the writes that load it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Protocol, get_args

from bitline.hardware.isa.binary import Binary, image_bytes
from bitline.hardware.isa.container import pack, parse
from bitline.hardware.isa.instructions import Instruction
from bitline.hardware.isa.operands import View
from bitline.hardware.isa.validate import validate

Region = Literal["global", "shared", "register", "arrays", "program"]
DONE = -1  # the turn that comes when all launches have ended
_REGION_SHIFT, _CORE_SHIFT = 60, 44
_WORD_BYTES = 8


class Driver(Protocol):
    """All that the runtime asks of a chip. A call that fails raises an exception.

    Calls for different programs, and for buffers, may come from different threads at once.
    """

    def write(self, address: int, data: bytes) -> None:
        """To memory; or, straight after the `wait` for a WRITE, that instruction's tensor."""

    def read(self, address: int, size_bytes: int) -> bytes:
        """From memory; or, straight after the `wait` for a READ, that instruction's tensor."""

    def launch(self, program: int, parameters: Sequence[int], samples: Sequence[int]) -> None:
        """Start an inference of the program whose command block is at that address.

        `samples` has the sample's place in its request, by which a virtual chip draws its noise.
        """

    def wait(self, program: int, turn: int) -> None:
        """Until the host's instruction of that number may go; for -1, until the program ends."""


def address_of(region: Region, core: int, offset: int, base: int = 0) -> int:
    """`base` is where the program's part of `global` starts."""
    start = get_args(Region).index(region) << _REGION_SHIFT | core << _CORE_SHIFT
    return start + offset + base * (region == "global")


def place_of(address: int) -> tuple[Region, int, int]:
    """The region, the core and the offset."""
    region, rest = divmod(address, 1 << _REGION_SHIFT)
    return get_args(Region)[region], *divmod(rest, 1 << _CORE_SHIFT)


def tensor_address(step: Instruction, base: int) -> int:
    """Of a WRITE's or a READ's buffer. The chip's end of the link does the view's strides."""
    view = step.writes or step.reads[0]
    assert isinstance(view, View)
    return address_of(view.scope, view.core, view.base, base)


class Piece(NamedTuple):
    address: int
    data: bytes


def outline(binary: Binary) -> bytes:
    """The code and the converters' settings, and where the rest lies: a .blp without its bulk."""
    sizes = (replace(s, data=_word(len(s.data))) for s in binary.constants)
    bare = replace(
        binary,
        constants=tuple(sizes),
        images=dict.fromkeys(binary.images, b""),
        host_models=(b"",) * len(binary.host_models),
        language=binary.language and replace(binary.language, tokenizer=b""),
    )
    return pack(bare, ())


def _word(number: int) -> bytes:
    return number.to_bytes(_WORD_BYTES, "little")


def command_block(outlined: bytes, base: int) -> bytes:
    return _word(base) + outlined


def split_block(block: bytes) -> tuple[int, bytes]:
    """The base in `global`, and the outline."""
    return int.from_bytes(block[:_WORD_BYTES], "little"), block[_WORD_BYTES:]


def contents(binary: Binary, base: int) -> Iterator[Piece]:
    """What must be in place before the command block is written."""
    for segment in binary.constants:
        yield Piece(address_of(segment.scope, segment.core, segment.address, base), segment.data)
    size = image_bytes(binary.chip.matrix)
    for (core, array), image in sorted(binary.images.items()):
        yield Piece(address_of("arrays", core, array * size), image)


def filled_in(outlined: bytes, base: int, read: Callable[[int, int], bytes]) -> Binary:
    """The program that an outline and the contents of memory make."""
    bare = parse(outlined)[0]
    constants = (
        replace(s, data=read(address_of(s.scope, s.core, s.address, base), size))
        for s in bare.constants
        for size in [int.from_bytes(s.data, "little")]
    )
    size = image_bytes(bare.chip.matrix)
    images = {(c, a): read(address_of("arrays", c, a * size), size) for c, a in bare.images}
    binary = replace(bare, constants=tuple(constants), images=images)
    validate(binary)
    return binary
