"""Programs: making, saving, loading, running and timing them."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, get_args

from bitline._base.arguments import one_of, whole
from bitline._base.files import PathLike, replacing
from bitline._base.types import Array
from bitline.compiler.debug import Debug, with_info
from bitline.data.card import Card, card_blob, card_in
from bitline.data.frames import Sound, check_no_overlap
from bitline.data.images import Preparation
from bitline.data.loading import Folder, load_samples, opened
from bitline.data.samples import Passes, Samples, WrongShape, as_output
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.hardware.isa.container import pack, read_file, unpack
from bitline.runtime.conditions import USUAL_SERVICE, Age, Service, conditions_of, warn_of_caveats
from bitline.sim.analog import Conditions

if TYPE_CHECKING:  # Numba is slow to import, and not every command needs it
    from bitline.explore.evaluate import Evaluation
    from bitline.explore.profile import Profile, Profiler
    from bitline.explore.together import SharedProfile
    from bitline.runtime.frames import Session
    from bitline.sim.chip import VirtualChip
    from bitline.sim.decode.order import Order

MAX_THREADS = 1024
MAX_TRIALS = 10_000
_MEASURING_THREADS = 4  # at most, for the run that ends a compile; each has a batch in memory


def _how(threads: int, order: str) -> tuple[int, Order]:
    from bitline.sim.decode.order import Order

    return whole("threads", threads, 1, MAX_THREADS), one_of("order", order, get_args(Order))


class Program:
    """A compiled model. Get one from `bitline.compile` or `bitline.load`.

    It is made from the bytes of its file and nothing else, so a saved copy behaves the same.
    """

    def __init__(self, data: bytes) -> None:
        self._data = data
        self._binary, blobs = unpack(data)
        self._debug = Debug(blobs, self._binary)

    def __repr__(self) -> str:
        inputs, outputs = (
            ", ".join(f"{port.name}: {port.dtype}{list(port.shape)}" for port in ports)
            for ports in (self._binary.inputs, self._binary.outputs)
        )
        return f"<bitline.Program for {self._binary.chip.name}: {inputs} -> {outputs}>"

    def _repr_html_(self) -> str:
        from bitline.explore.notebook import program_html

        return program_html(self._binary, self._debug)

    def __reduce__(self) -> tuple[type[Program], tuple[bytes]]:
        return Program, (self._data,)

    @cached_property
    def _chip(self) -> VirtualChip:
        from bitline.sim.chip import VirtualChip

        return VirtualChip(self._binary)

    @cached_property
    def _card(self) -> Card | None:
        return card_in(self._debug.blobs)

    @property
    def labels(self) -> tuple[str, ...]:
        """The names of the classes, if this is a classifier from the library."""
        return self._card.labels if self._card else ()

    def save(self, path: PathLike) -> None:
        """Write the .blp file. An earlier file of that name is kept if this fails."""
        with replacing(path) as file:
            file.write(self._data)

    def run(
        self,
        x: Any,
        *,
        ideal: bool = False,
        seed: int = 0,
        age: Age = None,
        celsius: float | None = None,
        trim_age: Age = None,
        trim_celsius: float | None = None,
        threads: int = 1,
        order: str = "consumers",
    ) -> dict[str, Array]:
        """Return the outputs by name, in the model's order, for an array or a dict of arrays.

        On an analog chip, `seed` picks one manufactured chip, and `age` is the time since its cells
        were programmed: seconds, or text such as "1d". `ideal` bypasses noise and converters.
        `celsius` is the cells' temperature, 25 by default. The chip is trimmed at that age and
        temperature, unless `trim_age` or `trim_celsius` gives another.
        For a program with state, the samples are consecutive frames from the state's first value.
        A language model takes token numbers, and gives the `logits` after each. One with an encoder
        takes a dict of `decoder_input_ids`, and of its source's `input_ids` or `input_features`.
        """
        service = Service(celsius, trim_age, trim_celsius)
        if self._binary.language:
            from bitline.runtime.generation.scores import all_scores, fitting_texts

            conditions = self._conditions(None, ideal, seed, age, service)
            texts = fitting_texts(self._binary, x)
            return {
                "logits": all_scores(self._chip, texts, conditions, *_how(threads, order), seed)
            }
        samples, _ = self._samples(x)
        conditions = self._conditions(samples, ideal, seed, age, service)
        real = self._run(samples, conditions, threads, order, seed)
        return {p.name: as_output(p, real[p.name], samples.form) for p in self._binary.outputs}

    def open(
        self,
        *,
        ideal: bool = False,
        seed: int = 0,
        age: Age = None,
        celsius: float | None = None,
        trim_age: Age = None,
        trim_celsius: float | None = None,
    ) -> Session:
        """Return a session on one chip, whose `step` keeps the program's state from call to call.

        The arguments are those of `run`. Each frame gets new read noise.
        """
        from bitline.runtime.frames import Session

        if self._binary.language:
            raise BitlineError("a language model has no frames: use `run`, or `bitline generate`")
        service = Service(celsius, trim_age, trim_celsius)
        conditions = self._conditions(None, ideal, seed, age, service)
        return Session(self._chip, conditions, lambda x: self._samples(x)[0])

    def evaluate(
        self,
        data: Any,
        *,
        metric: str | Callable[[Any, Any], float] | None = None,
        model: Any = None,
        ideal: bool = False,
        trials: int = 1,
        seed: int = 0,
        age: Age = None,
        celsius: float | None = None,
        trim_age: Age = None,
        trim_celsius: float | None = None,
        limit: int | None = None,
        explain: bool = False,
        threads: int | None = None,
        scheduler: str | None = None,
        **scoring: Any,
    ) -> Evaluation:
        """Return the score on data, as the mean and the deviation over `trials` chips.

        `metric` is a name, such as "top5" or "map", or a function of the labels and the outputs.
        With the float `model` and no labels, that model's outputs take the labels' place.
        `explain` also ranks the sources of error and the layers by what they cost.

        The data is read as it is needed. It runs on every core, or on so many `threads`, or on the
        workers of the Dask `scheduler` at an address. The figures are the same in each case.

        `scoring` takes the command's other flags: `labels`, `output_name`, `decoder`, `threshold`,
        `positive`, `at`, `frame_ms` and `cooldown_ms`. For a function it takes `lower_is_better`.
        """
        from bitline.explore.crews import crew_of
        from bitline.explore.evaluate import evaluation
        from bitline.explore.explain import check_explainable
        from bitline.explore.scoring import scorer
        from bitline.metrics.options import Scoring

        options, trials = Scoring(metric, **scoring), whole("trials", trials, 1, MAX_TRIALS)
        limit = None if limit is None else whole("limit", limit, 1, sys.maxsize)
        if explain:
            check_explainable(self._binary, ideal)
        threads = None if threads is None else whole("threads", threads, 1, MAX_THREADS)
        service = Service(celsius, trim_age, trim_celsius)
        with crew_of(self, threads, scheduler) as crew:
            scores = scorer(self, data, limit, options, model, crew, trials + bool(explain))
            first = self._conditions(scores.samples, ideal, seed, age, service)
            return evaluation(self, scores, options, first, trials, explain)

    def _opened(self, data: Any, passes: Passes = None) -> Any:
        """Open data. By default, images and sound are prepared as those for calibration were."""
        data = opened(data, defers=passes is not None)
        if isinstance(data, Folder):
            is_given = data.preparation != Preparation()
            info = self._debug.optional_facts if is_given else self._debug.info
            stored = info.images or Preparation()
            data = Folder(data.path, data.preparation.over(stored))
        elif isinstance(data, Sound):
            info = self._debug.optional_facts if data.framing.hop else self._debug.info
            data = data.framed(info.sound)
            if info.reading.stream_axis is not None:
                check_no_overlap(self._binary.inputs, data.framing)
        return data

    def _samples(
        self, data: Any, limit: int | None = None, passes: Passes = None
    ) -> tuple[Samples, Any]:
        """Return samples and labels."""
        data = self._opened(data, passes)
        try:
            return load_samples(self._binary.inputs, data, limit, passes)
        except WrongShape as error:
            axis = self._debug.optional_facts.reading.stream_axis
            if axis is None:
                raise
            raise BitlineError(
                f"{error}. It was compiled with --stream {axis}, so it takes consecutive frames "
                "and not windows: cut the data along that axis"
            ) from None

    def _conditions(
        self,
        samples: Samples | None,
        ideal: bool,
        seed: int,
        age: Age,
        service: Service = USUAL_SERVICE,
    ) -> Conditions | None:
        """Return the chip's seed and state, or None if it has no errors. Warn of any caveat."""
        conditions = conditions_of(self._binary.chip, ideal, seed, age, service)
        warn_of_caveats(self._binary, samples, ideal, age, service)
        return conditions

    def _run_monitored(
        self,
        x: Any,
        ideal: bool,
        seed: int,
        age: Age,
        log: PathLike,
        service: Service = USUAL_SERVICE,
    ) -> dict[str, Array]:
        """Do as `run` does, one sample at a time, and log each call to the driver."""
        from bitline.explore.monitored import monitored
        from bitline.runtime.generation.scores import fitting_texts, scores_singly
        from bitline.runtime.session import run_singly

        samples = None if self._binary.language else self._samples(x)[0]
        conditions = self._conditions(samples, ideal, seed, age, service)
        with monitored(self._chip, self._debug, conditions, log) as bus:
            if samples is None:
                return {"logits": scores_singly(*bus, fitting_texts(self._binary, x))}
            real = run_singly(*bus, samples)
        return {p.name: as_output(p, real[p.name], samples.form) for p in self._binary.outputs}

    def _run(
        self,
        samples: Samples,
        conditions: Conditions | None,
        threads: int,
        order: str = "consumers",
        seed: int = 0,
    ) -> dict[str, Array]:
        """Return the real values of the outputs.

        `seed` is that of a random order of the engines.
        """
        from bitline.runtime.session import run

        threads, known = _how(threads, order)
        if self._binary.language:
            from bitline.runtime.generation.scores import Texts, all_scores

            texts = Texts(*(samples.values[port.name] for port in self._binary.inputs))
            return {"logits": all_scores(self._chip, texts, conditions, threads, known, seed)}
        values, count = samples.values, samples.count
        return run(
            self._chip,
            values,
            count,
            threads=threads,
            order=known,
            seed=seed,
            conditions=conditions,
            starts=samples.starts,
        )

    @cached_property
    def _profiler(self) -> Profiler:
        from bitline.explore.profile import Profiler

        return Profiler(self._chip, self._debug)

    def profile(self, data: Any = None, *, rate: float | None = None, threads: int = 1) -> Profile:
        """Return the cycles, energy and memory of one inference.

        With `data`, as `run` takes it, the energy is the mean for those inputs. With a `rate`, in
        inferences a second, there are also `power_mw`, `duty` and `in_time`. A program with a
        fault has no profile.
        """
        from bitline.explore import metering, power

        threads = whole("threads", threads, 1, MAX_THREADS)
        if rate is not None:
            rate = power.checked_rate(rate)
            power.check_reachable(rate, self._profiler.throughput_per_s)
        if data is None:
            return self._profiler.profile(None, rate)
        samples = None if self._binary.language else self._samples(data)[0]
        self._conditions(samples, ideal=True, seed=0, age=None)  # for its warnings
        if samples is None:
            return self._profiler.profile(metering.on_text(self._chip, data, threads), rate)
        return self._profiler.profile(metering.on_samples(self._chip, samples, threads), rate)


