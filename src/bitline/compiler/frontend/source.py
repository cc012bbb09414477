"""A model in any format, behind one interface."""

import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from bitline._base.types import Array, Shape
from bitline.compiler.graph.nodes import Graph
from bitline.errors import BitlineError

Arrays = Mapping[str, Array]
_PICKLED = (".pt", ".pth", ".ckpt", ".pkl", ".bin")


@dataclass(frozen=True)
class Source:
    """A source is an opened model: how to read its graph, and how its own runtime runs it."""

    # The graph, given shapes by input name, and raw samples from which to take other free lengths.
    read: Callable[[Mapping[str, Shape], Arrays | None], Graph]
    # The named tensors as the model's own runtime computes them, given inputs in its own types.
    values: Callable[[Arrays, Collection[str]], dict[str, Array]]
    # Whether that runtime rounds values to integers, even if the graph has no grid to show it.
    rounds: Callable[[], bool] = lambda: False


def _onnx(model: Any) -> Source:
    from bitline.compiler.frontend import onnx

    return Source(partial(onnx.read_onnx, model), partial(onnx.source_values, model))


def _is_a(model: object, package: str, name: str) -> bool:
    """Tell a model's class without importing its package, which may be absent or slow to load."""
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.split(".")[0] == package for k in kinds)


def _from_path(path: Path) -> Source:
    """Open a model's file or folder with the reader for its format."""
    suffix = path.suffix.lower()
    if suffix in _PICKLED:
        raise BitlineError(
            f"{path} is a pickle, which is never loaded: pass the module to bitline.compile, or "
            "save it with torch.export.save as a .pt2 file"
        )
    if suffix == ".pt2":
        from bitline.compiler.frontend import pytorch

        return _onnx(pytorch.from_archive(path))
    if suffix in (".keras", ".h5") or (path / "saved_model.pb").is_file():
        from bitline.compiler.frontend import keras

        return _onnx(keras.from_path(path))
    if suffix in (".tflite", ".lite"):
        from bitline.compiler.frontend import tflite

        return Source(
            partial(tflite.read_tflite, path),
            partial(tflite.source_values, path),
            partial(tflite.rounds_inputs, path),
        )
    return _onnx(path)


def open_model(model: Any, shapes: Mapping[str, Shape], example: Arrays | None) -> Source:
    """Open a path or a model in memory. A PyTorch module is traced on `shapes` or the example."""
    if isinstance(model, str | os.PathLike):
        return _from_path(Path(model))
    if _is_a(model, "onnx", "ModelProto"):
        return _onnx(model)
    if _is_a(model, "keras", "Model"):  # on the torch back end it is also a torch module
        from bitline.compiler.frontend import keras

        return _onnx(keras.from_model(model))
    if _is_a(model, "torch", "Module") or _is_a(model, "torch", "ExportedProgram"):
        from bitline.compiler.frontend import pytorch

        return _onnx(pytorch.from_module(model, shapes, example))
    raise BitlineError(
        "a model is a path, an onnx.ModelProto, a torch.nn.Module or a Keras model, not "
        + type(model).__name__
    )
