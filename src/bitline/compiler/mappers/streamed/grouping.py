"""Cutting a model's layers into groups, by dynamic programming over their rough costs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from math import inf
from typing import NamedTuple

from bitline.compiler.graph.nodes import Graph, Node
from bitline.compiler.mappers.streamed import fusions
from bitline.compiler.mappers.streamed.fusions import Fusion
from bitline.compiler.mappers.streamed.order import layers_in_order
from bitline.compiler.mappers.streamed.pieces import Layout, Pieces
from bitline.compiler.mappers.streamed.rough import Cost, Home, Homes, rough_cost
from bitline.compiler.plan import work

_PATHS_KEPT = 2
_AVOIDED = 2  # times its price, for a group that an earlier grouping had
_USUAL_CROWDING, _DEAR_CROWDING = 0.1, 1.0  # tuned guesses


class Group(NamedTuple):
    fusion: Fusion
    cost: Cost


@dataclass(frozen=True)
class Aim:
    """This says what a grouping may use, and what it is to save."""

    cores: int
    fuses: bool = True
    saves_energy: bool = False
    early_share: float = 0.3  # a tuned guess, for `rough_cost`
    avoids: frozenset[Fusion] = frozenset()


@dataclass(frozen=True)
class Grouping:
    groups: tuple[Group, ...]
    price: float  # in cycles, or in picojoules if it saves energy


@dataclass(frozen=True)
class _Path:
    """A path is a grouping of the first so many layers."""

    price: float
    last: Group | None
    before: "_Path | None"

    def groups(self) -> tuple[Group, ...]:
        groups, path = [], self
        while path.last and path.before:
            groups.append(path.last)
            path = path.before
        return tuple(reversed(groups))


class Grouper:
    """A grouper groups the layers of one graph, for one aim after another."""

    def __init__(self, graph: Graph, pieces: Pieces) -> None:
        self.graph, self.pieces, self.chip = graph, pieces, pieces.chip
        self.layers = layers_in_order(graph)
        places = {node: place for place, node in enumerate(self.layers)}
        latest: dict[Node, int] = {}  # the last layer that must have run before a tensor exists
        for node in graph.nodes:
            latest[node] = places.get(node, max(map(latest.__getitem__, node.inputs), default=-1))
        self._last_read = {
            work.holder(x): places[node] for node in self.layers for x in node.inputs
        }
        self._groupings: dict[Aim, Grouping] = {}
        self._lone: dict[tuple[int, int], list[Fusion]] = {}
        # The host takes its turns between groups.
        self._after_host = [
            max((latest[x] for x in map(work.holder, node.inputs) if work.from_host(x)), default=-1)
            for node in self.layers
        ]

    def least_cycles(self, cores: int) -> float:
        """Return the rough cycles that no grouping on so many cores can beat."""
        units = [self.pieces.of(node).needs.units for node in self.layers]
        return max(sum(x.matrix for x in units), sum(x.vector for x in units)) / cores

    def _crowding(self, cores: int) -> list[float]:
        """Return the price of `shared` before each layer. It is dear where weights must pile up."""
        port, room = self.chip.memory.global_.cost, cores * self.chip.memory.shared.size
        owed_bytes = [0.0]
        for node in reversed(self.layers):
            needs = self.pieces.of(node).needs
            weights = (x for x in needs.reads[1:] if node.inputs[x.input].is_constant)
            more = sum(x.size_bytes for x in weights) - port.bytes_in(needs.busy_cycles / cores)
            owed_bytes.append(max(owed_bytes[-1] + more, 0))
        # Once all that follows is behind with its loads, room changes nothing any more.
        owed_bytes.reverse()
        peak = max(owed_bytes)
        is_dear = [owed > room / 2 and owed > peak - room for owed in owed_bytes]
        return [_DEAR_CROWDING if dear else _USUAL_CROWDING for dear in is_dear]

    def _alone(self, first: int, aim: Aim, to_beat: Callable[[], float]) -> Iterator[Fusion]:
        """Yield a layer on ever fewer cores, while that could beat the best cycles so far."""
        node, whole = self.layers[first], self.pieces.of(self.layers[first]).needs.busy_cycles
        for cores in fusions.ladder(aim.cores) if len(node.nests) == 1 else [1]:
            if aim.saves_energy or whole / cores < to_beat():
                if (first, cores) not in self._lone:
                    self._lone[first, cores] = list(fusions.alone(node, cores, self.pieces))
                yield from self._lone[first, cores]

    def _fused(self, first: int, aim: Aim) -> list[Fusion]:
        """Return the groups of several layers that can begin at a layer."""
        if not aim.fuses:
            return []
        ahead = range(first + 1, min(first + fusions.MOST_IN_A_GROUP, len(self.layers)))
        stop = next((place for place in ahead if self._after_host[place] >= first), ahead.stop)
        layers = self.layers[first:stop]
        pipelines = fusions.pipelines(layers, self.pieces) if aim.cores == 1 else ()
        return [*pipelines, *fusions.chains(layers, aim.cores, self.pieces)]

    def _choices(
        self, first: int, aim: Aim, homes: Homes, fused: list[Fusion], crowding: list[float]
    ) -> dict[tuple[int, Layout], tuple[float, Group]]:
        """Return the cheapest group from a layer on, for each length and cut of its last result."""
        choices: dict[tuple[int, Layout], tuple[float, Group]] = {}
        static_pj = self.chip.cost.static_energy(aim.cores, 1)
        seen_cycles = [inf]
        for fusion in chain(self._alone(first, aim, partial(min, seen_cycles)), fused):
            stop = first + len(fusion.pieces)
            results = [x for x in fusion.pieces if self._last_read.get(x.node, stop) >= stop]
            dearest = max(crowding[first : stop + 1])
            cost = rough_cost(fusion, homes, results, dearest, aim.early_share, self.chip)
            if cost is not None:
                penalty = _AVOIDED if aim.avoids and fusion in aim.avoids else 1
                seen_cycles.append(penalty * cost.cycles)
                energy_pj = cost.energy_pj + static_pj * cost.cycles
                price = penalty * (energy_pj if aim.saves_energy else cost.cycles)
                key = stop, fusion.pieces[-1].needs.layout
                if key not in choices or price < choices[key][0]:
                    choices[key] = price, Group(fusion, cost)
        return choices

    def _homes_after(self, homes: Homes, group: Group, stop: int) -> Homes:
        """Return where the tensors lie that are still to be read after a group."""
        homes = dict(homes)
        for node, _, _, needs in group.fusion.pieces:
            for read in needs.reads:
                tensor = work.holder(node.inputs[read.input])
                if tensor in homes and not homes[tensor].readers:
                    homes[tensor] = homes[tensor]._replace(read_as=read.layout, readers=read.cores)
            homes[node] = Home(needs.layout, room_bytes=group.cost.room_bytes)
        return {x: home for x, home in homes.items() if self._last_read.get(x, 0) >= stop}

    def grouping(self, aim: Aim) -> Grouping:
        """Return the cheapest groups."""
        if aim not in self._groupings:
            self._groupings[aim] = self._search(aim)
        return self._groupings[aim]

    def _search(self, aim: Aim) -> Grouping:
        """Keep for each prefix its best few groupings, which cut their last result differently."""
        paths: list[dict[Layout, _Path]] = [{} for _ in range(len(self.layers) + 1)]
        paths[0][()] = _Path(0, None, None)
        homes: dict[int, Homes] = {}  # by the identity of a path
        crowding = self._crowding(aim.cores)
        for first in range(len(self.layers)):
            fused = self._fused(first, aim)
            ranked = sorted(paths[first].values(), key=lambda x: x.price)
            for path in ranked[:_PATHS_KEPT]:
                homes[id(path)] = (
                    self._homes_after(homes[id(path.before)], path.last, first) if path.last else {}
                )
                choices = self._choices(first, aim, homes[id(path)], fused, crowding)
                for (stop, layout), (price, group) in choices.items():
                    rival = paths[stop].get(layout)
                    if rival is None or path.price + price < rival.price:
                        paths[stop][layout] = _Path(path.price + price, group, path)
        best = min(paths[-1].values(), key=lambda x: x.price)
        return Grouping(best.groups(), best.price)
