"""The Language Server Protocol, on pygls."""

import asyncio
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from lsprotocol import types
from pygls.lsp.server import LanguageServer
from pygls.protocol import LanguageServerProtocol, lsp_method
from pygls.uris import to_fs_path

from bitline._base.files import unsaved
from bitline.studio.language import services
from bitline.studio.language.checker import Checker
from bitline.studio.language.text import LINE_END, Document, Problem, Span

Answer = TypeVar("Answer")
_SEVERITIES = {
    "error": types.DiagnosticSeverity.Error,
    "warning": types.DiagnosticSeverity.Warning,
    "note": types.DiagnosticSeverity.Information,
}


def _markdown(text: str) -> types.MarkupContent:
    return types.MarkupContent(types.MarkupKind.Markdown, text)


class _Protocol(LanguageServerProtocol):
    @lsp_method(types.TEXT_DOCUMENT_DID_CHANGE)
    def lsp_text_document__did_change(self, params: types.DidChangeTextDocumentParams) -> Any:
        """Leave edits to `_Editor`. pygls ends a line at U+2028 too, which no editor does."""
        yield self.fm.features[types.TEXT_DOCUMENT_DID_CHANGE], (params,), None


class _Editor:
    """This keeps the open files, and converts between their places and the protocol's."""

    def __init__(self, server: LanguageServer) -> None:
        self._server = server
        self._documents: dict[str, Document] = {}
        self._versions: dict[str, int] = {}
        self._published: dict[str, tuple[int, list[Problem]]] = {}
        self._checker: Checker | None = None

    def _units(self, text: str) -> int:
        """Return a text's length as the editor counts it, which is mostly in UTF-16."""
        return (
            len(text)
            if text.isascii()
            else self._server.workspace.position_codec.client_num_units(text)
        )

    def _place(self, document: Document, position: types.Position) -> tuple[int, int]:
        lines = document.source_lines
        if position.line >= len(lines):
            return len(lines) - 1, len(lines[-1])
        units = 0
        for column, character in enumerate(lines[position.line]):
            if units >= position.character:
                return position.line, column
            units += self._units(character)
        return position.line, len(lines[position.line])

    def _range(self, document: Document, span: Span) -> types.Range:
        text = document.source_lines[span.line]
        return types.Range(*(types.Position(span.line, self._units(text[:n])) for n in span[1:]))

    def _check(self, *uris: str) -> None:
        if self._checker is None:
            loop = asyncio.get_running_loop()

            def report(uri: str, document: Document, problems: list[Problem]) -> None:
                loop.call_soon_threadsafe(self._publish, uri, document, problems)

            self._checker = Checker(self._documents, report)
        self._checker.ask(*uris)

    def _check_with_dependents(self, uri: str, path: Path) -> None:
        """Check a file, and those that name it, as one chip file does another."""
        self._check(uri, *(other for other, x in self._documents.items() if path.name in x.source))

    def _publish(self, uri: str, document: Document, problems: list[Problem]) -> None:
        if self._documents.get(uri) is not document:  # a check of the newer text is on its way
            return
        if self._published.get(uri) == (self._versions[uri], problems):
            return
        self._published[uri] = self._versions[uri], problems
        diagnostics = [self._diagnostic(uri, document, problem) for problem in problems]
        self._server.text_document_publish_diagnostics(
            types.PublishDiagnosticsParams(uri, diagnostics, self._versions[uri])
        )

    def _diagnostic(self, uri: str, document: Document, problem: Problem) -> types.Diagnostic:
        related = [
            types.DiagnosticRelatedInformation(
                types.Location(uri, self._range(document, span)), text
            )
            for span, text in problem.related
        ]
        return types.Diagnostic(
            self._range(document, problem.span),
            problem.message,
            _SEVERITIES[problem.severity],
            source="bitline",
            related_information=related or None,
        )

    def opened(self, params: types.DidOpenTextDocumentParams) -> None:
        item = params.text_document
        path = Path(to_fs_path(item.uri) or item.uri.rpartition(":")[2]).absolute()
        self._documents[item.uri] = Document(path, item.text, item.language_id)
        self._versions[item.uri] = item.version
        self._published.pop(item.uri, None)
        self._check_with_dependents(item.uri, path)

    def changed(self, params: types.DidChangeTextDocumentParams) -> None:
        uri = params.text_document.uri
        if (document := self._documents.get(uri)) is None:
            return
        for change in params.content_changes:
            text = change.text
            if isinstance(change, types.TextDocumentContentChangePartial):
                starts = [0, *(end.end() for end in LINE_END.finditer(document.source))]
                ends = (self._place(document, x) for x in (change.range.start, change.range.end))
                first, stop = (starts[line] + column for line, column in ends)
                text = document.source[:first] + text + document.source[stop:]
            document = Document(document.path, text, document.language)
        self._documents[uri], self._versions[uri] = document, params.text_document.version
        self._published.pop(uri, None)
        self._check_with_dependents(uri, document.path)

    def closed(self, params: types.DidCloseTextDocumentParams) -> None:
        uri = params.text_document.uri
        if document := self._documents.pop(uri, None):
            self._server.text_document_publish_diagnostics(types.PublishDiagnosticsParams(uri, []))
            self._check_with_dependents(uri, document.path)

    def files_changed(self, _: object) -> None:
        """Check everything again, since a program or a file that others name may be new."""
        self._check(*self._documents)

    def _ask(
        self, service: Callable[[Document, int, int], Answer], params: Any
    ) -> tuple[Document, Answer]:
        document = self._documents.get(params.text_document.uri, Document(Path(), ""))
        with unsaved({x.path: x.text for x in self._documents.values()}):
            return document, service(document, *self._place(document, params.position))

    def hover(self, params: types.HoverParams) -> types.Hover | None:
        text = self._ask(services.hover, params)[1]
        return types.Hover(_markdown(text)) if text else None

    def completion(self, params: types.CompletionParams) -> types.CompletionList:
        document, found = self._ask(lambda *place: [*services.suggestions(*place)], params)
        kinds = types.CompletionItemKind
        items = [
            types.CompletionItem(
                x.label,
                kind=kinds.EnumMember if x.is_value else kinds.Property,
                detail=x.detail or None,
                documentation=_markdown(x.meaning) if x.meaning else None,
                filter_text=x.text,
                text_edit=types.TextEdit(self._range(document, x.span), x.text),
            )
            for x in found
        ]
        return types.CompletionList(is_incomplete=False, items=items)

    def places(
        self, service: Callable[[Document, int, int], list[Span]], params: Any
    ) -> list[types.Location]:
        document, spans = self._ask(service, params)
        return [types.Location(params.text_document.uri, self._range(document, x)) for x in spans]


