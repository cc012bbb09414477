"""Which layer of one program is which of another.

A compile may cut a model's layer into several, or fuse it into its neighbour, and another export of
the model may give it another name. So the parts of a layer are added up first, and layers are then
paired by the surest sign that both programs have.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from bitline.compiler.graph.nodes import Node
from bitline.errors import BitlineError
from bitline.explore.profile import Layer, Profile

if TYPE_CHECKING:
    from bitline._program import Program


@dataclass(frozen=True)
class SourceLayer:
    """A source layer is one of the model's, with all the layers of a program that it became."""

    name: str
    parts: tuple[str, ...]
    start_us: float
    time_us: float  # from the first work of any part to the last
    energy_uj: float
    limited_by: str  # of its longest part
    weights: tuple[str, ...]  # the fingerprint of the float model's, rounded
    tensor: str  # the model's name for what it computes
    size: int  # of that tensor, or 0 if the program does not say


@dataclass(frozen=True)
class Match:
    a: SourceLayer | None
    b: SourceLayer | None
    by: str = ""  # the sign by which they were paired

    def gained(self, figure: str) -> float:
        """Return how much more of a figure the second program has. A missing layer has none."""
        return float(getattr(self.b, figure, 0) - getattr(self.a, figure, 0))


def _source_name(name: str, names: Container[str], weighted: Container[str]) -> str:
    """Return the name of the model's layer of which a program's layer is a part.

    The compiler names a part such as "conv#2" or "conv/in order". A model's own names may look
    the same, so a layer with weights of its own is no part of another with weights.
    """
    for cut in re.finditer("#[0-9]|/", name):
        stem = name[: cut.start()]
        if stem in names or stem in weighted or cut[0] != "/":
            if name in weighted and (stem in weighted or cut[0] == "/"):
                continue
            return stem or name
    return name


def source_layers(program: "Program", profile: Profile) -> list[SourceLayer]:
    """Return a program's layers by the model's, in the order in which they were compiled."""
    fingerprints = program._debug.optional_facts.fingerprints
    nodes: list[Node] = []
    if program._debug.optional_facts.addresses:  # which only a network has, and so a graph
        with suppress(BitlineError):
            nodes = [node for node in program._debug.graph.nodes if not node.is_constant]
    names = {layer.name for layer in profile.layers} | {node.name for node in nodes}
    groups = defaultdict[str, list[Layer]](list)
    for layer in profile.layers:
        groups[_source_name(layer.name, names, fingerprints)].append(layer)
    # Of a layer's nodes, the last that holds one of the model's tensors is its result.
    results = {_source_name(x.name, names, fingerprints): x for x in nodes if x.origin}
    microseconds = program._binary.chip.cost.microseconds
    found = []
    for name, parts in groups.items():
        start = min(part.start_cycle for part in parts)
        end = max(part.start_cycle + part.cycles for part in parts)
        result = results.get(name)
        found.append(
            SourceLayer(
                name=name,
                parts=tuple(part.name for part in parts),
                start_us=microseconds(start),
                time_us=microseconds(end - start),
                energy_uj=sum(part.energy_uj for part in parts),
                limited_by=max(parts, key=lambda part: part.cycles).limited_by,
                weights=tuple(f"{x:.4g}" for x in fingerprints.get(name, ())),
                tensor=result.origin.tensor if result and result.origin else "",
                size=result.size if result else 0,
            )
        )
    return found


# Weights come before names, since exporters number their names, and another export counts anew.
_SIGNS: dict[str, Callable[[SourceLayer], Hashable]] = {
    "weights": lambda layer: layer.weights,
    "name": lambda layer: layer.name,
    "output's name": lambda layer: layer.tensor,
}
Layers = Sequence[SourceLayer]


def _by_unique(sign: Callable[[SourceLayer], Hashable], layers: Layers) -> dict[Hashable, int]:
    """Return the places of the layers that have a sign which no other has."""
    counts = Counter(map(sign, layers))
    return {sign(x): place for place, x in enumerate(layers) if sign(x) and counts[sign(x)] == 1}


def _candidates(a: Layers, b: Layers) -> Iterator[tuple[int, int, str]]:
    """Yield the places of layers that seem to be the same, and why, from the surest on."""
    for by, sign in _SIGNS.items():
        in_b = _by_unique(sign, b)
        for value, place in _by_unique(sign, a).items():
            if value in in_b:
                yield place, in_b[value], by
    shapes_a, shapes_b = ([(x.size, bool(x.weights)) for x in layers] for layers in (a, b))
    for run in SequenceMatcher(None, shapes_a, shapes_b, autojunk=False).get_matching_blocks():
        for n in range(run.size):
            if a[run.a + n].size:
                yield run.a + n, run.b + n, "size and place"


def matches(a: Layers, b: Layers) -> list[Match]:
    """Return every layer of both programs once, in the order of the first."""
    rows = [Match(layer, None) for layer in a]
    row_of: dict[int, int] = {}  # by the place in b
    for in_a, in_b, by in _candidates(a, b):
        if rows[in_a].b is None and in_b not in row_of:
            rows[in_a], row_of[in_b] = Match(a[in_a], b[in_b], by), in_a
    places, last = list(range(len(a))), -1
    for in_b, layer in enumerate(b):
        if in_b in row_of:
            last = row_of[in_b]
        else:  # it follows the row of the layer before it
            rows.append(Match(None, layer))
            places.append(last)
    return [row for _, row in sorted(zip(places, rows), key=lambda pair: pair[0])]
