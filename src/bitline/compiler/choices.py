"""Users' choices for a compile: its aim, and precision by layer."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

from pydantic import TypeAdapter, ValidationError

from bitline._arguments import one_of, whole
from bitline._files import PathLike, read_text, read_toml
from bitline.compiler.plan.aim import Aim, Goal, Strategy
from bitline.compiler.plan.plan import Plan
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.load import flatten

_KEYS = ("precision",)
_SWITCHES = ("multi-point",)
_MAX_EFFORT = 1000
_MAX_PLAN_BYTES = 1 << 28


def _read_plan(path: PathLike) -> Plan:
    try:
        return TypeAdapter(Plan).validate_json(read_text(path, _MAX_PLAN_BYTES))
    except ValidationError as error:
        first = error.errors()[0]
        where = "".join(f"[{part!r}]" for part in first["loc"])
        raise BitlineError(
            f"{path} is no Plan: {where}{': ' * bool(where)}{first['msg']}"
        ) from None


def make_aim(
    goal: str,
    strategy: str,
    effort: int,
    plan: PathLike | None,
    enable: Sequence[str],
    disable: Sequence[str],
) -> Aim:
    on, off = (
        {
            one_of("switch", name, _SWITCHES)
            for name in ([names] if isinstance(names, str) else names)
        }
        for names in (enable, disable)
    )
    if on & off:
        raise BitlineError(f"'{min(on & off)}' is both enabled and disabled")
    return Aim(
        one_of("goal", goal, get_args(Goal)),
        one_of("strategy", strategy, get_args(Strategy)),
        whole("effort", effort, 1, _MAX_EFFORT),
        True if "multi-point" in on else False if "multi-point" in off else None,
        None if plan is None else _read_plan(plan),
    )


def precisions(layers: PathLike | Mapping[str, Mapping[str, Any]] | None) -> dict[str, str]:
    """A name with dots in it may be written with or without quotes."""
    if layers is None:
        return {}
    source, table = (
        ("layers", layers) if isinstance(layers, Mapping) else (layers, read_toml(layers))
    )
    chosen = {}
    for dotted, value in flatten(table):
        layer, _, key = dotted.rpartition(".")
        if not layer:
            raise BitlineError(f'{source}: write ["{key}"] and under it precision = "{value}"')
        if key not in _KEYS:
            raise BitlineError(
                f"{source}: unknown key '{key}' for '{layer}': {nearest(key, _KEYS)}"
            )
        chosen[layer] = str(value)
    return chosen
