"""The data from which the report's script draws the timeline."""

from typing import Any

import numpy as np

from bitline.explore.activity import layer_tags, spans
from bitline.report.views import ENGINES, cores_and_engines
from bitline.sim.chip import VirtualChip

_MAX_SPANS = 150_000


def timeline(chip: VirtualChip) -> dict[str, Any]:
    """Return the rows, each an engine of a core, and the tracks, each a layer's bars in a row.

    A track has for each bar its distance from the start of the one before, and its length. Those
    take far fewer digits than cycles since the start.
    """
    cores, engines = cores_and_engines(chip)
    keys, rows = np.unique(cores * len(ENGINES) + engines, return_inverse=True)
    # Cores go by their first product, so that a pipeline reads from the top down.
    begins = np.full(chip.program.binary.chip.cores + 1, np.inf)
    np.minimum.at(begins, cores[chip.trace.macs > 0], chip.trace.start[chip.trace.macs > 0])
    begins[-1] = -1
    order = np.argsort(begins[keys // len(ENGINES)], kind="stable")
    keys, rows = keys[order], np.argsort(order)[rows]
    bars = spans(chip, rows, _MAX_SPANS, mixed=True)
    tags = layer_tags(chip)[bars.event]
    firsts = np.flatnonzero(np.diff(bars.row, prepend=-1) | np.diff(tags, prepend=0)).tolist()
    tracks = [
        {
            "row": int(bars.row[first]),
            "layer": int(tags[first]),
            "steps": np.diff(bars.start[first:end], prepend=0).tolist(),
            "lengths": (bars.stop[first:end] - bars.start[first:end]).tolist(),
        }
        for first, end in zip(firsts, [*firsts[1:], len(tags)])
    ]
    return {
        "cycles": int(chip.trace.done.max(initial=1)),
        "rows": [(key // len(ENGINES), ENGINES[key % len(ENGINES)]) for key in keys.tolist()],
        "joined": len(bars.row) < len(rows),
        "tracks": tracks,
    }
