"""The back end of `torch.compile(model, backend="bitline", options={"chip": ...})`."""

import hashlib
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

import bitline
from bitline._types import Array
from bitline.errors import BitlineError, nearest
from bitline.runtime.samples import as_array

_RUN_OPTIONS = ("ideal", "seed", "age", "threads")
_OPTIONS = ("chip", "calib", *_RUN_OPTIONS)
_PROGRAMS_KEPT = 64


@dataclass(frozen=True)
class _Compiled:
    program: bitline.Program
    results: list[Any]  # the graph's own, with the type of each tensor in its place


_compiled: OrderedDict[Hashable, _Compiled] = OrderedDict()


def _is_data(value: Any) -> bool:
    """Dynamo passes parameters and buffers as inputs too, but marks them as static."""
    static = isinstance(value, torch.nn.Parameter) or hasattr(value, "_dynamo_static_input_type")
    return isinstance(value, torch.Tensor) and not static


def _digest(value: Any) -> Hashable:
    if not isinstance(value, torch.Tensor):
        return repr(value)
    raw = value.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy()
    return value.dtype, value.shape, hashlib.sha256(raw).digest()


class _Frozen(torch.nn.Module):  # type: ignore[misc]
    """A captured graph with all but its data held fixed."""

    def __init__(self, graph: Any, args: Sequence[Any], places: Sequence[int]) -> None:
        super().__init__()
        self.graph, self.places = graph, places
        self.args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]

    def call(self, data: Sequence[Any]) -> list[Any]:
        given = dict(zip(self.places, data))
        return list(self.graph(*(given.get(place, x) for place, x in enumerate(self.args))))

    def forward(self, *data: Any) -> tuple[Any, ...]:
        return tuple(y for y in self.call(data) if isinstance(y, torch.Tensor))


def _calibration(calib: Any, data: Sequence[Any]) -> list[Array]:
    """Samples of each input, in batches of the call's size."""
    given = data if calib is None else calib if isinstance(calib, list | tuple) else [calib]
    arrays = [as_array(x, "calib") for x in given]
    if [x.shape[1:] for x in arrays] != [tuple(x.shape[1:]) for x in data]:
        raise BitlineError(
            f"calib has the shapes {[list(x.shape) for x in arrays]}, and the captured graph takes "
            f"{[list(x.shape) for x in data]}; a model with graph breaks cannot take calib"
        )
    batches = []
    for array, x in zip(arrays, data):
        rows = range(len(array) + -len(array) % len(x)) if x.ndim else 0
        batches.append(
            array.reshape(-1, *x.shape[1:]).take(rows, 0, mode="wrap").reshape(-1, *x.shape)
        )
    return batches


def _compile(
    graph: Any, args: Sequence[Any], places: list[int], chip: Any, calib: Any
) -> _Compiled:
    from bitline.compiler.frontend.pytorch import to_onnx

    frozen, data = _Frozen(graph, args, places), [args[place].detach() for place in places]
    names = [f"input_{place}" for place in places]
    with torch.no_grad():
        results = frozen.call([x.clone() for x in data])
    model = to_onnx("the captured graph", frozen, tuple(data), input_names=names)
    samples = dict(zip(names, _calibration(calib, data)))
    program = bitline.compile(model, chip, calib=samples)
    return _Compiled(program, [y.dtype if isinstance(y, torch.Tensor) else y for y in results])


def backend(
    graph: Any, example_inputs: Sequence[Any], options: Mapping[str, Any] | None = None
) -> Callable[..., list[Any]]:
    """Each new graph, shape, chip or set of weights is compiled on its first call."""
    given = dict(options or {})
    if unknown := [name for name in given if name not in _OPTIONS]:
        raise BitlineError(f"unknown option '{unknown[0]}': {nearest(unknown[0], _OPTIONS)}")
    if "chip" not in given:
        raise BitlineError('torch.compile needs a chip, as in options={"chip": "npu-edge"}')
    chip, calib = bitline.load_chip(given["chip"]), given.get("calib")
    run_options = {name: given[name] for name in _RUN_OPTIONS if name in given}
    places = [place for place, x in enumerate(example_inputs) if _is_data(x)]
    samples = () if calib is None else calib if isinstance(calib, list | tuple) else [calib]
    fixed = graph.code, chip, tuple(_digest(torch.as_tensor(x)) for x in samples)

    def call(*args: Any) -> list[Any]:
        if not places:  # it computes on weights alone
            return list(graph(*args))
        held = (_digest(x) for place, x in enumerate(args) if place not in places)
        shapes = ((args[place].dtype, args[place].shape) for place in places)
        key = fixed, *shapes, *held, *map(_digest, graph.state_dict().values())
        if key not in _compiled:
            _compiled[key] = _compile(graph, args, places, chip, calib)
        _compiled.move_to_end(key)
        if len(_compiled) > _PROGRAMS_KEPT:
            _compiled.popitem(last=False)
        data = {f"input_{place}": args[place] for place in places}
        outputs = iter(_compiled[key].program.run(data, **run_options).values())
        return [
            torch.tensor(next(outputs), dtype=y) if isinstance(y, torch.dtype) else y
            for y in _compiled[key].results
        ]

    return call