def load(path: PathLike) -> Program:
    """Return the program in a .blp file."""
    return read_file(path, Program)


def profile_together(
    programs: Sequence[Program],
    rates: Sequence[float],
    *,
    data: Sequence[Any] | None = None,
    names: Sequence[str] | None = None,
    threads: int = 1,
) -> SharedProfile:
    """Return the power and the latencies of programs that run on one chip, each at its own rate.

    Each needs its own `cores`. `data` has what `Program.profile` takes, for each program, and
    `names` what the result and its errors call them.
    """
    from bitline.explore import power, together

    are_programs = isinstance(programs, Sequence) and all(isinstance(x, Program) for x in programs)
    if not are_programs or len(programs) < 2:
        raise BitlineError("profile_together takes a list of two or more programs")
    data = [None] * len(programs) if data is None else data
    names = [f"program {n}" for n in range(len(programs))] if names is None else names
    for what, given in ("rates", rates), ("data", data), ("names", names):
        if not isinstance(given, list | tuple) or len(given) != len(programs):
            raise BitlineError(f"{what} must be a list with one item for each program")
    together.check_can_share(names, [program._binary for program in programs])
    members = []
    for program, rate, x, name in zip(programs, map(power.checked_rate, rates), data, names):
        power.check_reachable(rate, program._profiler.throughput_per_s, name)
        alone = program.profile(x, rate=rate, threads=threads)
        members.append(together.Member(name, program._chip, alone))
    return together.shared_profile(members)


