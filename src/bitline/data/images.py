"""A folder of images, with an optional labels.csv, as samples of a model's one input."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from bitline._base.progress import track
from bitline._base.stored import stored_as
from bitline._base.types import Array
from bitline.data.folders import IMAGES, listing
from bitline.data.pixels import ImageReader
from bitline.data.rows import Rows, Spool
from bitline.data.samples import Passes
from bitline.errors import BitlineError
from bitline.hardware.isa.binary import Port

if TYPE_CHECKING:
    from PIL.Image import Image, Resampling

_CHANNELS = {1: "L", 3: "RGB", 4: "RGBA"}


@stored_as("image preparation")
@dataclass(frozen=True)
class Preparation:
    """How images are resized and normalised before the model gets them."""

    resize: tuple[int, ...] = ()  # the short side before a centre crop; or a height and a width
    mean: tuple[float, ...] = ()
    std: tuple[float, ...] = ()

    @property
    def counts_to_255(self) -> bool:
        """Whether `mean` and `std` are for pixels of 0..255, and not of 0..1."""
        return max(self.mean + self.std, default=0) > 1

    def over(self, stored: "Preparation") -> "Preparation":
        """Take from `stored` whatever is not given here. A mean and a std go together."""
        scaling = self if self.mean or self.std else stored
        return Preparation(self.resize or stored.resize, scaling.mean, scaling.std)


@dataclass(frozen=True)
class ImageLayout:
    """This is how an input holds an image."""

    height: int
    width: int
    channels: int
    channels_first: bool


def image_layout(port: Port) -> ImageLayout | None:
    """Return how an input holds an image, or None if its shape is that of no image."""
    shape = port.shape[1:] if len(port.shape) == 4 and port.shape[0] == 1 else port.shape
    if len(shape) == 3 and shape[-1] in _CHANNELS and (shape[0] != 3 or shape[-1] == 3):
        return ImageLayout(shape[0], shape[1], shape[2], channels_first=False)
    if len(shape) == 3 and shape[0] in _CHANNELS:
        return ImageLayout(shape[1], shape[2], shape[0], channels_first=True)
    return None


@dataclass(frozen=True)
class Crop:
    """A crop is the part of an image that a model sees. Masks and boxes must follow it."""

    file_size: tuple[int, int]  # width and height
    resized: tuple[int, int]
    corners: tuple[int, int, int, int]  # left, top, right and bottom, in the resized image

    @property
    def part(self) -> Array:
        """Return the corners as fractions of the image's sides."""
        return np.asarray(self.corners / np.tile(self.resized, 2))

    def apply(self, image: "Image", how: "Resampling") -> "Image":
        return image.resize(self.resized, how).crop(self.corners)


def crop_of(size: tuple[int, int], layout: ImageLayout, resize: Sequence[int]) -> Crop:
    """Return how an image of this width and height is resized, and its centre taken."""
    height, width = layout.height, layout.width
    scale = resize[0] / min(size) if resize else max(width / size[0], height / size[1])
    tall, wide = resize if len(resize) == 2 else (round(n * scale) for n in size[::-1])
    top, left = (tall - height) // 2, (wide - width) // 2
    return Crop(size, (wide, tall), (left, top, left + width, top + height))


def _cropped(image: "Image", path: Path, layout: ImageLayout, resize: Sequence[int]) -> Array:
    """Resize an image, and return the [height, width, channels] pixels at its centre."""
    from PIL import Image

    crop, height, width = crop_of(image.size, layout, resize), layout.height, layout.width
    wide, tall = crop.resized
    if tall < height or wide < width:
        raise BitlineError(
            f"--resize makes {path.name} {tall} x {wide}, and the model takes {height} x {width}"
        )
    if tall * wide > (Image.MAX_IMAGE_PIXELS or tall * wide):
        raise BitlineError(f"resizing would make {path.name} {tall} x {wide}, which is too large")
    return np.asarray(crop.apply(image, Image.Resampling.BILINEAR)).reshape(height, width, -1)


def _normalised(pixels: Array, port: Port, how: Preparation) -> Array:
    """Apply the mean and std. An integer input without either takes the pixels themselves."""
    if not how.mean and not how.std and np.dtype(port.dtype).kind != "f":
        return (pixels ^ 0x80).view(np.int8) if port.dtype == "int8" else pixels
    for name, values in ("--mean", how.mean), ("--std", how.std):
        if len(values) not in (0, 1, pixels.shape[-1]):
            raise BitlineError(f"{name} takes one number, or {pixels.shape[-1]}: one a channel")
    full = 1 if how.counts_to_255 else 255
    mean, std = np.array(how.mean or 0, np.float32), np.array(how.std or 1, np.float32)
    return np.asarray((pixels.astype(np.float32) / full - mean) / std)


def read_folder(
    folder: Path, ports: Sequence[Port], how: Preparation, limit: int | None, passes: Passes = None
) -> dict[str, Any]:
    """Read images in the order of labels.csv, or else of their names. Labels go under `y`."""
    free = [port for port in ports if port.fixed is None]
    if len(free) != 1:
        raise BitlineError(f"images serve a model with one input, and this one has {len(free)}")
    paths, labels = listing(folder, IMAGES)
    port, reader = free[0], ImageReader(paths)
    if (layout := image_layout(port)) is None:
        raise BitlineError(
            f"the input '{port.name}' has shape {list(port.shape)}, which is no image"
        )
    paths, mode = paths[:limit], _CHANNELS[layout.channels]
    shape = layout.height, layout.width, layout.channels

    def decoded(first: int, stop: int) -> Array:
        part = track("Reading images", paths[first:stop])
        return np.stack([_cropped(reader.read(x, mode), x, layout, how.resize) for x in part])

    pixels = Spool(decoded, shape) if passes == "often" else decoded

    def read(first: int, stop: int) -> Array:
        x = _normalised(pixels(first, stop), port, how)
        return x.transpose(0, 3, 1, 2) if layout.channels_first else x

    rows = Rows((len(paths), *port.shape[-3:]), read)
    data = {port.name: rows if passes else np.asarray(rows)}
    return data if labels is None else {"y": labels} | data
