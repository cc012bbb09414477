"""The runtime for applications: `open_device`, and the classes of what comes of it."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bitline.hardware.isa.bus import Driver
    from bitline.runtime.device import Device, open_device
    from bitline.runtime.resources import Buffer, LoadedProgram
    from bitline.runtime.streams import Event, Stream

__all__ = ["Buffer", "Device", "Driver", "Event", "LoadedProgram", "Stream", "open_device"]


def __getattr__(name: str) -> Any:
    """Import the runtime on first use, since it imports Numba, which is slow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("bitline.runtime.device"), name)
