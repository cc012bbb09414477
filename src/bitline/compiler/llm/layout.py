"""Where a decoder's weights, KV cache and work lie on the chips."""

import json
from dataclasses import dataclass
from typing import Literal

from bitline.compiler.llm.config import Config
from bitline.compiler.llm.forms import Forms
from bitline.hardware.chip.schema import Chip

Range = tuple[int, int]
Split = Literal["by layer", "within layers"]


@dataclass(frozen=True)
class Job:
    """A job is all that a layout is made for."""

    config: Config
    chip: Chip
    forms: Forms
    context: int
    batch: int = 1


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
    homes: list[int]  # the core that keeps the residual stream in each of the model's parts
    caches: list[list[list[KvShard]]]  # by attention and head of keys, in the model's order
    ring: int = 0  # the positions in the cache of a sliding window, or 0 if it keeps them all
    batch: int = 1
    in_flight: int = 1  # launches that share the batch

    @property
    def streamed_weights(self) -> int:
        return sum(
            length(shard.outputs) * length(block.inputs)
            for shards in self.slabs.values()
            for shard in shards
            for block in shard.blocks
            if block.streamed
        )

    @property
    def block_count(self) -> int:
        """The blocks of weights and of cache, each of which takes some ten instructions."""
        of_weights = sum(len(shard.blocks) for shards in self.slabs.values() for shard in shards)
        return of_weights + self.batch * sum(len(head) for heads in self.caches for head in heads)

    def __str__(self) -> str:
        return json.dumps(self, default=vars) + "\n"


def length(span: Range) -> int:
    return span[1] - span[0]
