from dataclasses import asdict
from typing import Annotated

import typer

import bitline
from bitline.cli import options, terminal
from bitline.explore.evaluate import class_labels, score


def command(
    program: options.ProgramFile,
    data: options.Data,
    ideal: options.Ideal = False,
    trials: Annotated[int, typer.Option(min=1, max=10_000, help="Runs, with seeds in turn.")] = 1,
    seed: options.Seed = 0,
    age: options.Age = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first samples.")] = None,
    threads: options.Threads = 1,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    as_json: options.Json = False,
) -> None:
    """Measure top-1 accuracy on labelled data, or an autoencoder's error."""
    with terminal.progress():
        loaded = bitline.load(program)
        binary = loaded._binary
        samples, y = loaded._samples(options.data(data, resize, mean, std), limit)
        labels, first = class_labels(binary, y, samples.count, limit), binary.outputs[0].name
        runs = [loaded._run(samples, ideal, seed + i, age, threads)[first] for i in range(trials)]
    result = score(binary, samples, labels, runs)
    if as_json:
        terminal.say_json({k: value for k, value in asdict(result).items() if value is not None})
        return
    if result.mse is not None:
        terminal.say(
            f"mean squared error to the input {result.mse:.4g} on {result.samples} samples"
        )
    if result.top1 is not None:
        spread = f", deviation {result.top1_std:.2%} over {trials} trials" * (trials > 1)
        terminal.say(f"top-1 {result.top1:.2%} on {result.samples} samples{spread}")
