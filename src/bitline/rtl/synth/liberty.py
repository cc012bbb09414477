"""The little that Bitline itself reads of a Liberty file."""

import re
from dataclasses import dataclass
from pathlib import Path

from bitline._base.files import read_bytes
from bitline.errors import BitlineError

OSU018 = Path("/usr/share/qflow/tech/osu018/osu018_stdcells.lib")
# Liberty has no attribute for the node, so it is known only for a library that is listed here.
_NODES_NM = {"osu018_stdcells": 180.0}
_MOST_BYTES = 1 << 30
_NUMBER = r'\s*:\s*"?(\d+\.?\d*(?:[eE][-+]?\d+)?)'
_NAME = r'\s*\(\s*"?([^\s")]+)"?\s*\)\s*\{'


@dataclass(frozen=True)
class Library:
    path: Path
    name: str
    node_nm: float | None
    volts: float | None
    cell_um2: dict[str, float]
    smallest_gate: str


def read_library(path: Path | None) -> Library:
    """Read a Liberty file, or with None the system's 180 nm library."""
    if path is None and not OSU018.is_file():
        raise BitlineError(
            "this needs a Liberty file: give --liberty FILE, or on Debian or Ubuntu run "
            "sudo apt-get install qflow-tech-osu018"
        )
    path = path or OSU018
    text = read_bytes(path, _MOST_BYTES).decode("latin-1")
    head, *cells = re.split(rf"\bcell{_NAME}", re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL))
    bodies = dict(zip(cells[::2], cells[1::2]))
    areas = {name: re.search(rf"\barea{_NUMBER}", body) for name, body in bodies.items()}
    cell_um2 = {name: float(area[1]) for name, area in areas.items() if area}
    # Fillers and ties are no gates, and have no delay from a pin.
    gates = [x for x, um2 in cell_um2.items() if um2 and "related_pin" in bodies[x]]
    named = re.search(rf"\blibrary{_NAME}", head)
    if not named or not gates:
        raise BitlineError(f"{path} is not a Liberty file whose cells have areas and delays")
    supply = re.search(rf"\bnom_voltage{_NUMBER}", head)
    millivolts = re.search(rf"\bvoltage_unit{_NUMBER}mV", head)
    volts = (
        float(supply[1]) * (float(millivolts[1]) / 1000 if millivolts else 1) if supply else None
    )
    smallest = min(gates, key=cell_um2.__getitem__)
    return Library(path.absolute(), named[1], _NODES_NM.get(named[1]), volts, cell_um2, smallest)
