"""The names of a model's tensors. Any other in its files would be left unused, and is refused."""

import re
from collections.abc import Collection, Iterator

from bitline.compiler.llm.config import Config, Layer

_OUTSIDE_LAYERS = "embeddings", "positions", "buckets", "norm", "head", "conv1", "conv2"
_OF_DENSE_LAYERS = "gate", "up", "gate_up", "down"
# Older versions of transformers saved these, and all versions work them out afresh or ignore them.
_BUFFERS = re.compile(
    r"(.*\.)?(attn\.(masked_)?bias|rotary_emb\.inv_freq|EncDecAttention\.relative_attention_bias\.weight)"
)


def modules(config: Config, role: str, where: Layer | bool, expert: int | None = None) -> list[str]:
    """Return the names that the module with a role may have, or none if the family lacks it.

    `where` is its layer, or else whether it belongs to the encoder.
    """
    is_encoder = where if isinstance(where, bool) else where.is_encoder
    tensors = config.encoder_tensors if is_encoder else config.tensors
    prefix = "" if isinstance(where, bool) else tensors["layer"].format(n=where.number)
    names = tensors[role].split("|") if role in tensors else []
    return [prefix + name.format(e=expert) for name in names]


def _has_use(config: Config, layer: Layer, role: str) -> bool:
    if role.startswith(("expert", "shared", "router")):
        return layer.experts is not None
    if role in _OF_DENSE_LAYERS:
        return layer.experts is None and (config.gated or role != "gate")
    return role not in (*_OUTSIDE_LAYERS, "layer")


def _expected_modules(config: Config) -> Iterator[tuple[str, list[str]]]:
    for role in _OUTSIDE_LAYERS:
        yield role, modules(config, role, False) + modules(config, role, True)
    for layer in *config.encoder_layers, *config.layers:
        roles = config.encoder_tensors if layer.is_encoder else config.tensors
        for role in (role for role in roles if _has_use(config, layer, role)):
            count = layer.experts.count if layer.experts and role.startswith("expert_") else 1
            yield from ((role, modules(config, role, layer, expert)) for expert in range(count))


def unused_tensors(config: Config, stored: Collection[str]) -> list[str]:
    """Return those of the tensors, named without the wrapper's prefix, that have no use."""
    expected: set[str] = set()
    for role, names in _expected_modules(config):
        endings = [".weight", ".bias"] if role in config.biased else [".weight"]
        endings += [""] if role.startswith("experts_") else []
        expected.update(name + ending for name in names for ending in endings)
    return [name for name in stored if name not in expected and not _BUFFERS.fullmatch(name)]
