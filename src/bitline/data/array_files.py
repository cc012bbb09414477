"""The arrays of a .npy or .npz file, read at once or as they are needed."""

import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from math import prod
from tokenize import TokenError
from typing import IO, Any
from weakref import finalize

import numpy as np
from numpy.lib import format as npy

from bitline._base.files import PathLike, replacing
from bitline._base.types import Array
from bitline.data.rows import Rows
from bitline.errors import BitlineError

_SMALL_BYTES = 1 << 20  # an array up to this size is read at once
_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


@contextmanager
def _reading(path: PathLike) -> Iterator[None]:
    """Turn any failure to read arrays into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise BitlineError(f"cannot read {path}: {error.strerror or error}") from None
    except MemoryError:
        raise BitlineError(f"{path} holds more than fits in memory, or is corrupt") from None
    except (
        ValueError, EOFError, SyntaxError, TokenError, RuntimeError, zipfile.BadZipFile, zlib.error
    ) as error:  # fmt: skip
        if "allow_pickle" in str(error):
            raise BitlineError(
                f"{path} holds pickled objects, which are never loaded: save plain arrays"
            ) from None
        raise BitlineError(f"{path} is cut short or corrupt: {error}") from None


def _is_archive(path: PathLike, file: IO[bytes]) -> bool:
    """Tell a .npz file from a .npy file, and refuse any other."""
    start = file.read(len(npy.MAGIC_PREFIX))
    if not start.startswith((npy.MAGIC_PREFIX, b"PK")):
        is_text = str(path).lower().endswith(".txt")
        hint = ": only a language model takes text" if is_text else ""
        raise BitlineError(
            f"{path} is no .npy or .npz file, no WAV or FLAC file, and no folder{hint}"
        )
    file.seek(0)
    return start.startswith(b"PK")


def read_arrays(path: PathLike) -> dict[str, Array]:
    """Return the arrays of a .npz file, or that of a .npy file under the name `x`."""
    with _reading(path), open(path, "rb") as file:
        is_archive = _is_archive(path, file)
        loaded = np.load(file, allow_pickle=False)
        arrays = dict(loaded) if is_archive else {"x": loaded}
    return {name: x for name, x in arrays.items() if isinstance(x, np.ndarray)}


def _array_in(path: PathLike, file: IO[bytes], size_bytes: int, keeper: object) -> Array | Rows:
    """Return the array that an open file holds. Its rows keep `keeper` alive."""
    read_header = _HEADERS.get(npy.read_magic(file))
    if read_header and size_bytes > _SMALL_BYTES:
        shape, is_by_columns, dtype = read_header(file)
        start, row_bytes = file.tell(), prod(shape[1:]) * dtype.itemsize

        def read(first: int, stop: int, _: object = keeper) -> Array:
            with _reading(path):
                file.seek(start + first * row_bytes)
                data = file.read((stop - first) * row_bytes)
                return np.frombuffer(data, dtype).reshape(stop - first, *shape[1:])

        if shape and not is_by_columns and dtype.kind in "biuf":
            if not 0 <= shape[0] * row_bytes <= size_bytes - start or min(shape) < 0:
                raise ValueError(f"it has too few bytes for an array of shape {list(shape)}")
            return Rows(shape, read)
    file.seek(0)
    return np.asarray(npy.read_array(file, allow_pickle=False))


class _OpenFiles:
    """Closes its files once no array refers to it."""

    def __init__(self) -> None:
        self.stack = ExitStack()
        finalize(self, self.stack.close)


def open_arrays(path: PathLike) -> dict[str, Any]:
    """Return the same as `read_arrays`, but with `Rows` in the place of large arrays."""
    files = _OpenFiles()
    with _reading(path):
        file = files.stack.enter_context(open(path, "rb"))  # noqa: SIM115
        if not _is_archive(path, file):
            return {"x": _array_in(path, file, os.fstat(file.fileno()).st_size, files)}
        archive, arrays = files.stack.enter_context(zipfile.ZipFile(file)), {}
        for entry in archive.infolist():
            member = files.stack.enter_context(archive.open(entry))
            if member.read(len(npy.MAGIC_PREFIX)) == npy.MAGIC_PREFIX:
                member.seek(0)
                name = entry.filename.removesuffix(".npy")
                arrays[name] = _array_in(path, member, entry.file_size, files)
        return arrays


def write_arrays(path: PathLike, arrays: Mapping[str, Array]) -> None:
    """Write a .npz file. np.savez would take some names, such as `file`, for its own arguments."""
    with replacing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, np.asarray(array), allow_pickle=False)
