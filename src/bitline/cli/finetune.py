"""`bitline finetune`: train a model against a chip's errors, and compile it."""

import inspect
from dataclasses import asdict
from math import isfinite
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

import bitline
from bitline import training
from bitline._base.units import show_seconds
from bitline.cli import compile as compiling
from bitline.cli import options, terminal
from bitline.compiler.driver.network import is_random
from bitline.compiler.frontend.trained import check_name, write_trained

if TYPE_CHECKING:
    from bitline.training.finetuning import Finetuned
    from bitline.training.holdout import Score

_TRAINING = "Training"
_TELLING_SAMPLES = 32
_FOR_LANGUAGE_MODELS = ("context", "batch", "timing_only")


def _keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `bitline.compile` for those of its flags that are left."""
    read = {
        "shapes": options.shapes(flags.pop("shape")),
        "cores": options.cores(flags.pop("cores")),
        "states": compiling.tied_states(flags.pop("state") or ()),
        "enable": flags.pop("enable") or (),
        "disable": flags.pop("disable") or (),
    }
    return flags | read


def _figures(score: "Score") -> dict[str, float | None]:
    return {name: x if x is not None and isfinite(x) else None for name, x in asdict(score).items()}


def _say_json(result: "Finetuned") -> None:
    kept = result.before if result.refusal else result.after
    names = "age_s", "steps", "resumed_at", "samples", "held_back", "float_top1", "device"
    scores = {"before": _figures(result.before), "after": _figures(result.after)}
    facts = {name: getattr(result, name) for name in names}
    terminal.say_json({"improved": not result.refusal, **_figures(kept), **scores, **facts})


def _say(result: "Finetuned", output: Path) -> None:
    resumed = f", resumed at step {result.resumed_at:,}" if result.resumed_at else ""
    age = f", for an age of {show_seconds(result.age_s)}" if result.age_s else ""
    terminal.say(f"Trained for {result.steps:,} steps on {result.samples:,} samples{age}{resumed}")
    rows = [
        [name, f"{score.output_error:.1%}", "" if score.top1 is None else f"{score.top1:.1%}"]
        for name, score in (("before", result.before), ("after", result.after))
    ]
    if has_classes := result.float_top1 is not None:
        rows.append(["float", "", f"{result.float_top1:.1%}"])
    headings = [f"on {result.held_back:,} held back", "output error", "top-1" * has_classes]
    terminal.table(headings, rows)
    why = f", without training, since {result.refusal}" if result.refusal else ""
    terminal.say(f"Wrote {output} for {result.program._binary.chip.name}{why}")


def command(
    model: Annotated[str, typer.Argument(help="A model as for `compile`, but no language model.")],
    data: Annotated[
        Path, typer.Option(help=f"Samples to train on. Labels are optional. {options.DATA_HELP}")
    ],
    calib: Annotated[
        str | None, typer.Option(metavar="DATA", help="Sample inputs. Default: some of --data.")
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(min=1, help="Default: fewer for a larger model.", rich_help_panel=_TRAINING),
    ] = None,
    age: Annotated[
        str | None,
        typer.Option(
            help="Of the chips to train for. Default: between 1d and 1y.", rich_help_panel=_TRAINING
        ),
    ] = None,
    seed: Annotated[
        int, typer.Option(min=0, help="Picks the batches and the chips.", rich_help_panel=_TRAINING)
    ] = 0,
    save_model: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE.blt",
            help="Also write the trained model, for `verify` and `compile`.",
            rich_help_panel=_TRAINING,
        ),
    ] = None,
    **flags: Any,
) -> None:
    chip, output, kernels = flags.pop("chip"), flags.pop("output"), flags.pop("kernels")
    as_json, settings = flags.pop("as_json"), options.overrides(flags.pop("settings"))
    preparation = flags.pop("resize"), flags.pop("mean"), flags.pop("std")
    calib_path = None if calib is None or is_random(calib) else Path(calib)
    checkpoint = Path(f"{output}.checkpoint")
    inputs = chip, data, calib_path, flags["layers"], flags["plan"], *(kernels or ())
    options.check_outputs([output, save_model and Path(check_name(save_model))])
    for path in filter(None, (output, save_model, checkpoint)):
        options.check_output(path, *inputs, model=model)
    options.register_kernels(kernels)
    try:
        with terminal.progress():
            result = training.finetune(
                model,
                bitline.load_chip(chip, settings),
                options.data(data, *preparation),
                calib=options.data(calib_path, *preparation) if calib_path else calib,
                steps=steps,
                age=age,
                seed=seed,
                checkpoint=checkpoint,
                **_keywords(flags),
            )
            result.program.save(output)
            if save_model:
                write_trained(save_model, result.model)
    except KeyboardInterrupt:
        if checkpoint.exists():
            terminal.complain("note", f"the same command goes on from {checkpoint}")
        raise
    if result.refusal and result.after.is_better_than(result.before):
        where = f"it is in {save_model}" if save_model else "add --save-model to get it"
        terminal.complain("warning", f"the trained model is better, but dearer: {where}")
    else:
        checkpoint.unlink(missing_ok=True)
    if result.held_back < _TELLING_SAMPLES:
        few = f"{result.held_back} held-back samples say little of which program is better"
        terminal.complain("note", f"{few}: give more --data")
    if as_json:
        _say_json(result)
        return
    _say(result, output)
    if save_model and result.after.is_better_than(result.before):
        terminal.say(f"Wrote {save_model}")
    elif save_model:
        terminal.say(f"Wrote {save_model}, which is untrained too, and keeps no --weight-bits")


def _with_flags_of_compile() -> inspect.Signature:
    """Return the command's signature, with `compile`'s other flags in the place of `flags`."""
    *own, _ = inspect.signature(command).parameters.values()
    taken = {*(x.name for x in own), *_FOR_LANGUAGE_MODELS}
    more = (
        x for x in inspect.signature(compiling.command).parameters.values() if x.name not in taken
    )
    return inspect.Signature(sorted([*own, *more], key=lambda x: x.default is not x.empty))


command.__signature__ = _with_flags_of_compile()  # type: ignore[attr-defined]
command.__annotations__ = {
    name: x.annotation for name, x in inspect.signature(command).parameters.items()
}
