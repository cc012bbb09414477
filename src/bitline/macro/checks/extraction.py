"""Devices and nets, extracted from the GDS by KLayout through its hierarchy."""

from collections import defaultdict
from collections.abc import Hashable
from itertools import count, product
from typing import Any

from bitline.macro.checks import flat
from bitline.macro.checks.drawn import Drawn
from bitline.macro.design import Macro
from bitline.macro.technology import Technology
from bitline.macro.tools import klayout


def _extracted(technology: Technology, drawn: Drawn) -> Any:
    """Extract the technology's devices and nets from a layout, and return KLayout's reader."""
    db = klayout()
    roles = technology.roles
    reader = db.LayoutToNetlist(db.RecursiveShapeIterator(drawn.layout, drawn.top, []))
    reader.include_floating_subcircuits = True
    shapes = {name: reader.make_polygon_layer(layer, name) for name, layer in drawn.layers.items()}
    well = shapes[roles.well]
    gate = shapes[roles.gate]
    substrate = reader.make_layer("SUBSTRATE")
    active = {"nmos": shapes[roles.active] - well, "pmos": shapes[roles.active] & well}
    ends = {kind: region - gate for kind, region in active.items()}
    taps = shapes[roles.tap] - well, shapes[roles.tap] & well
    for name, device in technology.devices.items():
        if device.between and device.marker:
            bottom, top = (shapes[layer] for layer in device.between)
            body = shapes[device.marker] & bottom & top
            layers = {"P1": body, "P2": body.dup(), "tA": bottom, "tB": top}
            reader.extract_devices(db.DeviceExtractorCapacitor(name, 1.0), layers)
            continue
        channel = active[device.kind] & gate
        if device.marker:
            channel = channel & shapes[device.marker]
        for other in () if device.marker else technology.devices.values():
            if other.marker and other.kind == device.kind:
                channel = channel - shapes[other.marker]
        bulk = well if device.kind == "pmos" else substrate
        layers = {"SD": ends[device.kind], "G": channel, "tG": gate, "W": bulk}
        reader.extract_devices(db.DeviceExtractorMOS4Transistor(name), layers)
    wires = {name: [region] for name, region in shapes.items()}
    wires |= {roles.active: list(ends.values()), roles.tap: list(taps)}
    joined = {name for pair in technology.connections for name in pair} | set(dict(roles).values())
    for name in sorted(joined):
        labels = reader.make_text_layer(drawn.layers[name], f"{name} LABELS")
        for wire in wires[name]:
            reader.connect(wire)
            reader.connect(wire, labels)
    for a, b in technology.connections:
        for pair in product(wires[a], wires[b]):
            reader.connect(*pair)
    reader.connect(taps[1], well)
    for layer in substrate, taps[0]:
        reader.connect_global(layer, "SUBSTRATE")
    reader.extract_netlist()
    return reader


def _block(technology: Technology, circuit: Any) -> tuple[flat.CircuitBlock, dict[int, int]]:
    """Return a circuit of KLayout's as a block, and the number that each of its nets got."""
    counter = count()
    numbers: dict[int, int] = defaultdict(lambda: next(counter))

    def number(net: Any) -> int:
        return next(counter) if net is None else numbers[net.cluster_id]

    ports = [number(circuit.net_for_pin(pin.id())) for pin in circuit.each_pin()]
    devices, parts = [], []
    for device in circuit.each_device():
        model, at = device.device_class().name, device.trans.disp
        if technology.devices[model].between:
            terminals = "AB"
            kind, roles = flat.element(model, device.parameter("A") * 1e6)
        else:
            width_nm, length_nm = (device.parameter(name) * 1e3 for name in "WL")
            terminals = "DGSB"
            kind, roles = flat.transistor(model, width_nm, length_nm)
        nets = tuple(number(device.net_for_terminal(name)) for name in terminals)
        devices.append(flat.PlacedDevice(kind, nets, roles, complex(at.x, at.y) * 1e3))
    for part in circuit.each_subcircuit():
        inner = part.circuit_ref()
        trans = part.trans
        joined = [number(part.net_for_pin(pin)) for pin in range(inner.pin_count())]
        turned = trans * klayout().DVector(1, 0)
        turn = complex(turned.x, turned.y)
        shift = complex(trans.disp.x, trans.disp.y) * 1e3
        parts.append(
            (inner.name, joined, (0j, turn, shift) if trans.is_mirror() else (turn, 0j, shift))
        )
    for net in circuit.each_net():
        number(net)
    return flat.CircuitBlock(next(counter), len(ports), devices, parts), numbers


def extract(macro: Macro, drawn: Drawn) -> tuple[flat.Flat, list[list[str]]]:
    """Return the layout's devices, and the labels on each net that has any."""
    reader = _extracted(macro.technology, drawn)
    blocks: dict[Hashable, flat.CircuitBlock] = {macro.name: flat.CircuitBlock(0, 0)}
    labels = {}
    for circuit in reader.netlist().each_circuit():
        blocks[circuit.name], numbers = _block(macro.technology, circuit)
        for net in circuit.each_net() if circuit.name == macro.name else ():
            if on_net := [name for name in net.name.split(",") if name not in ("", "SUBSTRATE")]:
                labels[numbers[net.cluster_id]] = on_net
    names = {net: on_net[0] for net, on_net in labels.items()}
    return flat.unfold(macro, blocks, macro.name, names), list(labels.values())
