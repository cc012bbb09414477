"""The earliest time at which a model's last result can exist, given how its layers follow.

Two facts hold for every schedule. A result comes no sooner than one pass after those that it needs.
And a result that needs all of an earlier layer, as a classifier's does, comes after all the work
that goes into that layer. Of that work, what cannot begin before some time is still to do then.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitline._base.types import Array
from bitline.hardware.isa.flow import LayerFlow

# Of the layers that a result waits for, only the latest count, which keeps the time linear.
_MOST_ANCESTORS = 256


@dataclass(frozen=True)
class LayerWork:
    """The least cycles of a layer. Its work is taken as spread over all the units of a kind."""

    matrix_cycles: float = 0
    vector_cycles: float = 0
    writing_cycles: float = 0  # on the host link, as is the reading
    reading_cycles: float = 0
    product_delay_cycles: float = 0  # from its factors to its first sum
    delay_cycles: float = 0  # from that sum, or from its other operands, to its first result


def _all_done(begins: Array, cycles: Array) -> float:
    """Return the earliest end of work that has a row for each layer and a column for each unit."""
    order = np.argsort(-begins, axis=0, kind="stable")  # the latest first
    begins, cycles = (np.take_along_axis(x, order, axis=0) for x in (begins, cycles))
    return float((begins + cycles.cumsum(axis=0)).max(initial=0, where=cycles > 0))


def critical_path_cycles(flow: Sequence[LayerFlow], work: Sequence[LayerWork]) -> float:
    """Return the least cycles of one inference, given each layer's feeds and work by its tag."""
    cycles = np.array([(x.matrix_cycles, x.vector_cycles, x.writing_cycles) for x in work])
    begins = np.zeros_like(cycles, float)
    first_results: list[float] = []
    ancestors: list[list[int]] = []  # the layers whose work is done once all its results exist
    for tag, (layer, costs) in enumerate(zip(flow, work)):
        factors = [first_results[feed.layer] for feed in layer.feeds if feed.is_factor]
        operands = [first_results[feed.layer] for feed in layer.feeds]
        begins[tag] = min(factors, default=0), min(operands, default=0), min(operands, default=0)
        ready = [begins[tag, 1], begins[tag, 0] + costs.product_delay_cycles]
        for feed in layer.feeds:
            time = 0 if feed.need == "either" else first_results[feed.layer]
            if feed.need == "all":
                earlier = ancestors[feed.layer]
                time = max(time, _all_done(begins[earlier], cycles[earlier]))
            ready.append(time + feed.is_factor * costs.product_delay_cycles)
        first_results.append(max(ready) + costs.delay_cycles)
        used_up = (ancestors[feed.layer] for feed in layer.feeds if feed.is_used_up)
        ancestors.append(sorted({tag}.union(*used_up))[-_MOST_ANCESTORS:])
    read = [time + costs.reading_cycles for time, costs in zip(first_results, work)]
    return max(*read, _all_done(begins, cycles)) if flow else 0
