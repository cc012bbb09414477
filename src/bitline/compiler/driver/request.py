"""The first stage of a compile. It reads and quantizes a model, and serves many chips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import nan
from typing import Any, get_args

from bitline._base.arguments import one_of, whole
from bitline._base.files import PathLike
from bitline._base.types import Shape
from bitline.compiler.driver.choices import Layers, read_choices
from bitline.compiler.driver.confine import corners
from bitline.compiler.driver.network import Network, in_frames, is_random, read_network
from bitline.compiler.driver.variants import variants
from bitline.compiler.driver.weight_bits import checked_bits, weight_bits_for
from bitline.compiler.frontend.onnx.export import host_model
from bitline.compiler.frontend.states import Reading
from bitline.compiler.graph.build import MAX_AXES
from bitline.compiler.graph.nodes import Graph
from bitline.compiler.llm import is_language_model, refuse_near_misses
from bitline.compiler.llm.copies import clipping_pays
from bitline.compiler.llm.decoder import Decoder, open_decoder
from bitline.compiler.llm.forms import Wishes, only_rotate
from bitline.compiler.llm.pipeline import check_decoder_options
from bitline.compiler.plan.options import CompileOptions
from bitline.compiler.quant import within_bound
from bitline.compiler.quant.bits import WeightBits
from bitline.compiler.quant.ranges import Method
from bitline.data.frames import Framing, checked_framing
from bitline.errors import BitlineError
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.language import MAX_BATCH

Prepared = Network | Decoder


@dataclass(frozen=True)
class Request:
    """A request holds the checked arguments of one compile."""

    chip: Chip
    options: CompileOptions
    precisions: Mapping[str, str]
    ranges: Method
    shapes: Mapping[str, Shape]
    context: int | None
    timing_only: bool
    cores: Sequence[int] | None
    max_error: float | None  # None is the default
    sound: Framing | None = None
    reading: Reading = field(default_factory=Reading)
    weight_bits: WeightBits = field(default_factory=WeightBits)
    most_samples: int | None = None  # that calibrate, where the data is a whole training set
    wishes: Wishes | None = None  # for a language model

    @property
    def preparation(self) -> str:
        """Return a key that is equal for requests that can share one prepared model."""
        units = self.chip.vector.floats, self.chip.matrix.weight_bits
        given = sorted(self.precisions.items()), self.ranges, sorted(self.shapes.items())
        rest = self.context, self.timing_only, self.max_error, self.sound, self.reading
        return repr((*units, *given, *rest, self.weight_bits, self.wishes))


def _shapes(shapes: Any) -> dict[str, Shape]:
    try:
        return {
            name: tuple(whole(f"each length of '{name}'", n, 1, 1 << 31) for n in shape)
            for name, shape in dict(shapes or {}).items()
        }
    except (TypeError, ValueError):
        raise BitlineError("shapes is a dict such as {'input': (1, 3, 224, 224)}") from None


def _max_error(given: Any) -> float | None:
    if given is None:
        return None
    try:
        bound = float(given)
    except (TypeError, ValueError):
        bound = nan
    if isinstance(given, bool) or not bound > 0:
        raise BitlineError(f"--max-error takes a fraction such as 0.05, or inf, not {given!r:.40}")
    return bound


def _reading(states: Any, keeps_lstm: bool, stream: Any, hop: int | None, chip: Chip) -> Reading:
    try:
        pairs = tuple((str(name), str(output)) for name, output in dict(states or {}).items())
    except (TypeError, ValueError):
        raise BitlineError("states is a dict such as {'state': 'stateN'}") from None
    axis = None if stream is None else whole("the axis to stream", stream, -MAX_AXES, MAX_AXES)
    # A single-issue core exchanges its counters by messages, which a scan's steps would multiply.
    return Reading(
        pairs, bool(keeps_lstm), axis, None if axis is None else hop, not chip.single_issue
    )


def read_request(
    model: Any,
    chip: Chip | PathLike,
    *,
    goal: str = "latency",
    shapes: Mapping[str, Sequence[int]] | None = None,
    layers: Layers = None,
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
) -> Request:
    """Return the arguments of `bitline.compile`, checked."""
    options, precisions, by_layer = read_choices(
        goal, strategy, effort, plan, enable, disable, layers
    )
    method: Method = one_of("way to choose ranges", ranges, get_args(Method))
    target, bits = load_chip(chip), checked_bits(weight_bits)
    bound = _max_error(max_error)
    sound = None if hop is None and sample_rate is None else checked_framing(sample_rate, hop)
    reading = _reading(states, keep_lstm_state, stream, sound.hop if sound else None, target)
    if stream is not None and sound:  # whose hop is then the length of the program's frames
        sound = replace(sound, hop=None) if sound.rate_hz else None
    by_weights, wishes = weight_bits_for(target, bits, by_layer, bound), None
    if is_language_model(model):
        if sound or states or keep_lstm_state or stream is not None:
            raise BitlineError(
                "a language model takes no --hop, --sample-rate, --state or --stream"
            )
        if shapes or ranges != "least-error":
            raise BitlineError("a language model takes no --shape or --ranges")
        if batch is not None:
            options = replace(options, batch=whole("batch", batch, 1, MAX_BATCH))
        most, cells = (
            target.matrix.weight_bits,
            (target.matrix.is_analog, clipping_pays(target.matrix)),
        )
        rotate = only_rotate(options.switches)
        wishes = Wishes(bits or most, most, by_layer, precisions, rotate, *cells, bound)
        check_decoder_options(target, options)
    else:
        refuse_near_misses(model)
        if "rotate" in options.switches.enabled:
            raise BitlineError("rotate is for a language model's matrices")
        if context is not None or batch is not None or timing_only:
            raise BitlineError(
                "--context, --batch and --timing-only are for a language model: "
                "hf:OWNER/NAME, or a folder with a config.json. Any other model compiles for "
                "timing without --calib"
            )
    if cores is not None:
        cores = corners(target, cores)
    sizes = _shapes(shapes)
    return Request(
        target,
        options,
        precisions,
        method,
        sizes,
        context,
        timing_only,
        cores,
        bound,
        sound,
        reading,
        by_weights,
        wishes=wishes,
    )


def read_model(model: Any, calib: Any, request: Request) -> Prepared:
    """Read and quantize a model, with the precision that an estimate chooses."""
    r = request
    if r.wishes:
        text = None if is_random(calib) else calib
        return open_decoder(model, text, r.wishes, r.context, r.timing_only)
    return read_network(
        model,
        r.chip,
        calib,
        r.shapes,
        r.precisions,
        r.ranges,
        r.options.switches,
        r.sound,
        r.reading,
        r.weight_bits,
        r.most_samples,
    )


def prepare(model: Any, calib: Any, request: Request) -> Prepared:
    """Read and quantize a model. No program exists yet, so its integer graph guides precision."""
    prepared = read_model(model, calib, request)
    if isinstance(prepared, Decoder):
        return prepared
    quantized = within_bound(prepared.quantized, request.max_error, host_model)
    return in_frames(replace(prepared, quantized=quantized))


def first_variant(model: Any, calib: Any, request: Request) -> Graph:
    """Return the integer graph that a mapper would be asked about first."""
    if isinstance(prepared := prepare(model, calib, request), Decoder):
        raise BitlineError("a language model has a layout of its own, and takes no mapper")
    return next(variants(prepared.quantized.graph, request.chip, request.options))
