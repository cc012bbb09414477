"""The names with which a package adds a mapper or a device model. See docs/extending.md."""

from collections.abc import Mapping, Sequence
from typing import Any

from bitline._base.files import PathLike
from bitline.compiler.driver.request import first_variant, read_request
from bitline.compiler.mappers.completion import complete
from bitline.compiler.mappers.interface import (
    Cut,
    Layer,
    LayerPlacement,
    Mapper,
    MappingProblem,
    Placement,
)
from bitline.compiler.mappers.problem import mapping_problem, recut
from bitline.hardware.chip.schema import Chip

__all__ = [
    "Cut",
    "Layer",
    "LayerPlacement",
    "Mapper",
    "MappingProblem",
    "Placement",
    "complete",
    "problem_for",
    "recut",
]


def problem_for(
    model: Any,
    chip: Chip | PathLike,
    *,
    calib: Any = None,
    goal: str = "latency",
    shapes: Mapping[str, Sequence[int]] | None = None,
) -> MappingProblem:
    """Return what a mapper is given for a model, so that it can be tried without a compile."""
    request = read_request(model, chip, goal=goal, shapes=shapes, disable=["multi-point"])
    return mapping_problem(first_variant(model, calib, request), request.chip, goal)
