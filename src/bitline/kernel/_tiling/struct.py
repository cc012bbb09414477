"""Tiling data: a C struct, held as a NumPy record with C's alignment."""

import ast
import ctypes
import operator
import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError, nearest
from bitline.kernel._tiling.child import MAX_DATA_BYTES

_WHOLES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_LONG = f"int{8 * ctypes.sizeof(ctypes.c_long)}"
_SIZED = {"short": "int16", "long": _LONG, "long long": "int64"}
_SIGNED = {"char": "int8", "int": "int32"} | _SIZED | {f"{k} int": v for k, v in _SIZED.items()}
_TYPES = (
    {name + suffix: name for name in _WHOLES for suffix in ("", "_t")}
    | {name: name for name in ("float16", "float32", "float64", "bool")}
    | {"float": "float32", "double": "float64", "_Float16": "float16", "_Bool": "bool"}
    | {"size_t": f"u{_LONG}", "unsigned": "uint32", "signed": "int32"}
    | _SIGNED
    | {f"signed {name}": dtype for name, dtype in _SIGNED.items()}
    | {f"unsigned {name}": f"u{dtype}" for name, dtype in _SIGNED.items()}
)
_NAME = r"[A-Za-z_]\w*"
_DECLARATOR = re.compile(rf"\s*({_NAME})\s*((?:\[[^\[\]]*\]\s*)*)")
_SUFFIX = re.compile(r"\b(0[xX][\da-fA-F]+|\d+)[uUlL]+\b")
_ARITHMETIC: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Mod: operator.mod,
    ast.Div: operator.floordiv, ast.RShift: operator.rshift,
    ast.LShift: lambda a, b: a << min(b, 64),
}  # fmt: skip


def _scalar(name: Any) -> np.dtype[Any]:
    if not isinstance(name, str) or name not in _TYPES:
        raise BitlineError(
            f"a tiling field cannot have the type '{name}': use integers of 8 to 64 bits, float, "
            "double, bool, or a struct that is declared in place"
        )
    return np.dtype(_TYPES[name])


def _record(fields: list[tuple[Any, ...]]) -> np.dtype[Any]:
    try:
        layout = np.dtype(fields, align=True)
    except (ValueError, TypeError) as error:
        raise BitlineError(f"the tiling struct is not valid: {error}") from None
    if layout.itemsize > MAX_DATA_BYTES:
        raise BitlineError(
            f"the tiling struct has {layout.itemsize} bytes, and the limit is {MAX_DATA_BYTES}"
        )
    return layout


