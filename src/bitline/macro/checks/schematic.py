"""The SPICE netlist of a macro's folder, as devices at rows and columns."""

import re
from collections.abc import Hashable, Mapping
from pathlib import Path

from bitline._base.files import read_text
from bitline.errors import BitlineError
from bitline.macro import spice
from bitline.macro.checks import flat
from bitline.macro.design import Macro
from bitline.macro.folder import SPICE
from bitline.macro.library import MAX_FILE_BYTES
from bitline.macro.spice import Element, Netlist, SpiceError

_PLACE = re.compile(r"xr(\d{1,6})c(\d{1,6})")
_MAX_DEPTH = 32


def read_netlist(macro: Macro, folder: Path) -> Netlist:
    path = folder / SPICE
    try:
        netlist = spice.parse(read_text(path, MAX_FILE_BYTES))
    except SpiceError as error:
        raise SpiceError(f"{path}, {error}") from None
    for name in macro.name, macro.cell.name:
        if name not in netlist.circuits:
            raise BitlineError(f"{path} has no subcircuit {name}")
    return netlist


def _kind(macro: Macro, element: Element, known: Mapping[str, str]) -> tuple[str, tuple[int, ...]]:
    """Return an element's kind with its size, and the roles of its terminals."""
    if element.model not in macro.technology.devices:
        return f"element {element.model}", (0,) * len(element.nets)
    width = spice.value(element.parameters.get("w", "?"), known)
    length = spice.value(element.parameters.get("l", "?"), known)
    times = spice.value(element.parameters.get("m", "1"), known)
    if width is None or length is None or times is None:
        raise SpiceError(
            f"line {element.line}: {element.name} needs w and l, as numbers or plain formulas"
        )
    if macro.technology.devices[element.model].between:
        kind, roles = flat.element(element.model, width * length * times * 1e18)
    else:
        kind, roles = flat.transistor(element.model, width * times * 1e9, length * 1e9)
    if len(element.nets) != len(roles):
        raise SpiceError(
            f"line {element.line}: {element.name} needs {len(roles)} nets, not {len(element.nets)}"
        )
    return kind, roles


def schematic(macro: Macro, netlist: Netlist) -> flat.Flat:
    """Return the netlist's devices. An instance XrRcC is at row R and column C of its parent."""
    blocks: dict[Hashable, flat.CircuitBlock] = {}
    across, up = macro.cell.size_nm

    def add(name: str, given: dict[str, str], depth: int) -> Hashable:
        """Turn a subcircuit with these parameters into a block, once, and return its key."""
        if (key := (name, *given.items())) in blocks:
            return key
        circuit = netlist.circuits[name]
        devices = []
        parts = []
        if depth > _MAX_DEPTH or len(set(circuit.ports)) < len(circuit.ports):
            raise SpiceError(f"the subcircuit {name} holds itself, or shorts two of its ports")
        known = netlist.parameters | circuit.parameters | given
        numbers = {port: n for n, port in enumerate(circuit.ports)}
        for element in circuit.elements:
            nets = [numbers.setdefault(net, len(numbers)) for net in element.nets]
            if element.name[0] != "x" or element.model in macro.technology.devices:
                kind, roles = _kind(macro, element, known)
                origin = f" ({element.name} of {name}, line {element.line})"
                devices.append(
                    flat.PlacedDevice(kind, tuple(nets), roles, complex(across, up) / 2, origin)
                )
                continue
            if (inner := netlist.circuits.get(element.model)) is None or len(inner.ports) != len(
                nets
            ):
                raise SpiceError(
                    f"line {element.line}: {element.name} of {name} needs a subcircuit "
                    f"{element.model} with {len(nets)} ports"
                )
            row, column = (
                map(int, at.groups()) if (at := _PLACE.fullmatch(element.name)) else (0, 0)
            )
            passed = {n: repr(spice.value(text, known)) for n, text in element.parameters.items()}
            placement = 1 + 0j, 0j, complex(column * across, row * up)
            parts.append((add(element.model, passed, depth + 1), nets, placement))
        blocks[key] = flat.CircuitBlock(len(numbers), len(circuit.ports), devices, parts)
        return key

    top = add(macro.name, {}, 0)
    return flat.unfold(macro, blocks, top, dict(enumerate(netlist.circuits[macro.name].ports)))
