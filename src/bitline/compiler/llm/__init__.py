"""Language and speech models that generate text, as programs with a KV cache on the chip."""

import os
import re
from pathlib import Path

from bitline.errors import BitlineError

HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_HUB_PAGE = re.compile(rf"https?://(?:huggingface|hf)\.co/({HUB_NAME.pattern})(/.*)?")
_MODEL_FILES = (".onnx", ".tflite", ".lite", ".pt2", ".keras", ".h5", ".pt", ".pth")


def is_language_model(model: object) -> bool:
    """Return whether this is a name on the hub, a folder with a config.json, or such a file."""
    if not isinstance(model, str | os.PathLike):
        return False
    named = str(model).startswith("hf:") or Path(model).suffix.lower() == ".json"
    return named or os.path.isfile(Path(model, "config.json"))


def refuse_near_misses(model: object) -> None:
    """Refuse, with advice, what is no language model but was probably meant as one."""
    if not isinstance(model, str | os.PathLike):
        return
    name, suffix = str(model), Path(model).suffix.lower()
    if suffix in (".safetensors", ".gguf"):
        raise BitlineError(
            f"{name} is not read by itself: for a language model, give its folder, with a "
            "config.json and safetensors"
        )
    if page := _HUB_PAGE.fullmatch(name):
        raise BitlineError(f"for a language model on the hub, write hf:{page[1]}")
    is_new = not os.path.lexists(name.partition("/")[0])
    if is_new and HUB_NAME.fullmatch(name) and suffix not in _MODEL_FILES:
        raise BitlineError(
            f"cannot read {name}: there is no such file. For a language model on the hub, write "
            f"hf:{name}"
        )


def files_beside(model: str) -> list[Path]:
    """Return the files that a language model in a folder may be read from."""
    folder = Path(model) if os.path.isdir(model) else Path(model).parent
    patterns = (
        () if model.startswith("hf:") else ("*.json", "*.safetensors", "merges.txt", "*.jinja")
    )
    return [path for pattern in patterns for path in folder.glob(pattern)]
