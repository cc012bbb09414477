"""Batches of training data, with more variety than the samples have.

The teacher gives the right answer for any input, so samples of every kind can be blended. Shifts
and flips suit only some data, and are used along the axes where the float model hardly minds them.
Along the axes of those shifts, a sample may also get a patch of another.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch import Tensor

from bitline._base.types import Array
from bitline.training.formulas import as_tensor
from bitline.training.teacher import Teacher

_LEAST_LENGTH = 8  # of an axis that is shifted or flipped, and the reach of a shift is its eighth
_INDIFFERENT = 0.5  # a move changes the outputs by less than this share of their deviation
_TRIAL_SAMPLES = 64
_BLENDING = 0.4  # the parameter of a beta distribution: most blends are near one of their samples
# So many samples get a patch, from another sample than the one that they are blended with.
_PATCHED_SHARE, _PATCH_SOURCE = 0.6, 3
FRAMES = 8  # through which gradients go back, in a model with state


class Move(NamedTuple):
    kind: Literal["shift", "flip"]
    name: str  # of an input
    axis: int  # counted with the samples


class Batch(NamedTuple):
    frames: list[dict[str, Tensor]]
    states: dict[str, Tensor]
    chances: Tensor | None  # of each class, by the labels


def _moved(x: Array, move: Move, amounts: Array) -> Array:
    """Shift each sample by its amount, with mirrored edges, or flip those whose amount is not 0."""
    length = x.shape[move.axis]
    places = np.arange(length)
    if move.kind == "flip":
        picks = np.where(amounts[:, None] != 0, places[::-1], places)
    else:
        picks = length - 1 - np.abs(length - 1 - np.abs(places + amounts[:, None]))
    return np.stack([sample.take(its, move.axis - 1) for sample, its in zip(x, picks)])


def _reach(x: Array, move: Move) -> int:
    return int(x.shape[move.axis]) // _LEAST_LENGTH


def harmless_moves(teacher: Teacher, data: Mapping[str, Array]) -> list[Move]:
    """Return the shifts and the flips that leave the float model's outputs much as they are."""
    if teacher.graph.states:
        return []
    some = {name: x[:: -(-len(x) // _TRIAL_SAMPLES)] for name, x in data.items()}

    def outputs(inputs: Mapping[str, Array]) -> list[Tensor]:
        frame = {name: as_tensor(x, teacher.device) for name, x in inputs.items()}
        return list(teacher.targets([frame], {})[: len(teacher.ends)])

    def is_harmless(move: Move) -> bool:
        x = some[move.name]
        moved = _moved(x, move, np.full(len(x), max(_reach(x, move) // 2, 1)))
        pairs = zip(outputs(some | {move.name: moved}), before)
        return all((y - old).norm() < _INDIFFERENT * (old - old.mean(0)).norm() for y, old in pairs)

    before = outputs(some)
    moves = (
        Move(kind, name, axis)
        for name, x in some.items()
        for axis in range(1, x.ndim)
        for kind in ("shift", "flip")
        if x.shape[axis] >= _LEAST_LENGTH and x.dtype.itemsize in (1, 4) and x.dtype != np.int32
    )
    return list(filter(is_harmless, moves))


@dataclass(frozen=True)
class Batches:
    """Each batch follows from its number alone, so a run that resumes gets the same ones."""

    teacher: Teacher
    data: Mapping[str, Array]  # the inputs, and the float model's states in each frame
    firsts: Array  # the samples with which a run of frames may start
    frames: int
    chances: Array | None  # [samples, classes]
    moves: Sequence[Move]
    size: int

    def _picks(self, number: int, seed: int) -> Array:
        """Return the next samples of an order that is shuffled anew each time it runs out."""
        epochs, places = np.divmod(number * self.size + np.arange(self.size), len(self.firsts))
        picks = np.empty(self.size, int)
        for epoch in np.unique(epochs):
            order = np.random.default_rng((seed, 0, epoch)).permutation(self.firsts)
            picks[epochs == epoch] = order[places[epochs == epoch]]
        return picks

    def plain(self) -> Batch:
        """Return a batch of samples as they are."""
        picks = self._picks(0, 0)
        return self._batch(
            [{k: x[picks + n] for k, x in self.data.items()} for n in range(self.frames)], None
        )

    def varied(self, number: int, seed: int) -> Batch:
        random, picks = np.random.default_rng((seed, 1, number)), self._picks(number, seed)
        frames = [{k: x[picks + n] for k, x in self.data.items()} for n in range(self.frames)]
        for move in self.moves:
            x = frames[0][move.name]
            low, high = (0, 1) if move.kind == "flip" else (-_reach(x, move), _reach(x, move))
            frames[0][move.name] = _moved(x, move, random.integers(low, high + 1, len(x)))
        chances = None if self.chances is None else self.chances[picks]
        if shifts := [move for move in self.moves if move.kind == "shift"]:
            name = shifts[0].name
            axes = [move.axis for move in shifts if move.name == name]
            frames[0][name], taken = _patched(frames[0][name], axes, random)
            chances = None if chances is None else _blended(chances, taken, _PATCH_SOURCE)
        free = (port for port in self.teacher.graph.inputs if port.fixed is None)
        if any(port.node.dtype != "float32" for port in free):  # tokens have nothing between them
            return self._batch(frames, chances)
        shares = random.beta(_BLENDING, _BLENDING, self.size).astype(np.float32)
        shares = np.minimum(shares, 1 - shares)
        frames = [{name: _blended(x, shares) for name, x in frame.items()} for frame in frames]
        return self._batch(frames, None if chances is None else _blended(chances, shares))

    def _batch(self, frames: Sequence[Mapping[str, Array]], chances: Array | None) -> Batch:
        graph, device = self.teacher.graph, self.teacher.device
        return Batch(
            [{x.name: as_tensor(frame[x.name], device) for x in graph.inputs} for frame in frames],
            {tie.name: as_tensor(frames[0][tie.name], device) for tie in graph.states},
            None if chances is None else as_tensor(chances, device),
        )


def _blended(x: Array, shares: Array, places: int = 1) -> Array:
    """Give each sample a share of the one that is so many places before it."""
    if x.dtype.kind != "f":
        return x
    others = np.roll(x, places, axis=0)
    return np.asarray(x + (others - x) * shares.reshape(-1, *(1,) * (x.ndim - 1)))


def _patched(x: Array, axes: Sequence[int], random: np.random.Generator) -> tuple[Array, Array]:
    """Give some samples a box of another one, and return also the share that each has taken."""
    result, shares = x.copy(), np.zeros(len(x), np.float32)
    for number in np.flatnonzero(random.random(len(x)) < _PATCHED_SHARE):
        box, side = [slice(None)] * (x.ndim - 1), (random.random() / 2) ** (1 / len(axes))
        for axis in axes:
            length = round(side * x.shape[axis])
            start = random.integers(x.shape[axis] - length + 1)
            box[axis - 1] = slice(start, start + length)
        patch = x[(number - _PATCH_SOURCE) % len(x)][*box]
        result[number][*box], shares[number] = patch, patch.size / x[0].size
    return result, shares
