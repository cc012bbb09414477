"""The language server. Only server.py knows the protocol, and needs the extra `studio`."""
