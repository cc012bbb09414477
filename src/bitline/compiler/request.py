"""A compile in two stages. The first reads and quantizes a model, and serves many chips."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from bitline._arguments import one_of, whole
from bitline._files import PathLike
from bitline._types import Shape
from bitline.compiler.choices import Layers, read_choices
from bitline.compiler.confine import Compiled, confined, corners
from bitline.compiler.llm import is_language_model, refuse_near_misses
from bitline.compiler.llm.pipeline import Decoder, check_decoder_aim, compile_decoder, open_decoder
from bitline.compiler.pipeline import Network, compile_network, read_network
from bitline.compiler.plan.aim import Aim
from bitline.compiler.quant.ranges import Method
from bitline.errors import BitlineError
from bitline.hardware.chip.load import load_chip
from bitline.hardware.chip.schema import Chip

Prepared = Network | Decoder


@dataclass(frozen=True)
class Request:
    chip: Chip
    aim: Aim
    precisions: Mapping[str, str]
    ranges: Method
    shapes: Mapping[str, Shape]
    context: int | None
    timing_only: bool
    cores: Sequence[int] | None

    @property
    def preparation(self) -> str:
        """Equal for requests that can share one prepared model."""
        units = self.chip.vector.floats, self.chip.matrix.weight_bits
        given = sorted(self.precisions.items()), self.ranges, sorted(self.shapes.items())
        return repr((*units, *given, self.context, self.timing_only))


def _shapes(shapes: Any) -> dict[str, Shape]:
    try:
        return {
            name: tuple(whole(f"each length of '{name}'", n, 1, 1 << 31) for n in shape)
            for name, shape in dict(shapes or {}).items()
        }
    except (TypeError, ValueError):
        raise BitlineError("shapes is a dict such as {'input': (1, 3, 224, 224)}") from None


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
    weight_bits: int | None = None,
    timing_only: bool = False,
    cores: Sequence[int] | None = None,
) -> Request:
    """The arguments of `bitline.compile`, checked."""
    aim, precisions = read_choices(goal, strategy, effort, plan, enable, disable, layers)
    method: Method = one_of("way to choose ranges", ranges, get_args(Method))
    target = load_chip(chip, {} if weight_bits is None else {"matrix.weight_bits": weight_bits})
    if is_language_model(model):
        if shapes or layers or ranges != "least-error":
            raise BitlineError("a language model takes no --shape, --layers or --ranges")
        check_decoder_aim(target, aim)
    else:
        refuse_near_misses(model)
        if context is not None or timing_only or target.matrix.weight_bits != 8:
            raise BitlineError(
                "--context, --timing-only and 4-bit weights are for a language model: "
                "hf:OWNER/NAME, or a folder with a config.json. Any other model compiles for "
                "timing without --calib"
            )
    if cores is not None:
        cores = corners(target, cores)
    return Request(target, aim, precisions, method, _shapes(shapes), context, timing_only, cores)


def prepare(model: Any, calib: Any, request: Request) -> Prepared:
    r = request
    if is_language_model(model):
        return open_decoder(model, calib, r.chip.matrix.weight_bits, r.context, r.timing_only)
    floats = r.chip.vector.floats
    return read_network(model, floats, calib, r.shapes, r.precisions, r.ranges, r.aim.switches)


def finish(prepared: Prepared, request: Request) -> Compiled:
    def compile_for(chip: Chip, aim: Aim) -> Compiled:
        if isinstance(prepared, Decoder):
            return compile_decoder(prepared, chip, aim)
        return compile_network(prepared, chip, aim)

    if request.cores is None:
        return compile_for(request.chip, request.aim)
    return confined(compile_for, request.chip, request.aim, request.cores)
