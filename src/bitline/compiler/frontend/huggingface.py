"""What the transformers library makes of a language model, for comparisons."""

import json
import warnings
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineWarning

_CLASSES = {"gpt2": "GPT2LMHeadModel", "llama": "LlamaForCausalLM"}


def transformers_scores(config_file: Path, family: str, tokens: Array) -> Array | None:
    """Return the scores [windows, tokens, vocabulary] in float32, if transformers can give them."""
    if not (find_spec("transformers") and find_spec("torch")):
        return None
    try:
        return _scores(config_file, family, tokens)
    except Exception as error:  # the library's errors share no base class
        cause = f"{type(error).__name__}: {error}".splitlines()[0]
        message = f"the model is not compared with transformers, which fails with {cause}"
        warnings.warn(message, BitlineWarning, stacklevel=2)
        return None


def _scores(config_file: Path, family: str, tokens: Array) -> Array:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # Naming the class and the form of attention keeps the configuration from choosing code to run.
    kind = getattr(transformers, _CLASSES[family])
    module = kind.from_pretrained(
        config_file.parent,
        config=kind.config_class.from_dict(json.loads(config_file.read_bytes())),
        dtype=torch.float32,
        attn_implementation="eager",
        use_safetensors=True,
        local_files_only=True,
    )
    with torch.no_grad():
        ids = torch.as_tensor(tokens, dtype=torch.int64)
        return np.asarray(module.eval()(ids, return_dict=True).logits.numpy())
