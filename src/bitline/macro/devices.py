"""A cell's capacitances and drive, worked out by hand from its SPICE text, with no simulation."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from bitline.errors import BitlineError
from bitline.macro import spice
from bitline.macro.design import Macro

_OXIDE_F_PER_M = 3.9 * 8.854e-12
# A gate takes less charge while its channel is depleted. In Meyer's model, the loss is that of a
# third of the surface potential, which is 0.6 V by default.
_DEPLETION_V = 0.2
_MEAN_SWING = 0.75  # a line that falls to half of the supply is at this share of it on average
_MOST_PARTS = 10_000


@dataclass(frozen=True)
class _Part:
    """A part is one element of the flattened cell, with the numbers of its line and its model."""

    letter: str
    nets: tuple[str, ...]
    numbers: dict[str, float]

    def get(self, *names: str, default: float = 0.0) -> float:
        """Return the first of these parameters that is set, since levels name them differently."""
        return next((self.numbers[name] for name in names if self.numbers.get(name)), default)


def _numbers(texts: Mapping[str, str], known: Mapping[str, str]) -> dict[str, float]:
    values = {name: spice.value(text, known) for name, text in texts.items()}
    return {name: number for name, number in values.items() if number is not None}


def _parts(macro: Macro) -> list[_Part]:
    """Flatten the cell. The nets on either side of a voltage source swing as one, so they merge."""
    try:
        netlist = spice.parse(f"{macro.technology.models}\n{macro.cell.spice}")
    except spice.SpiceError as error:
        raise BitlineError(f"the cell's SPICE does not fit the technology's: {error}") from None
    parts = []
    waiting = [(macro.cell.name, "", macro.cell.ports, dict[str, str]())]
    for name, path, outside, given in waiting:
        circuit = netlist.circuits[name]
        known = netlist.parameters | circuit.parameters | given
        ports = dict(zip(circuit.ports, outside)) | {"0": "vss"}
        for element in circuit.elements:
            nets = tuple(ports.get(net, path + net) for net in element.nets)
            texts = netlist.models.get(element.model, {}) | element.parameters
            numbers = _numbers({"amount": element.amount} | texts, known)
            if element.name[0] == "x" and element.model in netlist.circuits:
                passed = {key: repr(number) for key, number in numbers.items()}
                waiting.append((element.model, f"{path}{element.name}.", nets, passed))
            else:
                parts.append(_Part(element.name[0], nets, numbers))
        if len(waiting) + len(parts) > _MOST_PARTS:
            raise BitlineError(
                f"the cell {macro.cell.name} holds itself, or over {_MOST_PARTS:,} elements"
            )
    merged = {}
    for source in (part for part in parts if part.letter == "v"):
        inner, outer = sorted(source.nets, key=lambda net: net in macro.cell.ports)
        if inner not in macro.cell.ports:
            merged[inner] = outer
    return [
        _Part(part.letter, tuple(merged.get(net, net) for net in part.nets), part.numbers)
        for part in parts
    ]


def _is_transistor(part: _Part) -> bool:
    return part.letter == "m" and len(part.nets) == 4


def _oxide_f_per_m2(transistor: _Part) -> float:
    return _OXIDE_F_PER_M / transistor.get("toxe", "tox", default=math.inf)


def _terminals(transistor: _Part, volts: float) -> Iterator[tuple[str, float]]:
    """Yield the farads at a transistor's gate, drain and source, as means over the swing."""
    get = transistor.get
    drain, gate, source, _ = transistor.nets
    channel = _oxide_f_per_m2(transistor) * get("w") * get("l")
    yield gate, channel * max(1 - _DEPLETION_V / volts, 0)
    # A junction's capacitance falls with the root of its bias.
    biased = 2 / (1 + math.sqrt(1 + volts / abs(get("pb", default=0.8))))
    for net, side in (drain, "d"), (source, "s"):
        drawn = get("cj", f"cj{side}") * get(f"a{side}") + get("cjsw") * get(f"p{side}")
        overlap = get(f"cg{side}o") * get("w")
        yield net, get(f"cb{side}", default=drawn) * biased + overlap
        yield gate, overlap


def capacitances_ff(macro: Macro) -> dict[str, float]:
    """Return what one cell's devices add to each of its nets, which swing as far as the supply."""
    total = defaultdict[str, float](float, dict.fromkeys(macro.cell.ports, 0.0))
    for part in _parts(macro):
        loads = []
        if _is_transistor(part):
            loads = [*_terminals(part, macro.cell.supply_v)]
        elif part.letter == "c":
            loads = [(net, part.get("amount", "c")) for net in part.nets]
        for net, farads in loads:
            total[net] += max(farads * part.get("m", default=1), 0) * 1e15
    return dict(total)


def _saturated_amperes(transistor: _Part, volts: float) -> float:
    get = transistor.get
    mobility = get("u0", "uo", default=600)
    mobility *= 1e-4 if mobility > 1 else 1  # SPICE takes both cm2/Vs and m2/Vs
    gain = get("kp", default=mobility * _oxide_f_per_m2(transistor))
    squares = get("w") * get("m", default=1) / get("l", default=math.inf)
    return gain * squares / 2 * max(volts - abs(get("vto", "vth0")), 0) ** 2


def pull_down_ohms(macro: Macro) -> float:
    """Return the resistance through which a digital cell discharges its read line.

    Transistors in series act as one of their summed length. The result is 0 if none conducts.
    """
    volts = macro.cell.supply_v
    channels = [
        ({part.nets[0], part.nets[2]}, _MEAN_SWING * volts / amperes)
        for part in _parts(macro)
        if _is_transistor(part) and (amperes := _saturated_amperes(part, volts)) > 0
    ]
    ohms = {"rbl": 0.0}
    reached = ["rbl"]
    for net in reached:
        for ends, channel_ohms in channels:
            for other in ends - ohms.keys() if net in ends else ():
                ohms[other] = ohms[net] + channel_ohms
                reached.append(other)
    return ohms.get("vss", 0.0)
