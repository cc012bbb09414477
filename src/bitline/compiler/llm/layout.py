"""Where a decoder's weights, KV cache and work lie on the chips."""

import json
from dataclasses import dataclass
from typing import Literal

Range = tuple[int, int]
Split = Literal["by layer", "within layers"]


@dataclass(frozen=True)
class WeightBlock:
    """The weights that one MATMUL multiplies by."""

    core: int
    array: int  # the first of its arrays
    inputs: Range
    streamed: bool  # it is loaded from `global` in each launch


@dataclass(frozen=True)
class WeightShard:
    """Some outputs of a matrix. The core of its last block adds up the blocks' sums."""

    outputs: Range
    blocks: tuple[WeightBlock, ...]


@dataclass(frozen=True)
class KvShard:
    """Some positions of one head's keys and values, and the core that attends to them."""

    core: int
    positions: Range
    scope: Literal["shared", "global"]


@dataclass(frozen=True)
class DecoderLayout:
    """Where each shard of a decoder lies. Its fields' names are the keys of its JSON."""

    split: Split
    context: int
    tokens: int  # in one launch, at most
    slabs: dict[str, list[WeightShard]]  # by matrix
    homes: list[int]  # the core that keeps the residual stream in each layer, and for the head
    caches: list[list[list[KvShard]]]  # by layer and head of keys

    @property
    def streamed_weights(self) -> int:
        return sum(
            length(shard.outputs) * length(block.inputs)
            for shards in self.slabs.values()
            for shard in shards
            for block in shard.blocks
            if block.streamed
        )

    def __str__(self) -> str:
        return json.dumps(self, default=vars) + "\n"


def length(span: Range) -> int:
    return span[1] - span[0]
