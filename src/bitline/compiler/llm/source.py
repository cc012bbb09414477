"""A language model's files, from a folder or the Hugging Face hub. All are data, never code."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from bitline._base.extras import extra
from bitline._base.files import PathLike
from bitline._base.types import Array, Shape
from bitline.compiler.frontend.hub import download
from bitline.compiler.llm import HUB_NAME, tokenizer_files
from bitline.compiler.llm.config import Config
from bitline.compiler.llm.config_keys import GENERATION, OF_SOUND, check_keys, listed
from bitline.compiler.llm.generation_config import (
    encoder_prompt,
    read_mel,
    token_numbers,
    token_rules,
)
from bitline.compiler.llm.json_files import optional_table, read_table
from bitline.compiler.llm.settings import FAMILIES, read_config
from bitline.compiler.llm.tensor_names import unused_tensors
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.isa.language import Encoder, TokenRules

_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_GENERATION, _ADAPTER = "generation_config.json", "adapter_config.json"
_SOUND = "preprocessor_config.json"


def _download(name: str, patterns: Sequence[str]) -> Path:
    """Fetch a hub model's files that match the patterns, and return their folder."""
    if not HUB_NAME.fullmatch(name):
        raise BitlineError(
            f"'hf:{name}' is no model's name: write hf:OWNER/NAME, or a folder's path without hf:"
        )
    advice = (
        "Check the name, the network and, for a gated model, HF_TOKEN; or give a folder that holds "
        "the model"
    )
    return download(name, patterns, advice)


@dataclass(frozen=True)
class ModelFiles:
    """A language model's folder, whose tensors are read when they are asked for."""

    config: Config
    config_file: Path
    end_tokens: tuple[int, ...]
    rules: TokenRules | None
    tokenizer_class: object  # as config.json gives it, or as is usual for the family
    encoder: Encoder | None  # with its prompt and its frames, and as yet no sizes

    @property
    def folder(self) -> Path:
        return self.config_file.parent

    @cached_property
    def tokenizer(self) -> bytes:
        """The tokenizer's JSON, which is empty if the model comes without one."""
        return tokenizer_files.tokenizer_json(self.folder, self.tokenizer_class)

    @cached_property
    def _files(self) -> dict[str, tuple[Path, str]]:
        """Each tensor's file and its name there, by its name without the wrapper's prefix."""
        files: dict[str, tuple[Path, str]] = {}
        for path in _weight_files(self.folder):
            for key in _opened(path).keys():  # noqa: SIM118
                if (name := key.removeprefix(self.config.wrapper)) in files:
                    first = f"'{files[name][1]}' in {files[name][0].name}"
                    raise BitlineError(
                        f"the model's weights hold a tensor twice: {first}, and '{key}' in "
                        f"{path.name}"
                    )
                files[name] = path, key
        unused = [files[name][1] for name in unused_tensors(self.config, files.keys())]
        if unused:
            raise BitlineError(
                f"the model's weights hold {listed(unused)}, for which the {self.config.family} "
                "of its config.json has no use. Without them it would be another model"
            )
        return files

    def has(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str, shape: Shape, index: int | None = None) -> Array:
        """Return a tensor, or one `index` of it, as float32. It must be finite, of this shape."""
        if not self.has(name):
            raise BitlineError(f"the model's weights lack '{name}'")
        path, key = self._files[name]
        file = _opened(path)
        part = file.get_slice(key)
        kind, stored_shape = part.get_dtype(), tuple(part.get_shape())
        if stored_shape != shape or kind not in ("F16", "BF16", "F32", "F64"):
            raise BitlineError(
                f"config.json implies that '{name}' has floats of shape {list(shape)}, and it is "
                f"{kind}{list(stored_shape)}"
            )
        value = np.asarray(file.get_tensor(key) if index is None else part[index], np.float32)
        if not np.isfinite(value).all():
            raise BitlineError(f"'{name}' holds NaN or infinity")
        return value


def _weight_files(folder: Path) -> list[Path]:
    """Return the safetensors files.

    As in transformers, one file comes before an index, which an earlier save may have left.
    """
    if (folder / _ADAPTER).is_file():
        raise BitlineError(
            f"the model has an {_ADAPTER}, and adapters are not supported: merge it into the "
            "weights with PEFT's merge_and_unload, and save that model in a new folder"
        )
    paths = [folder / _WEIGHTS]
    if not paths[0].is_file() and (folder / _INDEX).is_file():
        shards = read_table(folder / _INDEX).get("weight_map")
        if not isinstance(shards, dict):
            raise BitlineError(f"{folder / _INDEX} has no weight_map")
        paths = sorted({folder / Path(str(name)).name for name in shards.values()})
    if missing := [path.name for path in paths if not path.is_file()]:
        raise BitlineError(
            f"the model has no {missing[0]}. Weights are read from safetensors alone, since "
            "a pickle can run code; --timing-only needs none"
        )
    return paths


def _opened(path: Path) -> Any:
    extra("ml_dtypes", "llm")  # which teaches NumPy bfloat16
    safetensors = extra("safetensors", "llm")
    try:
        return safetensors.safe_open(path, "np")
    except (safetensors.SafetensorError, OSError) as error:
        raise BitlineError(f"cannot read {path}: {error}") from None


def open_source(model: PathLike, with_weights: bool) -> ModelFiles:
    """Open a folder or a model on the hub.

    The architecture is checked before any weights are fetched.
    """
    name, path = str(model).removeprefix("hf:").replace("\\", "/"), Path(model)
    is_remote = str(model).startswith("hf:")
    if is_remote:
        path = _download(name, ["config.json", _GENERATION, _SOUND])
        if not (path / "config.json").is_file():
            raise BitlineError(f"{model} has no config.json, so it is no model of transformers")
    file = path if path.is_file() else path / "config.json"
    table = read_table(file)
    config = read_config(table)
    if "auto_map" in table and not with_weights:
        message = f"the model's own code is never run, so it is read as plain {config.family}"
        warnings.warn(message, BitlineWarning, stacklevel=2)
    # As in transformers, config.json says how to generate only if there is no file for that.
    generation, where = table, "config.json"
    if file.with_name(_GENERATION).is_file():
        generation, where = read_table(file.with_name(_GENERATION)), _GENERATION
        check_keys(generation, GENERATION | OF_SOUND if config.mel_bins else GENERATION, where)
    ends, rules = token_numbers(generation, "eos_token_id", where), token_rules(generation, where)
    encoder = None
    if config.encoder_layers:
        starts = {key: table.get(key) for key in ("decoder_start_token_id", "pad_token_id")}
        # As in transformers, config.json forces tokens if nothing else says how a text starts.
        if all(generation.get(key) is None for key in ("forced_decoder_ids", "language", "task")):
            generation = {**generation, "forced_decoder_ids": table.get("forced_decoder_ids")}
        prompt, languages = encoder_prompt(starts | generation, where)
        named = *prompt, *(token for _, token in languages)
        if not all(0 <= token < config.vocabulary for token in named):
            raise BitlineError(f"{where}: a text would start with a token beyond the vocabulary")
        mel = read_mel(optional_table(file.with_name(_SOUND))) if config.mel_bins else None
        encoder = Encoder(0, (), prompt, languages, mel)
    if is_remote and with_weights:
        patterns = ["config.json", "model*.safetensors", _INDEX, _ADAPTER, *tokenizer_files.FILES]
        file = _download(name, patterns) / "config.json"
    usual_class = FAMILIES[config.family].fixed.get("tokenizer_class")
    return ModelFiles(
        config, file, ends, rules, table.get("tokenizer_class") or usual_class, encoder
    )
