"""Users' choices by layer name, from a TOML file or a dict."""

from collections.abc import Mapping
from typing import Any

from bitline._files import PathLike, read_toml
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.load import flatten

_KEYS = ("precision",)


def precisions(layers: PathLike | Mapping[str, Mapping[str, Any]] | None) -> dict[str, str]:
    """A name with dots in it may be written with or without quotes."""
    if layers is None:
        return {}
    source, table = (
        ("layers", layers) if isinstance(layers, Mapping) else (layers, read_toml(layers))
    )
    chosen = {}
    for dotted, value in flatten(table):
        layer, _, key = dotted.rpartition(".")
        if not layer:
            raise BitlineError(f'{source}: write ["{key}"] and under it precision = "{value}"')
        if key not in _KEYS:
            raise BitlineError(
                f"{source}: unknown key '{key}' for '{layer}': {nearest(key, _KEYS)}"
            )
        chosen[layer] = str(value)
    return chosen
