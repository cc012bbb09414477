"""Each rule on a small graph: the values stay, and the graph gets the wanted form."""

from collections import Counter

import numpy as np
import pytest

from bitline.compiler.frontend import compose
from bitline.compiler.frontend.compose_windows import conv_transpose
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.evaluate import evaluate
from bitline.compiler.graph.expr import arg, call
from bitline.compiler.graph.nodes import Graph, Node, Port, QuantParams
from bitline.compiler.graph.op import Map
from bitline.compiler.graph.window import Window
from bitline.compiler.passes import simplify

b = Builder("layer")
GRID = QuantParams((0.05,), (3,), style="onnx")
RULES = {}


def weights(*shape):
    return b.constant(np.random.default_rng(shape).standard_normal(shape) * 0.4)


def conv(x, outputs=4, size=3):
    windows = [Window(size, before=size // 2, after=size // 2)] * 2
    return b.contract(x, weights(1, outputs, size, size, x.shape[-1]), weights(outputs), windows)


def relu(x):
    return b.clamp(x, 0, np.inf)


def batch_norm(x):
    return b.apply("mad", x, weights(x.shape[-1]), weights(1, x.shape[-1]))


def leaves(shape=(1, 6, 5, 4), **counts):
    """Registers a function of one input, with the primitives that must be left of it."""

    def register(function):
        RULES[function.__name__] = function, shape, counts
        return function

    return register


def checked(x, results):
    """The simplified graph, once its values have proved to be the same."""
    results = [results] if isinstance(results, Node) else results
    ports = tuple(Port(f"y{index}", y, y.dtype) for index, y in enumerate(results))
    graph = Graph((Port("x", x, "float32"),), ports)
    simple = simplify(graph)
    feed = {"x": np.random.default_rng(0).standard_normal((3, *x.shape), np.float32)}
    expected = evaluate(graph, feed)
    for name, y in evaluate(simple, feed).items():
        tolerance = 1e-5 * max(np.abs(expected[name]).max(), 1)
        np.testing.assert_allclose(y, expected[name], atol=tolerance, strict=True)
    assert len(simple.by_name) == len(simple.nodes)
    return simple


@leaves(Map=1)
def constants_fold(x):
    unfolded = Node("exp", Map(), (weights(4),), (4,), epilogue=call("exp", arg(0)))
    return b.apply("add", x, unfolded)


@leaves(Softmax=1, Concat=1)
def duplicates_become_one(x):
    return b.concat([b.softmax(x, 1), b.softmax(x, 1)], 0)


@leaves(Contract=1)
def batch_norm_and_activation_fuse(x):
    return relu(batch_norm(conv(x)))


@leaves(Contract=1, Map=2)
def batch_norm_stays_if_its_input_has_another_use(x):
    y = conv(x)
    return b.apply("mul", y, batch_norm(y))


@leaves(Contract=1, Map=1)
def batch_norm_stays_after_an_activation(x):
    return batch_norm(relu(conv(x)))


@leaves(Contract=1)
def one_rising_line_passes_through_an_activation(x):
    return b.map(lambda v: v * 2.0 - 1.0, b.clamp(conv(x), 0, 1))


@leaves(Contract=1)
def bias_and_grid_fuse(x):
    return b.snap(b.apply("add", weights(3), b.matmul(x, weights(4, 3))), GRID)


@leaves(Contract=1, Map=1)
def nothing_fuses_past_a_grid(x):
    return batch_norm(b.snap(conv(x), GRID))


@leaves(Map=1, Permute=1)
def a_second_rounding_to_one_grid_goes(x):
    return b.snap(b.permute(b.snap(x, GRID), (0, 2, 1, 3)), GRID)


@leaves(Map=1)
def scales_and_shifts_merge(x):
    return batch_norm(batch_norm(x))


@leaves(Softmax=1)
def a_unit_scale_goes(x):
    return b.apply("mul", b.softmax(x, 3), b.constant(np.ones(4)))


@leaves(Map=1)
def functions_of_one_tensor_merge(x):
    return b.apply("mul", x, b.apply("sigmoid", b.clamp(x, -1, 1)))


@leaves(Contract=1, Reduce=1)
def padding_joins_the_windows(x):
    y = conv(compose.pad(b, x, (0, 1, 0, 0), (0, 2, 1, 0)))
    y = compose.pad(b, y, (0, 1, 0, 0), (0, 0, 0, 0), fill=-np.inf)
    return b.pool("max", y, [Window(), Window(2), Window(), Window()])


@leaves(Slice=1, Reduce=1)
def zeros_do_not_join_a_max_pool(x):
    y = compose.pad(b, x, (0, 1, 0, 0), (0, 0, 0, 0))
    return b.pool("max", y, [Window(), Window(2), Window(), Window()])


@leaves(Reshape=1, Contract=1)
def a_dense_layer_absorbs_a_transpose(x):
    return b.matmul(b.reshape(compose.channels_first(b, x), (1, 120)), weights(120, 3))


@leaves(Reshape=1)
def reshapes_merge(x):
    return b.reshape(b.permute(b.reshape(x, (30, 1, 4)), (1, 0, 2)), (120,))


@leaves(Contract=2, Reduce=1, Map=1, Concat=1)
def transposes_cancel_across_layers(x):
    y = compose.channels_first(b, conv(x))
    pooled = b.pool("max", y, [Window(), Window(), Window(3, before=1, after=1), Window()])
    return conv(compose.channels_last(b, b.concat([y, b.apply("add", y, pooled)], 1)))


@leaves(Reshape=2, Permute=1)
def a_channel_shuffle_is_one_transpose(x):
    y = b.permute(b.reshape(compose.channels_first(b, x), (1, 2, 2, 6, 5)), (0, 2, 1, 3, 4))
    return compose.channels_last(b, b.reshape(y, (1, 4, 6, 5)))


@leaves(Slice=1)
def slices_merge_and_skip_a_concat(x):
    y = b.concat([b.softmax(x, 1), x], 1)
    return compose.narrow(b, compose.narrow(b, y, 1, 11, 5, -1), 1, 1, 2, 2)


@leaves(Slice=1)
def a_slice_passes_a_reshape_and_a_transpose(x):
    y = compose.take(b, b.reshape(compose.channels_first(b, x), (2, 2, 30)), 1, 1)
    return compose.channels_last(b, b.reshape(y, (1, 2, 6, 5)))


@leaves(shape=(1, 1, 6, 5), Reshape=2, Softmax=1, Concat=1)
def single_channels_are_joined_channels_last(x):
    return compose.channels_last(b, b.concat([x, b.softmax(x, 2)], 1))


@leaves(Contract=1, Reshape=2, Permute=1, Slice=1)
def a_transposed_convolution_takes_its_batch_norm(x):
    y = conv_transpose(b, x, weights(1, 3, 4, 4, 4), None, [Window(4, 2, before=1)] * 2, (12, 10))
    return relu(batch_norm(y))


@leaves(Reshape=2, Normalize=1)
def a_group_norm_needs_no_transpose(x):
    y = b.normalize(b.reshape(compose.channels_first(b, x), (1, 2, 60)), [2], 1e-5)
    return compose.channels_last(b, b.reshape(y, (1, 4, 6, 5)))


def spread(x, axes):
    return b.apply("sqrt", b.map(lambda v: v + 1e-3, b.mean(b.apply("mul", x, x), axes)))


@leaves(Normalize=1)
def a_layer_norm_is_recognised(x):
    centred = b.apply("sub", x, b.mean(x, [2, 3]))
    return b.apply("div", centred, spread(centred, [2, 3]))


@leaves(Reduce=1, Map=1, Normalize=1)
def a_mean_over_other_axes_is_not_part_of_the_norm(x):
    centred = b.apply("sub", x, b.mean(x, [1]))
    return b.apply("mul", b.map(lambda v: 1.0 / v, spread(centred, [3])), centred)


@pytest.mark.parametrize("name", RULES)
def test_rule(name):
    function, shape, counts = RULES[name]
    x = b.input(shape)
    graph = checked(x, function(x))
    assert Counter(type(node.op).__name__ for node in graph.nodes if node.inputs) == counts


def random_layer(random, x, earlier):
    rank = len(x.shape)
    axis = int(random.integers(rank))
    length, twins = x.shape[axis], [y for y in earlier if y.shape == x.shape]
    twin = twins[random.integers(len(twins))]
    part = int(random.choice([n for n in range(1, length + 1) if length % n == 0]))
    varying = [n if random.random() < 0.3 else 1 for n in x.shape][random.integers(rank) :]
    windows = [Window(2, before=1) if i == axis else Window() for i in range(rank)]
    layers = [
        lambda: b.permute(x, random.permutation(rank)),
        lambda: compose.channels_last(b, x),
        lambda: compose.channels_first(b, x),
        lambda: b.reshape(x, compose.resized(x.shape, axis, part, length // part)),
        lambda: b.reshape(x, (*x.shape[: max(axis, 1)], np.prod(x.shape[max(axis, 1) :]))),
        lambda: compose.narrow(b, x, axis, *map(int, random.integers((-1, 1, -1), (length, 6, 3)))),
        lambda: compose.narrow(b, x, axis, -1, length + 2),
        lambda: compose.take(b, x, random.integers(length, size=12), axis),
        lambda: b.concat([x, twin], axis),
        lambda: b.apply("sub", x, twin),
        lambda: b.apply("mul", x, weights(*varying)),
        lambda: b.apply("add", weights(*varying), x),
        lambda: b.clamp(x, -0.5, 1.0),
        lambda: b.apply("tanh", x),
        lambda: b.softmax(x, axis),
        lambda: b.normalize(x, [axis], 0.1),
        lambda: b.pool(random.choice(["sum", "max"]), x, windows),
        lambda: b.matmul(x, weights(x.shape[-1], 4)),
        lambda: conv(x) if rank > 2 else x,
    ]
    y = layers[random.integers(len(layers))]()
    return y if y.size < 3000 and len(y.shape) < 7 else x


@pytest.mark.parametrize("seed", range(300))
def test_random_graphs_keep_their_values(seed):
    random = np.random.default_rng(seed)
    nodes = [b.input(tuple(map(int, random.choice([1, 2, 4, 6], 4))))]
    for _ in range(14):
        source = nodes[-1 if random.random() < 0.85 else random.integers(len(nodes))]
        nodes.append(random_layer(random, source, nodes))
    checked(nodes[0], [nodes[-1], nodes[random.integers(len(nodes))]])
