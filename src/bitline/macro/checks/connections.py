"""Layout against schematic.

An array is so regular that two bit lines can trade places and leave the same graph. So each
device's hash covers its row and column, as well as its kind and its nets. A pin's hash is its
name, and an inner net's comes from its devices. The two sides are then compared cell by cell.
"""

import re
from collections import Counter
from collections.abc import Iterator
from hashlib import blake2b

import numpy as np

from bitline._base.progress import report
from bitline._base.types import Array
from bitline.macro.checks.drawn import Drawn, strays
from bitline.macro.checks.extraction import extract
from bitline.macro.checks.flat import Flat
from bitline.macro.checks.result import MacroCheck, checked
from bitline.macro.checks.schematic import schematic
from bitline.macro.design import Macro
from bitline.macro.spice import Netlist

NAME = "layout against schematic"
_ROUNDS = 3  # so an inner net may lie two devices deep in its cell
_SHOWN = 3


def _hash(text: str) -> np.uint64:
    return np.uint64(int.from_bytes(blake2b(text.encode(), digest_size=8).digest()))


def _mixed(values: Array) -> Array:
    values = values * np.uint64(0x9E3779B97F4A7C15)
    values ^= values >> np.uint64(29)
    values *= np.uint64(0xBF58476D1CE4E5B9)
    return np.asarray(values ^ (values >> np.uint64(32)))


def _site_hashes(flat: Flat, sites: int) -> Iterator[Array]:
    """Yield, for each round of refinement, the sum of the hashes of each cell's devices."""
    nets = np.zeros(flat.nets, np.uint64)
    named = np.array([_hash(name) for name in flat.names.values()], np.uint64)
    for _ in range(_ROUNDS):
        nets[list(flat.names)] = named
        later = np.zeros_like(nets)
        sums = np.zeros(sites, np.uint64)
        for copies in flat.copies:
            roles = [_hash(str(role)) for role in copies.device.roles]
            hashes = copies.sites.astype(np.uint64) + _hash(copies.device.kind)
            for role, terminal in zip(roles, copies.terminals()):
                hashes += _mixed(nets[terminal] + role)
            hashes = _mixed(hashes)
            np.add.at(sums, copies.sites, hashes)
            for role, terminal in zip(roles, copies.terminals()):
                np.add.at(later, terminal, _mixed(hashes + role))
        nets = later
        yield sums


def _at(flat: Flat, site: int) -> tuple[list[tuple[str, str]], set[str]]:
    """Return a cell's devices in words, each with its origin, and the pins that they reach."""
    devices = []
    pins = set()
    for copies in flat.copies:
        for copy in np.flatnonzero(copies.sites == site):
            nets = [flat.names.get(int(net[copy]), "(inner)") for net in copies.terminals()]
            ordered = " ".join(name for _, name in sorted(zip(copies.device.roles, nets)))
            devices.append((f"{copies.device.kind} on {ordered}", copies.device.origin))
            pins |= set(nets) - {"(inner)"}
    return devices, pins


def _difference(layout: Flat, netlist: Flat, site: int) -> str:
    """Say how one cell differs between the layout and the netlist."""
    drawn, drawn_pins = _at(layout, site)
    meant, meant_pins = _at(netlist, site)
    extra, lost = (", ".join(sorted(p)) for p in (drawn_pins - meant_pins, meant_pins - drawn_pins))
    parts = []
    if extra and lost:
        parts.append(f"swapped: the layout has {extra} where the netlist has {lost}")
    elif extra or lost:
        parts.append(f"{extra or lost} reaches this cell in the {'layout' if extra else 'netlist'}")
        parts[0] += (
            f" alone: an open in the {'netlist' if extra else 'layout'}, or a short in the other"
        )
    for side, devices, other in ("layout", drawn, meant), ("netlist", meant, drawn):
        only = Counter(text for text, _ in devices) - Counter(text for text, _ in other)
        if shown := [text + origin for text, origin in devices if text in only][:2]:
            parts.append(f"only the {side} has {' and '.join(shown)}")
    return "; ".join(parts) or "the same devices are joined differently by their inner nets"


def _span(what: str, numbers: Array) -> str:
    low = numbers.min()
    high = numbers.max()
    return f"{what} {low}" if low == high else f"{what}s {low} to {high}"


def _cell_faults(macro: Macro, layout: Flat, netlist: Flat) -> list[str]:
    sites = macro.size[0] * macro.size[1]
    columns = macro.size[1]
    for drawn, meant in zip(_site_hashes(layout, sites), _site_hashes(netlist, sites)):
        if len(wrong := np.flatnonzero(drawn != meant)):
            shown = wrong[:_SHOWN].tolist() if len(wrong) < sites else [0]
            faults = [
                f"row {site // columns}, column {site % columns}: "
                + _difference(layout, netlist, site)
                for site in shown
            ]
            if len(wrong) > 1:
                where = f"{_span('row', wrong // columns)} and {_span('column', wrong % columns)}"
                is_everywhere = len(wrong) == sites
                cause = f": look in the cell {macro.cell.name} itself" if is_everywhere else ""
                faults.append(f"{len(wrong):,} of {sites:,} cells differ, in {where}{cause}")
            return faults
    return []


def _in_order(name: str) -> tuple[int, str]:
    return int(re.sub(r"\D", "", name)[:9] or 0), name


def _shorts(macro: Macro, drawn: Drawn, labels: list[list[str]]) -> list[str]:
    """Return a fault for each net that has several labels, and then the likely causes."""
    shorted = [sorted(names, key=_in_order) for names in labels if len(names) > 1]
    shorted.sort(key=lambda names: _in_order(names[0]))
    faults = []
    for names in shorted[:_SHOWN]:
        more = f" and {len(names) - 4:,} more" if len(names) > 4 else ""
        faults.append(f"short in the layout between {', '.join(names[:4])}{more}")
    if faults:
        added = [f"a likely cause: {text}" for text in strays(macro, drawn)[:_SHOWN]]
        if not added and sum(map(len, shorted)) >= min(macro.size):
            added = [
                f"so many lines are shorted that the cause is likely the cell {macro.cell.name}"
            ]
        faults += added
    return faults


def _pin_faults(macro: Macro, side: str, names: list[str]) -> list[str]:
    wanted, present = Counter(macro.pins(macro.size)), Counter(names)
    faults = [f"the {side} lacks the pin {name}" for name in wanted - present]
    return faults + [
        f"the {side} has {name} on separate nets"
        if name in wanted
        else f"the {side} has a pin {name}"
        for name in present - wanted
    ]


def layout_against_schematic(macro: Macro, drawn: Drawn, netlist: Netlist) -> MacroCheck:
    report("Extracting the layout")
    layout, labels = extract(macro, drawn)
    report("Comparing the layout with the netlist")
    meant = schematic(macro, netlist)
    ports = list(netlist.circuits[macro.name].ports)
    faults = _pin_faults(macro, "layout", [name for names in labels for name in names])
    faults = (faults + _pin_faults(macro, "netlist", ports))[: 2 * _SHOWN]
    faults += _shorts(macro, drawn, labels) or _cell_faults(macro, layout, meant)
    moved = [(a, b) for a, b in zip(ports, macro.pins(macro.size)) if a != b]
    if moved and not faults:
        faults = [f"swapped: the netlist has the port {a} in the place of {b}" for a, b in moved]
    devices = sum(len(copies.sites) for copies in layout.copies)
    return checked(NAME, f"{devices:,} devices, {len(labels):,} pins", faults, devices=devices)
