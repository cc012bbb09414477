"""A picture of the layout: the whole macro, and closer views of its corner at row 0."""

import io
from collections.abc import Iterable

from PIL import Image, ImageChops, ImageColor, ImageDraw, ImageFilter, ImageFont

from bitline.macro.cell import Box
from bitline.macro.design import TILE, Macro
from bitline.macro.frame import MacroFrame

_PANEL, _MARGIN, _LABELS, _CELL, _SMALLEST_CELL = 760, 40, 24, 480, 8  # in pixels
_EDGE_NM = 12
_INK, _GRID = "#222222", "#7d869c"
Boxes = Iterable[tuple[str, Box]]


def _paint(macro: Macro, image: Image.Image, boxes: Boxes, window: Box) -> None:
    """Paint boxes in translucent layers, in the technology's order. Cuts and edges are solid."""
    technology = macro.technology
    scale = image.width / (window[2] - window[0])
    rise = image.height / (window[3] - window[1])
    solid = {rule.inner for rule in technology.enclosures}
    by_layer: dict[str, list[Box]] = {name: [] for name in technology.layers}
    for layer, box in boxes:
        by_layer[layer].append(box)
    for name in sorted((n for n, drawn in by_layer.items() if drawn), key=solid.__contains__):
        mask = Image.new("L", image.size)
        layer_keys = technology.layers[name]
        draw = ImageDraw.Draw(mask)
        opacity = 235 if name in solid else 56 if layer_keys.sheet_ohms else 190
        for left, bottom, right, top in by_layer[name]:
            x, y = round((left - window[0]) * scale), round((window[3] - top) * rise)
            far = round((right - window[0]) * scale), round((window[3] - bottom) * rise)
            if far[0] > x and far[1] > y:
                draw.rectangle((x, y, far[0] - 1, far[1] - 1), 255)
        colour = ImageColor.getrgb(layer_keys.colour)
        image.paste(colour, mask=mask.point([0] + [opacity] * 255))
        if edge := round(_EDGE_NM * scale):
            inner = mask.filter(ImageFilter.BoxBlur(edge)).point([0] * 255 + [255])
            image.paste(colour, mask=ImageChops.subtract(mask, inner))


