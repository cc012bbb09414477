"""Operators that a registered kernel runs on the chip, between two groups of the Plan."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.compiler.graph.host import Host
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary

Signature = tuple[tuple[Shape, str], ...]  # the shape and the type of each tensor


@stored_as("Custom")
@dataclass(frozen=True)
class Custom(Host):
    """To quantization and planning it is like a host segment: whole tensors go in and come out."""

    kind: str = ""
    attributes: str = "{}"  # as JSON
    absent: tuple[int, ...] = ()  # the places of optional inputs that are left out
    results: Signature = ()

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        given = list(inputs)
        for place in self.absent:
            given.insert(place, None)
        return given

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """For one sample, by the operator's reference."""
        return registered(self.kind).reference(self.arguments(inputs), json.loads(self.attributes))


class Registered(Protocol):
    def reference(
        self, arguments: Sequence[Array | None], attrs: dict[str, Any]
    ) -> list[Array]: ...

    def binary(self, op: Custom, inputs: Signature, chip: Chip, shared_bytes: int) -> Binary:
        """The kernel as a program of its own, tiled for so much of each core's `shared`."""


KERNELS: dict[str, Registered] = {}


def registered_name(domain: str, op_type: str) -> str | None:
    """A name without a domain serves for any."""
    return next((name for name in (f"{domain}.{op_type}", op_type) if name in KERNELS), None)


def registered(kind: str) -> Registered:
    if kind not in KERNELS:
        raise BitlineError(
            f"the model has the custom operator {kind}, which is not registered: call "
            "bitline.kernel.register, or give --kernels a file that does"
        )
    return KERNELS[kind]
