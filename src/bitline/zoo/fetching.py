"""Taking a program from a folder that `models build` wrote, on a disk or a web server.

A file stays in memory until it has passed every check, so a failure writes nothing.
"""

import os
import re
from http.client import HTTPException
from pathlib import Path
from urllib import request
from urllib.error import HTTPError, URLError
from urllib.parse import urlsplit

import bitline
from bitline._base.files import read_bytes
from bitline._base.progress import report
from bitline.errors import BitlineError, nearest
from bitline.hardware.chip.keys import describe, flatten
from bitline.hardware.chip.schema import Chip
from bitline.zoo import index

_TIMEOUT_S = 30  # of silence from the server
_CHUNK_BYTES = 1 << 20
_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+://")


def _web_opener() -> request.OpenerDirector:
    """Return an opener for HTTP and HTTPS alone. urllib's own would follow a redirect to FTP."""
    opener = request.OpenerDirector()
    for handler in (
        request.ProxyHandler(),
        request.HTTPHandler(),
        request.HTTPSHandler(),
        request.HTTPRedirectHandler(),
        request.HTTPDefaultErrorHandler(),
        request.HTTPErrorProcessor(),
        request.UnknownHandler(),
    ):
        opener.add_handler(handler)
    return opener


def _downloaded(url: str, limit_bytes: int) -> bytes:
    data = bytearray()
    try:
        with _web_opener().open(url, timeout=_TIMEOUT_S) as response:
            promised = response.length or 0
            while len(data) <= limit_bytes and (chunk := response.read(_CHUNK_BYTES)):
                data += chunk
                report("Downloading, in MiB", len(data) >> 20, promised >> 20)
    except HTTPError as error:
        error.close()
        raise BitlineError(f"cannot download {url}: {error.code} {error.reason}") from None
    except (OSError, HTTPException, ValueError) as error:
        cause = error.reason if isinstance(error, URLError) else error
        raise BitlineError(f"cannot download {url}: {cause}") from None
    if len(data) > limit_bytes:
        raise BitlineError(f"{url} has more than the {limit_bytes:,} bytes that it may have")
    if len(data) < promised:
        raise BitlineError(
            f"the download of {url} was cut short, at {len(data):,} of {promised:,} bytes"
        )
    return bytes(data)


def _place(source: str, name: str) -> str:
    """Return where a file of the folder is. The folder may be given by its index."""
    if not _URL.match(source):
        folder = Path(source)
        return str((folder.parent if folder.name == index.NAME else folder) / name)
    try:
        parts = urlsplit(source)
    except ValueError as error:
        raise BitlineError(f"{source} is no URL: {error}") from None
    if parts.scheme not in ("http", "https"):
        raise BitlineError(f"--from takes a folder, or an http or https URL, and not {source}")
    folder_path = parts.path.removesuffix(f"/{index.NAME}").rstrip("/")
    return parts._replace(path=f"{folder_path}/{name}", fragment="").geturl()


def _read(place: str, limit_bytes: int) -> bytes:
    return _downloaded(place, limit_bytes) if _URL.match(place) else read_bytes(place, limit_bytes)


def entries_at(source: str) -> list[index.Entry]:
    if not _URL.match(source) and not os.path.exists(source):
        raise BitlineError(f"there is no folder {source}. A URL starts with http:// or https://")
    place = _place(source, index.NAME)
    return index.read_index(_read(place, index.MAX_BYTES), place)


def _entry_for(source: str, model: str, chip: Chip) -> index.Entry:
    entries = entries_at(source)
    if not (of_model := [entry for entry in entries if entry.model == model]):
        hint = nearest(model, {entry.model for entry in entries}) if entries else "it is empty"
        raise BitlineError(f"{source} has no model '{model}': {hint}")
    wanted = index.chip_digest(chip)
    if found := next((entry for entry in of_model if entry.chip_sha256 == wanted), None):
        return found
    chips = sorted({entry.chip for entry in of_model})
    if chip.name in chips:
        raise BitlineError(
            f"{source} has {model} for a chip called {chip.name}, but its keys differ from this "
            "one's: give the chip file or the --set flags that it was built with, or leave out "
            "--from to compile"
        )
    raise BitlineError(
        f"{source} has {model} for {', '.join(chips)}, and not for {chip.name}: leave out --from "
        "to compile it"
    )


def _check_is_for(program: bitline.Program, model: str, chip: Chip, place: str) -> None:
    """Ask the program itself what it is, since an index can be wrong."""
    theirs, ours = (dict(flatten(describe(each))) for each in (program._binary.chip, chip))
    if key := next((key for key in ours | theirs if theirs.get(key) != ours.get(key)), None):
        raise BitlineError(
            f"{place} is for another chip: its {key} is {theirs.get(key)}, and not {ours.get(key)}"
        )
    if program._card is None or program._card.model != model:
        raise BitlineError(f"{place} is not the library's {model}, though the index says so")


def intact_bytes(source: str, entry: index.Entry) -> bytes:
    """Return the file of an entry, or refuse it if it is not the one that was indexed."""
    place = _place(source, entry.file)
    data = _read(place, entry.size_bytes)
    if len(data) < entry.size_bytes:
        raise BitlineError(
            f"{place} is cut short: it has {len(data):,} of its {entry.size_bytes:,} bytes"
        )
    if index.digest(data) != entry.sha256:
        raise BitlineError(f"{place} has been changed: its checksum is not the index's")
    return data


def fetched(source: str, model: str, chip: Chip) -> bitline.Program:
    """Return the folder's program for this model and exactly this chip."""
    entry = _entry_for(source, model, chip)
    data, place = intact_bytes(source, entry), _place(source, entry.file)
    try:
        program = bitline.Program(data)
    except BitlineError as error:
        raise BitlineError(f"cannot load {place}: {error}") from None
    _check_is_for(program, model, chip, place)
    return program
