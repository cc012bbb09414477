"""Checking files beside the server's loop, so that hover and completion never wait for a check."""

import threading
import time
import traceback
from collections.abc import Callable, Mapping

from bitline._base.files import unsaved
from bitline.studio.language import services
from bitline.studio.language.text import Document, Problem

_PAUSE_SECONDS = 0.1  # in which more keys may be typed


class Checker:
    """A checker has one thread, which takes the latest text of each file that was asked for."""

    def __init__(
        self,
        documents: Mapping[str, Document],
        report: Callable[[str, Document, list[Problem]], None],
    ) -> None:
        self._documents, self._report = documents, report
        self._wanted: dict[str, None] = {}
        self._changed = threading.Condition()
        threading.Thread(target=self._work, daemon=True).start()

    def ask(self, *uris: str) -> None:
        with self._changed:
            self._wanted |= dict.fromkeys(uris)
            self._changed.notify()

    def _work(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._wanted)
            time.sleep(_PAUSE_SECONDS)
            with self._changed:
                uris, self._wanted = self._wanted, {}
            for uri in uris:
                documents = dict(self._documents)
                if document := documents.get(uri):
                    with unsaved({x.path: x.text for x in documents.values()}):
                        self._report(uri, document, _problems(document))


def _problems(document: Document) -> list[Problem]:
    try:
        return services.problems(document)
    except Exception as error:  # a bug in one check must not end all later ones
        traceback.print_exc()
        message = f"Bitline did not expect this error: please report it as a bug: {error!r}"
        return [Problem(document.whole(0), message, "warning")]
