"""`bitline dap`: the debug adapter, on standard input and output."""

from bitline.studio.streams import claim_streams


def command() -> None:
    streams = claim_streams()
    from bitline.cli.debug import open_debugger
    from bitline.studio.adapter.server import serve

    serve(*streams, open_debugger)
