"""Rotary positions: their frequencies under each kind of scaling, and their table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import ceil, floor, log, pi, sqrt
from typing import Any

import numpy as np

from bitline._base.types import Array
from bitline.compiler.llm.config import Rope
from bitline.compiler.llm.config_keys import Keys, check_keys, names
from bitline.compiler.llm.values import flag, positive
from bitline.errors import BitlineError

_TRAINED = "original_max_position_embeddings"
_OF_ALL = f"rope_type type rope_theta factor low_freq_factor high_freq_factor {_TRAINED}"


@dataclass(frozen=True)
class _Given:
    """This is one table of `rope_parameters`, with what the rest of the configuration adds."""

    table: Mapping[str, Any]
    theta: float
    plain: Array  # the frequencies without scaling
    trained: float  # the positions that the model had before it was stretched
    positions: int

    def real(self, key: str, usual: float | None = None) -> float:
        return positive(key, self.table.get(key) or usual)

    @property
    def stretch(self) -> float:
        return self.real("factor", self.positions / self.trained)


def _unscaled(given: _Given) -> Rope:
    return Rope(tuple(given.plain.tolist()))


def _linear(given: _Given) -> Rope:
    return Rope(tuple((given.plain / given.real("factor")).tolist()))


def _blended(given: _Given, kept: Array, factor: float) -> tuple[float, ...]:
    """Return frequencies of which the slow are stretched and the fast kept, each by its share."""
    return tuple((given.plain * (kept + (1 - kept) / factor)).tolist())


def _llama3(given: _Given) -> Rope:
    low, high = given.real("low_freq_factor"), given.real("high_freq_factor")
    if low > high:
        raise BitlineError("config.json: low_freq_factor must not be above high_freq_factor")
    kept = np.interp(given.plain * given.trained / (2 * pi), [low, high], [0, 1])
    return Rope(_blended(given, kept, given.real("factor")))


def _yarn(given: _Given) -> Rope:
    pairs, factor = len(given.plain), given.stretch
    if given.theta == 1:
        raise BitlineError("config.json: yarn needs a rope_theta other than 1")

    def pair_with(turns: float) -> float:
        return pairs * log(given.trained / (turns * 2 * pi)) / log(given.theta)

    def loudness(weight: float) -> float:
        return 1 + 0.1 * weight * log(max(factor, 1))

    low, high = pair_with(given.real("beta_fast", 32)), pair_with(given.real("beta_slow", 1))
    if flag("truncate", given.table.get("truncate", True)):
        low, high = floor(low), ceil(high)
    low, high = max(low, 0), min(high, 2 * pairs - 1)
    kept = 1 - np.clip((np.arange(pairs) - low) / (high - low or 0.001), 0, 1)
    usual = loudness(1)
    if given.table.get("mscale") and given.table.get("mscale_all_dim"):
        usual = loudness(given.real("mscale")) / loudness(given.real("mscale_all_dim"))
    return Rope(_blended(given, kept, factor), given.real("attention_factor", usual))


def _longrope(given: _Given) -> Rope:
    def divided(key: str) -> tuple[float, ...]:
        factors, count = given.table.get(key), len(given.plain)
        if not isinstance(factors, list) or len(factors) != count:
            raise BitlineError(f"config.json: {key} must be a list of {count} numbers")
        return tuple((given.plain / [positive(key, x) for x in factors]).tolist())

    usual = sqrt(1 + log(max(given.stretch, 1)) / log(max(given.trained, 2)))
    amplitude = given.real("attention_factor", usual)
    return Rope(divided("short_factor"), amplitude, divided("long_factor"), int(given.trained))


# Each kind, with the keys that it alone has.
_KINDS: dict[str, tuple[Callable[[_Given], Rope], str]] = {
    "default": (_unscaled, ""),
    "linear": (_linear, ""),
    "dynamic": (_unscaled, ""),  # which changes nothing within the model's own context
    "llama3": (_llama3, ""),
    "yarn": (_yarn, "attention_factor beta_fast beta_slow mscale mscale_all_dim truncate"),
    "longrope": (_longrope, "attention_factor short_factor long_factor"),
}


def read_rope(
    table: Mapping[str, Any],
    settings: Mapping[str, Any],
    usual_theta: object,
    head_width: int,
    may_be_partial: bool,
) -> Rope:
    """Return the rotary positions that a table of `rope_parameters` describes."""
    named = str(table.get("rope_type") or table.get("type") or "default")
    if (kind := settings["rope_types"].get(named, named)) not in _KINDS:
        raise BitlineError(f"rope scaling {kind!r:.60} is not supported: {', '.join(_KINDS)} are")
    make, own = _KINDS[kind]
    partial = "partial_rotary_factor"
    if may_be_partial:
        keys = Keys(names(_OF_ALL, own, partial), frozenset(), {})
    else:
        keys = Keys(names(_OF_ALL, own), frozenset(), {partial: (1,)})
    check_keys(table, keys, "config.json: the rope's table")
    turned = int(head_width * positive(partial, table.get(partial) or settings[partial]))
    if turned % 2 or not 0 < turned <= head_width:
        raise BitlineError(
            f"rotary positions turn pairs within a head, and not {turned} of its {head_width}"
        )
    theta = positive("rope_theta", table.get("rope_theta") or usual_theta)
    positions = settings["max_position_embeddings"]
    trained = positive(_TRAINED, settings.get(_TRAINED) or table.get(_TRAINED) or positions)
    plain = theta ** -(np.arange(0, turned, 2) / turned)
    return make(_Given(table, theta, plain, trained, positions))


def rotations(rope: Rope, context: int, is_long: bool) -> Array:
    """Return [context, 2, turned]: the factors of a head, and of it with its halves swapped."""
    frequencies = rope.long_frequencies if is_long and rope.long_from else rope.frequencies
    angles = np.outer(np.arange(context), frequencies)
    cos, sin = rope.amplitude * np.cos(angles), rope.amplitude * np.sin(angles)
    return np.stack([np.hstack([cos, cos]), np.hstack([-sin, sin])], axis=1).astype(np.float32)