def compile(
    model: Any,
    chip: Chip | PathLike,
    *,
    calib: Any = None,
    goal: str = "latency",
    shapes: Mapping[str, Sequence[int]] | None = None,
    layers: PathLike | Mapping[str, Mapping[str, Any]] | None = None,
    ranges: str = "least-error",
    strategy: str = "search",
    effort: int = 1,
    plan: PathLike | None = None,
    enable: Sequence[str] = (),
    disable: Sequence[str] = (),
    context: int | None = None,
    batch: int | None = None,
    weight_bits: int | str | None = None,
    timing_only: bool = False,
    cores: Sequence[int] | None = None,
    max_error: float | str | None = None,
    hop: int | None = None,
    sample_rate: int | None = None,
    states: Mapping[str, str | int] | None = None,
    keep_lstm_state: bool = False,
    stream: int | None = None,
) -> Program:
    """Compile a model for a chip.

    `model` is a path, an onnx.ModelProto, a torch.nn.Module or a Keras model. `calib` holds sample
    inputs, from which quantization takes its `ranges`. Without them a float model's program is for
    timing alone, and `calib="random"` asks for synthetic ranges. Precision is raised until the
    outputs' error on those samples is within `max_error`, which is 0.15 by default. On an analog
    chip that counts the chip's errors too, and "inf" asks for speed alone. `weight_bits` is from 2
    to 8, or "auto" for the fewest that each layer can have within that bound.

    `shapes` gives the inputs' free lengths, and `layers` choices by layer name, such as
    {"fc": {"precision": "int16", "replicate": 4}}. `effort` is how many schedules are timed, and
    `plan` a JSON file that takes the place of the search. `enable` and `disable` name strategies,
    such as "high-bit". `cores` is (X0, Y0, X1, Y1), the first and the last core of the rectangle
    that the program may use.

    Sound is cut into frames that lie `hop` samples apart, at the `sample_rate` that the model
    takes. By default that is the rate of the sound in `calib`, and frames do not overlap.

    `states` ties inputs to outputs, such as {"state": "stateN"}, and keeps them on the chip, as
    `keep_lstm_state` does the variables of a TFLite LSTM. `stream` is an input's axis of time, of
    which the program then takes only the new frames. `calib` holds frames in order for all three.

    A language model is "hf:OWNER/NAME" or a folder, and its `calib` a text file, or sound for a
    speech model. It alone takes a `context` in tokens, a `batch` of texts to decode at once, and
    `timing_only`, which needs no weights.

    "zoo:NAME" is a model of the library. It brings its own `calib`, preparation and labels.
    """
    from bitline.compiler.driver.advice import with_advice
    from bitline.compiler.driver.finishing import compile_and_measure
    from bitline.compiler.driver.remedy_search import missed_bound
    from bitline.compiler.driver.request import read_request
    from bitline.compiler.frontend.zoo import inputs as zoo

    source = zoo.resolved(model)
    request = read_request(
        source,
        chip,
        goal=goal,
        shapes=shapes,
        layers=layers,
        ranges=ranges,
        strategy=strategy,
        effort=effort,
        plan=plan,
        enable=enable,
        disable=disable,
        context=zoo.context_for(model, context),
        batch=batch,
        weight_bits=weight_bits,
        timing_only=timing_only,
        cores=cores,
        max_error=zoo.max_error_for(model, max_error),
        hop=hop,
        sample_rate=sample_rate,
        states=states,
        keep_lstm_state=keep_lstm_state,
        stream=stream,
    )
    card, data = zoo.card_for(model), zoo.calibration_for(model, calib)
    compiled = with_advice(lambda asked: compile_and_measure(source, data, asked, execute), request)
    for text in missed_bound(compiled):
        warnings.warn(text, BitlineWarning, stacklevel=2)
    return packed(*compiled, card)


def packed(binary: Binary, blobs: Sequence[bytes], card: Card | None) -> Program:
    """Return a program. One of the library keeps its card, and how its images are prepared."""
    from bitline.compiler.frontend.zoo.inputs import preparation_for
    from bitline.compiler.frontend.zoo.recipes import PREFIX

    if card is None:
        return Program(pack(binary, blobs))
    info, usual = Debug(blobs, binary).info, preparation_for(PREFIX + card.model)
    if info.images is None and usual != Preparation():  # it was calibrated on arrays
        blobs = with_info(blobs, replace(info, images=usual))
    return Program(pack(binary, [*blobs, card_blob(card)]))


def execute(
    compiled: tuple[Binary, list[bytes]], threads: int | None = None
) -> Callable[[Samples, Conditions | None], dict[str, Array]]:
    """Load the bytes of a program that is being compiled, and return what runs them."""
    program = Program(pack(compiled[0], []))
    count = threads or min(os.cpu_count() or 1, _MEASURING_THREADS)
    return lambda samples, conditions: program._run(samples, conditions, count)
