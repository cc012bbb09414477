"""Small TFLite models. `CASES[name]()` gives a model's bytes and one sample for its inputs."""

from functools import partial

import numpy as np
from flatbuffers import flexbuffers
from tflite_writer import convert

SAME, VALID = 0, 1
RELU, RELU_N1_TO_1, RELU6, TANH = 1, 2, 3, 4
FLOAT = ("float32",)
SIGNED = (*FLOAT, "int8", "int16")
BYTES = (*FLOAT, "int8", "uint8")
ALL = (*BYTES, "int16")
WEIGHTS = (*ALL, "float16", "hybrid")

CASES = {}
# The steps by which a quantized case may differ from LiteRT, where that is not 0.
STEPS = {}


def case(name, types, build, steps=0):
    for dtype in types:
        CASES[f"{name}-{dtype}"] = partial(convert, build, dtype)
        STEPS[f"{name}-{dtype}"] = 1 if dtype == "int16" else steps


def single(kind, types, *constants, shape=(1, 6, 7, 4), span=(-3, 4), steps=0, tag="", **options):
    """One operator on one input, followed by constant integer arguments."""

    def build(n):
        return n.op(kind, n.input(*shape, span=span), *map(n.ints, constants), **options)

    case(kind.lower() + (tag and f"_{tag}"), types, build, steps)


def pair(kind, types, other=(1, 6, 7, 4), span=(-1, 2), steps=0, tag="", **options):
    def build(n):
        return n.op(kind, n.input(1, 6, 7, 4), n.input(*other, span=span), **options)

    case(kind.lower() + (tag and f"_{tag}"), types, build, steps)


