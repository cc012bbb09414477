"""A program as C99: its image, and a loader that makes the same driver calls as the runtime."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import jinja2

from bitline._files import make_folder, replacing
from bitline.errors import BitlineError
from bitline.hardware.isa import bus
from bitline.hardware.isa import instructions as isa
from bitline.hardware.isa.binary import Port
from bitline.hardware.isa.operands import ITEM_BYTES
from bitline.runtime.link import Link, sizes_of
from bitline.sim.chip import Pace, VirtualChip

_MAX_IMAGE_BYTES = 256 << 20
_LINE_BYTES = 32
_AGAIN = -1  # in place of a turn: the last READ serves this output too
_TYPES = {"bool": ("BOOL", "uint8_t"), "float64": ("F64", "double")}
_TYPES |= dict.fromkeys(("float16", "float32"), ("F32", "float"))
_TYPES |= {
    f"{sign}int{bits}": (f"{sign.upper() or 'I'}{bits}", f"{sign}int{bits}_t")
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
_DECIMALS = [f"{byte}," for byte in range(256)]


@dataclass(frozen=True)
class _Argument:
    name: str
    c_type: str
    count: int
    shape: list[int]


@dataclass(frozen=True)
class _Transfer:
    turn: int
    writes: bool
    port: int
    address: int
    count: int
    size_bytes: int
    on_chip: str
    on_host: str


def _identifier(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9]+", "_", name).strip("_")[:40].lower()


def _arguments(ports: Sequence[Port], role: str) -> list[_Argument]:
    """The role and the number keep a name apart from the others, and from C's own."""
    return [
        _Argument(
            f"{role}{number}_{_identifier(port.name)}".rstrip("_"),
            _TYPES[port.dtype][1],
            prod(port.shape),
            list(port.shape),
        )
        for number, port in enumerate(ports)
    ]


def _encoding(dtype: str, scale: float | None, zero: int) -> str:
    return f"{{{_TYPES[dtype][0]}, {float(scale or 0).hex()}, {zero}}}"


def _transfers(link: Link) -> Iterator[_Transfer]:
    binary = link.chip.program.binary
    for _, turn in link.chip.schedule(1, link.pace).turns:
        step = link.step(turn).instruction
        assert isinstance(step, isa.Write | isa.Read)
        view = step.dst if isinstance(step, isa.Write) else step.src
        ports, count = binary.inputs if step.writes else binary.outputs, prod(sizes_of(view))
        found = [n for n, p in enumerate(ports) if (p.slot, prod(p.shape)) == (step.slot, count)]
        if not found or (step.writes and found[1:]):
            raise BitlineError(f"the C loader needs {link.step(turn)} to move an input or output")
        for number in found:  # a model may give one tensor under several names
            yield _Transfer(
                turn if number == found[0] else _AGAIN,
                bool(step.writes),
                number,
                bus.tensor_address(step, link.base),
                count,
                count * ITEM_BYTES[view.dtype],
                _encoding(view.dtype, step.scale, step.zero),
                _encoding(ports[number].dtype, ports[number].scale, ports[number].zero),
            )


def _lines(blob: bytes) -> Iterator[str]:
    for first in range(0, len(blob), _LINE_BYTES):
        yield "".join(map(_DECIMALS.__getitem__, blob[first : first + _LINE_BYTES]))


def _check(chip: VirtualChip, host_nodes: Sequence[str]) -> None:
    binary = chip.program.binary
    if binary.code.launch:
        raise BitlineError("the C loader sets no launch parameters, which a language model needs")
    if any(isinstance(step.instruction, isa.Call) for step in chip.program.steps):
        which = f": {', '.join(host_nodes[:5])}" * bool(host_nodes)
        raise BitlineError(
            f"a microcontroller has no ONNX Runtime for the part that runs on the host{which}"
        )
    chip.loaded  # noqa: B018  # which finds its faults


def files_for(output: Path, stem: str) -> tuple[Path, Path]:
    """The source and the header: `output` is the source, or else their folder."""
    source = output if output.suffix == ".c" else output / f"{_identifier(stem) or 'program'}.c"
    if not re.fullmatch(r"[\w .+-]+", source.name, re.ASCII):
        raise BitlineError(f"C cannot include a header named like {source}: use plain letters")
    return source, source.with_suffix(".h")


def write_firmware(
    source: Path, header: Path, chip: VirtualChip, host_nodes: Sequence[str]
) -> tuple[str, int]:
    """The prefix of its functions, and the bytes of its image."""
    _check(chip, host_nodes)
    link, binary = Link(chip, Pace("timed")), chip.program.binary
    transfers, blobs = list(_transfers(link)), dict[bytes, int]()
    read = {own.port for own in transfers if not own.writes}
    if unread := [port.name for n, port in enumerate(binary.outputs) if n not in read]:
        raise BitlineError(
            f"the C loader gives only what the chip computes, and the output '{unread[0]}' is "
            "just an input: take it out of the model"
        )
    pieces = [(address, blobs.setdefault(data, len(blobs))) for address, data in link.pieces()]
    if (size := sum(map(len, blobs))) > _MAX_IMAGE_BYTES:
        raise BitlineError(f"the image has {size:,} bytes, and C takes {_MAX_IMAGE_BYTES:,}")
    prefix = re.sub(r"^(?=\d|$)", "program", _identifier(source.stem))
    inputs, outputs = _arguments(binary.inputs, "in"), _arguments(binary.outputs, "out")
    declared = [f"const {x.c_type} *{x.name}" for x in inputs]
    declared += [f"{x.c_type} *{x.name}" for x in outputs]
    values = {
        "prefix": prefix,
        "header": header.name,
        "signature": f"int {prefix}_run(const bitline_driver *driver, {', '.join(declared)})",
        "inputs": inputs,
        "outputs": outputs,
        "blobs": blobs,
        "lines": _lines,
        "pieces": pieces,
        "transfers": transfers,
        "program": link.address,
        "staging_words": max(own.size_bytes for own in transfers) // 8 + 1,
    }
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("bitline.export", "data"),
        trim_blocks=True,
        keep_trailing_newline=True,
    )
    make_folder(source.parent)
    for path in header, source:
        with replacing(path) as file:
            templates.get_template(f"program{path.suffix}.j2").stream(values).dump(file, "ascii")
    return prefix, size
