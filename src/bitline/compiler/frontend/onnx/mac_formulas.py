"""How many multiply-accumulates each kind of product takes, given the shapes of its tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from bitline._base.types import Shape
from bitline.compiler.frontend.onnx.ops_einsum import axis_labels


@dataclass(frozen=True)
class Shapes:
    """These are the shapes in one use of an operator. An absent tensor has no axes.

    A length that is not known is -1, and the methods count it as 1.
    """

    kind: str
    inputs: Sequence[Shape]
    outputs: Sequence[Shape]
    attributes: Mapping[str, Any]

    def shape(self, index: int) -> Shape:
        return tuple(map(abs, self.inputs[index])) if index < len(self.inputs) else ()

    def size(self, index: int) -> int:
        return prod(self.shape(index))

    def length(self, index: int, axis: int, default: int = 1) -> int:
        shape = self.shape(index)
        return shape[axis] if -len(shape) <= axis < len(shape) else default

    def rows(self, index: int) -> int:
        """Return how many vectors along the last axis an input holds."""
        return prod(self.shape(index)[:-1])

    @property
    def output_size(self) -> int:
        return abs(prod(self.outputs[0]))


Formula = Callable[[Shapes], int]
# By the operator's name alone, since namesakes in ONNX Runtime's domains do the same work.
FORMULAS: dict[str, Formula] = {}


def _counts(*kinds: str) -> Callable[[Formula], Formula]:
    def register(formula: Formula) -> Formula:
        FORMULAS.update(dict.fromkeys(kinds, formula))
        return formula

    return register


@_counts("Conv", "ConvInteger", "DeformConv", "FusedConv", "NhwcConv", "CausalConvWithState")
@_counts("QLinearConv")
def convolution(s: Shapes) -> int:
    """Count a filter's MACs for each result, and every filter at least once."""
    weights = 3 if s.kind == "QLinearConv" else 1
    return max(s.output_size * prod(s.shape(weights)[1:]), s.size(weights))


@_counts("ConvTranspose", "ConvTransposeWithDynamicPads")
def transposed_convolution(s: Shapes) -> int:
    """Count a MAC for every weight at each position of the input."""
    return s.length(0, 0) * prod(s.shape(0)[2:]) * s.size(1)


@_counts("MatMul", "MatMulInteger", "MatMulInteger16", "MatMulIntegerToFloat", "Gemm", "FusedGemm")
@_counts("DynamicQuantizeMatMul", "FusedMatMul", "TransposeMatMul", "QLinearMatMul", "QGemm")
def matrix_product(s: Shapes) -> int:
    second = 3 if s.kind in ("QLinearMatMul", "QGemm") else 1
    first_depth = s.length(0, -2 if s.attributes.get("transA") else -1)
    second_depth = s.length(second, -1 if s.attributes.get("transB") else -2, s.size(second))
    return max(s.output_size * max(first_depth, second_depth), s.size(second))


@_counts("MatMulNBits", "MatMulBnb4", "MatMulFpQ4")
def packed_matrix_product(s: Shapes) -> int:
    return s.output_size * s.length(0, -1)


@_counts("CDist")
def distances(s: Shapes) -> int:
    return s.rows(0) * s.size(1)


@_counts("LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor")
def linear_model(s: Shapes) -> int:
    weights = s.attributes.get("support_vectors") or s.attributes.get("coefficients", ())
    return s.rows(0) * len(weights)


@_counts("RNN", "GRU", "LSTM", "DynamicQuantizeLSTM", "AttnLSTM")
def recurrent_layer(s: Shapes) -> int:
    return s.rows(0) * (s.size(1) + s.size(2))


@_counts("Einsum")
def einsum(s: Shapes) -> int:
    """Factors are multiplied two at a time from the left, as they are on a chip."""
    terms, arrow, result = s.attributes["equation"].replace(" ", "").partition("->")
    factors: list[set[str]] = []
    lengths: dict[str, int] = {}
    for index, term in enumerate(terms.split(",")):
        letters = len(term.replace("...", ""))
        shape = s.shape(index) if len(s.shape(index)) >= letters else (1,) * letters
        labels = axis_labels(term, len(shape))
        factors.append(set(labels))
        for label, length in zip(labels, shape):
            lengths[label] = max(length, lengths.get(label, 0))
    wanted = set(result) if arrow else {label for label in lengths if terms.count(label) == 1}
    wanted |= {label for label in lengths if not label.isalpha()}  # the axes of an ellipsis
    macs, total = 0, factors[0]
    for index, factor in enumerate(factors[1:], 1):
        kept = wanted.union(*factors[index + 1 :])
        summed = (total & factor) - kept
        total = (total | factor) & kept
        if summed:
            macs += prod(lengths[label] for label in total | summed)
    return macs


@_counts("Attention", "QAttention")
def attention(s: Shapes) -> int:
    """Count each element of the queries with every key, and of the result with every value."""
    if "num_heads" not in s.attributes:  # the standard operator
        return (s.size(0) + s.output_size) * (s.length(1, -2) + s.length(4, -2, default=0))
    # ONNX Runtime's operator of this name also makes the queries, keys and values.
    keys = s.length(0, 1) + max(_past_keys(s, 4), _past_keys(s, 8))
    return s.rows(0) * s.size(1) + 2 * s.output_size * keys


def _past_keys(s: Shapes, index: int) -> int:
    """Return the length of a cache that holds keys and values in five axes, if there is one."""
    return s.length(index, -2) if len(s.shape(index)) == 5 else 0


@_counts("MultiHeadAttention", "DecoderMaskedMultiHeadAttention")
def multi_head_attention(s: Shapes) -> int:
    has_heads_first = len(s.shape(1)) == 4
    keys = s.length(1, 2 if has_heads_first else 1, default=s.length(0, 1))
    return 2 * s.output_size * (keys + s.length(6, 2, default=0))


@_counts("GroupQueryAttention", "SparseAttention")
def grouped_attention(s: Shapes) -> int:
    return 2 * s.output_size * (s.length(0, 1) + s.length(3, 2, default=0))


@_counts("LinearAttention", "GatedDeltaNet")
def linear_attention(s: Shapes) -> int:
    """Count, for each token, one write and one read of the state, which is the second output."""
    state_size = abs(prod(s.outputs[1][1:])) if len(s.outputs) > 1 else s.length(0, -1)
    return 2 * s.rows(0) * state_size


@_counts("MoE", "QMoE")
def mixture_of_experts(s: Shapes) -> int:
    """Count the matrices of `k` experts for each token. Packed weights share a byte."""
    matrices = [shape for shape in map(s.shape, range(2, len(s.inputs))) if len(shape) == 3]
    weights_per_element = 8 // s.attributes.get("expert_weight_bits", 8)
    weights = sum(prod(shape[1:]) for shape in matrices) * weights_per_element
    return int(s.rows(0) * s.attributes.get("k", 1) * weights)
