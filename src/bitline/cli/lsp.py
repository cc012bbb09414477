"""`bitline lsp`: the language server, on standard input and output."""

from typing import Annotated

import typer

from bitline._base.extras import extra
from bitline.studio.streams import claim_streams


def command(
    _: Annotated[
        bool, typer.Option("--stdio", help="Changes nothing: many editors pass this.")
    ] = False,
) -> None:
    extra("pygls.lsp.server", "studio")
    streams = claim_streams()
    from bitline.studio.language.server import serve

    serve(*streams)
