"""Quantities as people type and read them."""

import re
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Context

_DIGITS = 4  # of a size
_BYTES = {"b": 1, "kib": 1 << 10, "mib": 1 << 20, "gib": 1 << 30, "tib": 1 << 40}
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400, "w": 7 * 86400, "y": 365 * 86400}


def _split(text: str) -> tuple[float, str] | None:
    match = re.fullmatch(r"\s*([0-9]{1,18}(?:\.[0-9]*)?)\s*([a-z]*)\s*", text.lower())
    return (float(match[1]), match[2]) if match else None


def parse_bytes(text: str) -> int:
    number, unit = _split(text) or (0, "?")
    if unit in ("k", "m", "g", "t", "kb", "mb", "gb", "tb"):
        meant = f"{number:.15g} {unit[0].upper()}iB"
        raise ValueError(f"'{text}' may count in 1000s or 1024s: write '{meant}' or plain bytes")
    if (unit or "b") not in _BYTES:
        raise ValueError(f"'{text}' is no size: write bytes, or a number and KiB, MiB or GiB")
    return round(number * _BYTES[unit or "b"])


def parse_seconds(text: str) -> float:
    number, unit = _split(text) or (0, "?")
    if (unit or "s") not in _SECONDS:
        raise ValueError(f"'{text}' is no time: write a number and one of {', '.join(_SECONDS)}")
    return number * _SECONDS[unit or "s"]


def show_bytes(size_bytes: int, rounding: str = ROUND_HALF_EVEN) -> str:
    for unit in ("TiB", "GiB", "MiB", "KiB"):
        if size_bytes >= _BYTES[unit.lower()]:
            number = Context(_DIGITS, rounding).divide(int(size_bytes), _BYTES[unit.lower()])
            return f"{float(number):g} {unit}"
    return f"{size_bytes} B"


def show_shortage(needed_bytes: int, present_bytes: int) -> tuple[str, str]:
    """Show a need so that the size as printed is enough, and differs from what there is."""
    needed, present = show_bytes(needed_bytes, ROUND_CEILING), show_bytes(present_bytes)
    if needed == present:
        return f"{needed_bytes} B", f"{present_bytes} B"
    return needed, present


def show_seconds(time_s: float) -> str:
    """Show a time in a form that `parse_seconds` reads."""
    unit = next((u for u in ("y", "d", "h", "min") if time_s >= _SECONDS[u]), "s")
    return f"{time_s / _SECONDS[unit]:.6g}{unit}"


def show_figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"


def _prefixed(micros: float, unit: str) -> str:
    """Show millionths of a unit with the largest SI prefix that keeps the number at 1 or more."""
    prefixes = ("", 1e6), ("m", 1e3), ("\N{MICRO SIGN}", 1), ("n", 1e-3)
    fitting = ((prefix, size) for prefix, size in prefixes if micros >= size)
    prefix, size = next(fitting, ("p", 1e-6))
    return f"{show_figure(micros / size)} {prefix}{unit}"


def show_time(time_us: float) -> str:
    return _prefixed(time_us, "s")


def show_joules(energy_uj: float) -> str:
    return _prefixed(energy_uj, "J")
