"""The .blp file.

It is the magic, the format version, the lengths of the file and of its header, the header as JSON,
the blobs that the header numbers, and a SHA-256 of all that. Equal blobs are stored once.
"""

import hashlib
import json
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from pydantic import TypeAdapter

from bitline._base.collector import collector_paused
from bitline._base.files import PathLike, read_bytes
from bitline._base.stored import stored_as, stored_fields
from bitline.errors import BitlineError
from bitline.hardware.chip.complete import defaults
from bitline.hardware.chip.keys import describe
from bitline.hardware.chip.load import from_description
from bitline.hardware.chip.schema import Scope
from bitline.hardware.isa.binary import Binary, Port, Segment, State
from bitline.hardware.isa.codec import decode, encode
from bitline.hardware.isa.compensation import Compensation
from bitline.hardware.isa.flow import LayerFlow
from bitline.hardware.isa.language import Language, Serving, TokenRules
from bitline.hardware.isa.settings import Settings
from bitline.hardware.isa.validate import validate

FORMAT = 1
MAX_FILE_BYTES = 16 << 30
_MAGIC = b"\x89BLP\r\n\x1a\n"  # like PNG's, so that a transfer as text is noticed
_PREFIX = struct.Struct("<8sIQQ")
_DIGEST_BYTES = 32
# Keys of the matrix unit's sections that a file holds only if they are on.
_OPTIONAL_ERRORS = {
    "dac": ("nonlinearity",),
    "adc": ("offset", "nonlinearity"),
    "device": ("g_min_share", "conduction_ev", "conduction_sigma_ev"),
}
Made = TypeVar("Made")


@stored_as("header")
@dataclass(frozen=True)
class _Header:
    chip: dict[str, Any]
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    synthetic: bool
    code: int
    constants: tuple[tuple[Scope, int, int, int], ...]  # scope, core, address, blob
    images: tuple[tuple[int, int, int], ...]  # core, array, blob
    host_models: tuple[int, ...]
    debug: tuple[int, ...]
    blob_bytes: tuple[int, ...]
    # The zero, the input gain and `signed`, and then four blobs.
    settings: tuple[tuple[int, float, bool, int, int, int, int], ...] = ()
    uncalibrated: bool = False
    state: tuple[State, ...] = ()
    language: tuple[int, tuple[int, ...], int] | None = None  # context, end tokens, blob
    timing_only: bool = False
    high_inputs: tuple[tuple[int, int], ...] = ()  # the number of the settings, and their value
    token_rules: TokenRules | None = None
    flow: tuple[LayerFlow, ...] = ()
    initial_states: tuple[int, ...] = ()  # a blob for each state
    compensations: tuple[tuple[int, int, int, int], ...] = ()  # core, array and two blobs
    serving: Serving | None = None
    chat: int | None = None  # a blob


def _unmodelled_pipeline() -> dict[str, Any]:
    """Return the section that a stored chip gets if it has none."""
    keys = ((key.partition("."), value) for key, value in defaults().items())
    return {"modelled": False} | {
        name: x for (section, _, name), x in keys if section == "pipeline"
    }


def pack(binary: Binary, debug: Sequence[bytes]) -> bytes:
    """Return the bytes of a .blp file.

    `debug` is kept for the tools that explain a program. The chip never gets it.
    """
    blobs: dict[bytes, int] = {}

    def blob(data: bytes) -> int:
        return blobs.setdefault(data, len(blobs))

    settings = tuple(
        (s.zero, s.input_gain, s.signed, *map(blob, (s.gains, s.steps, s.probes, s.terms)))
        for s in binary.settings
    )
    initial_states = tuple(map(blob, binary.initial_states))
    compensations = tuple(
        (*place, blob(x.targets), blob(x.columns))
        for place, x in sorted(binary.compensations.items())
    )
    language = serving = chat = None
    if model := binary.language:
        language = model.context, model.end_tokens, blob(model.tokenizer)
        serving = None if model.serving == Serving() else model.serving
        chat = blob(model.chat) if model.chat else None
    chip = describe(binary.chip)
    if not binary.chip.control.is_finite:
        del chip["control"]  # as with the optional fields below
    if chip["pipeline"] == _unmodelled_pipeline():
        del chip["pipeline"]
    for section, keys in _OPTIONAL_ERRORS.items():
        table = chip["matrix"][section]
        chip["matrix"][section] = {key: x for key, x in table.items() if x or key not in keys}
    header = _Header(
        chip,
        binary.inputs,
        binary.outputs,
        binary.synthetic,
        blob(encode(binary.code)),
        tuple((s.scope, s.core, s.address, blob(s.data)) for s in binary.constants),
        tuple((*place, blob(image)) for place, image in sorted(binary.images.items())),
        tuple(map(blob, binary.host_models)),
        tuple(map(blob, debug)),
        tuple(map(len, blobs)),
        settings,  # type: ignore[arg-type]
        binary.uncalibrated,
        binary.state,
        language,
        binary.timing_only,
        tuple((n, s.high_inputs) for n, s in enumerate(binary.settings) if s.high_inputs),
        token_rules=binary.language.rules if binary.language else None,
        flow=binary.flow,
        initial_states=initial_states,
        compensations=compensations,
        serving=serving,
        chat=chat,
    )
    # Left out when unused, so that `asm` gives any program's own bytes back.
    optional = ("high_inputs", "token_rules", "flow", "initial_states", "compensations")
    fields = {key: x for key, x in stored_fields(header).items() if x or key not in optional}
    text = json.dumps(fields, default=stored_fields, separators=(",", ":")).encode()
    total = _PREFIX.size + len(text) + sum(header.blob_bytes) + _DIGEST_BYTES
    body = b"".join([_PREFIX.pack(_MAGIC, FORMAT, total, len(text)), text, *blobs])
    return body + hashlib.sha256(body).digest()


