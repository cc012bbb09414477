"""Strategies that users turn on or off, for a whole model or for one layer."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TypeVar

from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.nodes import Graph
from bitline.errors import BitlineError, nearest

NAMES = ("amplify", "replicate", "high-bit", "multi-point", "pn", "trim")
MAX_COPIES = 256
Choice = bool | int  # only `replicate` takes a number
Value = TypeVar("Value")


def by_source_name(table: Mapping[str, Value], layer: str) -> Value | None:
    """A product of 16-bit values is several passes of bytes, each named after it."""
    names = layer, re.sub(r"(/pass[0-9]+)?(#[0-9]+)?$", "", layer)
    return next((table[name] for name in names if name in table), None)


@dataclass(frozen=True)
class Switches:
    """What is named in neither is left to the compiler."""

    everywhere: Mapping[str, Choice] = field(default_factory=dict)
    by_layer: Mapping[str, Mapping[str, Choice]] = field(default_factory=dict)

    def choice(self, switch: str, layer: str) -> Choice | None:
        return {**self.everywhere, **(by_source_name(self.by_layer, layer) or {})}.get(switch)

    def flag(self, switch: str, layer: str, usual: bool | None = None) -> bool | None:
        return usual if (choice := self.choice(switch, layer)) is None else bool(choice)

    @property
    def enabled(self) -> list[str]:
        tables = self.everywhere, *self.by_layer.values()
        return [name for name in NAMES if any(table.get(name) for table in tables)]

    def check_layers(self, graph: Graph) -> None:
        """Against the float graph."""
        known = [node.name for node in graph.nodes if isinstance(node.op, Contract)]
        for layer, own in self.by_layer.items():
            if layer not in known:
                raise BitlineError(
                    f"{next(iter(own))} is for convolutions and dense layers, and the model has "
                    f"none named '{layer}': {nearest(layer, known)}"
                )
