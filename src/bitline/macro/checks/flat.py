"""A hierarchy of circuits, from a layout or a netlist, unfolded into arrays of devices."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter

import numpy as np

from bitline._base.types import Array
from bitline.errors import BitlineError
from bitline.macro.design import Macro

MAX_DEVICES = 1 << 25
# A placement takes the point z to a * z + b * conj(z) + shift, in nanometres.
Placement = tuple[complex, complex, complex]


@dataclass(frozen=True)
class PlacedDevice:
    """A device lies at a point. Terminals of equal `roles`, as source and drain, may swap."""

    kind: str  # with its size
    nets: tuple[int, ...]
    roles: tuple[int, ...]
    at: complex
    origin: str = ""


@dataclass(frozen=True)
class CircuitBlock:
    """A block is a circuit of devices and of placed blocks. Its ports are its first nets."""

    nets: int
    ports: int
    devices: list[PlacedDevice] = field(default_factory=list)
    parts: list[tuple[Hashable, list[int], Placement]] = field(default_factory=list)


@dataclass(frozen=True)
class Copies:
    """These are the copies of one device, one in every copy of its block."""

    device: PlacedDevice
    nets: Array  # [the block's nets, copies]
    sites: Array  # row * columns + column

    def terminals(self) -> list[Array]:
        return [self.nets[net] for net in self.device.nets]


@dataclass(frozen=True)
class Flat:
    copies: list[Copies]
    nets: int
    names: dict[int, str]


def _parents_first(blocks: Mapping[Hashable, CircuitBlock], top: Hashable) -> list[Hashable]:
    parts = {key: [part for part, *_ in block.parts] for key, block in blocks.items()}
    order = list(TopologicalSorter(parts).static_order())[::-1]
    counts = Counter({top: 1})
    for key in order:
        for part in parts[key]:
            counts[part] += counts[key]
    if (devices := sum(n * len(blocks[key].devices) for key, n in counts.items())) > MAX_DEVICES:
        raise BitlineError(f"the macro has {devices:,} devices, and the limit is {MAX_DEVICES:,}")
    return [key for key in order if counts[key]]


def unfold(
    macro: Macro, blocks: Mapping[Hashable, CircuitBlock], top: Hashable, names: dict[int, str]
) -> Flat:
    """Flatten a hierarchy. A block's copies are handled at once, so a million take a second."""
    rows, columns = macro.size
    across, up = macro.cell.size_nm
    waiting: dict[Hashable, list[tuple[Array, Array]]] = defaultdict(list)
    used = blocks[top].ports
    copies = []
    waiting[top].append((np.arange(used, dtype=np.int32)[:, None], np.array([[1], [0], [0j]])))
    for key in _parents_first(blocks, top):
        block = blocks[key]
        ports, (a, b, shift) = (np.hstack(arrays) for arrays in zip(*waiting.pop(key)))
        fresh = used + np.arange((block.nets - block.ports) * len(a), dtype=np.int32)
        nets = np.vstack([ports, fresh.reshape(-1, len(a))])
        used += len(fresh)
        for device in block.devices:
            at = a * device.at + b * device.at.conjugate() + shift
            row = (at.imag // up).clip(0, rows - 1)
            column = (at.real // across).clip(0, columns - 1)
            copies.append(Copies(device, nets, (row * columns + column).astype(np.int32)))
        for part, joined, (p, q, r) in block.parts:
            placed = a * p + b * q.conjugate(), a * q + b * p.conjugate()
            moved = a * r + b * r.conjugate() + shift
            waiting[part].append((nets[joined], np.stack([*placed, moved])))
    return Flat(copies, used, names)


def transistor(model: str, width_nm: float, length_nm: float) -> tuple[str, tuple[int, ...]]:
    """Return a transistor's kind, and the roles of its drain, gate, source and bulk."""
    return f"{model} {width_nm:.0f}/{length_nm:.0f} nm", (0, 1, 0, 2)


def element(model: str, area_nm2: float) -> tuple[str, tuple[int, ...]]:
    """Return a memory element's kind, and the roles of its bottom and top."""
    return f"{model} {area_nm2:.0f} nm2", (0, 1)
