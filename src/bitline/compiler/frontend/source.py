"""A model in any format, behind one interface."""

import os
from collections.abc import Callable, Collection, Container, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from bitline._base.types import Array, Shape
from bitline.compiler.frontend.compose_scan import scanning
from bitline.compiler.frontend.pytorch import Exported
from bitline.compiler.frontend.states import Reading, tied
from bitline.compiler.frontend.trained import SUFFIX, read_trained
from bitline.compiler.frontend.zoo.inputs import network_of
from bitline.compiler.frontend.zoo.recipes import recipe_of
from bitline.compiler.graph.evaluate import with_states
from bitline.compiler.graph.learned import Learned, Trained
from bitline.compiler.graph.nodes import Graph
from bitline.errors import BitlineError

Arrays = Mapping[str, Array]
_PICKLED = (".pt", ".pth", ".ckpt", ".pkl", ".bin")
_TFLITE = (".tflite", ".lite")
_PLAIN = Reading()


@dataclass(frozen=True)
class Source:
    """A source is an opened model: how to read its graph, and how its own runtime runs it."""

    # The graph, given shapes by input name, and raw samples from which to take other free lengths.
    read: Callable[[Mapping[str, Shape], Arrays | None], Graph]
    # The named tensors as the model's own runtime computes them, given inputs in its own types.
    # Its last argument has the samples at which a stream begins.
    values: Callable[[Arrays, Collection[str], Container[int]], dict[str, Array]]
    # Whether that runtime rounds values to integers, even if the graph has no grid to show it.
    rounds: Callable[[], bool] = lambda: False
    # Why that runtime cannot run the model, if it cannot.
    obstacle: Callable[[], str | None] = lambda: None
    # What training has settled. Such a model's graph is simplified already.
    learned: Learned | None = None


def _onnx(model: Any) -> Source:
    from bitline.compiler.frontend import onnx

    def values(inputs: Arrays, tensors: Collection[str], _: Container[int]) -> dict[str, Array]:
        return onnx.source_values(model, inputs, tensors)

    return Source(partial(onnx.read_onnx, model), values)


def _torch(exported: Exported) -> Source:
    return _with_states(_onnx(exported.model), exported.states, exported.initial)


def _trained(trained: Trained, reading: Reading) -> Source:
    graph = trained.graph
    known = {port.name: port.node.shape for port in graph.inputs}
    known |= {tie.name: tie.node.shape for tie in graph.states}

    def read(shapes: Mapping[str, Shape], _: Arrays | None) -> Graph:
        for name, shape in shapes.items():
            if known.get(name) != tuple(shape):
                inputs = ", ".join(f"{x.name}: {list(x.node.shape)}" for x in graph.inputs)
                raise BitlineError(f"a trained model keeps the inputs that it had, {inputs}")
        return graph

    if len(reading.states) > len(graph.states):
        raise BitlineError("a trained model keeps the states that it had, and takes no other")
    obstacle = "a trained model has no runtime of its own"
    return Source(read, lambda *_: {}, obstacle=lambda: obstacle, learned=trained.learned)


def as_trained(model: Any) -> Any:
    """Return what a module from `simulate` or a file has learned, and any other model as it is."""
    if _is_a(model, "bitline", "Simulated"):
        return model.trained()
    is_file = isinstance(model, str | os.PathLike) and Path(model).suffix.lower() == SUFFIX
    return read_trained(model) if is_file else model


def _with_states(
    source: Source, pairs: tuple[tuple[str, str], ...], initial: Arrays | None = None
) -> Source:
    """Return a source whose graph has some inputs tied to outputs."""
    graphs: list[tuple[Graph, Graph]] = []  # as last read, without the ties and with them

    def read(shapes: Mapping[str, Shape], samples: Arrays | None) -> Graph:
        graph = source.read(shapes, samples)
        graphs[:] = [(graph, tied(graph, pairs, initial))]
        return graphs[0][1]

    def values(
        inputs: Arrays, tensors: Collection[str], starts: Container[int]
    ) -> dict[str, Array]:
        """Give the model's runtime each frame's states, as the graph computes them."""
        ((plain, graph),) = graphs
        grids = {port.name: port.grid for port in plain.inputs}
        real = {k: grid.dequantize(x) if (grid := grids[k]) else x for k, x in inputs.items()}
        states = {k: x for k, x in with_states(graph, real, starts).items() if k in grids}
        given = {k: grid.quantize(x) if (grid := grids[k]) else x for k, x in states.items()}
        return source.values(given, tensors, starts)

    return replace(source, read=read, values=values) if pairs else source


def _is_a(model: object, package: str, name: str) -> bool:
    """Tell a model's class without importing its package, which may be absent or slow to load."""
    kinds = type(model).__mro__
    return any(k.__name__ == name and k.__module__.split(".")[0] == package for k in kinds)


def _from_path(path: Path, keeps_lstm: bool) -> Source:
    """Open a model's file or folder with the reader for its format."""
    suffix = path.suffix.lower()
    if suffix in _PICKLED:
        raise BitlineError(
            f"{path} is a pickle, which is never loaded: pass the module to bitline.compile, or "
            "save it with torch.export.save as a .pt2 file"
        )
    if suffix == ".pt2":
        from bitline.compiler.frontend import pytorch

        return _torch(pytorch.from_archive(path))
    if suffix in (".keras", ".h5") or (path / "saved_model.pb").is_file():
        from bitline.compiler.frontend import keras

        return _onnx(keras.from_path(path))
    if suffix in _TFLITE:
        from bitline.compiler.frontend import tflite

        return Source(
            partial(tflite.read_tflite, path, keeps_lstm=keeps_lstm),
            partial(tflite.source_values, path, keeps_lstm=keeps_lstm),
            partial(tflite.rounds_inputs, path),
            partial(tflite.obstacle, path),
        )
    return _onnx(path)


def open_model(
    model: Any, shapes: Mapping[str, Shape], example: Arrays | None, reading: Reading = _PLAIN
) -> Source:
    """Open a path or a model in memory. A PyTorch module is traced on `shapes` or the example."""
    if isinstance(model := as_trained(model), Trained):
        return _trained(model, reading)
    is_tflite = isinstance(model, str | os.PathLike) and Path(model).suffix.lower() in _TFLITE
    if reading.keeps_lstm and not is_tflite:
        raise BitlineError(
            "--keep-lstm-state is for a TFLite model: for others, use --state IN=OUT"
        )
    source = _with_states(_opened(model, shapes, example, reading.keeps_lstm), reading.states)
    return replace(source, read=scanning(reading.has_scans)(source.read))


def _opened(
    model: Any, shapes: Mapping[str, Shape], example: Arrays | None, keeps_lstm: bool
) -> Source:
    if recipe := recipe_of(model):
        return _onnx(network_of(recipe))
    if isinstance(model, str | os.PathLike):
        return _from_path(Path(model), keeps_lstm)
    if _is_a(model, "onnx", "ModelProto"):
        return _onnx(model)
    if _is_a(model, "keras", "Model"):  # on the torch back end it is also a torch module
        from bitline.compiler.frontend import keras

        return _onnx(keras.from_model(model))
    if _is_a(model, "torch", "Module") or _is_a(model, "torch", "ExportedProgram"):
        from bitline.compiler.frontend import pytorch

        return _torch(pytorch.from_module(model, shapes, example))
    raise BitlineError(
        "a model is a path, an onnx.ModelProto, a torch.nn.Module or a Keras model, not "
        + type(model).__name__
    )