def read_file(path: PathLike, make: Callable[[bytes], Made]) -> Made:
    """Read a .blp file, and return what `make` makes of its bytes. Errors name the file."""
    data = read_bytes(path, MAX_FILE_BYTES)
    try:
        return make(data)
    except BitlineError as error:
        raise type(error)(f"cannot load {path}: {error}") from None


@collector_paused()
def unpack(data: bytes) -> tuple[Binary, tuple[bytes, ...]]:
    """Return a file's binary, checked against its own chip, and its debug section."""
    binary, debug = parse(data)
    validate(binary)
    return binary, debug


@cache
def _header_reader() -> TypeAdapter[_Header]:
    return TypeAdapter(_Header)


def parse(data: bytes) -> tuple[Binary, tuple[bytes, ...]]:
    """Return a file's binary and its debug section, without validating the code."""
    if not data or not _MAGIC.startswith(data[: len(_MAGIC)]):
        raise BitlineError("it is not a Bitline program" if data else "it is empty")
    if len(data) < _PREFIX.size:
        raise BitlineError(f"it is cut short, at {len(data)} bytes")
    _, version, total, header_bytes = _PREFIX.unpack_from(data)
    if version > FORMAT:
        raise BitlineError(f"it has format {version}, which needs a newer Bitline, or is corrupt")
    if len(data) < total:
        raise BitlineError(f"it is cut short: it has {len(data):,} of its {total:,} bytes")
    if hashlib.sha256(memoryview(data)[:-_DIGEST_BYTES]).digest() != data[-_DIGEST_BYTES:]:
        raise BitlineError("it is corrupt: its checksum does not match")
    start = _PREFIX.size + header_bytes
    try:
        header = _header_reader().validate_python(json.loads(data[_PREFIX.size : start]))
        if min(header.blob_bytes) < 0 or start + sum(header.blob_bytes) + _DIGEST_BYTES != total:
            raise ValueError("the blobs do not fill the file")
        blobs = [data[a:b] for a, b in pairwise(accumulate(header.blob_bytes, initial=start))]
        settings = [
            Settings(*s[:3], blobs[s[3]], blobs[s[4]], blobs[s[5]], blobs[s[6]])
            for s in header.settings
        ]
        for number, one_in in header.high_inputs:
            settings[number] = replace(settings[number], high_inputs=one_in)
        if any(
            not 0 <= x.layer < tag for tag, layer in enumerate(header.flow) for x in layer.feeds
        ):
            raise ValueError("a layer is fed by a later one")
        language = None
        if header.language:
            context, end_tokens, tokenizer = header.language
            chat = b"" if header.chat is None else blobs[header.chat]
            rest = header.token_rules, header.serving or Serving(), chat
            language = Language(context, end_tokens, blobs[tokenizer], *rest)
        binary = Binary(
            from_description(header.chip),
            decode(blobs[header.code]),
            header.inputs,
            header.outputs,
            tuple(Segment(*place[:3], blobs[place[3]]) for place in header.constants),
            {(core, array): blobs[index] for core, array, index in header.images},
            tuple(blobs[index] for index in header.host_models),
            header.synthetic,
            tuple(settings),
            header.uncalibrated,
            header.state,
            language,
            header.timing_only,
            header.flow,
            tuple(blobs[index] for index in header.initial_states),
            {
                (core, array): Compensation(blobs[targets], blobs[columns])
                for core, array, targets, columns in header.compensations
            },
        )
        debug = tuple(blobs[index] for index in header.debug)
    except (ValueError, IndexError, RecursionError):
        raise BitlineError("its header is malformed") from None
    return binary, debug
