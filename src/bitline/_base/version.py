"""What tells one Bitline from another, so that their figures are never mixed."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path

from bitline._base.entry_points import plugin_sources

_PACKAGE = Path(__file__).parents[1]
_DIGITS = 12


def source_digest(package: Path) -> str:
    """Return a digest of the code and the TOML files in a folder, wherever that folder lies."""
    digest = hashlib.sha256()
    files = (path for kind in ("py", "toml") for path in package.rglob(f"[!.]*.{kind}"))
    for name in sorted(path.relative_to(package).as_posix() for path in files):
        # Read as text, since a checkout on Windows has other line ends.
        digest.update(f"{name}\0{(package / name).read_text('utf-8')}\0".encode())
    return digest.hexdigest()[:_DIGITS]


@cache
def exact_version() -> str:
    """Return a version such as 0.1.0+3f9c2a7d41be, since the number outlasts many commits."""
    # A researcher edits a plug-in and runs the sweep again, so its code counts too.
    plugins = (
        source_digest(path) if path.is_dir() else hashlib.sha256(path.read_bytes()).hexdigest()
        for path in plugin_sources()
    )
    digests = [source_digest(_PACKAGE), *(digest[:_DIGITS] for digest in plugins)]
    return f"{version('bitline')}+{'.'.join(digests)}"
