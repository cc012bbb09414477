"""The built-in operators. Each has what a user's own has: a tiling, a kernel and a reference."""

from bitline.kernel._library import add, layer_norm, matmul, softmax

OPERATORS = {
    "AddCustom": add,
    "MatmulCustom": matmul,
    "SoftmaxCustom": softmax,
    "LayerNormCustom": layer_norm,
}
