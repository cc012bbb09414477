"""The keys of a cell file: a layout, a SPICE subcircuit, a behavioural model and variation."""

import re
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bitline.macro.library import Length, Name, Section
from bitline.macro.spice import checked

# The ports of each kind of cell, in the order of its subcircuit.
ROW_LINES = {"analog": ("wl", "sl"), "digital": ("wl", "rwl")}
COLUMN_LINES = {"analog": ("bl",), "digital": ("bl", "blb", "rbl")}
SUPPLIES = {"analog": ("vss",), "digital": ("vdd", "vss")}
_MODELS = {"analog": "cell_current", "digital": "bit_cells"}
_Place = Annotated[int, Field(ge=0, le=100_000)]
_Volts = Annotated[float, Field(ge=1e-3, le=100)]
Box = tuple[int, int, int, int]  # left, bottom, right and top, in nanometres


class Line(Section):
    """A line is a wire right across the cell. `span_nm` is its two edges."""

    layer: Name
    span_nm: tuple[_Place, _Place]

    @property
    def width_nm(self) -> int:
        return self.span_nm[1] - self.span_nm[0]


class Variation(Section):
    sigma: Annotated[float, Field(ge=0, le=1e6)]
    each_read: bool = False


class Cell(Section):
    name: Name
    kind: Literal["analog", "digital"]
    size_nm: tuple[Length, Length]
    supply_v: _Volts
    read_v: _Volts
    tolerance: Annotated[float, Field(gt=0, le=0.1)] = 0.001
    state_range: tuple[float, float] | None = None
    ages_s: Annotated[
        tuple[Annotated[float, Field(ge=0, le=1e12)], ...], Field(min_length=1, max_length=16)
    ] = (0,)
    spice: str
    verilog: str
    variation: Annotated[dict[Name, Variation], Field(max_length=32)] = Field(default_factory=dict)
    lines: dict[Name, Line]
    shapes: dict[Name, tuple[tuple[_Place, _Place, _Place, _Place], ...]]

    @property
    def signals(self) -> tuple[str, ...]:
        return ROW_LINES[self.kind] + COLUMN_LINES[self.kind]

    @property
    def ports(self) -> tuple[str, ...]:
        return self.signals + SUPPLIES[self.kind]

    def runs_up(self, line: str) -> bool:
        return line in COLUMN_LINES[self.kind]

    def boxes(self) -> list[tuple[str, Box]]:
        """Return every box that is drawn, with its layer."""
        width, height = self.size_nm
        drawn = []
        for name, line in self.lines.items():
            low, high = line.span_nm
            box = (low, 0, high, height) if self.runs_up(name) else (0, low, width, high)
            drawn.append((line.layer, box))
        return drawn + [(layer, box) for layer, shapes in self.shapes.items() for box in shapes]

    @model_validator(mode="after")
    def _layout_is_whole(self) -> Self:
        # An analog cell may reach vss through the substrate alone.
        needed = set(self.ports) - ({"vss"} if self.kind == "analog" else set())
        if not needed <= set(self.lines) <= set(self.ports):
            raise ValueError(f"`lines` of this kind of cell are {', '.join(sorted(needed))}")
        for layer, (left, bottom, right, top) in self.boxes():
            if not (left < right <= self.size_nm[0] and bottom < top <= self.size_nm[1]):
                raise ValueError(
                    f"{[left, bottom, right, top]} on {layer} must be left, bottom, right and top "
                    "of a box within `size_nm`"
                )
        return self

    @model_validator(mode="after")
    def _models_are_whole(self) -> Self:
        circuit = checked(self.spice, "spice").circuits.get(self.name)
        if circuit is None or circuit.ports != self.ports:
            raise ValueError(f"`spice` needs .subckt {self.name} {' '.join(self.ports)}")
        analog = self.kind == "analog"
        needed = ["state"] if analog else []
        if self.ages_s != (0,):
            needed.append("age")
        for name in [*needed, *self.variation]:
            if name not in circuit.parameters:
                raise ValueError(f"the subcircuit {self.name} needs the parameter {name}")
        if {"state", "age"} & set(self.variation):
            raise ValueError("`state` and `age` are set by the tools: vary another parameter")
        if analog and not (self.state_range and self.state_range[0] < self.state_range[1]):
            raise ValueError("an analog cell needs `state_range`, with its lower end first")
        if not re.search(rf"\b{_MODELS[self.kind]}\b", self.verilog):
            raise ValueError(f"`verilog` must define {_MODELS[self.kind]}")
        return self
