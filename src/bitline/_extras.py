"""Packages that only some work needs."""

import shlex
import sys
from importlib import import_module
from typing import Any

from bitline.errors import BitlineError


def install_hint(name: str) -> str:
    # This Python has Bitline, so its pip adds the extra's packages and looks for no other Bitline.
    command = shlex.join([sys.executable, "-m", "pip", "install", f"bitline[{name}]"])
    return f"install the extra {name}, with {command}"


def extra(module: str, name: str) -> Any:
    """The module, which the extra of that name installs."""
    try:
        return import_module(module)
    except ImportError:
        raise BitlineError(f"this needs {module}: {install_hint(name)}") from None
