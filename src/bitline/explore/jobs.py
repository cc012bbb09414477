"""A job is one part of the data on one chip: the unit of work of a thread or a Dask worker."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import prod
from typing import TYPE_CHECKING, Any, Protocol

from bitline._base.progress import unwatched
from bitline._base.types import Array
from bitline.compiler.debug import Debug
from bitline.data.samples import Passes, Samples
from bitline.hardware.isa.binary import Binary
from bitline.metrics.task import Outputs
from bitline.sim.analog import Conditions

if TYPE_CHECKING:  # Numba is slow to import
    from bitline.sim.chip import VirtualChip
    from bitline.sim.values.batch import AnalogArrays

# These sizes change no result. A part has a batch's samples at least, unless those are huge.
_PART_BYTES, _MAX_PART_BYTES, _BATCH = 2 << 20, 64 << 20, 16


class Runnable(Protocol):
    """This is what scoring needs of a `Program`, which lies in a layer above."""

    _binary: Binary
    _debug: Debug

    @property
    def _chip(self) -> "VirtualChip": ...

    def _opened(self, data: Any, passes: Passes = None) -> Any: ...

    def _samples(
        self, data: Any, limit: int | None = None, passes: Passes = None
    ) -> tuple[Samples, Any]: ...

    def _run(
        self, samples: Samples, conditions: Conditions | None, threads: int
    ) -> dict[str, Array]: ...


@dataclass(frozen=True)
class Solos:
    """Runs of one chip, in each of which one of the layers errs alone. They share much work."""

    chip: Conditions
    layers: tuple[int, ...]

    @staticmethod
    def merged(by_layer: Mapping[int, Outputs]) -> Outputs:
        """Return the outputs of several layers' runs under names that tell them apart."""
        return {f"{tag}:{name}": x for tag, own in by_layer.items() for name, x in own.items()}

    @staticmethod
    def of_layer(tag: int, merged: Outputs) -> Outputs:
        prefix = f"{tag}:"
        return {key.removeprefix(prefix): x for key, x in merged.items() if key.startswith(prefix)}


Run = Conditions | Solos | None  # one pass over the data; None is on an ideal chip


def chip_of(run: Run) -> Conditions | None:
    return run.chip if isinstance(run, Solos) else run


@dataclass(frozen=True)
class Job:
    run: Run
    data: Samples | Array  # or all the windows of a text
    first: int = 0  # the number of its first sample, by which read noise goes


def cuts(binary: Binary, samples: Samples, least_parts: int = 1) -> list[tuple[int, int]]:
    """Return each part's first sample and the one after its last. A stream is never cut."""
    starts: Sequence[int] = samples.starts if binary.is_stream else range(samples.count)
    values = sum(abs(prod(port.shape)) for port in binary.inputs + binary.outputs)
    unit_bytes = max(4 * values * samples.count // len(starts), 1)
    most = max(_PART_BYTES // unit_bytes, min(_BATCH, _MAX_PART_BYTES // unit_bytes), 1)
    parts = min(-(-len(starts) // (most * least_parts)) * least_parts, len(starts))
    firsts = [starts[part * len(starts) // parts] for part in range(parts)]
    return [*pairwise([*firsts, samples.count])]


def jobs_of(binary: Binary, data: Samples | Array, run: Run, least_parts: int) -> Iterator[Job]:
    """Yield the jobs of one pass over the data. Each one's samples are read in its turn."""
    if not isinstance(data, Samples):
        yield Job(run, data)
        return
    for first, stop in cuts(binary, data, least_parts):
        yield Job(run, data.part(first, stop), first)


def prepared(chip: "VirtualChip", run: Run, threads: int = 1) -> "AnalogArrays | None":
    """Check the program, and return the arrays of a run. Its jobs share both."""
    chip.loaded  # noqa: B018
    conditions = chip_of(run)
    return chip.analog(conditions, threads) if conditions else None


def carry_out(
    chip: "VirtualChip", analog: "AnalogArrays | None", job: Job, threads: int = 1
) -> Outputs:
    """Return a job's outputs, on the arrays of its run. Only a text is spread over `threads`."""
    from bitline.runtime.generation.scores import window_losses
    from bitline.runtime.session import run
    from bitline.runtime.solos import run_solos

    data, first = job.data, job.first
    if not isinstance(data, Samples):
        losses, scores = window_losses(chip, data, chip_of(job.run), threads=threads)
        return {"losses": losses, "scores": scores}
    if isinstance(solos := job.run, Solos):
        assert analog is not None
        return Solos.merged(run_solos(chip, data.values, data.count, analog, solos.layers, first))
    with unwatched():  # a part's own progress would hide that of all
        return run(
            chip, data.values, data.count, conditions=analog, starts=data.starts, first=first
        )
