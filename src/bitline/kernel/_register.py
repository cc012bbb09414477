"""Kernels for a model's custom operators."""

import json
import os
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from bitline._base.files import PathLike
from bitline._base.types import Array
from bitline.compiler.graph.build import Builder
from bitline.compiler.graph.custom import KERNELS, CannotLift, Custom, Signature
from bitline.compiler.graph.nodes import Node
from bitline.errors import BitlineError
from bitline.hardware.chip.schema import Chip
from bitline.hardware.isa.binary import Binary
from bitline.kernel._build.program import Launch, checked
from bitline.kernel._lift.execute import execute
from bitline.kernel._lift.lifter import Lifter
from bitline.kernel._lift.record import record
from bitline.kernel._tiling import functions
from bitline.kernel._tiling.data import Reference, results_of
from bitline.kernel._tiling.operator import as_operator


@dataclass(frozen=True)
class _Registered:
    op_type: str
    kernel: Callable[..., object]
    meaning: Reference
    tiling: functions.Function | None
    keeps_schedule: bool
    # A compile generates code for several Plans, each with the same kernel.
    _binaries: dict[object, Binary] = field(default_factory=dict)

    def reference(self, arguments: Sequence[Array | None], attrs: dict[str, Any]) -> list[Array]:
        copies = [None if x is None else x.copy() for x in arguments]  # it may work in place
        return results_of(self.meaning, copies, attrs)

    @cached_property
    def _build_folder(self) -> "tempfile.TemporaryDirectory[str]":
        return tempfile.TemporaryDirectory()

    @cached_property
    def _function(self) -> functions.Function | None:
        if not isinstance(self.tiling, Path):
            return self.tiling
        return functions.find(self.tiling, self.op_type, Path(self._build_folder.name), True)

    def binary(self, op: Custom, inputs: Signature, chip: Chip, shared_bytes: int) -> Binary:
        if (key := (op, inputs, chip, shared_bytes)) not in self._binaries:
            launch = replace(self._launch(*key), is_alone=False)
            self._binaries[key] = checked(self.kernel, chip, launch)._binary
        return self._binaries[key]

    def lift(self, node: Node, wanted: Sequence[int], chip: Chip) -> dict[int, Node]:
        assert isinstance(node.op, Custom)
        inputs = tuple((x.shape, x.dtype) for x in node.inputs)
        launch = self._launch(node.op, inputs, chip, chip.memory.shared.size)
        recording = record(self.kernel, chip, launch)
        try:
            if self.keeps_schedule:
                raise CannotLift("it is registered with keep_schedule=True")
            values, given, results = execute(recording, node.inputs)
            lifter = Lifter(Builder(node.name), values, list(zip(node.inputs, given)))
            return {number: lifter.tensor(results[number]) for number in wanted}
        except CannotLift as refusal:
            if recording.multiplies_on_vector_unit(chip):
                raise CannotLift(f"{refusal}. Its matmul runs on the vector unit") from None
            raise

    def _launch(self, op: Custom, inputs: Signature, chip: Chip, shared_bytes: int) -> Launch:
        def entries(role: str, tensors: Signature) -> list[dict[str, Any]]:
            named = enumerate(tensors)
            return [{"name": f"{role} {n}", "shape": x[0], "dtype": x[1]} for n, x in named]

        description = {
            "op_type": self.op_type,
            "inputs": op.arguments(entries("input", inputs)),
            "outputs": entries("output", op.results),
            "attrs": [{"name": k, "value": v} for k, v in json.loads(op.attributes).items()],
        }
        operator = as_operator(description, "the operator")
        if self._function is None:
            return Launch(self.op_type, *operator.arguments(), attrs=operator.attributes)
        shared = chip.memory.shared.model_copy(update={"size": shared_bytes})
        told = chip.model_copy(update={"memory": chip.memory.model_copy(update={"shared": shared})})
        return functions.call(self._function, operator, told).launch(operator)


def register(
    op_type: str,
    kernel: Callable[..., object],
    reference: Callable[..., Any],
    *,
    tiling: Callable[[Any], Any] | PathLike | None = None,
    keep_schedule: bool = False,
) -> None:
    """Make `bitline.compile` run the ONNX operator `op_type` on the chip with this kernel.

    `op_type` may start with a domain, as in "com.acme.Swish". `reference(*inputs, **attrs)`
    computes it in NumPy, for shapes, calibration and `verify`. `tiling` is a function, a library
    or an operator's folder. Without one, the kernel has one core and no tiling data.

    What the kernel computes is compiled as ordinary layers are. With `keep_schedule`, its own tiles
    and instructions run in their place.
    """
    as_operator({"op_type": op_type, "inputs": [], "outputs": [None]}, "cannot register")
    is_path = isinstance(tiling, str | os.PathLike)
    if not (callable(kernel) and callable(reference) and (is_path or callable(tiling or kernel))):
        raise BitlineError("a kernel and a reference are functions, and a tiling is one or a path")
    function = Path(tiling).absolute() if isinstance(tiling, str | os.PathLike) else tiling
    KERNELS[op_type] = _Registered(
        op_type.rpartition(".")[2], kernel, reference, function, bool(keep_schedule)
    )
