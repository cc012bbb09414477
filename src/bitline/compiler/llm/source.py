"""A language model's files, from a folder or the Hugging Face hub. All are data, never code."""

import json
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bitline._extras import extra
from bitline._files import PathLike, read_text
from bitline._progress import report
from bitline._types import Array, Shape
from bitline.compiler.llm import HUB_NAME
from bitline.compiler.llm.config import Config, read_config
from bitline.errors import BitlineError, BitlineWarning

_MAX_JSON_BYTES = 1 << 28
_INDEX = "model.safetensors.index.json"
_TOKENIZER = ("tokenizer.json", "vocab.json", "merges.txt")


def _json(path: Path) -> dict[str, Any]:
    try:
        table = json.loads(read_text(path, _MAX_JSON_BYTES))
    except (ValueError, RecursionError) as error:
        raise BitlineError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(table, dict):
        raise BitlineError(f"{path} must hold a JSON object")
    return table


def _download(name: str, patterns: Sequence[str]) -> Path:
    if not HUB_NAME.fullmatch(name):
        raise BitlineError(
            f"'hf:{name}' is no model's name: write hf:OWNER/NAME, or a folder's path without hf:"
        )
    hub = extra("huggingface_hub", "llm")
    report(f"Fetching {name}")
    try:
        with extra("huggingface_hub.utils", "llm").disable_progress_bars():
            return Path(hub.snapshot_download(name, allow_patterns=list(patterns)))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise BitlineError(
            f"cannot download hf:{name}: {cause}. Check the name, the network and, for a gated "
            "model, HF_TOKEN; or give a folder that holds the model"
        ) from None


@dataclass(frozen=True)
class Source:
    config: Config
    folder: Path
    tied: bool

    @cached_property
    def tokenizer(self) -> bytes:
        """Its JSON; empty if the model comes without one."""
        whole, vocabulary, merges = (self.folder / name for name in _TOKENIZER)
        if whole.is_file():
            return read_text(whole, _MAX_JSON_BYTES).encode()
        if not (vocabulary.is_file() and merges.is_file()):
            return b""
        try:
            made = extra("tokenizers", "llm").ByteLevelBPETokenizer(str(vocabulary), str(merges))
        except BitlineError:
            raise
        except Exception as error:  # which is all that tokenizers raises
            raise BitlineError(f"cannot read {vocabulary} and {merges}: {error}") from None
        return str(made.to_str()).encode()

    @cached_property
    def _files(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and its name there, by its name without the wrapper's prefix."""
        index, paths = self.folder / _INDEX, [self.folder / "model.safetensors"]
        if index.is_file() and isinstance(shards := _json(index).get("weight_map"), dict):
            paths = [self.folder / Path(str(name)).name for name in {*map(str, shards.values())}]
        if missing := [path.name for path in paths if not path.is_file()]:
            raise BitlineError(
                f"the model has no {min(missing)}. Weights are read from safetensors alone, since "
                "a pickle can run code; --timing-only needs none"
            )
        prefix = re.compile(r"^(transformer|model)\.")
        return {prefix.sub("", key): (path, key) for path in paths for key in _opened(path).keys()}  # noqa: SIM118

    def has(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, shape: Shape) -> Array:
        if not self.has(name):
            raise BitlineError(f"the model's weights lack '{name}'")
        path, key = self._files[name]
        file = _opened(path)
        kind, found = (part := file.get_slice(key)).get_dtype(), tuple(part.get_shape())
        if found != shape or kind not in ("F16", "BF16", "F32", "F64"):
            raise BitlineError(
                f"config.json implies that '{name}' has floats of shape {list(shape)}, and it is "
                f"{kind}{list(found)}"
            )
        value = np.asarray(file.get_tensor(key), np.float32)
        if not np.isfinite(value).all():
            raise BitlineError(f"'{name}' holds NaN or infinity")
        return value


def _opened(path: Path) -> Any:
    extra("ml_dtypes", "llm")  # which teaches NumPy bfloat16
    safetensors = extra("safetensors", "llm")
    try:
        return safetensors.safe_open(path, "np")
    except (safetensors.SafetensorError, OSError) as error:
        raise BitlineError(f"cannot read {path}: {error}") from None


def open_source(model: PathLike, with_weights: bool) -> Source:
    """The architecture is checked before any weights are fetched."""
    name, path = str(model).removeprefix("hf:").replace("\\", "/"), Path(model)
    is_remote = str(model).startswith("hf:")
    if is_remote:
        path = _download(name, ["config.json", "generation_config.json"])
        if not (path / "config.json").is_file():
            raise BitlineError(f"{model} has no config.json, so it is no model of transformers")
    file = path if path.is_file() else path / "config.json"
    table = _json(file)
    config, folder = read_config(table), file.parent
    if "auto_map" in table and not with_weights:
        message = f"the model's own code is never run, so it is read as plain {config.family}"
        warnings.warn(message, BitlineWarning, stacklevel=2)
    if (more := folder / "generation_config.json").is_file():
        ends = read_config(table | {"eos_token_id": _json(more).get("eos_token_id")}).end_tokens
        config = replace(config, end_tokens=ends or config.end_tokens)
    if is_remote and with_weights:
        folder = _download(name, ["model*.safetensors", _INDEX, *_TOKENIZER])
    return Source(config, folder, bool(table.get("tie_word_embeddings", config.family == "gpt2")))