def _length(text: str) -> int:
    """Evaluate the C expression that gives an array's length."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        return operator.index(ast.literal_eval(node))

    try:
        return value(ast.parse(_SUFFIX.sub(r"\1", text.strip()), mode="eval").body)
    except (SyntaxError, ValueError, TypeError, KeyError, ZeroDivisionError):
        raise BitlineError(f"an array's length must be a number or a macro, not '{text}'") from None


def parse(text: str) -> np.dtype[Any]:
    """Return the layout of a C struct's body.

    Inner structs are read first, and replaced by their names.
    """
    structs: dict[str, np.dtype[Any]] = {}

    def body(declarations: str) -> np.dtype[Any]:
        fields = []
        for declaration in filter(str.strip, declarations.split(";")):
            first, *others = declaration.split(",")
            *words, _ = first.partition("[")[0].split() or [""]
            kind = " ".join(word for word in words if word not in ("struct", "const"))
            for declarator in (first.split(None, len(words))[-1] if words else "", *others):
                if not (match := _DECLARATOR.fullmatch(declarator)):
                    raise BitlineError(f"cannot read the tiling field '{declaration.strip()}'")
                shape = tuple(map(_length, re.findall(r"\[(.*?)\]", match[2])))
                fields.append(
                    (match[1], structs[kind] if kind in structs else _scalar(kind), shape)
                )
        return _record(fields)

    while inner := re.search(rf"\bstruct\s*({_NAME})?\s*\{{([^{{}}]*)\}}", text):
        name = inner[1] or f"__{len(structs)}"
        structs[name] = body(inner[2])
        text = f"{text[: inner.start()]} {name} {text[inner.end() :]}"
    return body(text)


def _assign(place: Array, value: Any, path: str) -> None:
    """Store a value in a record, an array or a scalar. `path` names that place in errors."""
    if place.ndim:
        if not isinstance(value, list | tuple | np.ndarray) or len(value) > len(place):
            raise BitlineError(f"the tiling field {path} takes a list of up to {len(place)} values")
        for index, item in enumerate(value):
            _assign(place[index, ...], item, f"{path}[{index}]")
    elif (names := place.dtype.names) is not None:
        if not isinstance(value, Mapping):
            raise BitlineError(f"the tiling {path or 'data'} takes values by name")
        for name, item in value.items():
            if name not in names:
                raise BitlineError(f"the tiling has no field '{name}': {nearest(str(name), names)}")
            _assign(
                place[name],
                item["value"] if _is_described(item) else item,
                f"{path}.{name}".lstrip("."),
            )
    else:
        place[...] = _number(place.dtype, value, path)


def _number(dtype: np.dtype[Any], value: Any, path: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, int | float):
        if dtype.kind == "f" and not float(np.finfo(dtype).max) < abs(value) < np.inf:
            return value
        if dtype.kind != "f":
            low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
            if low <= value <= high and value == int(value):
                return int(value)
    raise BitlineError(f"the tiling field {path} is {dtype}, and cannot hold {value!r}")


def filled(layout: np.dtype[Any], *values: Any) -> Array:
    """Return a record with each set of values stored in turn. What none of them gives is 0."""
    record = np.zeros((), layout)
    for fields in values:
        _assign(record, fields, "")
    return record


def from_bytes(layout: np.dtype[Any], data: bytes, source: str) -> Array:
    if len(data) != layout.itemsize:
        names = ", ".join(layout.names or ())
        raise BitlineError(
            f"{source} has {len(data)} bytes, and the struct's fields ({names}) take "
            f"{layout.itemsize} with C's alignment"
        )
    # Going by way of the values clears the padding, which C leaves as it finds it.
    return filled(layout, plain(np.ndarray((), layout, data)))


def plain(record: Array) -> Any:
    """Return a record as numbers, lists and dicts."""
    if record.dtype.names is None:
        return record.tolist()
    if record.ndim:
        return [plain(record[index, ...]) for index in range(len(record))]
    return {name: plain(record[name]) for name in record.dtype.names}


def described(record: Array) -> Any:
    """Return a record as `plain` does, but with each field as its `dtype` and `value`."""
    if record.dtype.names is None or record.ndim:
        return (
            [described(x) for x in map(np.asarray, record)] if record.dtype.names else plain(record)
        )
    fields = ((name, record[name]) for name in record.dtype.names)
    return {
        name: {"dtype": "struct" if x.dtype.names else x.dtype.name, "value": described(x)}
        for name, x in fields
    }


def _is_described(field: Any) -> bool:
    return isinstance(field, Mapping) and field.keys() == {"dtype", "value"}


def is_described(fields: Mapping[str, Any]) -> bool:
    return all(map(_is_described, fields.values()))


def layout_of(fields: Any) -> np.dtype[Any]:
    """Return the layout for values by name. Without a `dtype`, each is int64 or float32."""
    if not isinstance(fields, Mapping):
        raise BitlineError(f"tiling data is values by name, not {fields!r:.60}")
    members = []
    for name, field in fields.items():
        dtype, value = (field["dtype"], field["value"]) if _is_described(field) else (None, field)
        items = np.array(value, object)
        if items.size and isinstance(items.flat[0], Mapping):
            item_type = layout_of(items.flat[0])
        else:
            is_real = any(isinstance(x, float | np.floating) for x in items.flat)
            item_type = _scalar(dtype or ("float32" if is_real else "int64"))
        members.append((name, item_type, items.shape))
    return _record(members)
