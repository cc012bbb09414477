"""Strategies that users turn on or off, for a whole model or for one layer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.nodes import Graph
from bitline.errors import BitlineError, nearest

NAMES = (
    "amplify",
    "replicate",
    "high-bit",
    "multi-point",
    "pn",
    "compensate",
    "trim",
    "digital",
    "rotate",
)
MAX_COPIES = 256
Choice = bool | int  # only `replicate` takes a number
Value = TypeVar("Value")


def by_source_name(table: Mapping[str, Value], layer: str) -> Value | None:
    """Return a layer's entry, also if the layer is one byte-wide pass of a 16-bit product."""
    names = layer, re.sub(r"(/pass[0-9]+)?(#[0-9]+)?$", "", layer)
    return next((table[name] for name in names if name in table), None)


@dataclass(frozen=True)
class Switches:
    """Switches hold the user's choices. What neither table names is left to the compiler."""

    everywhere: Mapping[str, Choice] = field(default_factory=dict)
    by_layer: Mapping[str, Mapping[str, Choice]] = field(default_factory=dict)

    def choice(self, switch: str, layer: str) -> Choice | None:
        return {**self.everywhere, **(by_source_name(self.by_layer, layer) or {})}.get(switch)

    def flag(self, switch: str, layer: str, usual: bool | None = None) -> bool | None:
        return usual if (choice := self.choice(switch, layer)) is None else bool(choice)

    def keep_on_matrix(self, layer: str) -> bool:
        """A switch says how a layer is to lie on the matrix unit, and so keeps it there."""
        is_named = any(self.choice(name, layer) is not None for name in NAMES if name != "rotate")
        return is_named and not self.choice("digital", layer)

    @property
    def enabled(self) -> list[str]:
        tables = self.everywhere, *self.by_layer.values()
        return [name for name in NAMES if any(table.get(name) for table in tables)]

    def check_layers(self, graph: Graph) -> None:
        """Raise BitlineError if a switch names a layer that the float graph lacks."""
        known = [node.name for node in graph.nodes if isinstance(node.op, Contract)]
        for layer, chosen in self.by_layer.items():
            if layer not in known:
                raise BitlineError(
                    f"{next(iter(chosen))} is for convolutions and dense layers, and the model has "
                    f"none named '{layer}': {nearest(layer, known)}"
                )
