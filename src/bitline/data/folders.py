"""Which files of a folder are samples, in what order, and with what labels."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from bitline._base.outputs import check_input
from bitline._base.types import Array
from bitline.data.labels import UnclearLabels, read_labels
from bitline.data.pixels import has_image_suffix, is_image
from bitline.data.sound import has_sound_suffix, is_sound
from bitline.errors import BitlineError, BitlineWarning


@dataclass(frozen=True)
class FileKind:
    plural: str
    has_suffix: Callable[[str], bool]
    includes: Callable[[Path], bool]


IMAGES = FileKind("images", has_image_suffix, is_image)
SOUNDS = FileKind("sound files", has_sound_suffix, is_sound)


def _entries(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise BitlineError(f"cannot read {folder}: {error.strerror}") from None


def _in_subfolders(entries: Sequence[Path]) -> Iterator[Path]:
    return (path for folder in entries if folder.is_dir() for path in folder.rglob("[!.]*"))


def holds_sound(folder: Path) -> bool:
    """Tell whether a folder has sound files, and no fewer of them than images.

    Its subfolders count only if it has neither kind itself.
    """
    entries = _entries(folder)
    for paths in entries, _in_subfolders(entries):
        names = [path.name for path in paths]
        sounds, images = sum(map(has_sound_suffix, names)), sum(map(has_image_suffix, names))
        if sounds or images:
            return sounds >= images
    return False


def listing(folder: Path, kind: FileKind) -> tuple[list[Path], Array | UnclearLabels | None]:
    """Return a folder's files of one kind, and their labels if it has a labels.csv.

    A lone file stands for a folder that holds nothing else.
    """
    if not folder.is_dir() and kind.includes(folder):
        check_input(folder)
        return [folder], None
    entries = _entries(folder)
    files = [path for path in entries if kind.includes(path)]
    for path in files:
        check_input(path)
    if table := next((path for path in entries if path.name.lower() == "labels.csv"), None):
        listed, labels = read_labels(table)
        for path in listed:
            check_input(path)
        if unlisted := sorted(set(files) - set(listed)):
            message = f"{table} does not list {len(unlisted)} of the {kind.plural}, such as "
            message += f"{unlisted[0].name}; they are left out"
            warnings.warn(message, BitlineWarning, stacklevel=2)
        return listed, labels
    below = next((path for path in _in_subfolders(entries) if kind.has_suffix(path.name)), None)
    subfolders = (
        f"{kind.plural} in subfolders, such as {below}, are read only if a labels.csv lists them"
    )
    if not files:
        raise BitlineError(
            f"there are no {kind.plural} in {folder}" + (f": {subfolders}" if below else "")
        )
    if below:
        warnings.warn(subfolders, BitlineWarning, stacklevel=2)
    return files, None
