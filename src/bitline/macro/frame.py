"""What surrounds the cells: a guard ring, the supplies' straps, and the pins.

The cell of row 0 and column 0 has its corner at the origin. Rows are driven from the left and
columns are sensed at the bottom, as in the nodal solver.
"""

from dataclasses import dataclass

from bitline.macro.cell import SUPPLIES, Box
from bitline.macro.design import Macro


@dataclass(frozen=True)
class Pin:
    name: str
    layer: str
    box: Box

    @property
    def centre(self) -> tuple[int, int]:
        return (self.box[0] + self.box[2]) // 2, (self.box[1] + self.box[3]) // 2


@dataclass(frozen=True)
class MacroFrame:
    outline: Box
    boxes: list[tuple[str, Box]]
    pins: list[Pin]

    @property
    def area_um2(self) -> float:
        left, bottom, right, top = self.outline
        return (right - left) * (top - bottom) / 1e6


def _ring(macro: Macro, gap: int, band: int) -> list[tuple[str, Box]]:
    """Return the guard ring: a substrate tap under metal, with contacts all along it."""
    rows, columns = macro.size
    across, up = macro.cell.size_nm
    roles = macro.technology.roles
    width, height = columns * across, rows * up
    far = gap + band
    cut = macro.technology.layers[roles.contact].width_nm
    sides = [(-far, y, width + far, y + band) for y in (-far, height + gap)]
    sides += [(x, -far, x + band, height + far) for x in (-far, width + gap)]
    inset = (band - cut) // 2
    xs, ys = ((inset - far, length + gap + inset) for length in (width, height))
    # The same beside every cell, so that equal stretches of the edge are checked once.
    pitch = 4 * (cut + macro.technology.layers[roles.contact].space_nm)
    along, upward = (
        [(2 * k + 1) * n // (2 * count) - cut // 2 for k in range(count)]
        for n, count in ((n, max(n // pitch, 1)) for n in (across, up))
    )
    corners = [(j * across + at, y) for j in range(columns) for at in along for y in ys]
    corners += [(x, i * up + at) for i in range(rows) for at in upward for x in xs]
    contacts = [(roles.contact, (x, y, x + cut, y + cut)) for x, y in corners]
    return [(layer, side) for layer in (roles.tap, roles.metal) for side in sides] + contacts


def frame(macro: Macro) -> MacroFrame:
    """Lay out the guard ring, the straps and the pins around a macro's cells."""
    cell, metal, unit = macro.cell, macro.technology.roles.metal, macro.technology.reach_nm
    rows, columns = macro.size
    across, up = cell.size_nm
    width, height = columns * across, rows * up
    gap = (3 if "vdd" in cell.lines else 1) * unit
    band = unit + macro.technology.layers[metal].width_nm
    far = gap + band
    edge, tip = -far - 2 * unit, -far - unit // 2
    boxes = _ring(macro, gap, band)
    pins = []
    for name, line in cell.lines.items():
        rises = cell.runs_up(name)
        for n in range(columns if rises else rows):
            low, high = (at + n * (across if rises else up) for at in line.span_nm)
            if name == "vss":
                boxes.append((metal, (width, low, width + far, high)))
            elif name == "vdd":
                boxes.append((metal, (-2 * unit, low, 0, high)))
            else:
                stub, pin = (
                    (low, edge, high, end) if rises else (edge, low, end, high) for end in (0, tip)
                )
                boxes.append((line.layer, stub))
                pins.append(Pin(f"{name}_{n}", line.layer, pin))
    if "vdd" in SUPPLIES[cell.kind]:
        pins.append(Pin("vdd", metal, (-2 * unit, 0, -unit, height)))
        boxes.append((metal, pins[-1].box))
    pins.append(Pin("vss", metal, (-far, height + gap, width + far, height + far)))
    return MacroFrame((edge, edge, width + far, height + far), boxes, pins)
