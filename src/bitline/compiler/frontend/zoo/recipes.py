"""The recipes of the library, one TOML file each. Reading them needs no network and no NumPy."""

import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, Literal

from bitline.errors import BitlineError, nearest

PREFIX = "zoo:"
FOLDER = Path(__file__).with_name("data")
DOMAINS = {
    "image classification": "vision",
    "speech recognition": "audio",
    "text generation": "language",
    "chat": "language",
    "text to text": "language",
}


@dataclass(frozen=True)
class Recipe:
    """A recipe says where a model's weights are, and how its inputs and outputs are read."""

    name: str
    task: str  # one of DOMAINS
    weights: str  # their name on Hugging Face
    licence: str  # as their model card states it
    calibration: Literal["photos", "prose", "babble"]
    labels: str | None = None  # a model on Hugging Face whose config.json names the classes
    # A network's `family` and its settings. A language model's config.json says all that.
    network: Mapping[str, Any] | None = None
    images: Mapping[str, Any] | None = None  # the input's `side`, and `resize`, `mean` and `std`
    # These two are the flags of `compile`, where the user gives none.
    context: int | None = None
    max_error: float | None = None

    @property
    def domain(self) -> str:
        return DOMAINS[self.task]


@cache
def all_recipes() -> Mapping[str, Recipe]:
    """Return the recipes by name, with those of one task together."""
    recipes = (
        Recipe(path.stem, **tomllib.loads(path.read_text("utf-8")))
        for path in FOLDER.glob("*.toml")
    )
    in_order = sorted(recipes, key=lambda x: ([*DOMAINS].index(x.task), x.name))
    return {recipe.name: recipe for recipe in in_order}


def recipe_named(name: str) -> Recipe:
    """Return the recipe for NAME or zoo:NAME."""
    name, recipes = name.removeprefix(PREFIX), all_recipes()
    if name not in recipes:
        raise BitlineError(
            f"the library has no model '{name}': {nearest(name, recipes)} (`bitline models` lists "
            "them all)"
        )
    return recipes[name]


def recipe_of(model: object) -> Recipe | None:
    """Return the recipe if this is zoo:NAME. A file of such a name is "./zoo:NAME"."""
    return recipe_named(model) if isinstance(model, str) and model.startswith(PREFIX) else None
