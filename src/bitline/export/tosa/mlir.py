"""A function of TOSA operations being written, in MLIR's generic form."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from math import prod

import numpy as np

from bitline._base.types import Array, Shape

TYPES = {
    "bool": "i1",
    "int8": "i8",
    "uint8": "i8",  # TOSA's integers have no signs, and only ports hold these
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "float32": "f32",
}
MAX_RANK = 6  # of TOSA's level 8K
NANS = "nan_mode = #tosa.nan_mode<PROPAGATE>"

Span = tuple[int, int]


class Unsupported(Exception):
    """This is raised for something that a layer does and that has no form in TOSA."""


def limits(dtype: str) -> Span:
    """Return the least and the largest value of a type. Floats get the widest span."""
    if dtype == "bool":
        return 0, 1
    info = np.iinfo("int64" if dtype == "float32" else dtype)
    return int(info.min), int(info.max)


def fits(span: Span, dtype: str) -> bool:
    low, high = limits(dtype)
    return low <= span[0] and span[1] <= high


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor whose integers lie within `span`. A constant has `data`, and no name until used."""

    name: str
    shape: Shape
    dtype: str
    span: Span
    data: Array | None = None

    @property
    def axes(self) -> Shape:
        """Return the shape to write. If it has too many axes, those of length 1 are left out."""
        return self.shape if len(self.shape) <= MAX_RANK else tuple(n for n in self.shape if n > 1)

    @property
    def type(self) -> str:
        return f"tensor<{''.join(f'{n}x' for n in self.axes)}{TYPES[self.dtype]}>"

    @property
    def is_float(self) -> bool:
        return self.dtype == "float32"

    def within(self, span: Span) -> "Value":
        return replace(self, span=span)


def constant(data: Array | Sequence[int] | float, dtype: str) -> Value:
    array = np.asarray(data).astype(dtype)
    span = limits(dtype) if dtype == "float32" else (int(array.min()), int(array.max()))
    return Value("", array.shape, dtype, span, array)


def quoted(text: str) -> str:
    plain = set(range(32, 127)) - set(b'"\\')
    escaped = (chr(c) if c in plain else f"\\{c:02X}" for c in text.encode(errors="replace"))
    return f'"{"".join(escaped)}"'


def integers(name: str, values: Sequence[int], bits: int = 64) -> str:
    return f"{name} = array<i{bits}: {', '.join(map(str, values))}>"


def _dense(data: Array) -> str:
    if data.dtype == bool:  # MLIR's versions pack these differently in hexadecimal
        return str(data.tolist()).lower()
    if data.dtype.kind != "f" and data.min() == data.max():
        return str(data.flat[0])
    return f'"0x{data.astype(data.dtype.newbyteorder("<")).tobytes().hex().upper()}"'


