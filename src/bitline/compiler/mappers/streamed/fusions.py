"""The ways in which layers can form a group: alone, as a pipeline of rows, or as a chain.

In a pipeline, each layer goes down its rows at its own pace, so windows may reach into other rows.
In a chain, all layers go through the same blocks: of tokens, of channels, or of heads and queries.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, prod
from typing import Literal

from bitline.compiler.graph.contract import Contract, Product
from bitline.compiler.graph.nest import Index, Nest
from bitline.compiler.graph.nodes import Node
from bitline.compiler.mappers.common.prefetch import stage_contexts
from bitline.compiler.mappers.common.split import cut
from bitline.compiler.mappers.common.tiles import Pinned
from bitline.compiler.mappers.streamed.pieces import Cuts, Piece, Pieces
from bitline.compiler.plan import work
from bitline.hardware.chip.schema import Chip

# These are tuned guesses, which bound the time of the search.
MOST_IN_A_GROUP = 16
_PIPELINE_STEPS = (4, 7, 14, 28, 112)
_CHAIN_STEPS = (2, 4, 8, 16, 64)
Axes = tuple[int, ...]


@dataclass(frozen=True)
class Fusion:
    kind: Literal["alone", "pipeline", "chain"]
    pieces: tuple[Piece, ...]

    def contexts(self, chip: Chip) -> list[int]:
        """Return each layer's context. In a chain, only the matrix unit needs one to itself."""
        if self.kind == "pipeline":
            return list(range(len(self.pieces)))
        contexts, multiplies = [0], [bool(piece.needs.units.matrix) for piece in self.pieces]
        for before, now in pairwise(multiplies):
            contexts.append(contexts[-1] + (before or now))
        # What is loaded for a round of the outer loop needs a queue to itself.
        loaded = {
            piece.node.inputs[read.input]
            for piece in self.pieces
            for read in piece.needs.reads
            if read.by_outer_steps and read.input < 2
        }
        last = max(stage_contexts(chip) - 1 - len(loaded), 0)
        if loaded and contexts[-1] > last:
            return [context * (last + 1) // (contexts[-1] + 1) for context in contexts]
        return [min(context, last) for context in contexts]


def ladder(cores: int) -> list[int]:
    """Return the numbers of cores to try, the most first. A larger chip tries these too."""
    return sorted({cores, *(1 << power for power in range(cores.bit_length()))}, reverse=True)


def _ranges(nest: Nest, axis: int, parts: int, chip: Chip) -> tuple[tuple[int, int], ...]:
    """Cut an axis. Channels go by the matrix unit's width, so that neighbouring layers agree."""
    unit = chip.matrix.rows if nest.roles[axis] == "depth" else 1
    last = nest.output[-1:] if len(nest.output) > 1 else ()
    if any(_plain_axis(nest, index) == axis for index in last):
        unit = chip.matrix.weights_per_row
    return tuple(cut(nest.shape[axis], parts, unit))


def _grids(axes: Axes, cores: int) -> Iterator[tuple[int, ...]]:
    """Yield the parts on each axis, for about so many cores in all."""
    if len(axes) < 2:
        yield (cores,)[: len(axes)]
        return
    for parts in ladder(cores):
        yield from ((*rest, parts) for rest in _grids(axes[:-1], cores // parts))


def alone(node: Node, cores: int, pieces: Pieces) -> Iterator[Fusion]:
    """Yield a layer cut among so many cores, by its rows, its columns and the terms of its sums."""
    nest, chip = node.nests[0], pieces.chip
    choices = [nest.axes("row"), nest.axes("group", "column")]
    if type(node.op) is Contract and work.unit_of(node, chip) == "matrix":
        choices.append(nest.axes("depth")[-1:])
    longer = ([axis for axis in choice if nest.shape[axis] > 1] for choice in choices)
    axes = tuple(options[0] for options in longer if options)
    grids = (zip(axes, grid) for grid in _grids(axes, cores))
    ways = (tuple((a, _ranges(nest, a, n, chip)) for a, n in grid if n > 1) for grid in grids)
    for cuts in dict.fromkeys(ways):
        yield Fusion("alone", (pieces.of(node, cuts),))


def _plain_axis(nest: Nest, index: Index) -> int | None:
    """Return the axis of a nest that an index follows one for one, if there is one."""
    moving = [(axis, step) for axis, step in index.terms if nest.shape[axis] > 1]
    is_plain = len(moving) == 1 and moving[0][1] == 1 and not index.offset
    return moving[0][0] if is_plain else None


def _can_fuse(node: Node) -> bool:
    return len(node.nests) == 1 and node.nests[0].kind != "gather" and node.size > 1


def _reads_rows(source: Node) -> int | None:
    """Return the axis of rows of a tensor, unless it is read in a shape that has other rows."""
    tensor = work.holder(source)
    axis = work.row_axis(tensor.shape)
    return axis if source.shape[: axis + 1] == tensor.shape[: axis + 1] else None


def _streamed_axis(node: Node, made: Sequence[Node]) -> int | None:
    """Return the axis along which a layer can follow the rows of a pipeline, if it can."""
    nest = node.nests[0]
    rows = [axis for axis in nest.axes("row") if nest.shape[axis] > 1]
    if rows and rows[0] != _plain_axis(nest, nest.output[work.row_axis(node.shape)]):
        return None
    # A pool over a whole image takes its terms as they come.
    pools = nest.axes("depth") if nest.kind == "reduce" else []
    axis = next((axis for axis in rows or pools if nest.shape[axis] > 1), None)
    for access in nest.operands:
        if work.holder(source := node.inputs[access.input]) in made:
            place = None if access.whole else _reads_rows(source)
            if place is None or dict(access.indices[place].terms).get(axis or 0, 0) <= 0:
                return None
    return axis


def _by_rows(node: Node, axis: int, steps: int, chip: Chip) -> Pinned:
    nest = node.nests[0]
    rows = ceil(nest.shape[axis] / steps)
    if work.unit_of(node, chip) == "matrix":  # a tile of weights must be worth its loading
        width = prod(nest.shape[other] for other in nest.axes("row") if other != axis)
        most_steps = max(nest.shape[axis] // ceil(chip.matrix.rows / width), 1)
        rows = max(rows, ceil(nest.shape[axis] / most_steps))
    outputs = nest.axes("row", "group", "column") if nest.roles[axis] == "depth" else []
    return (*((other, nest.shape[other]) for other in outputs), (axis, rows))


def pipelines(layers: Sequence[Node], pieces: Pieces) -> Iterator[Fusion]:
    """Yield pipelines of the first few of these layers, on one core."""
    axes: list[int] = []
    for node in layers[: stage_contexts(pieces.chip)]:
        if not _can_fuse(node) or (axis := _streamed_axis(node, layers[: len(axes)])) is None:
            break
        axes.append(axis)
    ways = (
        tuple(_by_rows(node, axis, steps, pieces.chip) for node, axis in zip(layers, axes))
        for steps in (_PIPELINE_STEPS if len(axes) > 1 else ())
    )
    for way in dict.fromkeys(ways):
        members = tuple(pieces.of(node, (), pinned) for node, pinned in zip(layers, way))
        yield from (Fusion("pipeline", members[:stop]) for stop in range(2, len(members) + 1))


def _followed(node: Node, tracks: dict[Node, Axes], lengths: Axes) -> Axes | None:
    """Return the axes on which a layer goes through the blocks of a chain, if it can.

    `tracks` has the axes of each tensor of the chain that the blocks cut.
    """
    nest, found = node.nests[0], set[tuple[int | None, ...]]()
    for access in nest.operands:
        source = node.inputs[access.input]
        if (track := tracks.get(tensor := work.holder(source))) is None:
            continue
        keeps_blocks = source.shape == tensor.shape or track == (_reads_rows(source),)
        if access.whole or not keeps_blocks or list(track) != sorted(track):
            return None
        found.add(tuple(_plain_axis(nest, access.indices[place]) for place in track))
    # The two bytes of a tensor, and the passes of a product, go side by side.
    siblings = (x for x in tracks if x.shape == node.shape and {*node.inputs} & {*x.inputs})
    if not found and (sibling := next(siblings, None)):
        found.add(tuple(_plain_axis(nest, nest.output[place]) for place in tracks[sibling]))
    axes = tuple(axis for axis in next(iter(found), ()) if axis is not None)
    is_whole = tuple(nest.shape[axis] for axis in axes) == lengths
    return axes if len(found) == 1 and is_whole and _track(nest, axes) else None


def _track(nest: Nest, axes: Axes) -> Axes:
    """Return the axes of a layer's result that follow these of its nest, or none if not all do."""
    places = {_plain_axis(nest, index): place for place, index in enumerate(nest.output)}
    return tuple(places[axis] for axis in axes) if places.keys() >= {*axes} else ()


def _seeds(node: Node) -> list[Axes]:
    """Return the axes along which a chain may begin at a layer."""
    nest = node.nests[0]
    longer = [_plain_axis(nest, index) for index, n in zip(nest.output, node.shape) if n > 1]
    seeds = [longer[:1], longer[-1:]]
    if isinstance(node.op, Product) and len(longer) > 2:
        seeds.append([longer[0], longer[-2]])
    plain = (tuple(axis for axis in seed if axis is not None) for seed in seeds if None not in seed)
    return list(dict.fromkeys(plain))


def _blocks(nest: Nest, axis: int, length: int, chip: Chip) -> list[int]:
    """Return the lengths of a block to try, for a core's share of an axis."""
    is_last = _plain_axis(nest, nest.output[-1]) == axis
    unit = chip.matrix.weights_per_row if is_last else 1
    sizes = {unit * ceil(length / steps / unit) for steps in _CHAIN_STEPS}
    sizes.add(unit if is_last else chip.matrix.rows)
    return sorted(size for size in sizes if size < length)


def chains(layers: Sequence[Node], cores: int, pieces: Pieces) -> Iterator[Fusion]:
    """Yield chains of the first few of these layers. Each core has a share of the blocks."""
    first, chip = layers[0].nests[0], pieces.chip
    for seed in _seeds(layers[0]) if _can_fuse(layers[0]) else ():
        lengths = tuple(first.shape[axis] for axis in seed)
        members, tracks = [seed], {layers[0]: _track(first, seed)}
        for node in layers[1:MOST_IN_A_GROUP]:
            if not (axes := _can_fuse(node) and _followed(node, tracks, lengths)):
                break
            members.append(axes)
            tracks[node] = _track(node.nests[0], axes)
        for grid in _grids(seed, cores) if len(members) > 1 else ():
            ranges = [_ranges(first, axis, parts, chip) for axis, parts in zip(seed, grid)]
            share = ranges[-1][0][1]
            blocks = _blocks(first, seed[-1], share, chip)
            for block in blocks if len(seed) == 1 else [*blocks, share]:
                sizes = (1,) * (len(seed) - 1) + (block,)
                chain = tuple(
                    pieces.of(node, _long_cuts(axes, ranges), tuple(zip(axes, sizes)))
                    for node, axes in zip(layers, members)
                )
                yield from (Fusion("chain", chain[:stop]) for stop in range(2, len(chain) + 1))


def _long_cuts(axes: Axes, ranges: Sequence[tuple[tuple[int, int], ...]]) -> Cuts:
    return tuple((axis, parts) for axis, parts in zip(axes, ranges) if len(parts) > 1)
