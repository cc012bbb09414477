"""Language models of the GPT-2 and Llama families, as programs with a KV cache on the chip."""

import os
from pathlib import Path


def is_language_model(model: object) -> bool:
    """A name on the hub, a folder with a config.json, or such a file."""
    if not isinstance(model, str | os.PathLike):
        return False
    named = str(model).startswith("hf:") or Path(model).suffix.lower() == ".json"
    return named or os.path.isfile(Path(model, "config.json"))
