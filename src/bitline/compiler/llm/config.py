"""What a language model is made of, in terms that suit every family."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

MAX_VOCABULARY = 1 << 24  # a token's number must be exact as a float32
TAPS = 3  # of each convolution that sound goes through
STRIDES = {"conv1": 1, "conv2": 2}
FRAMES_A_POSITION = 2
SHARED = -1  # the number of the expert that every token goes through

Kind = Literal[
    "conv1", "conv2", "qkv", "out", "cross_q", "cross_kv", "cross_out",
    "router", "up", "down", "head",
]  # fmt: skip


@dataclass(frozen=True)
class Rope:
    """These are rotary positions. They turn as many pairs of a head as they have frequencies."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0
    long_frequencies: tuple[float, ...] = ()  # at all positions of a text beyond `long_from`
    long_from: int = 0


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    hidden: int
    renormalises: bool  # the shares of the chosen add up to 1
    shared_hidden: int  # of an expert that is always used, behind a sigmoid; 0 if there is none


@dataclass(frozen=True)
class Layer:
    """A layer is attention and a feed-forward network, each added to the residual stream."""

    number: int
    is_encoder: bool
    heads: int
    kv_heads: int
    head_width: int
    score_gain: float
    hidden: int
    rope: Rope | None = None
    window: int | None = None  # the keys that a query sees, its own included
    experts: Experts | None = None
    crosses: bool = False  # it also attends to the encoder's results

    @property
    def name(self) -> str:
        return f"{'encoder' if self.is_encoder else 'layer'}{self.number}"

    @property
    def group(self) -> int:
        """The number of query heads that share one head of keys and values."""
        return self.heads // self.kv_heads

    def expert_name(self, number: int) -> str:
        return f"{self.name}.shared" if number == SHARED else f"{self.name}.expert{number}"


@dataclass(frozen=True)
class MatrixShape:
    name: str
    kind: Kind
    part: str  # of the model, whose residual stream one core keeps
    outputs: int
    inputs: int
    layer: Layer | None = None
    expert: int | None = None
    pair: int = 1  # outputs that belong together: 2 for a gate and its value

    @property
    def weights(self) -> int:
        return self.outputs * self.inputs


@dataclass(frozen=True)
class Attention:
    """An attention has a cache for each head of keys."""

    name: str
    layer: Layer
    kind: Literal["causal", "encoder", "cross"]


@dataclass(frozen=True)
class Config:
    family: str  # for messages, and for transformers
    vocabulary: int
    positions: int
    width: int
    layers: tuple[Layer, ...]
    encoder_layers: tuple[Layer, ...]
    activation: str
    gated: bool
    epsilon: float
    norm: Literal["rms", "rms plus one", "layer"]  # the second multiplies by 1 + its weight
    positioning: Literal["rotary", "learned", "relative"]
    buckets: tuple[int, int]  # of relative positions: their number, and the farthest distance
    tied: bool  # the head may share the embeddings' weights
    biased: frozenset[str]  # the roles whose modules have a bias
    embedding_gain: float
    branch_gain: float  # on what is added to the residual stream
    head_gain: float
    softcap: float | None  # the scores are squeezed to within this
    mel_bins: int  # of a frame of sound, or 0 if a source is tokens
    source_positions: int  # of sound
    # The name of the module that has each role, as `families` describes them.
    tensors: Mapping[str, str]
    encoder_tensors: Mapping[str, str]
    transposed: bool  # the layers' matrices are stored as [inputs, outputs]
    wrapper: str  # a prefix that tensors' names may have

    @property
    def has_head_norms(self) -> bool:
        return "q_norm" in self.tensors

    @property
    def has_post_norms(self) -> bool:
        """Whether each branch is normalised again before it joins the residual stream."""
        return "out_norm" in self.tensors

    def _feed_forward(
        self, name: str, layer: Layer, hidden: int, expert: int | None
    ) -> Iterator[MatrixShape]:
        pair, width = 2 if self.gated else 1, self.width
        yield MatrixShape(f"{name}.up", "up", layer.name, pair * hidden, width, layer, expert, pair)
        yield MatrixShape(f"{name}.down", "down", layer.name, width, hidden, layer, expert)

    def _of_layer(self, layer: Layer) -> Iterator[MatrixShape]:
        def matrix(kind: Kind, outputs: int, inputs: int) -> MatrixShape:
            return MatrixShape(f"{layer.name}.{kind}", kind, layer.name, outputs, inputs, layer)

        queries, keys = (heads * layer.head_width for heads in (layer.heads, layer.kv_heads))
        yield matrix("qkv", queries + 2 * keys, self.width)
        yield matrix("out", self.width, queries)
        if layer.crosses:
            yield matrix("cross_q", queries, self.width)
            yield matrix("cross_out", self.width, queries)
        if not (experts := layer.experts):
            yield from self._feed_forward(layer.name, layer, layer.hidden, None)
            return
        # The router's last output is the gate of the shared expert.
        yield matrix("router", experts.count + bool(experts.shared_hidden), self.width)
        if experts.shared_hidden:
            name = layer.expert_name(SHARED)
            yield from self._feed_forward(name, layer, experts.shared_hidden, SHARED)
        for number in range(experts.count):
            yield from self._feed_forward(layer.expert_name(number), layer, experts.hidden, number)

    def _in_order(self) -> Iterator[MatrixShape]:
        if self.mel_bins:
            yield MatrixShape("conv1", "conv1", "sound", self.width, TAPS * self.mel_bins)
            yield MatrixShape("conv2", "conv2", "sound", self.width, TAPS * self.width)
        for layer in self.encoder_layers:
            yield from self._of_layer(layer)
        for layer in (layer for layer in self.layers if layer.crosses):
            outputs = 2 * layer.kv_heads * layer.head_width
            yield MatrixShape(
                f"{layer.name}.cross_kv", "cross_kv", "memory", outputs, self.width, layer
            )
        for layer in self.layers:
            yield from self._of_layer(layer)
        yield MatrixShape("head", "head", "head", self.vocabulary, self.width)

    @cached_property
    def matrices(self) -> dict[str, MatrixShape]:
        """All matrices by name, in the order of their use."""
        return {matrix.name: matrix for matrix in self._in_order()}

    @cached_property
    def parts(self) -> list[str]:
        return list(dict.fromkeys(matrix.part for matrix in self.matrices.values()))

    @cached_property
    def attentions(self) -> list[Attention]:
        """All attentions, with those first that every new token goes through."""
        crossing = (layer for layer in self.layers if layer.crosses)
        return [
            *(Attention(f"{x.name}.attention", x, "causal") for x in self.layers),
            *(Attention(f"{x.name}.cross_attention", x, "cross") for x in crossing),
            *(Attention(f"{x.name}.attention", x, "encoder") for x in self.encoder_layers),
        ]

    @cached_property
    def weights(self) -> int:
        return sum(matrix.weights for matrix in self.matrices.values())

    @property
    def ropes(self) -> list[Rope]:
        return list(dict.fromkeys(layer.rope for layer in self.layers if layer.rope))

    def source_length(self, context: int) -> int:
        """Return the most positions of what the encoder reads, or 0 if there is no encoder."""
        return self.source_positions or context if self.encoder_layers else 0