def conv(n, x, outputs, taps=(3, 3), stride=(1, 1), dilation=(1, 1), groups=1, **options):
    w = n.weights(outputs, *taps, n.shape(x)[-1] // groups)
    geometry = dict(zip(("strideH", "strideW"), stride))
    geometry |= dict(zip(("dilationHFactor", "dilationWFactor"), dilation))
    return n.op("CONV_2D", x, w, n.bias(x, w, outputs), **geometry, **options)


def depthwise(n, x, multiplier=1, stride=1, **options):
    outputs = n.shape(x)[-1] * multiplier
    w = n.weights(1, 3, 3, outputs, axis=3)
    geometry = {"strideH": stride, "strideW": stride, "depthMultiplier": multiplier}
    return n.op("DEPTHWISE_CONV_2D", x, w, n.bias(x, w, outputs), **geometry, **options)


def dense(n, x, outputs, inputs=None, axis=None, biased=True, **options):
    w = n.weights(outputs, inputs or n.shape(x)[-1], axis=axis)
    return n.op("FULLY_CONNECTED", x, w, n.bias(x, w, outputs) if biased else -1, **options)


def transposed(n, x, size, taps, stride, **options):
    w = n.weights(5, taps, taps, n.shape(x)[-1])
    inputs = (n.ints([1, *size, 5]), w, x, n.bias(x, w, 5))
    return n.op("TRANSPOSE_CONV", *inputs, strideH=stride, strideW=stride, **options)


def on_image(name, types, layer, *args, steps=0, **options):
    case(name, types, lambda n: layer(n, n.input(1, 9, 8, 4), *args, **options), steps)


def pool(size, stride, **options):
    sizes = {"filterHeight": size, "filterWidth": size}
    return sizes | {"strideH": stride, "strideW": stride} | options


def matmul(n, constant=False, **options):
    b = n.weights(5, 5, axis=None) if constant else n.input(3, 5, 5, span=(-1, 2))
    return n.op("BATCH_MATMUL", n.input(2, 3, 5, 5), b, **options)


on_image("conv", WEIGHTS, conv, 6, fusedActivationFunction=RELU6)
on_image("conv_strided", ALL, conv, 6, (4, 3), (2, 3), fusedActivationFunction=RELU_N1_TO_1)
on_image("conv_dilated", ALL, conv, 5, dilation=(2, 3), padding=VALID)
on_image("conv_grouped", BYTES, conv, 6, groups=2)
on_image("depthwise", WEIGHTS, depthwise, stride=2, fusedActivationFunction=RELU)
on_image("depthwise_multiplied", ALL, depthwise, 3, dilationHFactor=2, dilationWFactor=2)
on_image("dense", WEIGHTS, dense, 40, 96, fusedActivationFunction=RELU)
on_image("dense_by_channel", SIGNED, dense, 40, axis=0, keepNumDims=True)
on_image("dense_unbiased", ALL, dense, 7, biased=False)
on_image("transposed", WEIGHTS, transposed, (18, 16), 3, 2, fusedActivationFunction=RELU)
on_image("transposed_odd", BYTES, transposed, (17, 15), 4, 2)
on_image("transposed_valid", BYTES, transposed, (26, 23), 2, 3, padding=VALID)
case("matmul", SIGNED, matmul)
case("matmul_flipped", SIGNED, partial(matmul, adjX=True, adjY=True))
case("matmul_weights", (*FLOAT, "int8"), partial(matmul, constant=True))


def rectified_twice(n):
    """Both layers end on the same grid, and one channel's bias alone saturates it."""
    x = n.op("RELU6", n.input(1, 9, 8, 4, span=(-1, 7)))
    w = n.weights(1, 3, 3, 4, axis=3, gains=[1, 1, 1e-3, 40])
    geometry = {"strideH": 1, "strideW": 1, "fusedActivationFunction": RELU6}
    return n.op(
        "DEPTHWISE_CONV_2D", x, w, n.bias(x, w, 4, shift=[0, 0, 9, 1e4]), grid=x, **geometry
    )


case("rectified_twice", ["int8"], rectified_twice)


def conv_3d(n):
    x, strides = n.input(1, 4, 5, 6, 3), {"strideD": 1, "strideH": 2, "strideW": 1}
    w = n.weights(2, 3, 3, 3, 4)
    return n.op("CONV_3D", x, w, n.bias(x, w, 4), **strides)


case("conv_3d", FLOAT, conv_3d)

for kind in ("ADD", "SUB", "MUL"):
    pair(kind, ALL)
    pair(kind, ALL, (7, 1), (-9, 5), tag="broadcast", fusedActivationFunction=RELU6)
    case(f"{kind.lower()}_number", ALL, lambda n, k=kind: n.op(k, n.real(0.7), n.input(5, 40)))
pair("DIV", BYTES, span=(0.5, 3), steps=1)
pair("SQUARED_DIFFERENCE", (*FLOAT, "int8"), (4,))
for kind in ("FLOOR_DIV", "FLOOR_MOD", "ATAN2"):
    pair(kind, FLOAT, span=(-2, -0.5))


def on_integers(n, kind):
    right = [3, 7 if kind == "RIGHT_SHIFT" else -7, 1, 20]
    return n.op(kind, n.indices(-50, 50, 9, 4), n.ints(right), dtype="int32")


for kind in ("DIV", "FLOOR_DIV", "FLOOR_MOD", "BITWISE_XOR", "RIGHT_SHIFT", "MAXIMUM"):
    case(kind.lower(), ["int32"], partial(on_integers, kind=kind))
pair("ADD_N", FLOAT)
for kind in ("MAXIMUM", "MINIMUM"):
    pair(kind, ALL, span=(-3, 4), grid="same")
for kind in ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"):
    pair(kind, BYTES, (7, 4), dtype="bool")
case("pow", FLOAT, lambda n: n.op("POW", n.input(5, 9, span=(0.2, 2)), n.input(9, span=(-1, 2))))
case("prelu", BYTES, lambda n: n.op("PRELU", n.input(1, 6, 7, 4), n.real([[[0.2, -0.4, 0, 0.9]]])))

for kind in ("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "HARD_SWISH"):
    single(kind, ALL if kind in ("RELU", "RELU6") else BYTES, span=(-5, 8))
single("LEAKY_RELU", ALL, alpha=0.1)
single("LOGISTIC", BYTES, span=(-7, 6), grid=(0, 1))
single("TANH", BYTES, grid=(-1, 1))
single("ELU", (*FLOAT, "int8"))
single("GELU", BYTES)
single("GELU", BYTES, tag="tanh", approximate=True)
single("EXP", (*FLOAT, "int8"), span=(-3, 2))
single("LOG", (*FLOAT, "int8"), span=(0.1, 4))
single("ABS", SIGNED)
single("RSQRT", (*FLOAT, "int8"), span=(0.1, 4), steps=1)
single("SQRT", (*FLOAT, "int8"), span=(0, 4), steps=1)
for kind in ("SIN", "COS", "NEG", "SIGN", "FLOOR", "CEIL", "ROUND", "SQUARE", "ZEROS_LIKE"):
    single(kind, FLOAT)
single("FAKE_QUANT", FLOAT, min=-1.1, max=2.0, numBits=8)

single("MAX_POOL_2D", ALL, grid="same", **pool(3, 2, fusedActivationFunction=RELU))
single("AVERAGE_POOL_2D", ALL, grid="same", **pool(3, 2))
single("AVERAGE_POOL_2D", ALL, tag="valid", grid="same", **pool(2, 2, padding=VALID))
single("L2_POOL_2D", FLOAT, **pool(2, 1))
single("MEAN", ALL, [1, 2], keepDims=True, shape=(1, 6, 7, 40))
single("MEAN", ALL, [-1], tag="last")
single("MEAN", ALL, [1], tag="same", grid="same")
single("SUM", ALL, [0, 2])
single("SUM", BYTES, [3], tag="same", grid="same")
single("REDUCE_MAX", ALL, [1, 3], grid="same")
single("REDUCE_MIN", ALL, [-2], keepDims=True, grid="same")
single("REDUCE_PROD", FLOAT, [2], span=(0.5, 1.5))
single("ARG_MAX", BYTES, 3, dtype="int64", outputType=4)
single("ARG_MIN", BYTES, [1], dtype="int32", outputType=2)
single("CUMSUM", FLOAT, 2, exclusive=True, reverse=True)
single("SOFTMAX", BYTES, steps=1, grid=(0, 1), beta=1.0)
single(
    "SOFTMAX", BYTES, shape=(3, 1001), span=(-20, 20), tag="wide", steps=1, grid=(0, 1), beta=0.6
)
single("LOG_SOFTMAX", BYTES, steps=1, grid=(-255 / 16, 1 / 16))
single("L2_NORMALIZATION", BYTES, steps=1, grid=(-1, 1))
single("LOCAL_RESPONSE_NORMALIZATION", FLOAT, radius=4, bias=1.5, alpha=0.3, beta=0.75)
for tag, mode in (
    ("plain", {}),
    ("corners", {"alignCorners": 1}),
    ("half", {"halfPixelCenters": 1}),
):
    for size in ([12, 14], [13, 4]):
        options = {"tag": f"{tag}_{size[0]}", "grid": "same", **mode}
        single("RESIZE_NEAREST_NEIGHBOR", ALL, size, **options)
        single("RESIZE_BILINEAR", SIGNED, size, **options)
        single("RESIZE_BILINEAR", ["uint8"], size, steps=int(size != [12, 14]), **options)

moved = partial(single, grid="same")
moved("RESHAPE", BYTES, [-1, 14])
moved("RESHAPE", FLOAT, tag="by_option", newShape=[4, -1])
moved("SQUEEZE", BYTES, shape=(1, 5, 1, 3), squeezeDims=[-2])
moved("EXPAND_DIMS", BYTES, -1)
moved("TRANSPOSE", ALL, [2, 0, 3, 1])
moved("SLICE", BYTES, [0, 1, 2, 0], [1, -1, 3, 2])
moved(
    "STRIDED_SLICE", BYTES, [0, -1, 1, 2], [1, 0, 9, 3], [1, -2, 3, 1], endMask=2, shrinkAxisMask=8
)
moved(
    "STRIDED_SLICE",
    FLOAT,
    [0, 0, 1],
    [0, 0, 3],
    [1, 1, 1],
    tag="dots",
    ellipsisMask=1,
    newAxisMask=2,
)
moved("STRIDED_SLICE", FLOAT, [0, -2, 1, 3], [1, 2, 5, 1], [1, 1, 2, 1], tag="offset", offset=True)
moved("REVERSE_V2", BYTES, [2])
moved("PAD", ALL, [[0, 0], [1, 2], [0, 3], [0, 2]])
moved("MIRROR_PAD", BYTES, [[0, 0], [1, 2], [3, 0], [0, 0]])
moved("MIRROR_PAD", BYTES, [[0, 0], [1, 2], [3, 0], [0, 0]], tag="symmetric", mode=1)
moved("TILE", BYTES, [2, 1, 3, 1])
moved("BROADCAST_TO", BYTES, [2, 3, 5], shape=(3, 1))
moved("DEPTH_TO_SPACE", BYTES, shape=(1, 3, 2, 12), blockSize=2)
moved("SPACE_TO_DEPTH", BYTES, shape=(1, 4, 6, 3), blockSize=2)
moved("SPACE_TO_BATCH_ND", BYTES, [2, 3], [[1, 1], [0, 2]])
moved("BATCH_TO_SPACE_ND", BYTES, [2, 3], [[1, 0], [0, 2]], shape=(6, 3, 2, 4))
moved("GATHER", BYTES, [[5, 0], [2, 2], [1, 6]], axis=2)
moved("GATHER_ND", BYTES, [[0, 5], [0, 2]])
moved("UNPACK", BYTES, outputs=4, num=4, axis=-1)
moved("SPLIT_V", BYTES, [2, -1, 1], 2, outputs=3, numSplits=3)
moved("TOPK_V2", BYTES, 3, shape=(2, 40), outputs=2, dtype=(None, "int32"))
pair("CONCATENATION", ALL, (1, 6, 2, 4), span=(-3, 4), grid="same", axis=-2)
pair("CONCATENATION", ["uint8"], (1, 6, 7, 3), span=(-7, 2), tag="unlike", axis=3)
pair("PACK", BYTES, span=(-3, 4), grid="same", valuesCount=2, axis=2)


def model(*types, steps=0):
    def register(build):
        case(build.__name__, types, build, steps)
        return build

    return register


@model(*BYTES)
def split(n):
    x = n.input(2, 9, 4)
    return n.op("SPLIT", n.ints(1), x, outputs=3, grid=x, numSplits=3)


@model(*BYTES)
def padded_pool(n):
    x = n.input(1, 5, 6, 3)
    y = n.op("PADV2", x, n.ints([[0, 0], [1, 1], [2, 0], [0, 0]]), n.real(1.5, like=x), grid=x)
    return n.op("MAX_POOL_2D", y, grid=x, **pool(2, 1, padding=VALID))


@model(*BYTES)
def gather_by_batch(n):
    x, picks = n.input(2, 3, 6, 4), n.indices(0, 6, 2, 5)
    return n.op("GATHER", x, picks, grid=x, axis=2, batchDims=1)


@model(*FLOAT, "hybrid")
def embedding(n):
    return n.op("EMBEDDING_LOOKUP", n.indices(0, 20, 7), n.weights(20, 6, axis=None))


@model(*FLOAT)
def one_hot(n):
    return n.op("ONE_HOT", n.indices(-1, 6, 3, 4), n.ints(5), n.real(2.5), n.real(-1), axis=1)


@model(*FLOAT, "int8")
def logic(n):
    x, y = n.input(4, 6), n.input(4, 6)
    flag = partial(n.op, dtype="bool")
    above, small = flag("GREATER", x, y), flag("LESS", x, n.real(1.0))
    either = flag("LOGICAL_OR", flag("LOGICAL_AND", above, small), flag("LOGICAL_NOT", small))
    rows = flag("REDUCE_ANY", flag("LOGICAL_AND", above, small), n.ints([1]))
    picked = n.op("SELECT_V2", either, x, y, grid=x), n.op("SELECT", rows, x, y, grid=x)
    return *picked, flag("REDUCE_ALL", either, n.ints([0]))


@model(*FLOAT)
def shape_arithmetic(n):
    x, whole = n.input(2, 3, 4), partial(n.op, dtype="int32")
    shape = whole("SHAPE", x, outType=2)
    rows = whole("REDUCE_PROD", whole("SLICE", shape, n.ints([0]), n.ints([2])), n.ints([0]))
    flat = whole("PACK", rows, n.ints(4), valuesCount=2)
    ramp = n.op("CAST", whole("RANGE", n.ints(-1), whole("RANK", x), n.ints(1)))
    filled = n.op("FILL", whole("BROADCAST_ARGS", flat, n.ints([1])), n.real(0.5))
    return n.op("MUL", n.op("ADD", n.op("RESHAPE", x, flat), ramp), filled)


@model("int8")
def float_ports(n):
    x = n.op("QUANTIZE", n.input(1, 5, 5, 3, dtype="float32"))
    return n.op("DEQUANTIZE", conv(n, x, 4), dtype="float32")


@model("int8")
def unsigned_ports(n):
    x = n.op("QUANTIZE", n.input(1, 5, 5, 3, dtype="uint8", span=(-4, 4)))
    return n.op("QUANTIZE", conv(n, x, 4), dtype="uint8")


@model(*FLOAT, "int8")
def pixels(n):
    x = n.op("CAST", n.indices(0, 256, 1, 6, 6, 3, dtype="uint8"), dtype="float32")
    x = n.op("QUANTIZE", x)
    return conv(n, n.op("SUB", n.op("MUL", x, n.real(1 / 127.5)), n.real(1.0)), 4)


@model(*BYTES, "float16", "hybrid", steps=1)
def classifier(n):
    x = conv(n, n.input(1, 12, 12, 3), 8, stride=(2, 2), fusedActivationFunction=RELU6)
    y = n.op("HARD_SWISH", depthwise(n, x))
    gate = conv(n, n.op("MEAN", y, n.ints([1, 2]), keepDims=True), 8, (1, 1))
    y = n.op("ADD", x, conv(n, n.op("MUL", y, n.op("LOGISTIC", gate, grid=(0, 1))), 8, (1, 1)))
    y = n.op("AVERAGE_POOL_2D", y, grid=y, **pool(6, 1, padding=VALID))
    return n.op("SOFTMAX", dense(n, y, 5), grid=(0, 1), beta=1.0)


@model("int8", "uint8")
def segmenter(n):
    x = conv(n, n.input(1, 8, 8, 3), 4, fusedActivationFunction=RELU)
    y = n.op("SPACE_TO_BATCH_ND", x, n.ints([2, 2]), n.ints([[2, 2], [2, 2]]), grid=x)
    y = depthwise(n, y, padding=VALID)
    y = n.op("BATCH_TO_SPACE_ND", y, n.ints([2, 2]), n.ints([[0, 0], [0, 0]]), grid=y)
    y = conv(n, y, 3, (1, 1))
    y = n.op("RESIZE_BILINEAR", y, n.ints([15, 15]), grid=y, alignCorners=True)
    return n.op("ARG_MAX", y, n.ints(3), dtype="int64", outputType=4)


@model("int8")
def pose(n):
    """The peak of each heat map, as a row and a column, and the offsets found there."""
    x, whole = n.input(1, 6, 6, 3), partial(n.op, dtype="int32")
    heat, offsets = n.op("LOGISTIC", conv(n, x, 5), grid=(0, 1)), conv(n, x, 2)
    heat = n.op("RESHAPE", heat, n.ints([36, 5]), grid=heat)
    peaks = whole("ARG_MAX", heat, n.ints(0), outputType=2)
    rows = whole("FLOOR_DIV", peaks, n.ints(6))
    columns = whole("SUB", peaks, whole("MUL", rows, n.ints(6)))
    places = whole("PACK", rows, columns, valuesCount=2, axis=1)
    offsets = n.op("RESHAPE", offsets, n.ints([6, 6, 2]), grid=offsets)
    found = n.op("GATHER_ND", offsets, places, grid=offsets)
    points = n.op("QUANTIZE", n.op("CAST", places, dtype="float32"))
    return n.op("DEQUANTIZE", n.op("ADD", points, found), dtype="float32")


def lstm(n, batch=2, **options):
    x = n.input(batch, 5, 3)
    states = [n.state(5 if options.get("timeMajor") else batch, 4) for _ in "hc"]
    weights = [n.weights(4, inputs, axis=None) for inputs in (3, 4) for _ in "ifco"]
    biases = [n.bias(x, w, 4) for w in weights[:4]]
    inputs = (x, *weights, -1, -1, -1, *biases, -1, -1, *states)
    return n.op("UNIDIRECTIONAL_SEQUENCE_LSTM", *inputs, fusedActivationFunction=TANH, **options)


case("lstm", (*FLOAT, "hybrid"), lstm)
case("lstm_by_time", FLOAT, partial(lstm, timeMajor=True, cellClip=0.5))


def detector(n, regular=False):
    x = n.input(1, 4, 4, 3)
    boxes, scores = conv(n, x, 4), n.op("LOGISTIC", conv(n, x, 4), grid=(0, 1))
    boxes, scores = (n.op("RESHAPE", y, n.ints([1, 16, 4]), grid=y) for y in (boxes, scores))
    anchors = n.real([[y / 4, x / 4, 0.6, 0.5] for y, x in np.ndindex(4, 4)])
    options = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
    options |= {"nms_score_threshold": 0.4, "nms_iou_threshold": 0.3, "use_regular_nms": regular}
    options |= {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    inputs, custom = (boxes, scores, anchors), flexbuffers.Dumps(options)
    return n.op("TFLite_Detection_PostProcess", *inputs, outputs=4, dtype="float32", custom=custom)


case("detector", ["uint8"], detector)
case("detector_regular", ["uint8"], partial(detector, regular=True))


def suppression(n, version):
    inputs = n.input(12, 4, span=(0, 1)), n.input(12, span=(0, 1))
    limits = n.ints(5), n.real(0.2), n.real(0.3), *[n.real(0.0)] * (version == 5)
    types = ("int32", *["float32"] * (version == 5), "int32")
    kind = f"NON_MAX_SUPPRESSION_V{version}"
    return n.op(kind, *inputs, *limits, outputs=len(types), dtype=types)


for version in (4, 5):
    case(f"suppression_v{version}", FLOAT, partial(suppression, version=version))
