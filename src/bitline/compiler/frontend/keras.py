"""Keras 3 models and TensorFlow SavedModels, through their own ONNX exporters."""

import subprocess
import sys
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bitline.compiler.frontend.exporters import exporting
from bitline.compiler.frontend.onnx.model import load


def from_model(model: Any) -> Any:
    """Return the ONNX model that Keras exports, with a batch of one where that is free."""
    with exporting("the Keras model", "keras"), TemporaryDirectory() as folder:
        import keras

        options = {}
        if inputs := getattr(model, "inputs", None):
            # A model that was only built or loaded has never been called, and so has no signature.
            specs = [
                keras.InputSpec(x.dtype, (x.shape[0] or 1, *x.shape[1:]), name=x.name)
                for x in inputs
            ]
            nested = keras.tree.pack_sequence_as(getattr(model, "input", inputs[0]), specs)
            options["input_signature"] = [nested]
        path = Path(folder, "model.onnx")
        model.export(str(path), format="onnx", verbose=False, **options)
        return load(path)


def _from_saved_model(path: Path) -> Any:
    """Convert a SavedModel in another process, as tf2onnx reads one only from its command line."""
    with exporting(str(path), "keras"), TemporaryDirectory() as folder:
        import_module("tf2onnx")
        output = Path(folder, "model.onnx")
        command = ["-m", "tf2onnx.convert", f"--saved-model={path}", f"--output={output}"]
        done = subprocess.run([sys.executable, "-P", *command], capture_output=True, text=True)
        if done.returncode:
            raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
        return load(output)


def from_path(path: Path) -> Any:
    if path.is_dir():
        return _from_saved_model(path)
    with exporting(str(path), "keras"):
        import keras

        model = keras.saving.load_model(str(path.absolute()), compile=False, safe_mode=True)
    return from_model(model)
