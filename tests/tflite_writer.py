"""Writes small TFLite models, and quantizes them much as TensorFlow's converter would."""

from math import prod

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

_OPTIONS = {name.lower(): name for name in vars(schema.BuiltinOptions) if name.endswith("Options")}
_SHARED_OPTIONS = {
    "POOL_2D": "Pool2DOptions",
    "MEAN": "ReducerOptions",
    "SUM": "ReducerOptions",
    "REDUCE": "ReducerOptions",
    "L2_NORM": "L2NormOptions",
}


def options_name(kind):
    own = _OPTIONS.get(kind.replace("_", "").lower() + "options")
    return own or next((name for part, name in _SHARED_OPTIONS.items() if part in kind), None)


def _grid(low, high, dtype, levels=255):
    low, high = min(low, 0), max(high, 1e-3)
    if dtype == "int16":
        return [max(-low, high) / 32767], [0]
    scale = (high - low) / levels
    return [scale], [round(-low / scale) + np.iinfo(dtype).min]


class Net:
    """A model under construction. Its tensors are their indices.

    `mode` is the type of its real values, or "float16" or "hybrid" for float values with smaller
    weights. A quantized net takes the ranges of its results from `twin`, the same net in floats.
    """

    def __init__(self, mode="float32", twin=None):
        self.mode, self.twin = mode, twin
        self.is_quantized = mode in ("int8", "uint8", "int16")
        self.dtype = mode if self.is_quantized else "float32"
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model = schema.ModelT(3, [], [self.graph], buffers=[schema.BufferT()])
        self.sample, self.ranges = {}, []
        self.random = np.random.default_rng(0)

    def tensor(self, shape, dtype, grid=None, data=None, axis=0):
        """`data` is real if there is a `grid`, which is a list of scales and one of zeros."""
        index = len(self.graph.tensors)
        tensor = schema.TensorT(list(shape), getattr(schema.TensorType, dtype.upper()))
        tensor.name = f"t{index}"
        if grid:
            scale, zero = np.float32(grid[0]), np.int64(grid[1])
            tensor.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=zero, quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        if data is not None:
            tensor.buffer = len(self.model.buffers)
            stored = self._stored(index, np.asarray(data), dtype)
            self.model.buffers.append(schema.BufferT(np.frombuffer(stored.tobytes(), np.uint8)))
        return index

    def _stored(self, index, values, dtype):
        if grid := self.graph.tensors[index].quantization:
            along = [-1 if i == grid.quantizedDimension else 1 for i in range(values.ndim)]
            steps = np.rint(values / grid.scale.reshape(along)) + grid.zeroPoint.reshape(along)
            values = np.clip(steps, np.iinfo(dtype).min, np.iinfo(dtype).max)
        return np.asarray(values).astype(dtype)

    def grid(self, index):
        grid = self.graph.tensors[index].quantization
        return grid and (grid.scale, grid.zeroPoint)

    def shape(self, index):
        return tuple(self.graph.tensors[index].shape)

    def _fitted(self, low, high, dtype):
        return _grid(low, high, dtype) if dtype in ("int8", "uint8", "int16") else None

    def _fed(self, values, dtype, grid=None):
        index = self.tensor(values.shape, dtype, grid)
        self.graph.inputs.append(index)
        self.sample[f"t{index}"] = self._stored(index, values, dtype)
        return index

    def input(self, *shape, span=(-3, 4), dtype=None):
        dtype = (self.is_quantized and dtype) or self.dtype
        return self._fed(self.random.uniform(*span, shape), dtype, self._fitted(*span, dtype))

    def indices(self, low, high, *shape, dtype="int32"):
        return self._fed(self.random.integers(low, high, shape), dtype)

    def ints(self, values):
        return self.tensor(np.shape(values), "int32", data=values)

    def real(self, values, like=None):
        own = self._fitted(np.min(values), np.max(values), self.dtype)
        return self.tensor(
            np.shape(values), self.dtype, own if like is None else self.grid(like), values
        )

    def state(self, *shape):
        index = self.tensor(shape, self.dtype)
        self.graph.tensors[index].isVariable = True
        return index

    def weights(self, *shape, axis=0, gains=1):
        """With a scale for each index of `axis`, where the mode allows that."""
        values = self.random.normal(0.1, 1, shape) / np.sqrt(prod(shape) / shape[axis or 0]) * gains
        if self.mode == "float16":
            return self.op("DEQUANTIZE", self.tensor(shape, "float16", data=values))
        if self.mode in ("float32", "uint8"):
            return self.real(values)
        others = tuple(i for i in range(len(shape)) if i != axis)
        scale = np.abs(values).max(others).reshape(-1) / 127
        return self.tensor(shape, "int8", (scale, [0] * len(scale)), values, axis or 0)

    def bias(self, x, weights, count, shift=0):
        values = self.random.normal(0, 0.3, count) + shift
        if not self.is_quantized:
            return self.real(values)
        scale = self.grid(x)[0] * self.grid(weights)[0]
        dtype = "int64" if self.mode == "int16" else "int32"
        return self.tensor([count], dtype, (scale, [0] * len(scale)), values)

    def op(self, kind, *inputs, outputs=1, dtype=None, grid=None, custom=None, **options):
        """`grid` is "same" for the first input's, a tensor for its, or the ends of a fixed one."""
        results = []
        for own in dtype if isinstance(dtype, tuple) else [dtype] * outputs:
            own = (
                self.dtype
                if own in (None, "uint8") and not self.is_quantized
                else own or self.dtype
            )
            results.append(self.tensor([], own, self._result_grid(grid, inputs, own, len(results))))
        converts = kind in ("QUANTIZE", "DEQUANTIZE") and self.mode == "float32"
        self.append("CAST" if converts else kind, inputs, results, custom, options)
        self._measure(results)
        return results[0] if outputs == 1 else tuple(results)

    def _result_grid(self, grid, inputs, dtype, place):
        if dtype not in ("int8", "uint8", "int16"):
            return None
        if isinstance(grid, tuple):
            return _grid(*grid, dtype, levels=256)
        if grid is not None:
            return self.grid(inputs[0] if grid == "same" else grid)
        return _grid(*self.twin.ranges[len(self.ranges) + place], dtype)

    def append(self, kind, inputs, outputs, custom=None, options=None):
        number = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        name = kind if number == schema.BuiltinOperator.CUSTOM else None
        op = schema.OperatorT(len(self.model.operatorCodes), list(inputs), list(outputs))
        version = 2 if kind == "BROADCAST_TO" else 1  # LiteRT has no first version of it
        code = schema.OperatorCodeT(min(number, 127), name, version, number)
        self.model.operatorCodes.append(code)
        op.customOptions = custom and list(custom)
        if table := options_name(kind):
            op.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            op.builtinOptions = getattr(schema, f"{table}T")(**options or {})
        self.graph.operators.append(op)

    def _measure(self, results):
        """LiteRT works out the shapes and the ranges of an operator's results."""
        for index, value in zip(results, run(self.to_bytes(*results), self.sample).values()):
            self.graph.tensors[index].shape = list(value.shape)
            self.ranges.append((float(value.min()), float(value.max())))

    def to_bytes(self, *outputs):
        self.graph.outputs = list(outputs)
        return packed(self.model)


def packed(model):
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def unpacked(content):
    return schema.ModelT.InitFromPackedBuf(bytearray(content))


def run(content, sample, kernels=OpResolverType.BUILTIN_REF):
    """The outputs of LiteRT's reference kernels, by name and in the model's own types."""
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=kernels)
    interpreter.allocate_tensors()
    for port in interpreter.get_input_details():
        interpreter.set_tensor(port["index"], sample[port["name"]])
    interpreter.invoke()
    return {y["name"]: interpreter.get_tensor(y["index"]) for y in interpreter.get_output_details()}


def convert(build, mode):
    """The bytes of the model that `build` makes on a Net, and a sample of its inputs."""
    net = Net(mode)
    if net.is_quantized:
        net.twin = Net()
        build(net.twin)
    outputs = build(net)
    return net.to_bytes(*np.atleast_1d(outputs).tolist()), net.sample
