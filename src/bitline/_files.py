"""Reading and writing users' files, with errors that name the file."""

import os
import secrets
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from bitline.errors import BitlineError

PathLike = str | os.PathLike[str]
_MAX_TOML_BYTES = 1 << 20


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise BitlineError(f"expected a file's path, not {path!r:.60}")


def read_bytes(path: PathLike, limit_bytes: int) -> bytes:
    _check_path(path)
    try:
        if not Path(path).is_file():
            problem = "it is not a file" if Path(path).exists() else "there is no such file"
            raise BitlineError(f"cannot read {path}: {problem}")
        if (size := Path(path).stat().st_size) > limit_bytes:
            raise BitlineError(f"{path} has {size:,} bytes, and the limit is {limit_bytes:,}")
        return Path(path).read_bytes()
    except OSError as error:
        raise BitlineError(f"cannot read {path}: {error.strerror}") from None


def read_text(path: PathLike, limit_bytes: int) -> str:
    try:
        return read_bytes(path, limit_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BitlineError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def read_toml(path: PathLike) -> dict[str, Any]:
    try:
        return tomllib.loads(read_text(path, _MAX_TOML_BYTES))
    except tomllib.TOMLDecodeError as error:
        raise BitlineError(f"{path} is not valid TOML: {error}") from None
    except (RecursionError, ValueError):
        raise BitlineError(f"{path} nests too deeply or holds too long a number") from None


def make_folder(path: PathLike) -> None:
    _check_path(path)
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BitlineError(f"cannot make the folder {path}: {error.strerror}") from None


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete, so a failure loses nothing."""
    _check_path(path)
    target = Path(os.path.realpath(path))
    draft = target.parent / f".bitline-{secrets.token_hex(6)}.tmp"
    try:
        if target.exists() and not target.is_file():  # a device or a pipe cannot be replaced
            with open(target, "wb") as file:
                yield file
            return
        with open(draft, "xb") as file:
            try:
                yield file
                file.close()
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise BitlineError(f"cannot write {path}: {error.strerror}") from None
