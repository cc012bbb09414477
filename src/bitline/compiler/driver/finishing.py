"""The second stage of a compile: building the program, running it, and mending what that shows."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cache
from math import inf
from typing import Any

from bitline._base.types import Array
from bitline.compiler.analog.choosing import Chooser
from bitline.compiler.debug import Debug, with_info
from bitline.compiler.driver.confine import Compiled, rectangle
from bitline.compiler.driver.decoding import finished_decoder
from bitline.compiler.driver.lesser import without_freed_arrays
from bitline.compiler.driver.network import Network
from bitline.compiler.driver.noisy import Examined, Execute, exam_for, remembering, whole_exam
from bitline.compiler.driver.pipeline import compile_network
from bitline.compiler.driver.placing import placed
from bitline.compiler.driver.remedy_search import (
    as_asked,
    noisy_bound,
    wants_cells,
    with_facts,
    within_noisy_bound,
)
from bitline.compiler.driver.request import Prepared, Request, prepare, read_model
from bitline.compiler.frontend.onnx.export import host_model
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.llm.decoder import Decoder
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.quant import within_bound
from bitline.compiler.tuning import WrongPlan
from bitline.data.samples import Samples
from bitline.errors import BitlineError
from bitline.hardware.chip.load import stated_keys


def build(prepared: Network, request: Request) -> Compiled:
    """Compile a prepared model for the request's chip, with the remedies that its options have."""
    return placed(lambda chip, options: compile_network(prepared, chip, options), request)


class Builder:
    """This builds programs of one quantized network, with one remedy or another."""

    def __init__(self, network: Network, request: Request) -> None:
        self.network, self.request = network, request
        graph, calibration = (
            network.window or network.quantized.graph,
            network.quantized.calibration,
        )
        chip = rectangle(request.chip, request.cores)
        part = next(without_freed_arrays(graph, chip, request.options.goal))
        self.chooser = Chooser(graph, calibration, chip, request.options, part)

    def __call__(self, options: CompileOptions) -> Compiled:
        return build(self.network, replace(self.request, options=options))

    def first(self) -> Compiled:
        """Return the program that the goal and the switches ask for, whatever its error."""
        options = self.request.options
        if not (self.request.chip.matrix.is_analog and wants_cells(options)):
            return self(options)
        binary, blobs = as_asked(self.chooser, self)
        if options.goal != "accuracy" and "replicate" not in options.switches.enabled:
            return binary, blobs
        return with_facts((binary, blobs), self.chooser.reports(Debug(blobs, binary).plan), None)

    def working(self, start: Compiled, execute: Execute) -> Compiled:
        """Measure a program with the chip's errors, and replace it if it is beyond the bound."""
        request = self.request
        if (exam := exam_for(self.network, request.chip.matrix)) is None:
            return start
        if request.max_error == inf:
            error = Examined(start, replace(exam, chips=exam.chips[:1]), execute).noisy_error()
            return with_facts(start, Debug(start[1], start[0]).info.analog, error)
        bound = noisy_bound(request.max_error, self.network)
        return within_noisy_bound(start, self.chooser, self, bound, exam, execute)


def finish(prepared: Prepared, request: Request, execute: Execute) -> Compiled:
    """Compile a prepared model, whose precision is settled, as `compile` would."""
    if isinstance(prepared, Decoder):
        return finished_decoder(prepared, request, execute)
    builder = Builder(prepared, request)
    is_bounded = request.chip.matrix.is_analog and request.max_error != inf
    return builder.working(builder.first(), execute) if is_bounded else builder.first()


def compile_and_measure(model: Any, calib: Any, request: Request, execute: Execute) -> Compiled:
    """Do both stages, and measure the outputs' error by executing the program.

    If the error is beyond the bound, the program is made again at a higher precision, and on an
    analog chip then with remedies against its errors.
    """
    return with_request(_within_bound(model, calib, request, execute), request)


def with_request(compiled: Compiled, request: Request) -> Compiled:
    """Note the goal and the chip's overrides in a program, for its report."""
    binary, blobs = compiled
    stated = stated_keys(request.chip)
    preset = stated.pop("extends", "")
    overrides = tuple(sorted(stated.keys() - {"name"}))
    info = Debug(blobs, binary).info
    info = replace(info, goal=request.options.goal, preset=preset, overrides=overrides)
    return binary, with_info(blobs, info)


def _within_bound(model: Any, calib: Any, request: Request, execute: Execute) -> Compiled:
    # A given Plan fits only the final graph, so no program can be made of an earlier one.
    if request.options.plan is None and request.reading.stream_axis is None:
        return _refined(read_model(model, calib, request), request, execute)
    network = prepare(model, calib, request)
    try:
        return measured(network, request, execute)
    except WrongPlan as refusal:
        if isinstance(network, Decoder) or not network.graph.scans:
            raise
        # A Plan may name the layers of each step, as those do that were made with no scans.
        written_out = replace(request, reading=replace(request.reading, has_scans=False))
        with suppress(BitlineError):
            return measured(prepare(model, calib, written_out), written_out, execute)
        raise refusal from None


def measured(network: Prepared, request: Request, execute: Execute) -> Compiled:
    """Build and measure a program whose precision is settled."""
    if isinstance(network, Decoder):
        return finished_decoder(network, request, execute)
    builder = Builder(network, request)
    binary, blobs = compiled = builder.first()
    if request.chip.matrix.is_analog:
        return builder.working(compiled, execute)
    if (exam := whole_exam(network)) is None:
        return compiled
    error = Examined(compiled, exam, execute).ideal_error()
    return binary, with_info(blobs, replace(Debug(blobs, binary).info, output_error=error))


def _refined(network: Prepared, request: Request, execute: Execute) -> Compiled:
    """Build programs of ever higher precision, until one is within the bound on an ideal chip."""
    is_analog = request.chip.matrix.is_analog
    if isinstance(network, Decoder) or (is_analog and request.max_error == inf):
        return measured(network, request, execute)
    first = network.quantized
    if (data := first.calibration.data) is None:
        return Builder(network, request).first()
    count = max(map(len, data.values()), default=1)
    samples = Samples(dict(data), count, "stacked", first.ladder.starts)
    execute = remembering(execute) if is_analog else execute

    @cache
    def program_for(graph: Graph) -> tuple[Builder, Compiled]:
        builder = Builder(replace(network, quantized=replace(first, graph=graph)), request)
        return builder, builder.first()

    def run(graph: Graph) -> Mapping[str, Array]:
        return execute(program_for(graph)[1])(samples, None)

    final = within_bound(first, request.max_error, host_model, run)
    builder, compiled = program_for(final.graph)
    binary, blobs = builder.working(compiled, execute) if is_analog else compiled
    info = Debug(blobs, binary).info
    notes = (*final.notes, *info.notes[len(first.notes) :])
    error = info.output_error if is_analog else final.error
    return binary, with_info(blobs, replace(info, notes=notes, output_error=error))
