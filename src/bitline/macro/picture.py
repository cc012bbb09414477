"""A picture of the layout: the whole macro, and its corner at row 0 and column 0."""

import io
from collections.abc import Iterable

from PIL import Image, ImageChops, ImageColor, ImageDraw, ImageFilter, ImageFont

from bitline.macro.cell import Box
from bitline.macro.design import TILE, Macro
from bitline.macro.frame import Frame

_PANEL, _MARGIN, _LABELS = 760, 40, 64  # in pixels
_EDGE_NM = 10
_DETAIL = 2  # times as large as it ends up, to smooth the edges
_INK = "#222222"
Boxes = Iterable[tuple[str, Box]]


def _paint(macro: Macro, image: Image.Image, boxes: Boxes, window: Box) -> None:
    """Layers are translucent with solid edges, in the technology's order. Cuts and elements are solid."""
    technology, scale = macro.technology, image.width / (window[2] - window[0])
    rise = image.height / (window[3] - window[1])
    solid = {rule.inner for rule in technology.enclosures}
    by_layer: dict[str, list[Box]] = {name: [] for name in technology.layers}
    for layer, box in boxes:
        by_layer[layer].append(box)
    for name in sorted((n for n, own in by_layer.items() if own), key=solid.__contains__):
        mask, layer_keys = Image.new("L", image.size), technology.layers[name]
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


def _view(macro: Macro, frame: Frame, window: Box, side: int) -> Image.Image:
    """The cell is drawn once and repeated, so the time does not grow with the array."""
    scale = _DETAIL * side / max(window[2] - window[0], window[3] - window[1])

    def pixels(*lengths_nm: int) -> tuple[int, int]:
        return max(round(lengths_nm[0] * scale), 1), max(round(lengths_nm[1] * scale), 1)

    across, up = macro.cell.size_nm
    rows, columns = (
        min(macro.size[0], -(-window[3] // up)),
        min(macro.size[1], -(-window[2] // across)),
    )
    one = Image.new(
        "RGB", (600, max(600 * up // across, 1)) if up < across else (600, 600), "white"
    )
    _paint(macro, one, macro.cell.boxes(), (0, 0, across, up))
    one = one.resize(pixels(across, up), Image.Resampling.BOX)
    strip = Image.new("RGB", (one.width * columns, one.height))
    for j in range(columns):
        strip.paste(one, (j * one.width, 0))
    width, height = pixels(columns * across, rows * up)
    strip = strip.resize((width, one.height), Image.Resampling.LANCZOS)
    cells = Image.new("RGB", (width, one.height * rows))
    for i in range(rows):
        cells.paste(strip, (0, i * one.height))
    image = Image.new("RGB", pixels(window[2] - window[0], window[3] - window[1]), "white")
    left, top = round(-window[0] * scale), round((window[3] - rows * up) * scale)
    image.paste(cells.resize((width, height), Image.Resampling.LANCZOS), (left, top))
    _paint(macro, image, frame.boxes, window)
    if min(one.size) < 8 * _DETAIL:  # cells blur together, so the blocks show the structure
        draw, step = ImageDraw.Draw(image), TILE if min(one.size) > 1 else TILE * TILE
        for x in (left + j * across * scale for j in range(step, columns, step)):
            draw.line((x, top, x, top + height), "#55607a")
        for y in (top + height - i * up * scale for i in range(step, rows, step)):
            draw.line((left, y, left + width, y), "#55607a")
    return image.reduce(_DETAIL)


def _write(draw: ImageDraw.ImageDraw, at: tuple[float, float], text: str, anchor: str) -> None:
    draw.text(at, text, _INK, ImageFont.load_default(14), anchor)


def png(macro: Macro, frame: Frame) -> bytes:
    left, bottom, right, top = frame.outline
    reach = 4 * min(macro.cell.size_nm)
    corner = left, bottom, min(reach, right), min(reach, top)
    whole, zoom = _view(macro, frame, frame.outline, _PANEL), _view(macro, frame, corner, _PANEL)
    start, floor = 2 * _MARGIN + _PANEL + _LABELS, _MARGIN + max(whole.height, zoom.height)
    image = Image.new("RGB", (start + _PANEL + _MARGIN, floor + 2 * _MARGIN), "white")
    image.paste(whole, (_MARGIN, floor - whole.height))
    image.paste(zoom, (start, floor - zoom.height))
    draw, scale = ImageDraw.Draw(image), whole.width / (right - left)
    seen = _MARGIN + (corner[2] - left) * scale, floor - (corner[3] - bottom) * scale
    draw.rectangle((_MARGIN, seen[1], seen[0], floor), outline=_INK, width=2)
    size = f"{(right - left) / 1000:,.1f} x {(top - bottom) / 1000:,.1f} um"
    cells = f"{macro.size[0]} x {macro.size[1]} {macro.cell.name} cells"
    _write(draw, (_MARGIN, _MARGIN - 12), f"{macro.name}: {cells}, {size}", "ls")
    _write(draw, (start, _MARGIN - 12), "The corner at row 0 and column 0", "ls")
    scale = zoom.width / (corner[2] - left)
    for pin in frame.pins:
        x, y = start + (pin.centre[0] - left) * scale, floor - (pin.centre[1] - bottom) * scale
        if pin.box[0] == left and pin.centre[1] < corner[3]:
            _write(draw, (start - 6, y), pin.name, "rm")
        elif pin.box[1] == bottom and pin.centre[0] < corner[2]:
            _write(draw, (x, floor + (22 if pin.name.startswith("rbl") else 6)), pin.name, "ma")
    used, x = {layer for layer, _ in macro.cell.boxes() + frame.boxes}, _MARGIN
    for name in (name for name in macro.technology.layers if name in used):
        draw.rectangle((x, floor + 44, x + 16, floor + 60), macro.technology.layers[name].colour)
        _write(draw, (x + 22, floor + 52), name, "lm")
        x += 48 + 8 * len(name)
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    return file.getvalue()
