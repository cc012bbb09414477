"""What LiteRT's reference kernels make of a model, for comparisons."""

from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.extras import install_hint
from bitline._base.progress import track
from bitline._base.types import Array
from bitline.compiler.frontend.tflite.model import Model, load
from bitline.errors import BitlineError


def rounds_inputs(path: Path) -> bool:
    """Say whether the model has blockwise weights, whose inputs LiteRT rounds to 8 bits."""
    return any(tensor.is_blockwise for tensor in load(path).tensors)


def source_values(
    path: Path, inputs: Mapping[str, Array], tensors: Collection[str]
) -> dict[str, Array]:
    """Return the real values of the named tensors, for inputs in the model's own types.

    Inputs and results have a leading axis of samples.
    """
    try:
        from ai_edge_litert.interpreter import Interpreter, OpResolverType
    except ImportError:
        raise BitlineError(
            f"running a TFLite model for comparison needs LiteRT: {install_hint('tflite')}"
        ) from None
    model = load(path)
    # LiteRT's optimised kernels differ from its reference ones, and from each other, by many
    # steps. But only they take blockwise scales, and have the whole window of a response norm.
    resolver = OpResolverType.BUILTIN_REF
    has_norm = any(op.kind == "LOCAL_RESPONSE_NORMALIZATION" for op in model.operators)
    if has_norm or any(tensor.is_blockwise for tensor in model.tensors):
        resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    indices = {tensor.name: index for index, tensor in enumerate(model.tensors)}
    subgraph = model.signature.subgraph if model.signature else 0
    values: dict[str, list[Array]] = {name: [] for name in tensors}
    count = max((len(x) for x in inputs.values()), default=1)
    try:
        for sample in track("running the source model", range(count)):
            interpreter = Interpreter(  # a new one, so that every subgraph's state starts from 0
                model_path=str(path),
                experimental_op_resolver_type=resolver,
                experimental_preserve_all_tensors=True,
            )
            fed = {
                indices[x.name]: inputs[x.name][sample, ...].astype(x.dtype) for x in model.inputs
            }
            _invoke(interpreter, model, fed)
            for name, samples in values.items():
                value = interpreter.get_tensor(indices[name], subgraph)
                grid = model.tensors[indices[name]].grid
                samples.append(grid.dequantize(value) if grid else value)
    except (ValueError, RuntimeError) as error:
        raise BitlineError(f"LiteRT cannot run {path}: {error}") from None
    return {name: np.stack(samples) for name, samples in values.items()}


def _invoke(interpreter: Any, model: Model, fed: Mapping[int, Array]) -> None:
    """Run one sample, through the signature if that names a subgraph other than the first."""
    if (signature := model.signature) and signature.subgraph:
        runner = interpreter.get_signature_runner(signature.key)
        runner(**{name: fed[index] for name, index in signature.inputs.items()})
        return
    for index, value in fed.items():
        if value.shape != model.tensors[index].shape:
            interpreter.resize_tensor_input(index, value.shape)
    interpreter.allocate_tensors()
    for index, value in fed.items():
        interpreter.set_tensor(index, value)
    interpreter.invoke()
