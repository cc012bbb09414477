"""The Debug Adapter Protocol's messages, as bytes."""

import json
from collections.abc import Iterator
from typing import Any, BinaryIO

from bitline.errors import BitlineError

Message = dict[str, Any]
_MAX_HEADER_BYTES, _MAX_MESSAGE_BYTES = 1 << 10, 1 << 26


def messages(incoming: BinaryIO) -> Iterator[Message]:
    """Yield the editor's messages, until its stream ends."""
    length = b""
    while line := incoming.readline(_MAX_HEADER_BYTES):
        name, _, value = line.partition(b":")
        if name.lower() == b"content-length":
            length = value.strip()
        if line.strip():
            continue
        if not length.isdigit() or int(length) > _MAX_MESSAGE_BYTES:
            raise BitlineError("this is for an editor to start: a message needs a Content-Length")
        try:
            message = json.loads(incoming.read(int(length)))
        except (ValueError, RecursionError):
            message = None
        if not isinstance(message, dict):
            raise BitlineError("the editor's message is no JSON object")
        length = b""
        yield message


class Outbox:
    """An outbox holds events back until the response to the request that caused them."""

    def __init__(self, outgoing: BinaryIO) -> None:
        self._outgoing = outgoing
        self._sent = 0
        self._events: list[Message] = []

    def _send(self, message: Message) -> None:
        self._sent += 1
        data = json.dumps({"seq": self._sent} | message).encode()
        self._outgoing.write(b"Content-Length: %d\r\n\r\n%s" % (len(data), data))
        self._outgoing.flush()

    def event(self, name: str, **body: object) -> None:
        self._events.append({"type": "event", "event": name, "body": body})

    def say(self, text: object, category: str = "console") -> None:
        self.event("output", category=category, output=f"{text}\n")

    def respond(self, request: Message, body: Message, error: str | None = None) -> None:
        head = {"request_seq": request.get("seq", 0), "command": request.get("command", "")}
        outcome = {"success": error is None} | ({} if error is None else {"message": error})
        self._send({"type": "response", **head, **outcome, "body": body})

    def flush(self) -> None:
        while self._events:
            self._send(self._events.pop(0))
