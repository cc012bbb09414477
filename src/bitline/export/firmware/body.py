"""The body of one C function, with the places of its tensors in the static arena."""

from dataclasses import dataclass, field
from math import prod

import numpy as np

from bitline._base.types import Array, Shape

# For each type of element, its name in the loader's `element_type`, and its type in C.
C_TYPES = {"bool": ("BOOL", "uint8_t"), "float32": ("F32", "float"), "float64": ("F64", "double")}
C_TYPES |= {
    f"{sign}int{bits}": (f"{sign.upper() or 'I'}{bits}", f"{sign}int{bits}_t")
    for sign in ("", "u")
    for bits in (8, 16, 32, 64)
}
ALIGNMENT_BYTES = 8  # of the widest element


@dataclass(frozen=True)
class Tensor:
    """Elements of a C array. In the arena, they start at the constant that `place` names.

    With a `scale`, an integer q stands for (q - zero) * scale.
    """

    array: str
    dtype: str
    shape: Shape
    place: str = ""
    scale: float | None = None
    zero: int = 0

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.count * np.dtype(self.dtype).itemsize

    @property
    def c_type(self) -> str:
        return C_TYPES[self.dtype][1]

    @property
    def is_float(self) -> bool:
        return self.dtype.startswith("float")

    @property
    def pointer(self) -> str:
        return f"{self.array} + {self.place}" if self.place else self.array

    def at(self, index: str) -> str:
        return f"{self.array}[{self.place} + {index}]" if self.place else f"{self.array}[{index}]"


def _literal(value: float) -> str:
    if isinstance(value, float):
        return value.hex().replace("inf", "INFINITY").replace("nan", "NAN")
    if value == -(2**63):  # C would negate a number that is too large
        return "INT64_MIN"
    return f"{value:d}u" if value >= 2**63 else f"{value:d}"


@dataclass
class Body:
    """Collects a function's statements, and notes the first and the last that use each tensor."""

    statements: list[str] = field(default_factory=list)
    constants: list[str] = field(default_factory=list)  # their declarations
    converts: bool = False  # it calls the loader's `convert`
    _tensors: list[Tensor] = field(default_factory=list)
    _uses: dict[str, list[int]] = field(default_factory=dict)

    def tensor(self, dtype: str, shape: Shape, scale: float | None = None, zero: int = 0) -> Tensor:
        """Return a new tensor in the arena."""
        array, place = f"arena.as_{dtype}", f"T{len(self._tensors)}"
        self._tensors.append(Tensor(array, dtype, shape, place, scale, zero))
        return self._tensors[-1]

    def constant(self, values: Array) -> Tensor:
        tensor = Tensor(f"constant{len(self.constants)}", values.dtype.name, values.shape)
        items = ", ".join(map(_literal, values.ravel().tolist()))
        self.constants.append(f"static const {tensor.c_type} {tensor.array}[] = {{{items}}};")
        return tensor

    def add(self, statement: str, *used: Tensor) -> None:
        for tensor in used:
            self._uses.setdefault(tensor.place, []).append(len(self.statements))
        self.statements.append(statement)

    def layout(self) -> tuple[dict[str, int], int]:
        """Return where each tensor starts, in its own elements, and the bytes that all take.

        A tensor takes the lowest bytes that are free from its first use to its last.
        """
        starts: dict[str, int] = {}
        taken: list[tuple[int, int, list[int]]] = []
        for tensor in self._tensors:
            uses, start = self._uses[tensor.place], 0
            for other_start, other_stop, other_uses in sorted(taken):
                live_together = other_uses[0] <= uses[-1] and uses[0] <= other_uses[-1]
                if live_together and start + tensor.size_bytes > other_start:
                    start = max(start, other_stop)
            stop = start + tensor.size_bytes
            taken.append((start, stop + -stop % ALIGNMENT_BYTES, uses))
            starts[tensor.place] = start // np.dtype(tensor.dtype).itemsize
        return starts, max((stop for _, stop, _ in taken), default=0)
