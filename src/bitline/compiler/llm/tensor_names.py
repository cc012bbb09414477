"""The tensors that a model's files may hold. Any other would be left unused, and is refused."""

import re

from bitline.compiler.llm.config import Config

_OUTSIDE_LAYERS = {
    "gpt2": r"(wte|wpe|ln_f|lm_head)\.weight|ln_f\.bias",
    "llama": r"(embed_tokens|norm|lm_head)\.weight|rotary_emb\.inv_freq",
}
_LAYER = {"gpt2": r"h\.(0|[1-9]\d{0,8})\.(.+)", "llama": r"layers\.(0|[1-9]\d{0,8})\.(.+)"}
# Older versions of transformers saved these, and all versions work them out afresh.
_BUFFERS = {"gpt2": ("attn.bias", "attn.masked_bias"), "llama": ("self_attn.rotary_emb.inv_freq",)}


def is_expected(config: Config, name: str) -> bool:
    """Say whether a tensor, named without the wrapper's prefix, is used or is a mere buffer."""
    if re.fullmatch(_OUTSIDE_LAYERS[config.family], name):
        return True
    layer = re.fullmatch(_LAYER[config.family], name)
    if not layer or int(layer[1]) >= config.layers:
        return False
    if layer[2] in _BUFFERS[config.family]:
        return True
    module, _, part = layer[2].rpartition(".")
    has_bias = _modules(config)
    return module in has_bias and (part == "weight" or (part == "bias" and has_bias[module]))


def _modules(config: Config) -> dict[str, bool]:
    """Return each module of a layer, and whether it has a bias."""
    if config.family == "gpt2":
        names = ("ln_1", "ln_2", "attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
        return dict.fromkeys(names, True)
    return {
        "input_layernorm": False,
        "post_attention_layernorm": False,
        **{f"self_attn.{name}_proj": config.attention_bias for name in "qkvo"},
        **{f"mlp.{name}_proj": config.mlp_bias for name in ("gate", "up", "down")},
    }
