"""Real encoders from their binaries, beside the same models in float.

    python benchmarks/encoders.py [--data FOLDER] [--only distilbert|minilm|vit] [--chip CHIP]

The models come from the Hugging Face hub. The folder holds sst2/{calib,test}.tsv and
imagenet/{calib,test}/*.jpg. Exits with 1 if a target is missed.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import huggingface_hub
import numpy as np
import onnxruntime
import torch
import transformers
from PIL import Image
from speed import Row, show

import bitline

DATA = Path(__file__).resolve().parents[2] / "shared" / "workloads" / "data"
TOKENS, CALIBRATION_IMAGES, IMAGES = 64, 16, 40
Arrays = dict[str, np.ndarray]
Case = tuple[object, Arrays, Arrays, Callable[[np.ndarray], Iterator[Row]]]


def sentences(data: Path, part: str, name: str) -> tuple[Arrays, np.ndarray]:
    lines = (data / "sst2" / f"{part}.tsv").read_text("utf-8").splitlines()
    texts, labels = zip(*(line.split("\t") for line in lines if line[-1:].isdigit()))
    options = {"padding": "max_length", "truncation": True, "max_length": TOKENS}
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    return dict(tokenizer(list(texts), return_tensors="np", **options)), np.array(labels, int)


def classes(module: torch.nn.Module, test: Arrays) -> np.ndarray:
    with torch.no_grad():
        return (
            module(**{name: torch.tensor(x) for name, x in test.items()}).logits.argmax(1).numpy()
        )


def distilbert(data: Path) -> Case:
    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    module = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    (calib, _), (test, labels) = (sentences(data, part, name) for part in ("calib", "test"))
    test.pop("token_type_ids", None)
    in_float = 100 * (classes(module, test) == labels).mean()

    def rows(y: np.ndarray) -> Iterator[Row]:
        top1 = 100 * (y.argmax(1) == labels).mean()
        yield "top-1", top1, ">=", round(in_float - 1, 1), f"float: {in_float:.1f}"

    return module, calib, test, rows


def minilm(data: Path) -> Case:
    path = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    name = "sentence-transformers/all-MiniLM-L6-v2"
    calib, test = (sentences(data, part, name)[0] for part in ("calib", "test"))
    wanted, mask = onnxruntime.InferenceSession(path).run(None, test)[0], test["attention_mask"]

    def rows(y: np.ndarray) -> Iterator[Row]:
        views = {
            "embedding": lambda z: (z * mask[..., None]).sum(1),
            "all states": lambda z: z.reshape(len(z), -1),
        }
        for what, view in views.items():
            a, b = (view(z) / np.linalg.norm(view(z), axis=1, keepdims=True) for z in (y, wanted))
            cosines = (a * b).sum(1)
            note = f"mean {cosines.mean():.4f}, least {cosines.min():.4f}"
            yield f"cosine, {what}", cosines.mean(), ">=", 0.99, note

    return path, calib, test, rows


def vit(data: Path) -> Case:
    def images(part: str, count: int) -> Arrays:
        files = sorted((data / "imagenet" / part).glob("*.jpg"))[:count]
        own = [Image.open(f).convert("RGB").resize((224, 224), Image.BILINEAR) for f in files]
        return {"pixel_values": np.array(own, np.float32).transpose(0, 3, 1, 2) / 127.5 - 1}

    name, test = "google/vit-base-patch16-224", images("test", IMAGES)
    module = transformers.AutoModelForImageClassification.from_pretrained(name)
    wanted = classes(module, test)

    def rows(y: np.ndarray) -> Iterator[Row]:
        yield "agrees with float, %", 100 * (y.argmax(1) == wanted).mean(), ">=", 95, ""

    return module, images("calib", CALIBRATION_IMAGES), test, rows


def measure(case: Case, chip: str) -> Iterator[Row]:
    (model, calib, test, rows), start = case, time.perf_counter()
    program = bitline.compile(model, chip, calib=calib)
    compile_s, figures = time.perf_counter() - start, program.profile()
    costs = f"{figures.cycles:,} cycles, {figures.energy_uj:,.0f} uJ, compiled in {compile_s:.0f} s"
    yield "layers on the host", len(figures.host_ops), "<=", 0, costs
    yield from rows(next(iter(program.run(test).values())))


def main() -> int:
    cases = {case.__name__: case for case in (distilbert, minilm, vit)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--data", type=Path, default=DATA)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--chip", nargs="+", default=["npu-multi", "sram-cim"])
    options, met = parser.parse_args(), []
    for name in options.only:
        case = cases[name](options.data)
        met += [show(f"{name} on {chip}", measure(case, chip)) for chip in options.chip]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
