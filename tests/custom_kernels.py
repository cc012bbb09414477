"""Kernels as users write them, each with the shapes of its operands."""

from dataclasses import dataclass, field
from itertools import product

from bitline.kernel._library import layer_norm, matmul, softmax

IMAGE, TOKENS = (1, 16, 12, 12), (1, 24, 32)
CASES = {}


@dataclass(frozen=True)
class Case:
    kernel: object
    inputs: tuple  # the shapes of the activations
    weights: tuple  # and of the constants that follow them
    output: tuple
    tiling: object = field(default=lambda context: {"block_dim": min(context.cores, 3)})


def case(inputs, weights=(), output=None):
    def add(kernel):
        CASES[kernel.__name__] = Case(kernel, inputs, weights, output or inputs[0])
        return kernel

    return add


def loaded(k, name, source, buffering=1):
    tile = k.alloc(name, "shared", source.shape, source.dtype, buffering=buffering)
    k.copy(tile, source)
    return tile


def like(k, name, x, dtype="float32"):
    return k.alloc(name, "shared", getattr(x, "shape", x), dtype)


def parts(k, length, tile):
    return (slice(start, start + tile) for start in range(k.core * tile, length, k.cores * tile))


def gelu(k, x):
    t = like(k, "gelu", x)
    k.vector("mul", t, x, 0.5**0.5)
    k.vector("erf", t, t)
    k.vector("mad", t, t, 0.5, 0.5)
    k.vector("mul", x, x, t)


@case([IMAGE, IMAGE])
def add_gelu(k, x, y, z):
    x, y, z = (operand.reshape(-1) for operand in (x, y, z))
    for part in parts(k, x.size, 500):
        a, b = loaded(k, "a", x[part], 2), loaded(k, "b", y[part], 2)
        k.vector("add", a, a, b)
        gelu(k, a)
        k.copy(z[part], a)


@case([IMAGE], [(16,)])
def bias_hard_swish(k, x, bias, z):
    for channel in range(k.core, x.shape[1], k.cores):
        a, gate = loaded(k, "a", x[0, channel]), like(k, "gate", x[0, channel])
        k.vector("add", a, a, loaded(k, "bias", bias[channel]))
        k.vector("add", gate, a, 3)
        k.vector("max", gate, gate, 0)
        k.vector("min", gate, gate, 6)
        k.vector("mul", a, a, gate)
        k.vector("div", a, a, 6)
        k.copy(z[0, channel], a)


@case([TOKENS], output=(1, 24, 16))
def swiglu(k, x, z):
    for part in parts(k, x.shape[1], 5):
        a = loaded(k, "a", x[0, part])
        t = like(k, "t", a[:, :16])
        k.vector("sigmoid", t, a[:, :16])
        k.vector("mul", t, t, a[:, :16])
        k.vector("mul", t, t, a[:, 16:])
        k.copy(z[0, part], t)


@case([TOKENS], [(32, 48), (48,), (48, 32)])
def feed_forward(k, x, up, bias, down, z):
    for part in parts(k, x.shape[1], 7):
        a = loaded(k, "a", x[0, part])
        total = like(k, "total", a)
        k.vector("cast", total, 0)
        for first in range(0, 48, 20):
            columns = slice(first, first + 20)
            hidden = like(k, "hidden", (len(a), bias[columns].size))
            k.copy(hidden, bias[columns])
            k.matmul(hidden, a, loaded(k, "up", up[:, columns]), accumulate=True)
            gelu(k, hidden)
            k.matmul(total, hidden, loaded(k, "down", down[columns]), accumulate=True)
        k.copy(z[0, part], total)


