"""Where a decoder's weights, KV cache and work lie on the chips."""

import json
from dataclasses import dataclass
from typing import Literal

Range = tuple[int, int]
Split = Literal["by layer", "within layers"]


@dataclass(frozen=True)
class Block:
    """The weights that one MATMUL multiplies by."""

    core: int
    array: int  # the first of its arrays
    inputs: Range
    streamed: bool  # it is loaded from `global` in each launch


@dataclass(frozen=True)
class Slab:
    """Some outputs of a matrix. The core of its last block adds up the blocks' sums."""

    outputs: Range
    blocks: tuple[Block, ...]


@dataclass(frozen=True)
class Stretch:
    """Some positions of one head's keys and values, and the core that attends to them."""

    core: int
    positions: Range
    scope: Literal["shared", "global"]


@dataclass(frozen=True)
class Layout:
    split: Split
    context: int
    tokens: int  # in one launch, at most
    slabs: dict[str, list[Slab]]  # by matrix
    homes: list[int]  # the core that keeps the residual stream in each layer, and for the head
    caches: list[list[list[Stretch]]]  # by layer and head of keys

    @property
    def streamed_weights(self) -> int:
        return sum(
            length(slab.outputs) * length(block.inputs)
            for slabs in self.slabs.values()
            for slab in slabs
            for block in slab.blocks
            if block.streamed
        )

    def __str__(self) -> str:
        return json.dumps(self, default=vars) + "\n"


def length(span: Range) -> int:
    return span[1] - span[0]
