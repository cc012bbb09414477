"""What the transformers library makes of a language model, for comparisons."""

import json
import warnings
from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineWarning


def transformers_scores(
    config_file: Path, family: str, inputs: Mapping[str, Array]
) -> Array | None:
    """Return the scores [windows, tokens, vocabulary] in float32, if transformers can give them."""
    if not (find_spec("transformers") and find_spec("torch")):
        return None
    try:
        return _scores(config_file, family, inputs)
    except Exception as error:  # the library's errors share no base class
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        message = f"the model is not compared with transformers, which fails with {cause}"
        warnings.warn(message, BitlineWarning, stacklevel=2)
        return None


def _scores(config_file: Path, family: str, inputs: Mapping[str, Array]) -> Array:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Naming the class and the form of attention keeps the configuration from choosing code to run.
    table = json.loads(config_file.read_bytes())
    if family == "mistral" and table.get("layer_types"):  # as the library itself reads such a file
        family = table["model_type"] = "ministral"
    config = transformers.CONFIG_MAPPING[family].from_dict(table)
    mappings = (
        transformers.MODEL_FOR_SPEECH_SEQ_2_SEQ_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    )
    kind = next(mapping[type(config)] for mapping in mappings if type(config) in mapping)
    module = kind.from_pretrained(
        config_file.parent,
        config=config,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        use_safetensors=True,
        local_files_only=True,
    )
    with torch.no_grad():
        given = {name: torch.as_tensor(x) for name, x in inputs.items()}
        given = {name: x if x.is_floating_point() else x.long() for name, x in given.items()}
        return np.asarray(module.eval()(**given, return_dict=True).logits.numpy())
