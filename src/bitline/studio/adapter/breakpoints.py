"""An editor's breakpoints, which it may set before the program is launched."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import count

from bitline.debugger.control import Breakpoint
from bitline.errors import BitlineError
from bitline.studio.adapter.session import Session
from bitline.studio.adapter.wire import Message

# It gives the debugger's breakpoint and what the editor is told of it, or raises why it cannot.
Maker = Callable[[], tuple[Breakpoint, Message]]
_LACKING = {"condition": "condition", "hitCondition": "hit count", "logMessage": "log message"}


def if_plain(asked: Message, make: Maker) -> Maker:
    """Refuse a breakpoint that asks for more than a place, since it would stop at wrong times."""

    def checked() -> tuple[Breakpoint, Message]:
        for key, what in _LACKING.items():
            if asked.get(key):
                raise BitlineError(f"a breakpoint can have no {what}, so this one is not set")
        return make()

    return checked


@dataclass
class _Wish:
    id: int
    make: Maker
    number: int | None = None  # in the debugger


class Breakpoints:
    """An editor always replaces a whole group: those of one file, on layers, or on buffers."""

    def __init__(self) -> None:
        self._groups: dict[str, list[_Wish]] = {}
        self._ids = count(1)

    def _set(self, wish: _Wish, session: Session | None) -> Message:
        unverified = {"id": wish.id, "verified": False}
        if session is None:
            return unverified | {"reason": "pending", "message": "the program is not launched yet"}
        try:
            point, described = wish.make()
        except BitlineError as error:
            return unverified | {"reason": "failed", "message": str(error)}
        wish.number = session.debugger.control.add(point)
        session.ids[wish.number] = wish.id
        return {"id": wish.id, "verified": True} | described

    def replace(self, group: str, makers: list[Maker], session: Session | None) -> Message:
        for wish in self._groups.get(group, []):
            if session and wish.number:
                session.debugger.control.breakpoints.pop(wish.number, None)
        self._groups[group] = [_Wish(next(self._ids), make) for make in makers]
        return {"breakpoints": [self._set(wish, session) for wish in self._groups[group]]}

    def launched(self, session: Session) -> Iterator[Message]:
        """Set the breakpoints that came before the launch."""
        return (self._set(wish, session) for group in self._groups.values() for wish in group)
