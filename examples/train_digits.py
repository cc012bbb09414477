"""Train the classifier that `bitline demo` compiles, and write it into the package.

    python examples/train_digits.py

The data is UCI's Optical Recognition of Handwritten Digits, by E. Alpaydin and C. Kaynak, as
scikit-learn ships it. Needs torch and onnxscript.
"""

import onnx
import torch
from torch import nn

from bitline.demo import MODEL, digits

EPOCHS, BATCH = 40, 64


def network() -> nn.Module:
    def block(inputs: int, outputs: int) -> list[nn.Module]:
        convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
        return [convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)]

    return nn.Sequential(*block(1, 12), *block(12, 24), nn.Flatten(), nn.Linear(24 * 2 * 2, 10))


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(labels)).split(BATCH):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[batch]), labels[batch]).backward()
            optimizer.step()
        schedule.step()


def export(model: nn.Module, example: torch.Tensor) -> onnx.ModelProto:
    exported = torch.onnx.export(
        model,
        (example,),
        input_names=["image"],
        output_names=["scores"],
        dynamic_shapes=({0: "batch"},),
        verbose=False,
    ).model_proto
    graph = exported.graph
    # The exporter's notes hold stack traces, with the paths of whoever ran it.
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info):
        del part.metadata_props[:]
    return exported


if __name__ == "__main__":
    torch.manual_seed(0)
    training, (images, labels) = (map(torch.from_numpy, part) for part in digits())
    model = network()
    train(model, *training)
    accuracy = (model.eval()(images).argmax(1) == labels).float().mean()
    onnx.save(export(model, images), MODEL)
    print(f"{accuracy:.1%} of {len(labels)} held-out digits")
