"""Packages that only some work needs."""

from importlib import import_module
from typing import Any

from bitline.errors import BitlineError


def install_hint(name: str) -> str:
    return f"install the extra {name}: in Bitline's folder, run pip install '.[{name}]'"


def extra(module: str, name: str) -> Any:
    """The module, which the extra of that name installs."""
    try:
        return import_module(module)
    except ImportError:
        raise BitlineError(f"this needs {module}: {install_hint(name)}") from None
