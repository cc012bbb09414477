"""A folder of images, with an optional labels.csv, as samples of a model's one input."""

import csv
import re
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bitline._files import read_text
from bitline._outputs import check_input
from bitline._progress import track
from bitline._types import Array
from bitline.errors import BitlineError, BitlineWarning
from bitline.hardware.isa.binary import Port

_SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")
_MAX_LABELS_BYTES = 1 << 28
_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


@dataclass(frozen=True)
class Preparation:
    resize: tuple[int, ...] = ()  # the short side before a centre crop; or a height and a width
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def _labels(path: Path) -> dict[Path, str]:
    """The label follows the file's name, or precedes it if that ends the row. A header has none."""
    lines = read_text(path, _MAX_LABELS_BYTES).splitlines()
    # Names may hold commas, so the delimiter is what stands next to one.
    suffix = "(?:" + "|".join(map(re.escape, _SUFFIXES)) + ")"
    beside = rf'{suffix}"? *([,;\t])|^"?\w+"? *([,;\t]).*{suffix}"?\s*$'
    found = next(filter(None, (re.search(beside, line, re.IGNORECASE) for line in lines)), None)
    delimiter = found[1] or found[2] if found else ","
    try:
        rows = list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True))
    except csv.Error as error:
        raise BitlineError(f"{path} is no CSV file: {error}") from None
    cells = ([cell.strip() for cell in row if cell.strip()] for row in rows)
    numbered = [(number, row) for number, row in enumerate(cells, 1) if row]
    labels: dict[Path, str] = {}
    for number, row in numbered:
        place = next((i for i, cell in enumerate(row) if _is_image(cell)), None)
        if place is None and number == numbered[0][0]:
            continue
        if place is None or len(row) < 2:
            raise BitlineError(f"{path}, line {number}: expected an image's name and its label")
        label = re.sub(r"\.0*$", "", row[place + 1 if place + 1 < len(row) else place - 1])
        if labels.setdefault(path.parent / row[place].replace("\\", "/"), label) != label:
            raise BitlineError(f"{path}, line {number}: {row[place]} already has another label")
    return labels


def _listing(folder: Path) -> tuple[list[Path], Array | None]:
    try:
        files = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise BitlineError(f"cannot read {folder}: {error.strerror}") from None
    images = [path for path in files if _is_image(path.name) and path.is_file()]
    table = next((path for path in files if path.name.lower() == "labels.csv"), None)
    if table is None:
        return images, None
    labels = _labels(table)
    if unlisted := [path.name for path in images if path not in labels]:
        message = f"{table} does not list {len(unlisted)} of the images, such as {unlisted[0]}"
        warnings.warn(f"{message}; they are left out", BitlineWarning, stacklevel=2)
    # Only scoring needs numbers, so the names of classes are no error here.
    numbers = all(re.fullmatch("-?[0-9]{1,9}", label) for label in labels.values())
    return list(labels), np.array(list(labels.values())).astype(np.int64 if numbers else str)


def _geometry(port: Port) -> tuple[int, int, int, bool]:
    """Height, width, channels, and whether the channels come first."""
    shape = port.shape[1:] if len(port.shape) == 4 and port.shape[0] == 1 else port.shape
    if len(shape) == 3 and shape[-1] in _CHANNELS and (shape[0] != 3 or shape[-1] == 3):
        return shape[0], shape[1], shape[2], False
    if len(shape) == 3 and shape[0] in _CHANNELS:
        return shape[1], shape[2], shape[0], True
    raise BitlineError(f"the input '{port.name}' has shape {list(port.shape)}, which is no image")


def _pixels(path: Path, height: int, width: int, channels: int, resize: Sequence[int]) -> Array:
    from PIL import Image, ImageOps

    try:
        with Image.open(path) as opened:
            image = ImageOps.exif_transpose(opened)
            if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            image = image.convert(_CHANNELS[channels])
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        reason = getattr(error, "strerror", None) or error
        raise BitlineError(f"cannot read the image {path}: {reason}") from None
    scale = (
        resize[0] / min(image.size) if resize else max(width / image.width, height / image.height)
    )
    tall, wide = resize if len(resize) == 2 else (round(n * scale) for n in image.size[::-1])
    if tall < height or wide < width:
        raise BitlineError(
            f"--resize makes {path.name} {tall} x {wide}, and the model takes {height} x {width}"
        )
    if tall * wide > (Image.MAX_IMAGE_PIXELS or tall * wide):
        raise BitlineError(f"resizing would make {path.name} {tall} x {wide}, which is too large")
    top, left = (tall - height) // 2, (wide - width) // 2
    resized = np.asarray(image.resize((wide, tall), Image.Resampling.BILINEAR))
    return resized[top : top + height, left : left + width].reshape(height, width, channels)


def _normalised(pixels: Array, port: Port, how: Preparation) -> Array:
    if not how.mean and not how.std and np.dtype(port.dtype).kind != "f":
        return (pixels ^ 0x80).view(np.int8) if port.dtype == "int8" else pixels
    for name, values in ("--mean", how.mean), ("--std", how.std):
        if len(values) not in (0, 1, pixels.shape[-1]):
            raise BitlineError(f"{name} takes one number, or {pixels.shape[-1]}: one a channel")
    full = 1 if max(how.mean + how.std, default=0) > 1 else 255
    mean, std = np.array(how.mean or 0, np.float32), np.array(how.std or 1, np.float32)
    return np.asarray((pixels.astype(np.float32) / full - mean) / std)


def read_folder(
    folder: Path, ports: Sequence[Port], how: Preparation, limit: int | None
) -> dict[str, Array]:
    """In the order of labels.csv, or else of their names. Labels are under `y`."""
    free = [port for port in ports if port.fixed is None]
    if len(free) != 1:
        raise BitlineError(f"images serve a model with one input, and this one has {len(free)}")
    paths, labels = _listing(folder)
    if not paths:
        raise BitlineError(f"there are no images in {folder}")
    for path in paths:
        check_input(path)
    port = free[0]
    height, width, channels, channels_first = _geometry(port)
    pixels = np.stack(
        [
            _pixels(path, height, width, channels, how.resize)
            for path in track("Reading images", paths[:limit])
        ]
    )
    x = _normalised(pixels, port, how)
    data = {port.name: x.transpose(0, 3, 1, 2) if channels_first else x}
    return data if labels is None else {"y": labels[:limit]} | data
