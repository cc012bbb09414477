"""The search for few and cheap steps that bring an integer graph's error within an aim."""

from collections import deque
from collections.abc import Callable, Sequence, Set

from bitline._base.progress import report
from bitline.compiler.quant.ladder import Widening

Steps = frozenset[Widening]


def pruned(
    rungs: Sequence[Sequence[Widening]], is_enough: Callable[[Steps], bool], trials: int
) -> Steps:
    """Return what is left of the rungs' steps, which together are enough, once some are dropped.

    The costliest rung is thinned first. A list of steps that cannot be dropped whole is halved, so
    a few trials find the few steps that matter among many.
    """
    kept = frozenset(step for rung in rungs for step in rung)
    left = trials
    for rungs_left in range(len(rungs), 0, -1):
        allowed = left if rungs_left == 1 else max(left // 2, 1)
        kept, used = _thinned(kept, rungs[rungs_left - 1], is_enough, allowed)
        left = max(left - used, 1)
        report("Choosing precisions", len(rungs) - rungs_left + 1, len(rungs))
    return kept


def _thinned(
    kept: Set[Widening], rung: Sequence[Widening], is_enough: Callable[[Steps], bool], trials: int
) -> tuple[Steps, int]:
    """Return the steps that stay, and the number of trials that it took."""
    waiting, used = deque([rung]), 0
    while waiting and used < trials:
        candidates = waiting.popleft()
        fewer = frozenset(kept).difference(candidates)
        used += 1
        if is_enough(fewer):
            kept = fewer
        elif len(candidates) > 1:
            half = (len(candidates) + 1) // 2
            waiting += [candidates[:half], candidates[half:]]
    return frozenset(kept), used
