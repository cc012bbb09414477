"""What LiteRT's reference kernels make of a model, for comparisons."""

from collections.abc import Collection, Mapping
from pathlib import Path

import numpy as np

from bitline._extras import install_hint
from bitline._progress import track
from bitline._types import Array
from bitline.compiler.frontend.tflite.model import load
from bitline.errors import BitlineError


def source_values(
    path: Path, inputs: Mapping[str, Array], tensors: Collection[str]
) -> dict[str, Array]:
    """The real values of the named tensors, for inputs in the model's own types.

    Inputs and results have a leading axis of samples.
    """
    try:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
    except ImportError:
        raise BitlineError(
            f"running a TFLite model for comparison needs LiteRT: {install_hint('tflite')}"
        ) from None
    model = load(path)
    indices = {tensor.name: index for index, tensor in enumerate(model.tensors)}
    values: dict[str, list[Array]] = {name: [] for name in tensors}
    try:
        interpreter = Interpreter(
            model_path=str(path),
            # LiteRT's optimised kernels differ from these, and from each other, by many steps.
            experimental_op_resolver_type=OpResolverType.BUILTIN_REF,
            experimental_preserve_all_tensors=True,
        )
        for x in model.inputs:
            if inputs[x.name].shape[1:] != x.shape:
                interpreter.resize_tensor_input(indices[x.name], inputs[x.name].shape[1:])
        interpreter.allocate_tensors()
        count = max((len(x) for x in inputs.values()), default=1)
        for sample in track("running the source model", range(count)):
            for x in model.inputs:
                interpreter.set_tensor(indices[x.name], inputs[x.name][sample, ...].astype(x.dtype))
            interpreter.reset_all_variables()
            interpreter.invoke()
            for name, found in values.items():
                value, grid = (
                    interpreter.get_tensor(indices[name]),
                    model.tensors[indices[name]].grid,
                )
                found.append(grid.dequantize(value) if grid else value)
    except (ValueError, RuntimeError) as error:
        raise BitlineError(f"LiteRT cannot run {path}: {error}") from None
    return {name: np.stack(found) for name, found in values.items()}
