"""Training against a chip's errors: the cost of a step, its truth, and what it wins for ResNet-8.

    python benchmarks/training.py --workloads FOLDER [--only step|errors|finetune|aihwkit]
        [--steps N]

FOLDER has models/mlperf_tiny and data. The part aihwkit needs `pip install aihwkit-lightning`, and
is left out without it. Exits with 1 if a target is missed. Run it on an idle machine.
"""

import argparse
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from speed import Row, processor_seconds, show
from threadpoolctl import threadpool_limits
from torch import nn
from torch.nn import functional

import bitline
from bitline.compiler.driver.request import prepare, read_request
from bitline.training import batches, loop, teacher

PLAIN = {"disable": ["replicate"], "max_error": "inf"}
PRESETS = "pcm-64", "rram-mesh", "flash-tiny"
TRIALS = 5
BATCH = 32
SLOWER = 7  # aihwkit-lightning gets so many times fewer steps, since each of its own takes longer


@dataclass
class Workload:
    folder: Path

    @property
    def model(self) -> Path:
        return self.folder / "models/mlperf_tiny/resnet8_cifar10_float.onnx"

    def data(self, name: str) -> Path:
        return self.folder / f"data/cifar10/{name}.npz"

    def images(self, name: str) -> np.ndarray:
        return np.load(self.data(name))["x"].astype(np.float32)

    def top1(self, program: bitline.Program, age: str) -> float:
        threads = torch.get_num_threads()
        return (
            100 * program.evaluate(self.data("test"), age=age, trials=TRIALS, threads=threads).score
        )

    @cached_property
    def on_pcm(self) -> nn.Module:
        return bitline.training.simulate(self.model, "pcm-64", calib=self.data("calib"), **PLAIN)


class ResNet8(nn.Module):
    """The ONNX file's layers as plain PyTorch, up to the class scores."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.source = onnx.load(path)
        constants = {x.name: x for x in self.source.graph.initializer}
        self.layers, self.names = nn.ModuleDict(), {}
        for node in (x for x in self.source.graph.node if x.op_type in ("Conv", "Gemm")):
            weights, bias = (
                torch.tensor(numpy_helper.to_array(constants[x])) for x in node.input[1:]
            )
            if node.op_type == "Gemm":
                layer = nn.Linear(*weights.shape[::-1])
            else:
                stride = next(x.ints[0] for x in node.attribute if x.name == "strides")
                size = weights.shape[-1]
                layer = nn.Conv2d(*weights.shape[1::-1], size, stride, size // 2 * (stride == 1))
            layer.load_state_dict({"weight": weights, "bias": bias})
            self.layers[node.name], self.names[node.name] = layer, node.input[1:]

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.with_sums(images)[0]

    def with_sums(self, images: torch.Tensor) -> list[torch.Tensor]:
        """The scores, and then the results of the three residual blocks."""
        layers = self.layers
        x = layers["conv0"](images.permute(0, 3, 1, 2)).relu()
        x = (x + layers["conv2"](layers["conv1"](x).relu())).relu()
        sums = [x]
        for first, second, skip in ("conv4", "conv5", "conv6"), ("conv8", "conv9", "conv10"):
            y = layers[first](functional.pad(x, (0, 1, 0, 1))).relu()
            x = (layers[skip](x) + layers[second](y)).relu()
            sums.append(x)
        return [layers["fc14"](x.mean((2, 3))), *(y.permute(0, 2, 3, 1) for y in sums)]

    def as_onnx(self) -> onnx.ModelProto:
        constants = {x.name: x for x in self.source.graph.initializer}
        for name, layer in self.layers.items():
            for constant, x in zip(self.names[name], (layer.weight, layer.bias)):
                constants[constant].CopyFrom(numpy_helper.from_array(x.detach().numpy(), constant))
        return self.source


def step_seconds(modules: list[nn.Module], x: torch.Tensor) -> np.ndarray:
    """The processor's time for a step of Adam. In turns, so that a busy moment falls on all."""

    def steps(module: nn.Module, optimizer: torch.optim.Optimizer) -> None:
        for _ in range(4):
            optimizer.zero_grad()
            module(x).square().mean().backward()
            optimizer.step()

    works = [partial(steps, module, torch.optim.Adam(module.parameters(), 0)) for module in modules]
    return np.min([[processor_seconds(work) for work in works] for _ in range(5)], axis=0) / 4


def step_rows(workload: Workload) -> Iterator[Row]:
    """The baseline has its channels last, which is the faster of PyTorch's layouts."""
    plain = ResNet8(workload.model).to(memory_format=torch.channels_last)
    for size in BATCH, 4 * BATCH:
        x = torch.tensor(workload.images("train")[:size])
        with threadpool_limits(1):  # an idle thread spins, which would count as processor time
            plain_s, ours_s = step_seconds([plain, workload.on_pcm], x)
        yield (
            f"step of {size} / plain",
            ours_s / plain_s,
            "<=",
            2,
            f"plain: {1000 * plain_s:.0f} ms",
        )


def error_rows(workload: Workload) -> Iterator[Row]:
    x = workload.images("test")[:200]
    with torch.no_grad():
        wanted = ResNet8(workload.model)(torch.tensor(x)).softmax(1).numpy()

    def error(runs: list[np.ndarray]) -> float:
        return float(np.sqrt(np.square(np.array(runs) - wanted).mean()) / wanted.std())

    for preset in PRESETS:
        given = {"calib": workload.data("calib"), **PLAIN}
        module = bitline.training.simulate(workload.model, preset, **given).eval()
        program, age = module.program, "1d" if preset != "rram-mesh" else None
        true = error([program.run(x, seed=seed, age=age)["output"] for seed in range(TRIALS)])
        with torch.no_grad():
            ours = error([module(x).numpy() for _ in range(2 * TRIALS)])
        both = f"the module is off by {ours:.1%}, and the binary by {true:.1%}"
        yield f"{preset}, % apart", 100 * abs(ours / true - 1), "<=", 20, both


