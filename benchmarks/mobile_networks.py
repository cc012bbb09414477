"""timm's MobileNetV2, MobileNetV3-Large and EfficientNet-B0, as plain torch modules.

All three are chains of inverted residual blocks. Their checkpoints say how wide each layer is and
which blocks have gates, so only strides and activations are stated here.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

Activation = Callable[[Tensor], Tensor]
_STRIDES = (1, 2, 2, 2, 1, 2, 1)  # of each stage's first block


@dataclass(frozen=True)
class Family:
    checkpoint: str
    activation: Activation
    relu_stages: int = 0  # the first so many use ReLU instead
    squeezed: Activation = functional.silu
    gate: Activation = torch.sigmoid


FAMILIES = {
    "mobilenetv2": Family("timm/mobilenetv2_100.ra_in1k", functional.relu6),
    "mobilenetv3": Family(
        "timm/mobilenetv3_large_100.ra_in1k",
        functional.hardswish,
        relu_stages=3,
        squeezed=functional.relu,
        gate=functional.hardsigmoid,
    ),
    "efficientnet": Family("timm/efficientnet_b0.ra_in1k", functional.silu),
}


class MobileNetwork(torch.nn.Module):
    def __init__(self, family: Family) -> None:
        super().__init__()
        self.family = family
        self.weights = load_file(hf_hub_download(family.checkpoint, "model.safetensors"))

    def _convolve(self, x: Tensor, name: str, stride: int = 1) -> Tensor:
        kernel, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        groups = x.shape[1] // kernel.shape[1]
        return functional.conv2d(x, kernel, bias, stride, kernel.shape[2] // 2, groups=groups)

    def _normalize(self, x: Tensor, name: str) -> Tensor:
        parts = "running_mean", "running_var", "weight", "bias"
        return functional.batch_norm(x, *(self.weights[f"{name}.{part}"] for part in parts))

    def _gated(self, x: Tensor, block: str) -> Tensor:
        if f"{block}.se.conv_reduce.weight" not in self.weights:
            return x
        squeezed = self._convolve(x.mean((2, 3), keepdim=True), f"{block}.se.conv_reduce")
        expanded = self._convolve(self.family.squeezed(squeezed), f"{block}.se.conv_expand")
        return x * self.family.gate(expanded)

    def _block(self, x: Tensor, block: str, stride: int, activation: Activation) -> Tensor:
        norms = iter(f"{block}.bn{number}" for number in (1, 2, 3))
        if f"{block}.conv.weight" in self.weights:
            return activation(self._normalize(self._convolve(x, f"{block}.conv"), next(norms)))
        y, expands = x, f"{block}.conv_pwl.weight" in self.weights
        if expands:
            y = activation(self._normalize(self._convolve(y, f"{block}.conv_pw"), next(norms)))
        y = activation(self._normalize(self._convolve(y, f"{block}.conv_dw", stride), next(norms)))
        projection = f"{block}.conv_pwl" if expands else f"{block}.conv_pw"
        y = self._normalize(self._convolve(self._gated(y, block), projection), next(norms))
        return y + x if y.shape == x.shape else y

    def forward(self, x: Tensor) -> Tensor:
        family = self.family
        x = family.activation(self._normalize(self._convolve(x, "conv_stem", 2), "bn1"))
        names = (name.split(".") for name in self.weights if name.startswith("blocks."))
        for stage, number in sorted({(int(name[1]), int(name[2])) for name in names}):
            activation = functional.relu if stage < family.relu_stages else family.activation
            stride = 1 if number else _STRIDES[stage]
            x = self._block(x, f"blocks.{stage}.{number}", stride, activation)
        if "bn2.weight" in self.weights:
            x = family.activation(self._normalize(self._convolve(x, "conv_head"), "bn2"))
            x = x.mean((2, 3), keepdim=True)
        else:  # MobileNetV3 pools first
            x = family.activation(self._convolve(x.mean((2, 3), keepdim=True), "conv_head"))
        head = self.weights["classifier.weight"], self.weights["classifier.bias"]
        return functional.linear(x.flatten(1), *head)
