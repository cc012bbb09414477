"""Compiling a model of the library, and verifying the program before anyone gets it."""

from typing import Any

import bitline
from bitline.compiler.frontend.zoo.inputs import own_data, resolved
from bitline.compiler.frontend.zoo.recipes import PREFIX, Recipe
from bitline.errors import BitlineError
from bitline.explore.verify import Check, verify
from bitline.explore.verify_language import verify_language
from bitline.hardware.chip.schema import Chip

_SAMPLES = 2  # a wrong instruction shows in any sample, and `compile` has run all the others


class FailedCheck(BitlineError):
    """A program differs from its model."""


def _checks(program: bitline.Program, recipe: Recipe) -> list[Check]:
    model: Any = resolved(PREFIX + recipe.name)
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
