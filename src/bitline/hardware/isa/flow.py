"""How a program's layers follow from one another, whatever the schedule.

The chip never reads this. Like the instructions' tags, it is there for the bounds of a profile.
"""

from dataclasses import dataclass
from typing import Literal

from bitline._base.stored import stored_as

# What each result of a layer needs of an earlier layer: all its results, one or more of them, or
# else one of another layer's, as in a concatenation.
Need = Literal["all", "some", "either"]


@stored_as("feed")
@dataclass(frozen=True)
class Feed:
    """A feed is an earlier layer whose results a layer reads."""

    layer: int  # its tag
    need: Need
    is_factor: bool = True  # and not only an operand of the formula after a product
    is_used_up: bool = True  # each of its results is needed for some result


@stored_as("layer flow")
@dataclass(frozen=True)
class LayerFlow:
    """This is what one layer needs, whichever cores run it and in whatever tiles."""

    feeds: tuple[Feed, ...] = ()
    vector_operations: int = 0  # on one element each, that the model needs beside its products
    suits_either_unit: bool = False  # the vector unit has products that the matrix unit could do
