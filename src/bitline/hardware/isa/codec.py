"""The binary form of code, derived from the fields of its records.

Everything is a zigzag LEB128 integer, but for a float, which is 8 bytes. A record is its number
of fields and then the fields, without the last ones where they have their defaults; so code stays
readable when a record gains a field. A tuple is its length and its items, a name its place in its
list, a union its alternative's place and then the value, and an instruction its opcode and record.
"""

import struct
from collections.abc import Callable, Iterator
from dataclasses import MISSING, Field, fields, is_dataclass
from functools import cache, lru_cache
from itertools import islice
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from bitline.errors import BitlineError
from bitline.hardware.isa.instructions import OPCODES, Code, Instruction

Writer = Callable[[Any, bytearray], None]
Reader = Callable[[Iterator[int]], Any]
_KEPT_RECORDS = 4096


def encode(code: Code) -> bytes:
    out = bytearray()
    _codec(Code)[0](code, out)
    return bytes(out)


def decode(data: bytes | memoryview) -> Code:
    stream = iter(data)
    try:
        code: Code = _codec(Code)[1](stream)
    except (StopIteration, LookupError, TypeError, ValueError, struct.error):
        raise BitlineError("its code is malformed") from None
    if next(stream, None) is not None:
        raise BitlineError("its code has bytes past its end")
    return code


def typed_fields(record: Any) -> list[tuple[str, Any, Any]]:
    """Return the name, type and default of each field. MISSING stands for no default."""
    return _typed_fields(record)


@cache
def _typed_fields(record: Any) -> list[tuple[str, Any, Any]]:
    def default(field: Field[Any]) -> Any:
        return field.default if field.default_factory is MISSING else field.default_factory()

    hints = get_type_hints(record)
    stored = sorted(fields(record), key=lambda field: field.metadata.get("added", 0))
    return [(field.name, hints[field.name], default(field)) for field in stored]


def is_default(value: Any, default: Any) -> bool:
    return type(value) is type(default) and bool(value == default)


def alternatives(kind: Any) -> tuple[Any, ...]:
    """Return the members of a union, or nothing for any other type."""
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else ()


def _write_int(value: int, out: bytearray) -> None:
    rest = value << 1 if value >= 0 else ~value << 1 | 1
    while rest > 0x7F:
        out.append(rest & 0x7F | 0x80)
        rest >>= 7
    out.append(rest)


def _read_int(stream: Iterator[int]) -> int:
    if (byte := next(stream)) < 0x80:
        return byte >> 1 ^ -(byte & 1)
    value, shift = byte & 0x7F, 7
    while byte > 0x7F:
        byte = next(stream)
        value |= (byte & 0x7F) << shift
        shift += 7
        if value >> 64 or shift > 70:
            raise ValueError("a number is longer than 64 bits")
    return ~(value >> 1) if value & 1 else value >> 1


def _read_count(stream: Iterator[int]) -> int:
    if (count := _read_int(stream)) < 0:
        raise ValueError("a count is negative")
    return count


@cache
def _codec(kind: Any) -> tuple[Writer, Reader]:
    """Return the functions that write and read values of a type."""
    if kind is int:
        return _write_int, _read_int
    if kind is float:
        return (
            lambda value, out: out.extend(struct.pack("<d", value)),
            lambda stream: struct.unpack("<d", bytes(islice(stream, 8)))[0],
        )
    if kind is NoneType:
        return lambda value, out: None, lambda stream: None
    if get_origin(kind) is Literal:
        names = get_args(kind)
        return lambda v, out: _write_int(names.index(v), out), lambda s: names[_read_count(s)]
    if get_origin(kind) is tuple:
        return _tuple_codec(get_args(kind)[0])
    if kind is Instruction:
        return _tagged_codec(OPCODES)
    if alternatives(kind):
        # Python's unions compare equal in any order, so the order must not be the written one.
        return _tagged_codec(dict(enumerate(sorted(alternatives(kind), key=lambda k: k.__name__))))
    assert is_dataclass(kind) and isinstance(kind, type)
    return _record_codec(kind)


def _tuple_codec(item: Any) -> tuple[Writer, Reader]:
    write_item, read_item = _codec(item)

    def write(values: tuple[Any, ...], out: bytearray) -> None:
        _write_int(len(values), out)
        for value in values:
            write_item(value, out)

    return write, lambda stream: tuple([read_item(stream) for _ in range(_read_count(stream))])


def _tagged_codec(kinds: dict[int, Any]) -> tuple[Writer, Reader]:
    writers = {kind: (tag, _codec(kind)[0]) for tag, kind in kinds.items()}
    readers = {tag: _codec(kind)[1] for tag, kind in kinds.items()}

    def write(value: Any, out: bytearray) -> None:
        tag, write_value = writers[type(value)]
        _write_int(tag, out)
        write_value(value, out)

    return write, lambda stream: readers[_read_int(stream)](stream)


def _is_whole(kind: Any) -> bool:
    """Return whether a type has only integers, so that equal values have equal bytes.

    That does not hold once floats are allowed: 1 equals 1.0.
    """
    parts = [part for part in get_args(kind) if part is not ...]
    return all(map(_is_whole, parts)) if parts else kind in (int, NoneType)


def _record_codec(record: type) -> tuple[Writer, Reader]:
    """Return the writer and reader of a dataclass, which leave out trailing defaults."""
    names, kinds, defaults = zip(*typed_fields(record))
    writers, readers = zip(*map(_codec, kinds))

    def write(value: Any, out: bytearray) -> None:
        field_values = [getattr(value, name) for name in names]
        while field_values and is_default(field_values[-1], defaults[len(field_values) - 1]):
            field_values.pop()
        _write_int(len(field_values), out)
        for write_field, field in zip(writers, field_values):
            write_field(field, out)

    def by_name(*values: Any) -> Any:
        return record(**dict(zip(names, values)))

    make: Callable[..., Any] = by_name if any(f.kw_only for f in fields(record)) else record

    def read(stream: Iterator[int]) -> Any:
        if not 0 <= (count := _read_int(stream)) <= len(names):
            raise ValueError("a record has unknown fields")
        return make(*[read_field(stream) for read_field in readers[:count]])

    if not all(map(_is_whole, kinds)):
        return write, read
    # A large program repeats a few numbers and rectangles a million times.
    make = lru_cache(_KEPT_RECORDS)(make)

    @lru_cache(_KEPT_RECORDS)
    def written(value: Any) -> bytes:
        out = bytearray()
        write(value, out)
        return bytes(out)

    return lambda value, out: out.extend(written(value)), read
