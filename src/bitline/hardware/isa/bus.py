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
        """Write to memory.

        Straight after the `wait` for a WRITE, this gives that instruction its tensor.
        """

    def read(self, address: int, size_bytes: int) -> bytes:
        """Read from memory.

        Straight after the `wait` for a READ, this returns that instruction's tensor.
        """

    def launch(self, program: int, parameters: Sequence[int], samples: Sequence[int]) -> None:
        """Start an inference of the program whose command block is at that address.

        `samples` has the sample's place in its request, by which a virtual chip draws its noise.
        """

    def wait(self, program: int, turn: int) -> None:
        """Block until the host's instruction of that number may go; for -1, until the end."""


def address_of(region: Region, core: int, offset: int, base: int = 0) -> int:
    """Return the bus address of a byte. `base` is where the program's part of `global` starts."""
    start = get_args(Region).index(region) << _REGION_SHIFT | core << _CORE_SHIFT
    return start + offset + (base if region == "global" else 0)


def place_of(address: int) -> tuple[Region, int, int]:
    """Return the region, the core and the offset of a bus address."""
    region, rest = divmod(address, 1 << _REGION_SHIFT)
    return get_args(Region)[region], *divmod(rest, 1 << _CORE_SHIFT)


def tensor_address(step: Instruction, base: int) -> int:
    """Return the bus address of a WRITE's or a READ's buffer.

    The chip's end of the link does the view's strides.
    """
    view = step.writes or step.reads[0]
    assert isinstance(view, View)
    return address_of(view.scope, view.core, view.base, base)


class Piece(NamedTuple):
    address: int
    data: bytes


def _exchanged(binary: Binary) -> Binary:
    """Let the image and the targets of each compensated array trade places.

    The host writes the targets to the cells. The image goes with the settings, for the trim.
    """
    compensations = {
        place: replace(x, targets=binary.images.get(place, b""))
        for place, x in binary.compensations.items()
    }
    return replace(binary, images=binary.targets, compensations=compensations)


def outline(binary: Binary) -> bytes:
    """Return a .blp without its bulk: the code, the settings, and where the rest lies."""
    sizes = (replace(s, data=_word(len(s.data))) for s in binary.constants)
    bare = replace(
        _exchanged(binary),
        constants=tuple(sizes),
        images=dict.fromkeys(binary.images, b""),
        host_models=(b"",) * len(binary.host_models),
        language=replace(binary.language, tokenizer=b"", chat=b"") if binary.language else None,
    )
    return pack(bare, ())


def _word(number: int) -> bytes:
    return number.to_bytes(_WORD_BYTES, "little")


def command_block(outlined: bytes, base: int) -> bytes:
    """Return the bytes whose writing installs a program: its base, and then its outline."""
    return _word(base) + outlined


def split_block(block: bytes) -> tuple[int, bytes]:
    """Return a command block's base in `global`, and its outline."""
    return int.from_bytes(block[:_WORD_BYTES], "little"), block[_WORD_BYTES:]


def contents(binary: Binary, base: int) -> Iterator[Piece]:
    """Yield the writes that must be done before the command block is written."""
    for segment in binary.constants:
        yield Piece(address_of(segment.scope, segment.core, segment.address, base), segment.data)
    size = image_bytes(binary.chip.matrix)
    for (core, array), image in sorted(binary.targets.items()):
        yield Piece(address_of("arrays", core, array * size), image)


def filled_in(outlined: bytes, base: int, read: Callable[[int, int], bytes]) -> Binary:
    """Rebuild and validate a program from its outline and the contents of memory."""
    bare = parse(outlined)[0]
    constants = []
    for segment in bare.constants:
        address = address_of(segment.scope, segment.core, segment.address, base)
        size_bytes = int.from_bytes(segment.data, "little")  # which is all that an outline keeps
        constants.append(replace(segment, data=read(address, size_bytes)))
    size = image_bytes(bare.chip.matrix)
    images = {(c, a): read(address_of("arrays", c, a * size), size) for c, a in bare.images}
    binary = _exchanged(replace(bare, constants=tuple(constants), images=images))
    validate(binary)
    return binary