@case([TOKENS], [(32, 32)])
def split_depth(k, x, w, z):
    partial = k.alloc("partial", "global", (k.cores, *z.shape[1:]), "float32")
    share = slice(32 * k.core // k.cores, 32 * (k.core + 1) // k.cores)
    total = like(k, "total", z[0])
    k.matmul(total, loaded(k, "x", x[0, :, share]), loaded(k, "w", w[share]))
    k.copy(partial[k.core], total)
    k.barrier()
    if k.core == 0:
        k.reduce("sum", total, loaded(k, "all", partial), axis=0)
        k.copy(z[0], total)


@case([TOKENS], [(32, 32)])
def product_of_bytes(k, x, w, z):
    def quantized(name, source, steps):
        real, whole = loaded(k, name, source), like(k, f"{name} bytes", source, "int8")
        k.vector("mul", real, real, steps)
        k.vector("round", real, real)
        k.vector("max", real, real, -127)
        k.vector("min", whole, real, 127)
        return whole

    for part in parts(k, x.shape[1], 8):
        sums, y = k.alloc("sums", "register", (8, 32), "int32"), like(k, "y", (8, 32))
        k.matmul(sums, quantized("x", x[0, part], 32), quantized("w", w, 256))
        k.vector("div", y, sums, 32 * 256)
        k.copy(z[0, part], y)


@case([IMAGE], [(16, 16)])
def pointwise_relu(k, x, w, z):
    x, z = x.reshape(16, -1), z.reshape(16, -1)
    for part in parts(k, x.shape[1], 50):
        y = like(k, "y", z[:, part])
        k.matmul(y, loaded(k, "w", w), loaded(k, "x", x[:, part]))
        k.vector("max", y, y, 0.0)
        k.copy(z[:, part], y)


def padded(k, x):
    tile = like(k, "padded", (*x.shape[:-2], x.shape[-2] + 2, x.shape[-1] + 2))
    k.vector("cast", tile, 0.0)
    k.copy(tile[..., 1:-1, 1:-1], x)
    return tile


@case([IMAGE], [(8, 16, 3, 3)], (1, 8, 6, 6))
def strided_convolution(k, x, w, z):
    image, weights = padded(k, x[0]), loaded(k, "w", w)
    for row in range(k.core, 6, k.cores):
        y = like(k, "y", (8, 6))
        for i, j in product(range(3), repeat=2):
            taps = image[:, 2 * row + i, j : j + 12 : 2]
            k.matmul(y, weights[:, :, i, j], taps, accumulate=bool(i or j))
        k.copy(z[0, :, row], y)


@case([IMAGE], [(16, 1, 3, 3)])
def depthwise(k, x, w, z):
    for channel in range(k.core, 16, k.cores):
        image, weights = padded(k, x[0, channel]), loaded(k, "w", w[channel, 0])
        y = like(k, "y", (12, 12))
        k.vector("cast", y, 0.0)
        for i, j in product(range(3), repeat=2):
            k.vector("mad", y, image[i : i + 12, j : j + 12], weights[i, j], y)
        k.copy(z[0, channel], y)


@case([IMAGE], output=(1, 16, 6, 6))
def max_pool(k, x, z):
    for part in parts(k, 16, 3):
        a, y = loaded(k, "a", x[0, part]), like(k, "y", z[0, part])
        k.vector("max", y, a[:, ::2, ::2], a[:, ::2, 1::2])
        k.vector("max", y, y, a[:, 1::2, ::2])
        k.vector("max", y, y, a[:, 1::2, 1::2])
        k.copy(z[0, part], y)


@case([IMAGE])
def channel_gate(k, x, z):
    for part in parts(k, 16, 3):
        a = loaded(k, "a", x[0, part])
        mean = like(k, "mean", (len(a), 1, 1))
        k.reduce("sum", mean, a, axis=(1, 2))
        k.vector("mul", mean, mean, 1 / 144)
        k.vector("sigmoid", mean, mean)
        k.vector("mul", a, a, mean)
        k.copy(z[0, part], a)


@case([TOKENS], [(32,)])
def rms_norm(k, x, gain, z):
    for part in parts(k, x.shape[1], 5):
        a = loaded(k, "a", x[0, part])
        squares, mean = like(k, "squares", a), like(k, "mean", (len(a), 1))
        k.vector("mul", squares, a, a)
        k.reduce("sum", mean, squares)
        k.vector("mad", mean, mean, 1 / 32, 1e-5)
        k.vector("pow", mean, mean, -0.5)
        k.vector("mul", a, a, mean)
        k.vector("mul", a, a, loaded(k, "gain", gain))
        k.copy(z[0, part], a)


@case([TOKENS, TOKENS])
def attention(k, x, y, z):
    for head in parts(k, 32, 16):
        queries, keys = loaded(k, "q", x[0, :, head]), loaded(k, "k", y[0, :, head])
        scores, row = like(k, "scores", (24, 24)), like(k, "row", (24, 1))
        k.matmul(scores, queries, keys.T)
        k.reduce("max", row, scores)
        k.vector("sub", scores, scores, row)
        k.vector("exp", scores, scores)
        k.reduce("sum", row, scores)
        k.vector("div", scores, scores, row)
        k.matmul(queries, scores, keys)
        k.copy(z[0, :, head], queries)


@case([TOKENS], [(24, 16), (24, 16)])
def rotary(k, x, cos, sin, z):
    for part in parts(k, 24, 5):
        a, c, s = (loaded(k, *pair) for pair in zip("acs", (x[0, part], cos[part], sin[part])))
        y, t = like(k, "y", a), like(k, "t", c)
        k.vector("mul", t, a[:, 1::2], s)
        k.vector("neg", t, t)
        k.vector("mad", y[:, ::2], a[:, ::2], c, t)
        k.vector("mul", t, a[:, ::2], s)
        k.vector("mad", y[:, 1::2], a[:, 1::2], c, t)
        k.copy(z[0, part], y)


@case([IMAGE], output=(1, 16, 24, 12))
def shuffle_flip_roll_and_stretch(k, x, z):
    for channel in range(k.core, 16, k.cores):
        a = loaded(k, "a", x[0, channel % 4 * 4 + channel // 4, ::-1])
        for rows in z[0, channel, ::2], z[0, channel, 1::2]:
            k.copy(rows[:, :3], a[:, -3:])
            k.copy(rows[:, 3:], a[:, :-3])


def _cut_rows(context):
    """Give the built-in kernels tiles of part of a row, so that their sums come in pieces."""
    return {"block_dim": 1, "data": {"rows": 24, "cols": 32, "tileRows": 5, "tileCols": 12}}


CASES["layer_norm"] = Case(layer_norm.kernel, [TOKENS], [(32,), (32,)], TOKENS, _cut_rows)
CASES["softmax"] = Case(softmax.kernel, [TOKENS], [], TOKENS, _cut_rows)
CASES["matmul"] = Case(matmul.kernel, [TOKENS], [(32, 40), (40,)], (1, 24, 40), matmul.tiling)
