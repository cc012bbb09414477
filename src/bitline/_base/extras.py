"""Packages that only some work needs."""

import shlex
import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from bitline.errors import BitlineError


def install_hint(name: str) -> str:
    # This Python has Bitline, so its pip adds the extra's packages and looks for no other Bitline.
    command = shlex.join([sys.executable, "-m", "pip", "install", f"bitline[{name}]"])
    if find_spec("pip") is None:  # as in an environment that uv made
        command = f"{shlex.join([sys.executable, '-m', 'ensurepip'])} && {command}"
    return f"install the extra {name}, with {command}"


def extra(module: str, name: str) -> Any:
    """Import a module, or tell the user to install the extra called `name`."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise BitlineError(f"this needs {error.name or module}: {install_hint(name)}") from None
    except ImportError as error:  # for which installing the extra again would change nothing
        raise BitlineError(f"{module} is installed, but cannot be imported: {error}") from None
