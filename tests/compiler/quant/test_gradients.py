import numpy as np
import pytest
from quant_helpers import b, conv, normal, relu, source

from bitline.compiler.graph.evaluate import evaluate_node
from bitline.compiler.graph.window import Window
from bitline.compiler.quant.gradients import pull_back

POOL = [Window(), Window(3, 2, 1, 1, 1), Window(2), Window()]
LAYERS = {
    "convolution": lambda x: conv("conv", x, 6, groups=2, stride=2),
    "depthwise": lambda x: conv("conv", x, 4, groups=4),
    "product": lambda x: b.matmul(x, b.constant(normal(1, 5, 4, 3))),
    "mean": lambda x: b.pool("sum", x, POOL, 0.25),
    "max": lambda x: b.pool("max", x, POOL),
    "map": lambda x: b.apply("tanh", x),
    "relu": relu,
    "softmax": lambda x: b.softmax(x, 3),
    "normalize": lambda x: b.normalize(x, [3], 1e-5),
    "slice": lambda x: b.slice(x, [0, -1, 5, 0], [1, 4, 3, 4], [1, 2, -1, 0], fill=3),
    "concat": lambda x: b.concat([x, b.constant(normal(1, 5, 2, 4))], 2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradients_predict_the_effect_of_a_small_change(name):
    node = LAYERS[name](source("x", 1, 5, 6, 4))
    x, others = normal(3, 1, 5, 6, 4), [c.data[None] for c in node.inputs[1:]]
    value = evaluate_node(node, [x, *others])
    g = normal(*value.shape, seed=1)
    back = pull_back(node, 0, [x, *others], value, g)
    change = 1e-4 * (np.sign(back) + normal(*x.shape, seed=2))
    effect = np.vdot(evaluate_node(node, [x + change, *others]) - value, g)
    assert np.vdot(back, change) == pytest.approx(effect, rel=0.03)
