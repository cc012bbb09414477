"""`bitline compile`: compile a model for a chip."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from math import inf
from pathlib import Path
from typing import Annotated, Any

import typer

import bitline
from bitline._base.units import show_bytes, show_seconds
from bitline.cli import options, terminal
from bitline.compiler.analog import LayerReport
from bitline.compiler.analog.trial import planned_age_s
from bitline.compiler.driver.network import is_random
from bitline.compiler.frontend.zoo.inputs import pictures_for, resolved
from bitline.compiler.graph.contract import Contract
from bitline.compiler.graph.nodes import Node
from bitline.compiler.llm import is_language_model
from bitline.compiler.quant.refine import DEFAULT_MAX_ERROR
from bitline.errors import BitlineError
from bitline.explore.host_work import macs_on_host
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.instructions import Matmul
from bitline.hardware.isa.validate import peak_bytes
from bitline.hardware.isa.workload import macs_on_chip
from bitline.runtime.caveats import RANDOM_TOKENS

_MODELS = (
    "An .onnx, .tflite, .pt2, .keras or .blt file, or a SavedModel. "
    "Or a language model: hf:OWNER/NAME, or its folder. Or zoo:NAME, from `bitline models`."
)
_TIMING_ONLY = "the program is for timing alone: `profile` takes it, and `run` does not"
_LANGUAGE, _STREAMS = "Language models", "Always-on models"
_SWITCHES = "amplify, replicate, high-bit, multi-point, pn, compensate, trim, digital or rotate."
_LAYERS_SHOWN = 12


def memory_text(peaks: dict[str, int]) -> str:
    return ", ".join(f"{show_bytes(size)} {scope}" for scope, size in peaks.items())


def say_host_ops(host_ops: Sequence[Any]) -> None:
    if host_ops:
        terminal.say("\nOn the host, where computing is not timed:")
        terminal.table(["node", "op", "reason"], ([x.node, x.op, x.reason] for x in host_ops), 3)


def tied_states(flags: Sequence[str]) -> dict[str, str]:
    states: dict[str, str] = {}
    for flag in flags:
        name, _, output = (part.strip() for part in flag.partition("="))
        if not name or not output:
            raise BitlineError(f"--state takes INPUT=OUTPUT, such as state=stateN, not '{flag}'")
        if states.setdefault(name, output) != output:
            raise BitlineError(f"--state ties the input '{name}' twice")
    return states


def _operators_text(count: int) -> str:
    return {0: "nothing", 1: "1 operator"}.get(count, f"{count} operators")


def _error_text(error: float | None, chip: Chip) -> str:
    if error is None:
        return "not measured"
    text = f"{error:.2%} on the calibration data"
    if not chip.matrix.is_analog:
        return text
    return f"{text}, with analog errors at an age of {show_seconds(planned_age_s(chip.matrix))}"


def _layers_with_weights(program: bitline.Program) -> list[Node]:
    nodes = () if program._binary.language else program._debug.graph.nodes
    products = (x for x in nodes if isinstance(x.op, Contract) and x.inputs[1].is_constant)
    return [x for x in products if x.inputs[1].dtype == "int8"]


def _matrix_bits(program: bitline.Program) -> dict[str, int]:
    """Return the bits of each matrix of a language model, as its instructions have them."""
    binary, names = program._binary, program._debug.info.layer_names
    steps = (step for queue in binary.code.queues for step in queue.body if binary.language)
    products = [
        x for x in steps if isinstance(x, Matmul) and not names[x.layer].endswith("attention")
    ]
    most = binary.chip.matrix.weight_bits
    return {
        names[x.layer]: min(x.weight_bits, most) for x in sorted(products, key=lambda x: x.layer)
    }


def _weight_rows(bits_of_each: Iterable[int]) -> list[list[str]]:
    """Return a row that counts the layers of each width, unless all have bytes."""
    counts = Counter(bits_of_each)
    parts = (f"{bits} bits in {n} layer{'s' * (n > 1)}" for bits, n in sorted(counts.items()))
    return [["weights", ", ".join(parts)]] if counts.keys() - {8} else []


def _techniques(layer: LayerReport) -> str:
    used = {"high-bit": layer.high_bit, "pn": layer.pn, "digital": layer.digital}
    return ", ".join(name for name, is_used in used.items() if is_used) or "-"


def _say_analog(layers: Sequence[LayerReport]) -> None:
    """Print what the analog techniques did for the layers that would have erred most."""
    if not layers:
        return
    terminal.say("\nThe estimated error that each layer's arrays add to the outputs:")
    rows = (
        [
            x.name,
            _techniques(x),
            x.copies or "-",
            f"{x.cells:,}",
            f"{x.error_before:.1%}",
            f"{x.error_after:.1%}",
        ]
        for x in sorted(layers, key=lambda x: -x.error_before)[:_LAYERS_SHOWN]
    )
    terminal.table(["layer", "with", "copies", "cells", "error before", "after"], rows, left=2)
    if len(layers) > _LAYERS_SHOWN:
        terminal.say(f"--json has all {len(layers)}.")


def command(
    model: Annotated[str, typer.Argument(help=_MODELS)],
    chip: Annotated[str, typer.Option(help="A preset's name or a TOML file.")],
    output: options.Output,
    calib: Annotated[
        str | None,
        typer.Option(
            metavar="DATA|random",
            help=f"Sample inputs. {options.DATA_OR_TEXT_HELP} Or random, for synthetic ranges.",
        ),
    ] = None,
    max_error: Annotated[
        str | None,
        typer.Option(
            metavar="FRACTION|inf",
            help=f"How far an output may be off on those samples. Default: {DEFAULT_MAX_ERROR}.",
        ),
    ] = None,
    weight_bits: Annotated[
        str | None,
        typer.Option(
            metavar="2..8|auto",
            help="Bits of a weight. With auto, each layer gets the fewest within --max-error.",
        ),
    ] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=1,3,224,224", help="An input's shape. Repeatable."),
    ] = None,
    goal: Annotated[
        str, typer.Option(help="latency, throughput, memory, energy or accuracy.")
    ] = "latency",
    strategy: Annotated[
        str, typer.Option(help="The mapper: search, the baseline puma, or a plug-in.")
    ] = "search",
    effort: Annotated[int, typer.Option(help="Schedules to time on the virtual chip.")] = 1,
    plan: Annotated[Path | None, typer.Option(help="A Plan to use, as from `inspect`.")] = None,
    cores: Annotated[
        str | None,
        typer.Option(metavar="X0,Y0,X1,Y1", help="Use only the cores from X0,Y0 to X1,Y1."),
    ] = None,
    enable: Annotated[list[str] | None, typer.Option(help=f"Use: {_SWITCHES} Repeatable.")] = None,
    disable: Annotated[list[str] | None, typer.Option(help="Never use one of those.")] = None,
    layers: Annotated[
        Path | None, typer.Option(help="A TOML file of precision, bits and switches by layer.")
    ] = None,
    ranges: Annotated[
        str, typer.Option(help="How ranges are chosen: least-error, min-max or percentile.")
    ] = "least-error",
    context: Annotated[
        int | None, typer.Option(help="Tokens that the KV cache holds.", rich_help_panel=_LANGUAGE)
    ] = None,
    batch: Annotated[
        int | None, typer.Option(help="Texts to decode at once.", rich_help_panel=_LANGUAGE)
    ] = None,
    timing_only: Annotated[
        bool, typer.Option("--timing-only", help="Use no weights.", rich_help_panel=_LANGUAGE)
    ] = False,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="IN=OUT",
            help="Feed an input from the frame before's output, on the chip. Repeatable.",
            rich_help_panel=_STREAMS,
        ),
    ] = None,
    keep_lstm_state: Annotated[
        bool,
        typer.Option(
            "--keep-lstm-state",
            help="Keep a TFLite LSTM's variables from frame to frame.",
            rich_help_panel=_STREAMS,
        ),
    ] = False,
    stream: Annotated[
        int | None,
        typer.Option(
            metavar="AXIS",
            help="Take only the new frames on this axis of the input, from 0.",
            rich_help_panel=_STREAMS,
        ),
    ] = None,
    kernels: options.Kernels = None,
    settings: options.Overrides = None,
    resize: options.Resize = None,
    mean: options.Mean = None,
    std: options.Std = None,
    hop: options.Hop = None,
    sample_rate: options.SampleRate = None,
    as_json: options.Json = False,
) -> None:
    calib_path = None if calib is None or is_random(calib) else Path(calib)
    options.check_output(output, chip, calib_path, layers, plan, *(kernels or ()), model=model)
    options.register_kernels(kernels)
    with terminal.progress():
        if calib is None and (resize or mean or std):
            calib_path = pictures_for(model)
        is_named = calib_path is None or is_language_model(resolved(model))
        program = bitline.compile(
            model,
            bitline.load_chip(chip, options.overrides(settings)),
            calib=calib if is_named else options.data(calib_path, resize, mean, std),
            goal=goal,
            shapes=options.shapes(shape),
            layers=layers,
            ranges=ranges,
            strategy=strategy,
            effort=effort,
            plan=plan,
            enable=enable or (),
            disable=disable or (),
            context=context,
            batch=batch,
            weight_bits=weight_bits,
            timing_only=timing_only,
            cores=options.cores(cores),
            max_error=max_error,
            hop=hop,
            sample_rate=sample_rate,
            states=tied_states(state or ()),
            keep_lstm_state=keep_lstm_state,
            stream=stream,
        )
        program.save(output)
    binary, info = program._binary, program._debug.info
    on_chip = macs_on_chip(binary)
    layers_with_weights, of_matrices = _layers_with_weights(program), _matrix_bits(program)
    all_weights = {layer.inputs[1] for layer in layers_with_weights}
    summary = {
        "macs": on_chip + macs_on_host(binary),
        "macs_on_chip": on_chip,
        "instructions": binary.code.stored_instructions,
        "cores_used": binary.code.cores_used,
        "arrays_used": binary.code.arrays_used,
        "peak_bytes": peak_bytes(binary),
        "host_ops": [asdict(op) for op in info.host_ops],
        "output_error": None if info.output_error == inf else info.output_error,
        "weight_bits": {layer.name: layer.weight_bits for layer in layers_with_weights}
        | of_matrices,
        "notes": info.notes,
        "analog": [asdict(layer) for layer in info.analog],
    }
    if binary.synthetic and calib is None:
        terminal.complain(
            "warning", f"without --calib {RANDOM_TOKENS if binary.language else _TIMING_ONLY}"
        )
    if as_json:
        terminal.say_json(summary)
        return
    terminal.say(f"Wrote {output} for {binary.chip.name}")
    rows = [
        [role, f"{port.name}: {port.dtype}{list(port.shape)}"]
        for role, ports in (("input", binary.inputs), ("output", binary.outputs))
        for port in ports
        if not binary.language
    ]
    if binary.is_stream:
        state_bytes = sum(x.size_bytes for x in binary.state)
        rows.append(["state", f"{show_bytes(state_bytes)}, so its samples are consecutive frames"])
    arrays = f", with {binary.code.arrays_used:,} arrays" if binary.code.arrays_used else ""
    rows += [
        *_weight_rows([*(weights.bits for weights in all_weights), *of_matrices.values()]),
        ["on the chip", f"{on_chip:,} of {summary['macs']:,} multiply-accumulates"],
        ["on the host", _operators_text(len(info.host_ops))],
        ["cores", f"{binary.code.cores_used} of {binary.chip.cores}{arrays}"],
        ["memory", memory_text(peak_bytes(binary))],
        ["instructions", f"{binary.code.stored_instructions:,}"],
        ["output error", _error_text(info.output_error, binary.chip)],
        *(["note", note] for note in info.notes),
    ]
    terminal.table(["", ""], rows, left=2)
    _say_analog(info.analog)
    say_host_ops(info.host_ops)
