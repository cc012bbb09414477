"""Plug-ins, which installed packages register by name.

No path or import string from a chip file or a program is ever loaded, so opening one runs no code
that the user has not installed.
"""

import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from typing import Generic, TypeVar, cast

from bitline.errors import BitlineError, nearest

MAPPERS, DEVICES = "bitline.mappers", "bitline.devices"
Base = TypeVar("Base")
_ARE_HELD_BACK = ContextVar("plug-ins are held back", default=False)


class HeldBack(Exception):
    """An installed plug-in was needed where none may run. The one argument is its name."""


@contextmanager
def no_plugins() -> Iterator[None]:
    """In this block, asking for an installed plug-in raises HeldBack, and imports nothing."""
    token = _ARE_HELD_BACK.set(True)
    try:
        yield
    finally:
        _ARE_HELD_BACK.reset(token)


@dataclass(frozen=True)
class Registry(Generic[Base]):
    """A registry finds one kind of plug-in: a built-in class, or one of an entry-point group."""

    what: str  # as messages name it
    group: str
    base: type
    built_in: Mapping[str, type[Base]]
    # Each search reads every installed package's metadata, and a sweep asks for each point.
    _found: dict[str, type[Base]] = field(default_factory=dict)

    def names(self) -> list[str]:
        return list(dict.fromkeys([*self.built_in, *sorted(entry_points(group=self.group).names)]))

    def find(self, name: str) -> type[Base]:
        if name in self.built_in:
            return self.built_in[name]
        if name not in self._found:
            self._found[name] = self._load(name)
        return self._found[name]

    def _load(self, name: str) -> type[Base]:
        """Import the one class that is registered under this name, and check its base."""
        entries = {entry.value: entry for entry in entry_points(group=self.group, name=name)}
        if not entries:
            raise BitlineError(
                f"unknown {self.what} '{name}': {nearest(name, self.names())} (if it is a plug-in, "
                f"install the package that registers it in the entry-point group {self.group})"
            )
        if len(entries) > 1:
            raise BitlineError(
                f"the {self.what} '{name}' is registered by {' and '.join(sorted(entries))}: "
                "uninstall all but one"
            )
        if _ARE_HELD_BACK.get():
            raise HeldBack(name)
        ((target, entry),) = entries.items()
        with self.blaming(name):
            plugin = entry.load()
        if not (isinstance(plugin, type) and issubclass(plugin, self.base)):
            raise BitlineError(
                f"the {self.what} '{name}' is {target}, which is no subclass of "
                f"bitline.plugins.{self.base.__name__}"
            )
        return cast(type[Base], plugin)

    @contextmanager
    def blaming(self, name: str) -> Iterator[None]:
        """Turn an exception in a plug-in's code into an error that names it, and the line."""
        try:
            yield
        except Exception as error:
            if name in self.built_in or isinstance(error, BitlineError):
                raise
            if isinstance(error, SyntaxError):  # no frame is in the file, but its text names it
                raise BitlineError(f"the {self.what} '{name}' cannot be read: {error}") from error
            frames = traceback.extract_tb(error.__traceback__)
            package = Path(__file__).parents[1]
            plugin_frames = [
                frame for frame in frames if package not in Path(frame.filename).parents
            ]
            last = (plugin_frames or frames)[-1]
            raise BitlineError(
                f"the {self.what} '{name}' failed at {last.filename}, line {last.lineno}: {error!r}"
            ) from error


def plugin_sources() -> list[Path]:
    """Return the folder, or the lone file, of each installed plug-in. None of them is imported."""
    entries = (entry for group in (MAPPERS, DEVICES) for entry in entry_points(group=group))
    sources = []
    for package in sorted({entry.module.partition(".")[0] for entry in entries}):
        if (spec := find_spec(package)) and spec.origin:
            origin = Path(spec.origin)
            sources.append(origin.parent if spec.submodule_search_locations else origin)
    return sources
