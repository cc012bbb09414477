"""What the built-in operators share: checks of their operands, and ways to cut up work."""

import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from bitline.errors import BitlineError, BitlineWarning
from bitline.kernel._build.builder import Kernel


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def tile_room_bytes(shared_bytes: int) -> int:
    """Return the part of `shared` that tiles may take.

    The rest is for scratch and small buffers. Three quarters is a tuned guess.
    """
    return shared_bytes * 3 // 4


def even(length: int, most: int) -> int:
    """Return the size of the fewest equal parts of `length` that are at most `most`."""
    return ceil_div(length, ceil_div(length, max(most, 1)))


def share(k: Kernel, count: int) -> range:
    """Return this core's items. No core has more than one more than another."""
    return range(ceil_div(k.core * count, k.cores), ceil_div((k.core + 1) * count, k.cores))


def tiles(items: range, size: int) -> Iterator[slice]:
    return (slice(first, min(first + size, items.stop)) for first in items[::size])


def need(condition: object, problem: str) -> None:
    if not condition:
        raise BitlineError(problem)


def padded(name: str, role: str, given: Sequence[Any], least: int, most: int) -> list[Any]:
    """Check an operator's tensors, and return them with None for each optional one left out."""
    count = f"{least} to {most}" if most > least else least
    need(least <= len(given) <= most, f"{name} takes {count} {role}s, and has {len(given)}")
    for place, x in enumerate(given):
        is_tensor = hasattr(x, "shape") and getattr(x, "value", None) is None
        need(
            is_tensor or (x is None and place >= least),
            f"{role} {place} of {name} must be a tensor",
        )
        need(x is None or x.size, f"{role} {place} of {name} has no elements")
    return [*given, *[None] * (most - len(given))]


def known_attrs(name: str, attrs: dict[str, Any], known: Sequence[str]) -> None:
    for key in sorted(attrs.keys() - known):
        message = f"{name} ignores the attribute '{key}': it has {', '.join(known)}"
        warnings.warn(message, BitlineWarning, stacklevel=1)


def field(k: Kernel, name: str, most: int | None = None) -> int:
    """Return a field of the tiling data after checking it, since anyone may have written it."""
    value = k.tiling[name]
    need(
        isinstance(value, int) and value > 0, f"the tiling's {name} is {value}, and must be above 0"
    )
    need(
        most is None or value <= most, f"the tiling's {name} is {value}, past the operands' {most}"
    )
    return int(value)