def serve(incoming: BinaryIO, outgoing: BinaryIO) -> None:
    """Answer an editor until it leaves."""
    server = LanguageServer("bitline", version("bitline"), protocol_cls=_Protocol)
    editor = _Editor(server)

    def on(method: str, handle: Callable[[Any], object], options: object = None) -> None:
        server.feature(method, options)(lambda params: handle(params))  # pygls takes no method

    on(types.TEXT_DOCUMENT_DID_OPEN, editor.opened)
    on(types.TEXT_DOCUMENT_DID_CHANGE, editor.changed)
    on(types.TEXT_DOCUMENT_DID_CLOSE, editor.closed)
    on(types.TEXT_DOCUMENT_DID_SAVE, editor.files_changed)
    on(types.WORKSPACE_DID_CHANGE_WATCHED_FILES, editor.files_changed)
    on(types.TEXT_DOCUMENT_HOVER, editor.hover)
    on(types.TEXT_DOCUMENT_DEFINITION, partial(editor.places, services.writers))
    on(types.TEXT_DOCUMENT_REFERENCES, partial(editor.places, services.uses))
    triggers = types.CompletionOptions(trigger_characters=[*".=[(\"'"])
    on(types.TEXT_DOCUMENT_COMPLETION, editor.completion, triggers)
    server.start_io(incoming, outgoing)
