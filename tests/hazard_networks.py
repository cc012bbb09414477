"""Seeded networks that are hard to quantize, and the check that their programs stay right."""

import numpy as np
import onnxruntime
from networks import Network

import bitline

MAX_ERROR = 0.15  # the default


def number(net, value):
    return net.constant(np.float32(value))


def apply(net, kind, x, *others):
    others = [y if isinstance(y, tuple) else number(net, y) for y in others]
    return net.op(kind, [x, *others], x[1])


def layer(net, x, channels=None, gain=1.0, bias=True, positive=False):
    """A dense layer or a convolution, as suits the tensor."""
    channels = channels or 2 + net.upto(12)
    shape = (channels, x[1][1], *(net.pick((1, 1), (3, 3)) if len(x[1]) > 2 else ()))
    weights = net.random.standard_normal(shape) * gain / np.sqrt(np.prod(shape[1:]))
    inputs = [x, net.constant((np.abs(weights) if positive else weights).astype(np.float32))]
    if bias:
        inputs.append(net.constant((net.random.standard_normal(channels) * gain / 4).astype("f")))
    result = (1, channels, *x[1][2:])
    if len(x[1]) == 2:
        return net.op("Gemm", inputs, result, transB=1)
    return net.op("Conv", inputs, result, pads=[shape[-1] // 2] * 4)


def small(net):
    return 10.0 ** -net.pick(1, 2, 3, 5, 6, 8, 10)


def not_negative(net, x):
    kind = net.pick("Abs", "Relu", "Mul", "Sigmoid", "Softplus", "Softmax")
    if kind == "Softmax":
        return net.op(kind, [apply(net, "Mul", x, net.pick(1, 4))], x[1], axis=1)
    if kind == "Sigmoid":  # ONNX Runtime's is itself far off below -15, so it is no reference there
        x = apply(net, "Max", x, -8)
    return apply(net, kind, x, *[x] * (kind == "Mul"))


def positive(net, x):
    """With a floor, an epsilon, or no guard at all."""
    guard = net.pick("Clip", "Max", "Add", "Add", None)
    if guard in ("Clip", "Max") and net.pick(False, True):
        return apply(net, guard, x, small(net))
    x = not_negative(net, x)
    return apply(net, guard, x, small(net)) if guard else x


def _log(net, x):
    return apply(net, "Log", positive(net, x))


def _divide(net, x):
    divisor = positive(net, net.pick(x, layer(net, x, x[1][1])))
    return apply(net, "Div", x, divisor) if net.upto(4) > 1 else apply(net, "Reciprocal", divisor)


def _root(net, x):
    return apply(net, "Sqrt", positive(net, x))


def _exp(net, x):
    return apply(net, "Exp", apply(net, "Mul", net.pick(x, apply(net, "Tanh", x)), net.upto(4)))


def _power(net, x):
    exponent = net.pick(2, 3, 0.3, 0.5, 1.5, -0.5, -1)
    return apply(net, "Pow", x if exponent in (2, 3) else positive(net, x), exponent)


def _unlike(net, x):
    parts = [layer(net, x), layer(net, x, gain=10 ** net.random.uniform(-3, 3))]
    parts = [apply(net, "Relu", part) if net.pick(False, True) else part for part in parts]
    shape = (1, sum(part[1][1] for part in parts), *x[1][2:])
    return net.op("Concat", parts, shape, axis=1)


def _normalise(net, x):
    squares = apply(net, "Mul", x, x)
    mean = net.op("ReduceMean", [squares], (1, 1, *x[1][2:]), axes=[1])
    return apply(net, "Div", x, apply(net, "Add", apply(net, "Sqrt", mean), small(net)))


def _spectrum(net, x):
    """Powers of a filter bank, summed in bands, in decibels."""
    bank = layer(net, x, bias=False)
    bands = layer(net, apply(net, "Mul", bank, bank), bias=False, positive=True)
    return apply(net, "Log", apply(net, net.pick("Add", "Max"), bands, small(net)))


_HAZARDS = (_log, _log, _divide, _divide, _root, _exp, _power, _unlike, _normalise, _spectrum)


def hazard_network(seed):
    """A model with one to three hazards, and calibration data whose loudness may vary by far."""
    random = np.random.default_rng([seed, 2])
    shape = (1, int(random.integers(2, 20)), *random.integers(2, 7, random.choice([0, 2])).tolist())
    net = Network(shape, seed)
    y = net.input
    for _ in range(net.upto(3)):
        if net.upto(4) > 1:
            y = layer(net, y, bias=net.pick(False, True))
        y = net.pick(*_HAZARDS)(net, y)
    if net.pick(False, True):
        y = layer(net, y)
    samples = net.samples(net.pick(8, 32, 100))
    decades = net.pick(0, 0, 1, 3)
    loudness = 10 ** net.random.uniform(-decades, 0, (len(samples), *[1] * len(shape)))
    return net.model(y), (samples * loudness).astype(np.float32)


def in_float(model, samples):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.stack([session.run(None, {"x": sample})[0] for sample in samples])


def output_error(got, wanted):
    """As the manual defines it, over the elements where the float model is finite."""
    finite = np.isfinite(wanted)
    got, wanted = got[finite].astype(float), wanted[finite].astype(float)
    spread = np.linalg.norm(wanted - wanted.mean()) if wanted.size else 1
    if spread <= 1e-6 * np.linalg.norm(wanted):
        spread = np.linalg.norm(wanted) or np.sqrt(wanted.size)
    return np.linalg.norm(got - wanted) / spread


def check_hazard_network(seed, chip):
    """Return the program and its error, having checked it against ONNX Runtime."""
    model, calib = hazard_network(seed)
    program = bitline.compile(model, chip, calib=calib)
    levels = np.float32([0, 1, -1, 0.5, 1e-3, -1e-4, 3, calib.max(), calib.min()])
    constants = np.stack([np.full_like(calib[0], level) for level in levels])
    samples = np.concatenate([calib, constants])
    (got,), wanted = program.run(samples, ideal=True).values(), in_float(model, samples)
    lost = np.isfinite(wanted) & ~np.isfinite(got)
    assert not lost.any(), f"not finite for samples {np.unique(np.nonzero(lost)[0] - len(calib))}"
    error = output_error(got[: len(calib)], wanted[: len(calib)])
    assert error <= MAX_ERROR, f"off by {error:.3g}"
    return program, error
