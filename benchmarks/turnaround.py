"""How long a user waits: for the first run, a compile, an exact run and generated text.

    python benchmarks/turnaround.py [--baseline FOLDER] [--only first|runs|compile|stages|text ...]

Each figure is a ratio to something else in the same run. The baseline is a checkout of the
last release, and without it the rows that need it are left out. Exits with 1 if a target is missed.
Run it on an idle machine with two cores or more.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnxruntime
import torch
import transformers
from encoders import DATA, TOKENS, sentences
from llm import PROMPT, SMOLLM2
from mobile_networks import FAMILIES, MobileNetwork
from speed import CALIBRATION_IMAGES, IMAGES, Row, resnet18, seconds, show

import bitline
from bitline._base.progress import watching

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
PIXELS = np.random.default_rng(0).standard_normal((IMAGES, 3, 224, 224), np.float32)
NEW_TOKENS = 64


def waited(folder: Path, source: Path | None, *arguments: object) -> float:
    """The seconds of a command, with this Bitline or another. Kernels are kept in `folder`."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    if source:
        environment["PYTHONPATH"] = str(source.resolve() / "src")
    words, start = [sys.executable, "-m", "bitline", *map(str, arguments)], time.perf_counter()
    subprocess.run(words, cwd=folder, env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def first(folder: Path, baseline: Path | None) -> Iterator[Row]:
    cold, *warm = (waited(folder, None, "demo") for _ in range(3))
    yield "first demo / second", cold / min(warm), "<=", 4, f"{cold:.1f} s, then {min(warm):.1f} s"
    if baseline:
        before = min(waited(folder, baseline, "demo") for _ in range(3))
        yield "second / the release's", min(warm) / before, "<=", 1, f"it takes {before:.1f} s"


def against_float(name: str, model: Path, chip: str, data: dict, most: float) -> Row:
    calib = {key: x[:CALIBRATION_IMAGES] for key, x in data.items()}
    # On analog arrays the default adds copies, which an ideal run would not need.
    bound = "inf" if chip == "rram-mesh" else None
    program = bitline.compile(model, chip, calib=calib, max_error=bound)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model, options)
    samples = [{key: x[n : n + 1] for key, x in data.items()} for n in range(IMAGES)]
    float_s = seconds(lambda: [session.run(None, sample) for sample in samples])
    ours_s = seconds(lambda: program.run(data, ideal=True, threads=1))
    return (
        f"{name}, {chip}",
        ours_s / float_s,
        "<=",
        most,
        f"{ours_s:.2f} s against {float_s:.2f} s",
    )


def exported(module: torch.nn.Module, data: dict, path: Path) -> Path:
    example = tuple(torch.tensor(x[:1]) for x in data.values())
    torch.onnx.export(module.eval(), example, path, input_names=[*data], external_data=False)
    return path


def runs(folder: Path, _: Path | None) -> Iterator[Row]:
    model = resnet18(folder)
    images = {onnxruntime.InferenceSession(model).get_inputs()[0].name: PIXELS}
    yield against_float("ResNet-18", model, "npu-edge", images, 1.2)
    yield against_float("ResNet-18", model, "rram-mesh", images, 1.5)
    model = exported(MobileNetwork(FAMILIES["mobilenetv2"]), images, folder / "mobile.onnx")
    yield against_float("MobileNetV2", model, "npu-edge", images, 2.5)
    tokens = sentences(DATA, "calib", DISTILBERT)[0]
    texts = {key: tokens[key][:IMAGES, :TOKENS] for key in ("input_ids", "attention_mask")}
    module = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
    model = exported(module, texts, folder / "bert.onnx")
    yield against_float("DistilBERT", model, "npu-edge", texts, 2.5)


def compiling(folder: Path, baseline: Path | None) -> Iterator[Row]:
    if not baseline:
        return
    np.save(folder / "calib.npy", PIXELS[:CALIBRATION_IMAGES])
    model = resnet18(folder)
    for source in None, baseline:
        waited(folder, source, "demo")  # which compiles the kernels
    for chip in "npu-edge", "rram-mesh":
        words = "compile", model, "--chip", chip, "--calib", "calib.npy", "-o", "model.blp"
        now, before = (waited(folder, source, *words) for source in (None, baseline))
        yield (
            f"{chip} / the release's",
            now / before,
            "<=",
            0.5,
            f"{now:.1f} s against {before:.1f} s",
        )


def seconds_by_step(work: Callable[[], object]) -> Counter[str]:
    """Time the steps that some work reports. Each lasts until it is done, or another begins."""
    marks = [(time.perf_counter(), "other")]

    def note(step: str, done: int, total: int) -> None:
        marks.append((time.perf_counter(), "other" if 0 < total <= done else step.lower()))

    with watching(note):
        work()
    spent = Counter[str]()
    for (start_s, step), (end_s, _) in pairwise([*marks, (time.perf_counter(), "")]):
        spent[step] += end_s - start_s
    return spent


def stages(folder: Path, _: Path | None) -> Iterator[Row]:
    """Print where a compile's time goes: calibration, the search, the fault check and the rest."""
    model, calib = resnet18(folder), PIXELS[:CALIBRATION_IMAGES]
    for chip in "npu-edge", "rram-mesh":
        work = partial(bitline.compile, model, chip, calib=calib)
        work()  # which imports the compiler, and compiles the kernels
        spent = seconds_by_step(work)
        print(f"  {chip}: {spent.total():.1f} s")
        for step, step_s in spent.most_common():
            print(f"    {step:40}{step_s:6.2f} s {step_s / spent.total():4.0%}")
    yield from ()


def text(folder: Path, _: Path | None) -> Iterator[Row]:
    calib = DATA / "wikitext2" / "calib.txt"
    program = bitline.compile(f"hf:{SMOLLM2}", "npu-edge", calib=calib, context=128)
    program.save(folder / "text.blp")
    words = "generate", "text.blp", "--prompt", PROMPT, "--tokens"
    # The difference leaves out loading, as the other side's figure does.
    _, short_s, long_s = (waited(folder, None, *words, n) for n in (1, 1, 1 + NEW_TOKENS))
    ours_s = long_s - short_s
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(PROMPT, return_tensors="pt")
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    theirs_s = seconds(lambda: model.generate(**prompt, **lengths, do_sample=False))
    rates = f"{NEW_TOKENS / ours_s:.1f} tokens a second against {NEW_TOKENS / theirs_s:.1f}"
    yield "SmolLM2 / transformers", theirs_s / ours_s, ">=", 0.5, rates


def main() -> int:
    parts = {"first": first, "runs": runs, "compile": compiling, "stages": stages, "text": text}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--baseline", type=Path)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    for package in Path(bitline.__file__).parent, options.baseline and options.baseline / "src":
        if package:
            compileall.compile_dir(package, quiet=1)  # as installing does
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        met = [show(name, parts[name](Path(folder), options.baseline)) for name in options.only]
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
