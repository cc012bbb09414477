"""A kernel's operations as a plain list, without queues, waits or addresses."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from bitline.errors import BitlineError
from bitline.hardware.chip.schema import SCOPES, Chip
from bitline.hardware.isa.instructions import Engine
from bitline.kernel._build.builder import Kernel, on_matrix_unit
from bitline.kernel._build.program import Launch, call_for_each_core
from bitline.kernel._build.tensor import Tensor
from bitline.kernel._build.trace import KernelTrace, Term

_ANY_SIZE_BYTES = 1 << 62


@dataclass(frozen=True)
class Step:
    """A step is one call of the builder. In a fold, `dst` repeats along the reduced dims."""

    core: int
    kind: Literal["alloc", "free", "copy", "vector", "fold"]
    fn: str
    dst: Tensor
    sources: Sequence[Term] = ()
    accumulate: bool = False


@dataclass(frozen=True)
class Recording:
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    phases: Sequence[Sequence[Step]]  # the steps of all cores from one barrier to the next

    def multiplies_on_vector_unit(self, chip: Chip) -> bool:
        """Tell whether the kernel's own code would leave some `matmul` to the vector unit."""
        folds = (step for phase in self.phases for step in phase if step.kind == "fold")
        return any(
            len(step.sources) == 2 and not on_matrix_unit(chip, step.dst, step.sources)
            for step in folds
        )


class _Recorder(Kernel):
    """This builder checks each call as any does, and then only notes it."""

    phases: dict[int, list[Step]]
    barriers = 0

    def _note(self, *step: Any) -> None:
        self._trace.count()
        self.phases[self.barriers].append(Step(self.core, *step))

    def alloc(self, name: str, scope: str, shape: Any, dtype: Any, *, buffering: int = 1) -> Tensor:
        tensor = super().alloc(name, scope, shape, dtype, buffering=buffering)
        self.phases[self.barriers].append(Step(self.core, "alloc", "", tensor))
        return tensor

    def free(self, buffer: Tensor) -> None:
        super().free(buffer)
        self.phases[self.barriers].append(Step(self.core, "free", "", buffer))

    def barrier(self) -> None:
        self.barriers += 1

    def _add(
        self, engine: Engine, kind: str, fn: str, *terms: Any, accumulate: bool = False
    ) -> None:
        if terms[0].size:
            self._note(kind, fn, terms[0], terms[1:])

    def _fold(self, fn: str, dst: Tensor, factors: list[Tensor], accumulate: bool) -> None:
        if dst.size:
            self._note("fold", fn, dst, factors, bool(accumulate))
        else:
            super()._fold(fn, dst, factors, accumulate)


def _without_limits(chip: Chip) -> Chip:
    """Return the chip with floats and endless memories, as a lifted kernel uses none of its own."""
    memories = {
        "global_" if scope == "global" else scope: chip.memory[scope].model_copy(
            update={"size": _ANY_SIZE_BYTES}
        )
        for scope in SCOPES
    }
    vector = chip.vector.model_copy(update={"floats": True})
    return chip.model_copy(
        update={"memory": chip.memory.model_copy(update=memories), "vector": vector}
    )


def record(function: Callable[..., object], chip: Chip, launch: Launch) -> Recording:
    """Call a kernel for each core of the chip that it uses, and return what it did."""
    trace = KernelTrace(_without_limits(chip), launch.most_operations)
    phases: dict[int, list[Step]] = defaultdict(list)
    builders = [
        _Recorder(trace, core, launch.cores, launch.tiling, launch.tiling_key, launch.attrs)
        for core in range(launch.cores)
    ]
    for builder in builders:
        builder.chip, builder.phases = chip, phases
    inputs, outputs = call_for_each_core(function, trace, launch, builders)
    if len(counts := {builder.barriers for builder in builders}) > 1:
        raise BitlineError(
            f"every core must reach each barrier, and they reach {min(counts)} to {max(counts)}"
        )
    return Recording(inputs, outputs, [steps for _, steps in sorted(phases.items())])