@dataclass
class Function:
    """A function collects operations as text. One that is asked for twice is written once."""

    layer: str = ""  # the location of the operations that follow
    lines: list[str] = field(default_factory=list)
    known: dict[str, str] = field(default_factory=dict)
    dtypes: set[str] = field(default_factory=set)

    def _line(self, text: str) -> str:
        if text not in self.known:
            self.known[text] = f"%{len(self.known)}"
            self.lines.append(f"{self.known[text]} = {text} loc({quoted(self.layer)})")
        return self.known[text]

    def operand(self, x: Value | Shape) -> tuple[str, str]:
        """Return an operand's name and type, and write it first if it is a constant."""
        if isinstance(x, tuple):
            kind = f"!tosa.shape<{len(x)}>"
            lengths = str(list(map(int, x))) if x else ""
            values = f"dense<{lengths}> : tensor<{len(x)}xindex>"
            return self._line(f'"tosa.const_shape"() <{{values = {values}}}> : () -> {kind}'), kind
        self.dtypes.add(x.dtype)
        if x.data is None:
            return x.name, x.type
        values = f"dense<{_dense(x.data.reshape(x.axes))}> : {x.type}"
        return self._line(f'"tosa.const"() <{{values = {values}}}> : () -> {x.type}'), x.type

    def op(
        self,
        name: str,
        operands: Sequence[Value | Shape],
        shape: Sequence[int],
        *attributes: str,
        dtype: str | None = None,
        span: Span | None = None,
    ) -> Value:
        """Write an operation. Its result has the first operand's type and span, unless given
        others.
        """
        first = operands[0]
        assert isinstance(first, Value)
        span = span or (limits(dtype) if dtype else first.span)
        result = Value("", tuple(map(int, shape)), dtype or first.dtype, span)
        shapes = (x.shape for x in (*operands, result) if isinstance(x, Value))
        rank = len(result.axes) if name == "reshape" else max(map(len, shapes))
        if rank > MAX_RANK:
            raise Unsupported(f"has {rank} axes, and TOSA allows {MAX_RANK}")
        names, types = (", ".join(part) for part in zip(*map(self.operand, operands)))
        properties = f" <{{{', '.join(attributes)}}}>" if attributes else ""
        text = f'"tosa.{name}"({names}){properties} : ({types}) -> {result.type}'
        return replace(result, name=self._line(text))

    def reshape(self, x: Value, shape: Sequence[int]) -> Value:
        shape = tuple(shape)
        assert prod(shape) == prod(x.shape)
        if x.data is not None:
            return replace(x, shape=shape, data=x.data.reshape(shape))
        same = replace(x, shape=shape)
        return same if same.axes == x.axes else self.op("reshape", [x, same.axes], shape)

    def cast(self, x: Value, dtype: str) -> Value:
        """Cast a tensor. Integers wrap, and floats round to the nearest, with halves to even."""
        if x.dtype == dtype:
            return x
        if x.data is not None and not x.is_float:
            return constant(x.data, dtype)
        pair = {x.dtype, dtype}
        if "int32" not in pair and ("int64" in pair or pair == {"bool", "float32"}):
            x = self.cast(x, "int32")  # TOSA has no cast between these two
        span = x.span if dtype != "float32" and fits(x.span, dtype) else None
        return self.op("cast", [x], x.shape, dtype=dtype, span=span)

    def elementwise(
        self,
        name: str,
        *operands: Value | float,
        dtype: str | None = None,
        span: Span | None = None,
    ) -> Value:
        """Write an elementwise operation that broadcasts as NumPy does.

        Plain numbers take the type of the last tensor.
        """
        operand_dtype = [x for x in operands if isinstance(x, Value)][-1].dtype
        values = [x if isinstance(x, Value) else constant(x, operand_dtype) for x in operands]
        shape = np.broadcast_shapes(*(x.shape for x in values))
        values = [self.reshape(x, (1,) * (len(shape) - len(x.shape)) + x.shape) for x in values]
        if name == "mul":
            values.append(constant([0], "int8"))  # its shift
        attributes = {
            "maximum": [NANS],
            "minimum": [NANS],
            "arithmetic_right_shift": ["round = false"],
        }
        dtype = dtype or (
            "bool" if name in ("equal", "greater", "greater_equal") else operand_dtype
        )
        return self.op(name, values, shape, *attributes.get(name, ()), dtype=dtype, span=span)

    def text(
        self, inputs: Sequence[tuple[str, Value]], outputs: Sequence[tuple[str, Value]]
    ) -> str:
        """Return the module's text, whose function `main` has these named arguments and results."""
        results = ", ".join(self.operand(x)[0] for _, x in outputs)
        taken, given = (", ".join(x.type for _, x in ports) for ports in (inputs, outputs))
        properties = ['sym_name = "main"', f"function_type = ({taken}) -> ({given})"]
        for key, ports in (("arg_attrs", inputs), ("res_attrs", outputs)):
            names = (f"{{ml_program.identifier = {quoted(name)}}}" for name, _ in ports)
            properties.append(f"{key} = [{', '.join(names)}]")
        lines = [
            '"builtin.module"() ({',
            f'  "func.func"() <{{{", ".join(properties)}}}> ({{',
            f"  ^bb0({', '.join(f'{x.name}: {x.type}' for _, x in inputs)}):",
            *(f"    {line}" for line in self.lines),
            f'    "func.return"({results}) : ({given}) -> ()',
            "  }) : () -> ()",
            "}) : () -> ()",
        ]
        return "\n".join(lines) + "\n"
