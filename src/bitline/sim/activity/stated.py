"""The activity of a program without data: its stored levels, under a stated drive."""

from dataclasses import dataclass

import numpy as np

from bitline.hardware.cost.activity import STATED_DRIVE, STATED_LEVEL, Activity
from bitline.sim.activity.levels import Levels, rectangles
from bitline.sim.decode.tables import Decoded


@dataclass(frozen=True)
class Activities:
    """The activity of each product of a program, as arrays."""

    rects: Activity  # for each of `rectangles`
    streamed: Activity  # for each step; it counts where a MATMUL's weights come from `shared`


def stated(program: Decoded, levels: Levels | None) -> Activities:
    """Return the activity at the stated drive. A program that lacks its weights has no `levels`."""
    in_arrays = levels.mean if levels else np.full(len(rectangles(program)), STATED_LEVEL)
    in_streams = np.full(len(program.steps), STATED_LEVEL)
    rects, streamed = (
        Activity(np.full(len(level), STATED_DRIVE), STATED_DRIVE * level)
        for level in (in_arrays, in_streams)
    )
    return Activities(rects, streamed)
