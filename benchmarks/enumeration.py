"""How close the default schedule comes to the best, where there are few enough to time them all.

    python benchmarks/enumeration.py [--only CASE ...]

A lone layer is timed with every tile whose sides halve its own, in both orders of its loops and
with one to three slots. A chain is timed in every way to group its layers and share them among
cores. Both are tried in each form of their layers. Exits with 1 if a target is missed.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import product
from math import ceil, inf
from pathlib import Path

from speed import Row, show

import bitline
from bitline.compiler.codegen import generate
from bitline.compiler.driver.request import prepare, read_request
from bitline.compiler.driver.variants import streamed_variants
from bitline.compiler.graph.nest import box_shape
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.mappers.streamed import fusions, search
from bitline.compiler.mappers.streamed.assembly import Assembler
from bitline.compiler.mappers.streamed.grouping import Group
from bitline.compiler.mappers.streamed.order import layers_in_order
from bitline.compiler.mappers.streamed.pieces import Pieces
from bitline.compiler.mappers.streamed.rough import rough_cost
from bitline.compiler.plan import work
from bitline.compiler.plan.check import problems
from bitline.compiler.plan.plan import Plan
from bitline.compiler.tuning import score
from bitline.errors import DoesNotFit
from bitline.hardware.chip.schema import Chip

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
from networks import Network

MOST_RATIO, HALVINGS = 1.05, 4
Tensor = tuple[str, tuple[int, ...]]


def dense(rows: int, *widths: int) -> tuple[Network, Tensor]:
    net = Network((rows, widths[0]))
    y = net.input
    for width in widths[1:]:
        y = net.op("Relu", [net.dense(y, width)], (rows, width))
    return net, y


def convolutions(side: int, first: int, *layers: tuple[int, int, int]) -> tuple[Network, Tensor]:
    """Each layer has its channels, the side of its kernel and its groups."""
    net = Network((1, first, side, side))
    y = net.input
    for channels, kernel, groups in layers:
        y = net.conv(y, channels, (kernel, kernel), group=groups)
    return net, y


def all_groupings(graph: Graph, chip: Chip) -> Iterator[Plan]:
    layers, pieces, cores = layers_in_order(graph), Pieces(chip), search.compact_order(chip)

    def from_layer(first: int) -> Iterator[tuple[Group, ...]]:
        if first == len(layers):
            yield ()
            return
        ways = [*fusions.pipelines(layers[first:], pieces)]
        for count in fusions.ladder(chip.cores):
            ways += fusions.alone(layers[first], count, pieces)
            ways += fusions.chains(layers[first:], count, pieces)
        for fusion in dict.fromkeys(ways):
            if cost := rough_cost(fusion, {}, fusion.pieces[-1:], 0, 0, chip):
                rests = from_layer(first + len(fusion.pieces))
                yield from ((Group(fusion, cost), *rest) for rest in rests)

    for groups in from_layer(0):
        with suppress(DoesNotFit):
            yield Assembler(graph, groups, [cores] * len(groups), chip).plan(search.BUDGETS[0])


def all_tiles(graph: Graph, chip: Chip) -> Iterator[Plan]:
    """Vary the one product, in the Plan that runs each layer by itself."""
    plan = max(all_groupings(graph, chip), key=lambda x: len(x.groups))
    (node,) = (x for x in work.layers(graph) if work.unit_of(x, chip) == "matrix")
    number = next(n for n, group in enumerate(plan.groups) if group[0].layer == node.name)
    (stage,), nest = plan.groups[number], node.nests[0]
    rows, columns, depth = nest.axes("row"), nest.axes("group", "column"), nest.axes("depth")
    varied = {*rows[:2], *columns, depth[-1]}
    sides = [
        {ceil(length / 2**n) for n in range(HALVINGS if axis in varied else 1)}
        for axis, length in enumerate(box_shape(stage.box))
    ]
    orders = (*rows, *columns, *depth), (*columns, *rows, *depth)
    for tile, order, slots in product(product(*sides), orders, (1, 2, 3)):
        changed = replace(stage, tile=tile, order=order, buffering=slots, weight_slots=0)
        yield replace(plan, groups=(*plan.groups[:number], (changed,), *plan.groups[number + 1 :]))


Plans = Callable[[Graph, Chip], Iterator[Plan]]
SMALL, TWO_CORES = {"memory.shared.size": "48 KiB"}, {"mesh": [2, 1]}
CASES: dict[str, tuple[tuple[Network, Tensor], str, dict[str, object], Plans]] = {
    "dense": (dense(64, 256, 256), "npu-edge", {}, all_tiles),
    "dense-small": (dense(128, 384, 256), "npu-edge", SMALL, all_tiles),
    "conv": (convolutions(14, 64, (64, 3, 1)), "npu-edge", {}, all_tiles),
    "conv-small": (convolutions(14, 128, (128, 3, 1)), "npu-edge", SMALL, all_tiles),
    "dense-cores": (dense(64, 512, 512), "npu-multi", {}, all_groupings),
    "two-dense": (dense(128, 128, 512, 128), "npu-multi", TWO_CORES, all_groupings),
    "two-convs": (convolutions(16, 32, (32, 3, 1), (32, 3, 1)), "npu-edge", {}, all_groupings),
    "separable": (convolutions(28, 96, (96, 3, 96), (32, 1, 1)), "npu-edge", {}, all_groupings),
}


def cycles_of(graph: Graph, plan: Plan, chip: Chip) -> float:
    with suppress(DoesNotFit):
        if not problems(graph, plan, chip):
            return score(generate(graph, plan, chip), "latency")[1]
    return inf


def row(name: str) -> Row:
    (net, output), preset, keys, plans = CASES[name]
    model, x, chip = net.model(output), net.samples(4), bitline.load_chip(preset, keys)
    request = read_request(model, chip, max_error=inf)
    graphs = streamed_variants(prepare(model, x, request).quantized.graph, chip, request.options)
    timed = [cycles_of(graph, plan, chip) for graph in graphs for plan in set(plans(graph, chip))]
    default = bitline.compile(model, chip, calib=x, max_error=inf).profile().cycles
    note = f"{default:,} cycles; the best of {len(timed):,} has {min(timed):,}"
    return name, default / min(timed), "<=", MOST_RATIO, note


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES)
    return int(not show("Default / best", map(row, parser.parse_args().only)))


if __name__ == "__main__":
    sys.exit(main())
