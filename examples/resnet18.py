"""Load timm/resnet18.a1_in1k into plain torch and export it as ONNX.

    python examples/resnet18.py -o resnet18.onnx
    python examples/resnet18.py -o resnet18.onnx --images PHOTOS --data photos.npz

The second form also prepares a folder of photos as the model expects them, for `--calib` or
`--data`. Needs torch, onnxscript, safetensors, huggingface_hub and pillow.
"""

import argparse
import csv
from pathlib import Path

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import Tensor, nn

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(inputs, outputs, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(outputs))

    def forward(self, x: Tensor) -> Tensor:
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (y + self.downsample(x)).relu()


class ResNet18(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(3, 64, 7, 2, 3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = nn.Sequential(Block(64, 64, 1), Block(64, 64, 1))
        self.layer2 = nn.Sequential(Block(64, 128, 2), Block(128, 128, 1))
        self.layer3 = nn.Sequential(Block(128, 256, 2), Block(256, 256, 1))
        self.layer4 = nn.Sequential(Block(256, 512, 2), Block(512, 512, 1))
        self.fc = nn.Linear(512, 1000)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(x.mean((2, 3)))


def pretrained() -> ResNet18:
    model = ResNet18()
    model.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return model.eval()


def export(path: Path) -> None:
    torch.onnx.export(
        pretrained(),
        (torch.zeros(1, 3, 224, 224),),
        path,
        input_names=["input"],
        output_names=["logits"],
        external_data=False,
        verbose=False,
    )


def prepare(folder: Path) -> dict[str, np.ndarray]:
    """The photos that the folder's labels.csv lists: centre crops, normalised, channels first."""
    with open(folder / "labels.csv", encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    crops = []
    for row in rows:
        image = ImageOps.cover(Image.open(folder / row["file"]).convert("RGB"), (256, 256))
        left, top = (image.width - 224) // 2, (image.height - 224) // 2
        crops.append(np.asarray(image.crop((left, top, left + 224, top + 224))))
    x = (np.stack(crops) / np.float32(255) - np.float32(MEAN)) / np.float32(STD)
    labels = np.array([int(row["label"]) for row in rows])
    return {"x": np.ascontiguousarray(x.transpose(0, 3, 1, 2)), "y": labels}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Export ResNet-18 as ONNX.")
    parser.add_argument("-o", "--output", type=Path, default=Path("resnet18.onnx"))
    parser.add_argument("--images", type=Path, help="a folder of photos with a labels.csv")
    parser.add_argument("--data", type=Path, default=Path("photos.npz"), help="where to put them")
    options = parser.parse_args()
    export(options.output)
    if options.images:
        np.savez(options.data, **prepare(options.images))
