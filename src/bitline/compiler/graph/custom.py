"""Operators for which a kernel is registered.

Most are lifted into other primitives at once. The rest run between two groups of the Plan.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from bitline._base.stored import stored_as
from bitline._base.types import Array, Shape
from bitline.compiler.graph.host import Host
from bitline.compiler.graph.nodes import Node
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary

Signature = tuple[tuple[Shape, str], ...]  # the shape and the type of each tensor


@stored_as("Custom")
@dataclass(frozen=True)
class Custom(Host):
    """A custom operator is planned like a host segment: whole tensors go in and come out."""

    kind: str = ""
    attributes: str = "{}"  # as JSON
    absent: tuple[int, ...] = ()  # the places of optional inputs that are left out
    results: Signature = ()

    def arguments(self, inputs: Sequence[Any]) -> list[Any]:
        """Return the inputs with None in the place of each optional one that is left out."""
        given = list(inputs)
        for place in self.absent:
            given.insert(place, None)
        return given

    def run(self, inputs: Sequence[Array]) -> list[Array]:
        """Return the outputs for one sample, computed by the operator's NumPy reference."""
        return registered(self.kind).reference(self.arguments(inputs), json.loads(self.attributes))


class CannotLift(Exception):
    """No primitives were found that compute what a kernel does. The text says why."""


class Registered(Protocol):
    """The compiler needs these things of a registered kernel."""

    def reference(
        self, arguments: Sequence[Array | None], attrs: dict[str, Any]
    ) -> list[Array]: ...

    def lift(self, node: Node, wanted: Sequence[int], chip: Chip) -> dict[int, Node]:
        """Return nodes for some outputs, by their numbers, or raise CannotLift."""

    def binary(self, op: Custom, inputs: Signature, chip: Chip, shared_bytes: int) -> Binary:
        """Compile the kernel as a separate program that uses `shared_bytes` of each core."""


KERNELS: dict[str, Registered] = {}


def registered_name(domain: str, op_type: str) -> str | None:
    """Return the name of the operator's kernel, if any. A name without a domain suits all."""
    return next((name for name in (f"{domain}.{op_type}", op_type) if name in KERNELS), None)


def registered(kind: str) -> Registered:
    if kind not in KERNELS:
        raise BitlineError(
            f"the model has the custom operator {kind}, which is not registered: call "
            "bitline.kernel.register, or give --kernels a file that does"
        )
    return KERNELS[kind]
