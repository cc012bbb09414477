"""The operator file: JSON that describes an operator's inputs, outputs and attributes."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from math import prod
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    JsonValue,
    Tag,
    ValidationError,
    model_validator,
)

from bitline._base.files import PathLike, read_text
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.schema import Chip
from bitline.kernel._build.program import Argument, Spec
from bitline.kernel._build.tensor import ITEM_BYTES

_MAX_FILE_BYTES = 4 << 20
_MAX_AXES = 64
# A tiling may be worked out for types that no kernel can take.
_BYTES = ITEM_BYTES | {"uint16": 2, "bfloat16": 2, "uint32": 4, "uint64": 8, "float64": 8}
_ALIASES = {
    "float": "float32", "fp32": "float32", "half": "float16", "fp16": "float16",
    "double": "float64", "int": "int32", "bf16": "bfloat16",
}  # fmt: skip


def _op_type(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_.-]{0,99}", name):
        raise ValueError(
            f"{name!r:.120} cannot name an operator: start with a letter, and use at most 100 "
            "letters, digits, '_', '.' and '-'"
        )
    return name


def _dtype(text: str) -> str:
    name = text.strip().lower().removesuffix("_t")
    if (name := _ALIASES.get(name, name)) not in _BYTES:
        raise ValueError(f"'{text}' is no type: {nearest(name, _BYTES)}")
    return name


class _Entry(BaseModel):
    """Files written for other tools have more keys, which are kept and have no effect."""

    model_config = ConfigDict(extra="allow", frozen=True)


class Operand(_Entry):
    name: str
    dtype: Annotated[str, AfterValidator(_dtype)]
    format: str = "ND"
    shape: Annotated[tuple[Annotated[int, Field(ge=0)], ...], Field(max_length=_MAX_AXES)] | None
    param_type: str = "required"
    ignore: bool = False
    data_file: str | None = ""
    data_value: int | float | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.shape is None and self.data_value is None and not self.ignore:
            raise ValueError(
                f"'{self.name}' has no shape, so it is a scalar and needs a data_value"
            )
        if self.size_bytes >= 1 << 62:
            raise ValueError(f"'{self.name}' has too many elements")
        return self

    @property
    def size_bytes(self) -> int:
        return prod(self.shape or ()) * _BYTES[self.dtype]

    @property
    def argument(self) -> Spec | int | float | None:
        """Return what a kernel is given for this operand: a tensor's description, or a scalar."""
        if self.shape is not None:
            return Spec(self.name, self.shape, self.dtype)
        is_real = "float" in self.dtype and self.data_value is not None
        return float(self.data_value or 0) if is_real else self.data_value


class Attribute(_Entry):
    name: str
    dtype: str = ""
    value: JsonValue

    @model_validator(mode="after")
    def _suits_its_type(self) -> Self:
        items = self.value if isinstance(self.value, list) else [self.value]
        is_number = any(kind in self.dtype for kind in ("int", "float", "double", "bool"))
        if is_number and any(isinstance(item, str) for item in items):
            raise ValueError(f"'{self.name}' is {self.dtype}, so write its value without quotes")
        return self


Slot = Annotated[
    Annotated[Operand | None, Tag("")] | Annotated[list[Operand], Tag("list")],
    Discriminator(lambda x: "list" if isinstance(x, list | tuple) else ""),
]


def map_operands(slots: Sequence[Slot], change: Callable[[Operand], Any]) -> list[Any]:
    """Apply `change` to each operand, and keep the lists and the absent ones in their places."""
    changed: list[Any] = []
    for slot in slots:
        if isinstance(slot, list):
            changed.append([change(operand) for operand in slot])
        else:
            changed.append(None if slot is None else change(slot))
    return changed


def flat(slots: Sequence[Slot]) -> Iterator[Operand]:
    """Yield the operands that are present, with lists flattened."""
    return (x for slot in slots for x in (slot if isinstance(slot, list) else [slot]) if x)


class Operator(_Entry):
    op_type: Annotated[str, AfterValidator(_op_type)]
    gen_data: bool = False
    data_script: str | None = ""
    inputs: list[Slot]
    outputs: Annotated[list[Slot], Field(min_length=1)]
    attrs: list[Attribute] | None = []

    @model_validator(mode="after")
    def _outputs_are_tensors(self) -> Self:
        if any(x.shape is None and not x.ignore for x in flat(self.outputs)):
            raise ValueError("an output needs a shape")
        return self

    @property
    def given(self) -> list[Slot]:
        """Return the inputs, with None for those that are ignored."""
        slots: list[Slot] = []
        for slot in self.inputs:
            if isinstance(slot, list):
                slots.append([operand for operand in slot if not operand.ignore])
            else:
                slots.append(None if slot is None or slot.ignore else slot)
        return slots

    @property
    def attributes(self) -> dict[str, Any]:
        return {x.name: x.value for x in self.attrs or ()}

    def arguments(self) -> tuple[list[Argument], list[Argument]]:
        return map_operands(self.given, lambda x: x.argument), map_operands(
            self.outputs, lambda x: x.argument
        )

    def request(self, chip: Chip) -> dict[str, Any]:
        """Return all that a tiling function is told about the operator and the chip."""

        def told(x: Operand) -> dict[str, Any]:
            sizes = {"size": prod(x.shape or ()), "item_bytes": _BYTES[x.dtype]}
            contents = {
                "shape": list(x.shape or ()),
                "value": x.argument if x.shape is None else None,
            }
            return {"name": x.name, "dtype": x.dtype, "format": x.format} | sizes | contents

        tensors = (x for x in flat(self.given + self.outputs) if x.shape is not None)
        # Where `global` is read-only the operands lie in `shared`, each with room for alignment.
        taken_bytes = 0
        if chip.memory.global_.read_only:
            taken_bytes = sum(x.size_bytes + 8 for x in tensors)
        return {
            "op_type": self.op_type,
            "inputs": map_operands(self.given, told),
            "outputs": map_operands(self.outputs, told),
            "attrs": self.attributes,
            "cores": chip.cores,
            "global_bytes": chip.memory.global_.size,
            "shared_bytes": max(chip.memory.shared.size - taken_bytes, 0),
            "register_bytes": chip.memory["register"].size,
            "vector_lanes": chip.vector.lanes,
            "matrix_rows": chip.matrix.rows,
            "matrix_cols": chip.matrix.weights_per_row,
            "global_bytes_per_cycle": chip.memory.global_.cost.burst_bytes,
        }


def read_json(path: PathLike) -> Any:
    try:
        value = json.loads(read_text(path, _MAX_FILE_BYTES))
        json.dumps(value, ensure_ascii=False).encode()  # an escape may be half of a character
        return value
    except (ValueError, RecursionError) as error:
        raise BitlineError(f"{path} is not valid JSON: {error}") from None


def as_operator(value: Any, source: object) -> Operator:
    if not isinstance(value, dict):
        raise BitlineError(f"{source} must hold one JSON object, with op_type, inputs and outputs")
    try:
        return Operator.model_validate(value)
    except ValidationError as error:
        first = error.errors()[0]
        steps = (
            f"[{x}]" if isinstance(x, int) else f".{x}"
            for x in first["loc"]
            if x not in ("", "list")
        )
        place = "".join(steps).lstrip(".")
        problem = first["msg"].removeprefix("Value error, ")
        raise BitlineError(": ".join(filter(None, [str(source), place, problem]))) from None


def read_operator(path: Path) -> Operator:
    return as_operator(read_json(path), path)
