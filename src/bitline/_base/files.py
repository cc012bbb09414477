"""Reading and writing users' files, with errors that name the file."""

import os
import re
import secrets
import shutil
import stat
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import IO, Any

from bitline._base.outputs import check_input
from bitline.errors import BitlineError

PathLike = str | os.PathLike[str]
_MAX_TOML_BYTES = 1 << 20
_MAX_TOML_DEPTH = 100
# tomllib's time grows with the square of a key's parts.
_LONG_KEY = re.compile(
    r"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+)"""
    f"{{{_MAX_TOML_DEPTH}}}"
)
_UNSAVED: ContextVar[dict[str, str]] = ContextVar("unsaved texts")


@contextmanager
def unsaved(texts: Mapping[Path, str]) -> Iterator[None]:
    """In this block, `read_text` takes an editor's texts in place of those files."""
    token = _UNSAVED.set(_UNSAVED.get({}) | {os.path.realpath(k): x for k, x in texts.items()})
    try:
        yield
    finally:
        _UNSAVED.reset(token)


def _check_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise BitlineError(f"expected a file's path, not {path!r:.60}")


def read_bytes(path: PathLike, limit_bytes: int) -> bytes:
    """Return a file's bytes. A missing file, or one over the limit, is an error that names it."""
    _check_path(path)
    check_input(path)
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
    _check_path(path)
    if (texts := _UNSAVED.get({})) and os.path.realpath(path) in texts:
        return texts[os.path.realpath(path)]
    try:
        return read_bytes(path, limit_bytes).decode("utf-8-sig")
    except UnicodeDecodeError:
        raise BitlineError(f"{path} is not UTF-8 text: save it as UTF-8") from None


def _nests_deeply(table: dict[str, Any]) -> bool:
    level: list[Any] = [table]
    for _ in range(_MAX_TOML_DEPTH + 1):
        inner = (x.values() if isinstance(x, dict) else x for x in level)
        level = [x for items in inner for x in items if isinstance(x, dict | list)]
    return bool(level)


def read_toml(path: PathLike) -> dict[str, Any]:
    """Return a TOML file's table, and refuse one that nests too deeply to parse safely."""
    text = read_text(path, _MAX_TOML_BYTES)
    try:
        if not _LONG_KEY.search(text) and not _nests_deeply(table := tomllib.loads(text)):
            return table
    except tomllib.TOMLDecodeError as error:
        raise BitlineError(f"{path} is not valid TOML: {error}") from None
    except ValueError:
        raise BitlineError(f"{path} holds too long a number") from None
    except RecursionError:
        pass
    raise BitlineError(f"{path} nests too deeply: the limit is {_MAX_TOML_DEPTH} levels")


def make_folder(path: PathLike) -> None:
    _check_path(path)
    try:
        Path(path).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise BitlineError(f"cannot make the folder {path}: {error.strerror}") from None


def check_writable(path: PathLike) -> None:
    """Refuse a file that its owner has protected, which renaming another to it would not."""
    if os.path.isfile(path) and not os.stat(path).st_mode & stat.S_IWUSR:
        raise BitlineError(f"cannot write {path}: it is read-only")


@contextmanager
def replacing(path: PathLike) -> Iterator[IO[bytes]]:
    """Yield a file that takes the place of `path` once it is complete, so failure loses nothing.

    It keeps the permissions of the file that it replaces, and a read-only one is refused.
    """
    _check_path(path)
    target = Path(os.path.realpath(path))
    draft = target.parent / f".bitline-{secrets.token_hex(6)}.tmp"
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a device or a pipe stays
            with open(path, "wb") as file:
                yield file
            return
        check_writable(path)
        with open(draft, "xb") as file:
            try:
                with suppress(OSError):  # there may be no such file, or no modes on its disk
                    shutil.copymode(target, draft)
                yield file
                file.close()
                draft.replace(target)
            finally:
                draft.unlink(missing_ok=True)
    except OSError as error:
        raise BitlineError(f"cannot write {path}: {error.strerror or error}") from None
