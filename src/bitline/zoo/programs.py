"""Compiling a model of the library, and verifying the program before anyone gets it."""

from typing import Any

import bitline
from bitline._program import execute
from bitline.compiler.driver.finishing import compile_and_measure
from bitline.compiler.driver.request import read_request
from bitline.compiler.frontend.zoo.inputs import own_data, resolved
from bitline.compiler.frontend.zoo.recipes import PREFIX, Recipe
from bitline.errors import BitlineError, DoesNotFit
from bitline.explore.verify import Check, verify
from bitline.explore.verify_language import verify_language
from bitline.hardware.chip.schema import Chip

_SAMPLES = 2  # a wrong instruction shows in any sample, and `compile` has run all the others
_ROOMY_BYTES = 1 << 30  # a digital chip with this much `global` streams any of these models


class FailedCheck(BitlineError):
    """A program differs from its model."""


def refusal(recipe: Recipe, chip: Chip) -> str | None:
    """Tell quickly why a model cannot fit: with no data, and no search for a chip that would do."""
    if not chip.matrix.is_analog and chip.memory.global_.size >= _ROOMY_BYTES:
        return None
    model = resolved(PREFIX + recipe.name)
    flags: dict[str, Any] = (
        {} if recipe.network else {"context": recipe.context, "timing_only": True}
    )
    try:
        request = read_request(model, chip, max_error="inf", **flags)
    except BitlineError as error:  # the chip lacks what any language model needs
        return str(error)
    try:
        compile_and_measure(model, None, request, execute)
    except DoesNotFit as error:
        return str(error)
    return None


def _checks(program: bitline.Program, recipe: Recipe) -> list[Check]:
    model = resolved(PREFIX + recipe.name)
    if program._binary.language:
        return verify_language(program._chip, program._debug, model, own_data(recipe))
    samples, _ = program._samples(own_data(recipe), _SAMPLES)
    return verify(program._chip, program._debug, model, samples)


def verified(recipe: Recipe, chip: Chip) -> bitline.Program:
    """Return a program that has passed the checks of `bitline verify`, on its recipe's own data."""
    program = bitline.compile(PREFIX + recipe.name, chip)
    if failed := next((check for check in _checks(program, recipe) if not check.ok), None):
        raise FailedCheck(
            f"{recipe.name} for {chip.name} fails the check '{failed.name}' at "
            f"{failed.first_difference}. `bitline compile {PREFIX}{recipe.name}` writes the "
            "program all the same, and `bitline verify` has the details"
        )
    return program
