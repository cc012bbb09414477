"""Searching a tiling's values. Each candidate is built and timed, and a faster one is also run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from bitline._base.progress import report
from bitline.errors import BitlineError, nearest
from bitline.kernel._build.trace import MAX_OPERATIONS
from bitline.kernel._tiling import struct
from bitline.kernel._tiling.check import Trial
from bitline.kernel._tiling.results import Tiling

# A candidate may have so many times the best one's operations, and always a few. Both are guesses.
_GROWTH = 3
_FEW_OPERATIONS = 4096
_FACTORS = (2, 1 / 2, 8, 1 / 8, 64, 1 / 64, 3 / 2, 2 / 3)  # the fine steps come last


def _knobs(tiling: Tiling, tunable: Sequence[str] | None) -> list[str]:
    """Return the fields to tune: those that the kernel names, or else all integer scalars."""
    record = tiling.data
    names = record.dtype.names or ()
    wholes = [name for name in names if record[name].dtype.kind in "iu" and not record[name].ndim]
    for name in set(tunable or ()) - set(wholes):
        raise BitlineError(
            f"TUNABLE names '{name}', which is no integer field: {nearest(name, wholes)}"
        )
    return wholes if tunable is None else list(tunable)


def _neighbours(tiling: Tiling, knobs: list[str], cores: int) -> Iterator[Tiling]:
    """Yield the tilings that differ from this one in one field, or in the number of cores."""
    values = struct.plain(tiling.data)
    yield replace(tiling, block_dim=cores)
    for factor in _FACTORS:
        for name in knobs:
            try:
                changed = {name: max(round(values[name] * factor), 1)}
                yield replace(tiling, data=struct.filled(tiling.data.dtype, values, changed))
            except BitlineError:  # its type cannot hold that
                continue
        yield replace(tiling, block_dim=min(max(round(tiling.block_dim * factor), 1), cores))


def _affordable(best: Trial | None) -> int:
    """Return the most operations that a candidate may have.

    Far smaller tiles than the best's take long to build, and are not reached in one step.
    """
    counters = best.program._binary.code.counters if best else ()
    operations = sum(counter.period for counter in counters) if best else MAX_OPERATIONS
    return min(max(_GROWTH * operations, _FEW_OPERATIONS), MAX_OPERATIONS)


def tune(
    first: Tiling,
    best: Trial | None,
    tunable: Sequence[str] | None,
    cores: int,
    trials: int,
    start: Callable[[Tiling, int], Trial],
    finish: Callable[[Trial], Trial],
) -> tuple[Trial | None, int]:
    """Return the fastest tiling that passes every check, and how many were tried.

    It moves to the first neighbour that is better. `best` is the first's trial, if that passed.
    """
    knobs = _knobs(first, tunable)
    seen = {(first.block_dim, first.data.tobytes())}
    pending = _neighbours(first, knobs, cores)
    while len(seen) <= trials and (candidate := next(pending, None)):
        if (key := (candidate.block_dim, candidate.data.tobytes())) in seen:
            continue
        seen.add(key)
        try:
            trial = start(candidate, _affordable(best))
            if trial.ok and (not best or trial.cycles < best.cycles) and finish(trial).ok:
                best = trial
                pending = _neighbours(candidate, knobs, cores)
        except BitlineError:  # it overflows a scope, or the kernel has no use for such values
            pass
        report("Tuning", len(seen) - 1, trials)
    return best, len(seen) - 1
