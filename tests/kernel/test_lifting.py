"""A kernel in a model becomes ordinary layers, which compute what it does and cost what they do."""

import numpy as np
import pytest
from custom_kernels import CASES, TOKENS, Case, like, loaded
from networks import Network
from onnx import numpy_helper

import bitline
from bitline.compiler.frontend.lifting import lift_kernels
from bitline.compiler.frontend.onnx import read_onnx
from bitline.compiler.graph.custom import KERNELS, Custom
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.passes import simplify
from bitline.errors import BitlineError, BitlineWarning, Fault
from bitline.hardware.chip.load import load_chip
from bitline.kernel import build, register
from bitline.kernel._build.program import checked


def custom(net, case, inputs, **options):
    """Add a case's operator. Its reference gives only the shape, so nothing can rest on it."""
    register("Op", case.kernel, lambda *_: np.zeros(case.output), tiling=case.tiling, **options)
    return net.op("Op", inputs, case.output)


def alone(case, **options):
    net = Network(case.inputs[0])
    activations = [net.input, net.op("Sin", [net.input], net.input[1])][: len(case.inputs)]
    inputs = activations + [net.normal(*shape) for shape in case.weights]
    return net.model(custom(net, case, inputs, **options)), net.samples(2)


def assert_lifted_is_as_on_the_chip(case):
    model, x = alone(case)
    graph, chip = read_onnx(model, {}), load_chip("npu-multi")
    lifted, notes = lift_kernels(graph, chip)
    assert not notes

    (node,) = (node for node in graph.nodes if isinstance(node.op, Custom))
    signature = tuple((source.shape, source.dtype) for source in node.inputs)
    launch = KERNELS["Op"]._launch(node.op, signature, chip, chip.memory.shared.size)
    program = checked(case.kernel, chip, launch)
    activations = [x, np.sin(x)][: len(case.inputs)]
    weights = [np.stack([w.data] * len(x)) for w in node.inputs if w.is_constant]
    (wanted,) = program.run({f"input {n}": y for n, y in enumerate(activations + weights)}).values()
    (found,) = evaluate(simplify(lifted), {"x": x}).values()
    np.testing.assert_allclose(found.ravel(), wanted.ravel(), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", CASES)
def test_the_layers_compute_what_the_kernel_does_on_the_chip(name):
    assert_lifted_is_as_on_the_chip(CASES[name])


@pytest.mark.parametrize("seed", range(20))
def test_so_do_those_of_a_random_kernel(seed):
    def kernel(k, x, y, z):
        random = np.random.default_rng(seed)
        tiles = [loaded(k, "x", x), loaded(k, "y", y)]

        def operand():
            tile = tiles[-1 - random.integers(min(len(tiles), 3))]
            return [tile, tile, tile.T, tile[::-1], tile[2], tile[:, 1:2]][random.integers(6)]

        for step in range(8):
            fn = random.choice(["add", "sub", "mul", "max", "min", "mad", "lt", "select", "sum"])
            tile = like(k, f"t{step}", x, random.choice(["float32", "float32", "int32"]))
            if fn == "sum":
                tile = like(k, f"sums{step}", x)
                k.vector("cast", tile, operand())
                k.reduce("sum", tile[0], tiles[-1], axis=int(random.integers(2)), accumulate=True)
            else:
                others = [operand() if random.integers(3) else 1.5 for _ in "bc"]
                k.vector(fn, tile, operand(), *others[: 2 if fn in ("mad", "select") else 1])
            tiles.append(tile)
        k.vector("add", tiles[0], tiles[-1], tiles[-2])
        k.copy(z, tiles[0])

    assert_lifted_is_as_on_the_chip(Case(kernel, [(6, 6), (6, 6)], [], (6, 6), None))


def _same(net, kind, *inputs, **attributes):
    return net.op(kind, inputs, inputs[0][1], **attributes)


def _gelu(net, x):
    return _same(net, "Gelu", x)


def _matmul(net, x, w):
    return net.op("MatMul", [x, w], (*x[1][:-1], w[1][1]))


def _reshape(net, x, *shape):
    return net.op("Reshape", [x, net.constant(np.array(shape))], shape)


def _transpose(net, x, *axes):
    return net.op("Transpose", [x], [x[1][axis] for axis in axes], perm=axes)


def _swiglu(net, x):
    a, b = (
        net.op("Slice", [x, *(net.constant([n]) for n in (at, at + 16, 2))], (1, 24, 16))
        for at in (0, 16)
    )
    return _same(net, "Mul", _same(net, "Mul", a, _same(net, "Sigmoid", a)), b)


def _attention(net, x, y):
    queries, keys = (_transpose(net, _reshape(net, z, 1, 24, 2, 16), 0, 2, 1, 3) for z in (x, y))
    scores = net.op("MatMul", [queries, _transpose(net, keys, 0, 1, 3, 2)], (1, 2, 24, 24))
    heads = net.op("MatMul", [_same(net, "Softmax", scores), keys], keys[1])
    return _reshape(net, _transpose(net, heads, 0, 2, 1, 3), *x[1])


STOCK = {
    "add_gelu": lambda net, x, y: _gelu(net, _same(net, "Add", x, y)),
    "bias_hard_swish": lambda net, x, bias: _same(
        net, "HardSwish", _same(net, "Add", x, _reshape(net, bias, 16, 1, 1))
    ),
    "swiglu": _swiglu,
    "feed_forward": lambda net, x, up, bias, down: _matmul(
        net, _gelu(net, _same(net, "Add", _matmul(net, x, up), bias)), down
    ),
    "split_depth": _matmul,
    "pointwise_relu": lambda net, x, w: _same(
        net, "Relu", _same(net, "Conv", x, _reshape(net, w, 16, 16, 1, 1))
    ),
    "strided_convolution": lambda net, x, w: net.op(
        "Conv", [x, w], (1, 8, 6, 6), pads=[1] * 4, strides=[2, 2]
    ),
    "depthwise": lambda net, x, w: _same(net, "Conv", x, w, pads=[1] * 4, group=16),
    "max_pool": lambda net, x: net.op(
        "MaxPool", [x], (1, 16, 6, 6), kernel_shape=[2, 2], strides=[2, 2]
    ),
    "channel_gate": lambda net, x: _same(
        net, "Mul", x, _same(net, "Sigmoid", net.op("GlobalAveragePool", [x], (1, 16, 1, 1)))
    ),
    "attention": _attention,
    "layer_norm": lambda net, *inputs: _same(net, "LayerNormalization", *inputs),
    "softmax": lambda net, x: _same(net, "Softmax", x),
    "matmul": lambda net, x, w, bias: _same(net, "Add", _matmul(net, x, w), bias),
}


def between_layers(name, is_stock):
    """Return a small network with a case's operator in its middle, and samples."""
    case = CASES[name]
    net = Network(case.inputs[0])

    def layer(x):
        return net.conv(x, 16) if len(x[1]) == 4 else _matmul(net, x, net.normal(x[1][-1], 32))

    first = _same(net, "Relu", layer(net.input))
    activations = [layer(first), first][: len(case.inputs)]
    inputs = activations + [net.normal(*shape) for shape in case.weights]
    model = net.model(layer(STOCK[name](net, *inputs) if is_stock else custom(net, case, inputs)))
    model.opset_import[0].version = 20
    return model, net.samples(8)


@pytest.mark.long_cases(keep_every=13)
@pytest.mark.parametrize("chip", ["npu-edge", "rram-mesh"])
@pytest.mark.parametrize("name", STOCK)
def test_a_custom_operator_costs_what_the_stock_ones_do(name, chip):
    profiles = []
    for is_stock in True, False:
        model, x = between_layers(name, is_stock)
        profiles.append(bitline.compile(model, chip, calib=x).profile())
    stock, lifted = profiles
    assert lifted.cycles <= 1.3 * stock.cycles
    assert lifted.macs_on_chip == stock.macs_on_chip


def notes_of(program):
    return " ".join(program._debug.info.notes)


def test_a_product_of_bytes_is_exact_and_its_weights_go_to_arrays():
    def kernel(k, x, w, z):
        whole, y = like(k, "whole", x[0], "int8"), like(k, "y", z[0])
        sums = k.alloc("sums", "register", y.shape, "int32")
        k.vector("cast", whole, loaded(k, "x", x[0]))
        k.matmul(sums, whole, loaded(k, "w", w))
        k.vector("cast", y, sums)
        k.copy(z[0], y)

    net = Network(TOKENS)
    w, x = (net.random.integers(-127, 128, shape) for shape in ((32, 32), (4, *TOKENS)))
    inputs = [net.input, net.constant(w.astype(np.int8))]
    model, x = net.model(custom(net, Case(kernel, (), (), TOKENS, None), inputs)), np.float32(x)
    for chip in "npu-edge", "rram-mesh":
        program = bitline.compile(model, chip, calib=x)
        (y,) = program.run(x, ideal=True).values()
        assert np.array_equal(y.ravel(), (x @ w).ravel())
    assert program.profile().arrays_used > 0


def test_a_kernel_that_cannot_be_lifted_runs_as_written_and_compile_says_so():
    def kernel(k, x, w, z):
        y = like(k, "y", z[0])
        k.matmul(y, loaded(k, "x", x[0]), loaded(k, "w", w))
        for row in range(len(y)):  # a triangle, which is no join of a few boxes
            k.vector("cast", y[row, row + 1 :], 0.0)
        k.copy(z[0], y)

    model, x = alone(Case(kernel, [TOKENS], [(32, 32)], TOKENS, None))
    weights = numpy_helper.to_array(model.graph.initializer[0])
    register("Op", kernel, lambda x, w: np.tril(x @ w))
    program = bitline.compile(model, "rram-mesh", calib=x)
    assert "too many different ways. Its matmul runs on the vector unit" in notes_of(program)
    (y,) = program.run(x).values()
    np.testing.assert_allclose(y.ravel(), np.tril(x @ weights).ravel(), atol=0.05)
    with pytest.raises(BitlineError, match=r"npu-micro has no floats.*too many different ways"):
        bitline.compile(model, "npu-micro", calib=x)


@pytest.mark.parametrize(
    ("rows", "problem"), [(slice(0, 20), "no tile writes"), (slice(None), "two cores write")]
)
def test_a_wrong_tiling_is_still_refused(rows, problem):
    def kernel(k, x, z):
        if k.core == 0 or rows.stop is None:
            k.copy(z[0, rows], x[0, rows])

    model, x = alone(Case(kernel, [TOKENS], [], TOKENS))
    with pytest.raises(Fault, match=problem):
        bitline.compile(model, "npu-multi", calib=x)


def test_a_kernel_on_its_own_says_that_its_matmul_cannot_use_the_arrays():
    operands = {"x": (TOKENS, "float32"), "w": ((32, 32), "float32")}
    with pytest.warns(BitlineWarning, match="runs on the vector unit"):
        build(
            CASES["split_depth"].kernel, "rram-mesh", inputs=operands, outputs={"z": operands["x"]}
        )
