"""Where an ECP5-85F has its logic, its block RAMs and its multipliers.

A place is a column and a row of the tiles that hold logic, so blocks lie between two rows.
"""

import numpy as np

_RAM_ROWS, _MULTIPLIER_ROWS = (22, 46, 70, 82), (10, 34, 58)
_COLUMNS = range(2, 125)
_ROWS = [y for y in range(2, 94) if y not in _RAM_ROWS + _MULTIPLIER_ROWS]
TILES = np.array([len(_COLUMNS), len(_ROWS)])
# The cost of a step across and of one down. The router runs short of vertical wires first.
WIRE_COSTS = np.array([0.87, 1.15])
SLOTS = 8  # in a tile, each with a LUT and a flip-flop. Two make a slice
LUT, FLIP_FLOP, RAM_WRITER = "TRELLIS_COMB", "TRELLIS_FF", "TRELLIS_RAMW"
RAM, MULTIPLIER = "DP16KD", "MULT18X18D"

# Sites come in groups of four, which start at these columns. The clocks take the middle.
_GROUPS = *range(4, 59, 9), *range(69, 115, 9)


def _place(x: int, y: int) -> tuple[float, float]:
    return x + 1 - _COLUMNS[0], _ROWS.index(y - 1) + 0.5


SITES = {
    RAM: {
        f"X{x + 2 * n}/Y{y}/EBR{n}": _place(x + 2 * n, y)
        for y in _RAM_ROWS
        for x in _GROUPS
        for n in range(4)
    },
    MULTIPLIER: {
        f"X{x + n}/Y{y}/MULT18_{n}": _place(x + n, y)
        for y in _MULTIPLIER_ROWS
        for x in _GROUPS
        for n in (0, 1, 4, 5)
    },
}


def slot_name(kind: str, column: int, row: int, slot: int) -> str:
    """Return nextpnr's name for the site of a cell in a tile."""
    inside = {LUT: f"K{slot % 2}", FLIP_FLOP: f"FF{slot % 2}", RAM_WRITER: "RAMW"}[kind]
    return f"X{_COLUMNS[column]}/Y{_ROWS[row]}/SLICE{'ABCD'[slot // 2]}.{inside}"