def finetune_rows(workload: Workload, steps: int | None = None) -> Iterator[Row]:
    results, began_s = [], time.perf_counter()
    finetune = partial(bitline.training.finetune, workload.model, "pcm-64", workload.data("train"))
    used_s = processor_seconds(lambda: results.append(finetune(steps=steps, **PLAIN)))
    minutes, (result,) = (time.perf_counter() - began_s) / 60, results
    yield "minutes", minutes, "<=", 15, f"{result.steps} steps, {used_s / 60:.1f} processor minutes"
    for age, target in ("1d", 87), ("1y", 85):
        before = f"untrained: {workload.top1(result.first, age):.1f}"
        yield f"top-1 at {age}", workload.top1(result.program, age), ">=", target, before
    ours, first = (x.profile().cycles for x in (result.program, result.first))
    yield "cycles", ours, "<=", first, ""


def as_analog(module: nn.Module) -> nn.Module:
    """Convert a module with the settings of aihwkit-lightning that are nearest to pcm-64's."""
    from aihwkit_lightning.nn.conversion import convert_to_analog
    from aihwkit_lightning.simulator import configs

    config = configs.TorchInferenceRPUConfig()
    config.mapping.max_input_size = 256
    config.forward.inp_res = 2**8 - 2
    config.pre_post.input_range.enable = True
    config.pre_post.input_range.init_from_data = 10
    # Its ranges start at 3 deviations, which clips these activations; 8 bits can afford more.
    config.pre_post.input_range.init_std_alpha = 8.0
    config.clip.type, config.clip.sigma = configs.WeightClipType.LAYER_GAUSSIAN_PER_CHANNEL, 2.5
    config.modifier.noise_type = configs.WeightNoiseInjectionType.ADD_NORMAL_PER_CHANNEL
    config.modifier.std_dev = 0.05  # of a column's largest weight, as PCM has after a day
    return convert_to_analog(module, config, ensure_analog_root=False)


def aihwkit_lines(workload: Workload) -> Iterator[str]:
    """Train with its errors, and with `finetune`'s teacher, batches and learning rates."""
    calib, data = workload.data("calib"), np.load(workload.data("train"))
    graph = prepare(workload.model, calib, read_request(workload.model, "pcm-64", **PLAIN)).graph
    floats, x = teacher.Teacher(graph), {"input": workload.images("train")[:, None]}
    chances = np.eye(10, dtype=np.float32)[data["y"]]
    moves = batches.harmless_moves(floats, x)
    varied = batches.Batches(floats, x, np.arange(1800), 1, chances, moves, BATCH)
    plain, steps = ResNet8(workload.model), loop.usual_steps(graph, varied) // SLOWER
    floats.weigh(floats.targets(varied.plain().frames, {}))
    analog = as_analog(plain)
    groups = []
    for layer in analog.layers.values():
        bound = float(layer.weight.detach().flatten(1).abs().amax(1).mean())
        groups.append({"params": [layer.weight], "lr": loop.MOST_RATE * bound})
        groups.append({"params": [layer.bias, layer.input_range], "lr": loop.MOST_RATE})
    optimizer = torch.optim.Adam(groups, betas=(0.9, 0.99), fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, partial(loop.share_of_rate, steps=steps)
    )

    def train() -> None:
        for number in range(steps):
            batch = varied.varied(number, 0)
            got = [y[:, None] for y in analog.with_sums(batch.frames[0]["input"][:, 0])]
            loss = floats.loss(got, floats.targets(batch.frames, {}), number / steps)
            optimizer.zero_grad()
            (loss + teacher.labels_loss(got[0], batch.chances)).backward()
            optimizer.step()
            schedule.step()
            for layer in analog.layers.values():
                layer.clip_weights()

    yield f"{steps} steps took {processor_seconds(train) / 60:.1f} processor minutes"
    program = bitline.compile(analog.as_onnx(), "pcm-64", calib=calib, **PLAIN)
    for age in "1d", "1y":
        yield f"top-1 at {age}: {workload.top1(program, age):.1f}"
    plain_s, its_s = step_seconds([plain, analog], torch.tensor(x["input"][:BATCH, 0]))
    yield f"step of {BATCH} / plain: {its_s / plain_s:.2f}"


def main() -> int:
    parts = {"step": step_rows, "errors": error_rows, "finetune": finetune_rows}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--workloads", type=Path, required=True)
    parser.add_argument("--only", nargs="*", choices=[*parts, "aihwkit"])
    parser.add_argument("--steps", type=int, help="for finetune, in place of its default")
    options = parser.parse_args()
    parts["finetune"] = partial(finetune_rows, steps=options.steps)
    workload, wanted = Workload(options.workloads), options.only or [*parts, "aihwkit"]
    torch.manual_seed(0)
    met = [show(name, rows(workload)) for name, rows in parts.items() if name in wanted]
    if "aihwkit" in wanted and find_spec("aihwkit_lightning"):
        print("aihwkit-lightning")
        for line in aihwkit_lines(workload):
            print(f"  {line}", flush=True)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
