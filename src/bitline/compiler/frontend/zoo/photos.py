"""Pictures to calibrate an image model on, made from the two photos that scikit-learn ships.

Two photos show too few of a network's features. So each picture is a collage of pieces of them,
each at its own scale, angle and colours, which has the edges and the variety of many photos.
"""

from importlib.util import find_spec
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from bitline._base.types import Array
from bitline.errors import BitlineError

_PHOTOS = "china.jpg", "flower.jpg"
_MOST_PIECES = 24
_SMALLEST_VIEW = 0.12  # of a photo's short side


def _photos() -> list[Image.Image]:
    """Open the photos by their paths, since importing scikit-learn takes a second."""
    package = find_spec("sklearn")
    folder = Path(package.origin or "").parent / "datasets" / "images" if package else Path()
    try:
        return [Image.open(folder / name).convert("RGB") for name in _PHOTOS]
    except OSError as error:
        raise BitlineError(f"cannot read scikit-learn's photos: {error}. Give --calib") from None


def _view(photo: Image.Image, side: int, random: np.random.Generator) -> Array:
    """Return a square of a photo, turned and recoloured, with values of about 0..255."""
    extent = min(photo.size) * _SMALLEST_VIEW ** random.uniform()
    left, top = (random.uniform(0, length - extent) for length in photo.size)
    box = left, top, left + extent, top + extent
    pixels = np.asarray(photo.resize((side, side), Image.Resampling.BILINEAR, box), np.float32)
    pixels = np.rot90(pixels, int(random.integers(4)))[..., random.permutation(3)]
    grey = pixels.mean(axis=2, keepdims=True)
    pixels = grey + (pixels - grey) * random.uniform(0, 1.2)
    contrast, brightness = random.uniform(0.6, 1.8), random.uniform(50, 190)
    return np.asarray((pixels - pixels.mean()) * contrast + brightness)


def _shape(side: int, random: np.random.Generator) -> Array:
    """Return the mask of an ellipse, a triangle or some parallel bars."""
    mask = Image.new("1", (side, side))
    draw, centre = ImageDraw.Draw(mask), random.uniform(0, side, 2)
    radii = side / 2 * 0.1 ** random.uniform() * random.uniform(0.5, 1, 2)
    kind = random.choice(["ellipse", "triangle", "bars"], p=[0.5, 0.35, 0.15])
    if kind == "ellipse":
        draw.ellipse([*(centre - radii), *(centre + radii)], fill=1)
    elif kind == "triangle":
        draw.polygon((centre + radii * random.normal(size=(3, 2))).ravel().tolist(), fill=1)
    else:
        along, width = radii * random.normal(size=2), int(random.integers(1, 6))
        across = np.array([-along[1], along[0]]) / np.hypot(*along) * width * random.uniform(2, 4)
        for bar in range(random.integers(1, 12)):
            middle = centre + bar * across
            draw.line([*(middle - along), *(middle + along)], fill=1, width=width)
    return np.asarray(mask)


def collages(count: int, side: int) -> Array:
    """Return RGB bytes [count, side, side, 3], from plain views to crowded ones. All is seeded."""
    photos, random = _photos(), np.random.default_rng(0)

    def view() -> Array:
        return _view(photos[random.integers(len(photos))], side, random)

    pictures = []
    for number in range(count):
        picture = view()
        # Neighbours differ much, so that the first few pictures are varied too.
        for _ in range(number * 7 % _MOST_PIECES):
            picture = np.where(_shape(side, random)[..., None], view(), picture)
        pictures.append(picture)
    return np.asarray(np.clip(pictures, 0, 255), np.uint8)