def _cell(macro: Macro) -> Image.Image:
    size = (max(_CELL * nm // max(macro.cell.size_nm), 1) for nm in macro.cell.size_nm)
    image = Image.new("RGB", (next(size), next(size)), "white")
    _paint(macro, image, macro.cell.boxes(), (0, 0, *macro.cell.size_nm))
    return image


def _repeated(image: Image.Image, count: int, width: int) -> Image.Image:
    """Repeat an image across a width, and turn it, so that a second call goes the other way."""
    strip = Image.new("RGB", (image.width * count, image.height))
    for n in range(count):
        strip.paste(image, (n * image.width, 0))
    strip = strip.resize((width, image.height), Image.Resampling.BICUBIC)
    return strip.transpose(Image.Transpose.TRANSPOSE)


def _view(macro: Macro, frame: MacroFrame, cell: Image.Image, window: Box) -> Image.Image:
    """Draw a window of the layout. The cell is drawn once and repeated, which saves time."""
    scale = _PANEL / max(window[2] - window[0], window[3] - window[1])

    def pixels(x_nm: int, y_nm: int) -> tuple[int, int]:
        return max(round(x_nm * scale), 1), max(round(y_nm * scale), 1)

    across, up = macro.cell.size_nm
    rows = min(macro.size[0], -(-window[3] // up))
    columns = min(macro.size[1], -(-window[2] // across))
    one = cell.resize(pixels(2 * across, 2 * up), Image.Resampling.BOX)
    width, height = pixels(columns * across, rows * up)
    image = Image.new("RGB", pixels(window[2] - window[0], window[3] - window[1]), "white")
    left, top = round(-window[0] * scale), round((window[3] - rows * up) * scale)
    image.paste(_repeated(_repeated(one, columns, width), rows, height), (left, top))
    seen = ((layer, box) for layer, box in frame.boxes if box[0] < window[2] and box[1] < window[3])
    _paint(macro, image, seen, window)
    if (pitch := min(across, up) * scale) < _SMALLEST_CELL / 2:  # the blocks show the structure
        draw = ImageDraw.Draw(image)
        step = TILE if TILE * pitch > 5 else TILE * TILE
        draw.rectangle((left, top, left + width - 1, top + height - 1), None, _GRID)
        for x in (left + j * across * scale for j in range(step, columns, step)):
            draw.line((x, top, x, top + height), _GRID)
        for y in (top + height - i * up * scale for i in range(step, rows, step)):
            draw.line((left, y, left + width, y), _GRID)
    return image


def _write(draw: ImageDraw.ImageDraw, at: tuple[float, float], text: str, anchor: str) -> None:
    draw.text(at, text, _INK, ImageFont.load_default(14), anchor)


def _windows(macro: Macro, frame: MacroFrame) -> list[tuple[str, Box]]:
    """Return the windows to show, with titles: the whole macro, and then closer views."""
    left, bottom, right, top = frame.outline
    pitch = min(macro.cell.size_nm)
    size = f"{(right - left) / 1000:,.1f} x {(top - bottom) / 1000:,.1f} um"
    whole = f"{macro.name}: {macro.size[0]} x {macro.size[1]} {macro.cell.name} cells, {size}"
    closer = [("The pins and cells at row 0 and column 0", 4 * pitch)]
    if max(right - left, top - bottom) > pitch * _PANEL / _SMALLEST_CELL:
        closer.insert(0, ("The first rows and columns", 3 * TILE * pitch // 2))
    corners = [(title, (left, bottom, min(nm, right), min(nm, top))) for title, nm in closer]
    return [(whole, frame.outline), *corners]


def png(macro: Macro, frame: MacroFrame) -> bytes:
    """Return the views of the layout side by side, as the bytes of a PNG file."""
    windows = _windows(macro, frame)
    left, bottom, *_ = frame.outline
    cell = _cell(macro)
    views = [_view(macro, frame, cell, window) for _, window in windows]
    step, floor = _PANEL + _MARGIN + _LABELS, _MARGIN + max(view.height for view in views)
    image = Image.new("RGB", (step * len(views) + _MARGIN - _LABELS, floor + 2 * _MARGIN), "white")
    draw = ImageDraw.Draw(image)
    for n, ((title, window), view) in enumerate(zip(windows, views)):
        start = _MARGIN + n * step
        scale = _PANEL / max(window[2] - left, window[3] - bottom)
        image.paste(view, (start, floor - view.height))
        _write(draw, (start, floor - view.height - 12), title, "ls")
        for _, (*_, right, top) in windows[n + 1 : n + 2]:
            far = start + (right - left) * scale, floor - (top - bottom) * scale
            draw.rectangle((start, far[1], far[0], floor), outline=_INK, width=2)
    for pin in frame.pins:
        x, y = start + (pin.centre[0] - left) * scale, floor - (pin.centre[1] - bottom) * scale
        if pin.box[0] == left and pin.centre[1] < window[3]:
            _write(draw, (start - 6, y), pin.name, "rm")
        elif pin.box[1] == bottom and pin.centre[0] < window[2]:
            _write(draw, (x, floor + (22 if pin.name.startswith("rbl") else 6)), pin.name, "ma")
    used = {layer for layer, _ in macro.cell.boxes() + frame.boxes}
    x = _MARGIN
    for name in (name for name in macro.technology.layers if name in used):
        draw.rectangle((x, floor + 44, x + 16, floor + 60), macro.technology.layers[name].colour)
        _write(draw, (x + 22, floor + 52), name, "lm")
        x += 48 + 8 * len(name)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=2)
    return file.getvalue()
