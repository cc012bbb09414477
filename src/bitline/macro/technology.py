"""The keys of a technology file: layers, design rules, devices and their SPICE models."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from bitline.errors import nearest
from bitline.macro.library import Length, Name, Section
from bitline.macro.spice import checked

_Number = Annotated[int, Field(ge=0, le=32767)]
_Rule = Annotated[int, Field(ge=0, le=100_000)]


class Layer(Section):
    gds: tuple[_Number, _Number]
    width_nm: Length
    space_nm: Length
    colour: Annotated[str, Field(pattern="^#[0-9a-fA-F]{6}$")] = "#808080"
    sheet_ohms: Annotated[float, Field(ge=0, le=1e4)] = 0
    ff_per_um: Annotated[float, Field(ge=0, le=1e3)] = 0


class Roles(Section):
    well: Name
    active: Name
    tap: Name
    gate: Name
    contact: Name
    metal: Name


class Enclosure(Section):
    inner: Name
    outer: Annotated[tuple[Name, ...], Field(min_length=1)]
    nm: _Rule


class Pair(Section):
    layers: tuple[Name, Name]
    nm: Length


class Device(Section):
    kind: Literal["nmos", "pmos", "element"]
    marker: Name | None = None
    between: tuple[Name, Name] | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        if self.kind == "element" and not (self.marker and self.between):
            raise ValueError("an element needs a `marker`, and the layers that it lies `between`")
        if self.kind != "element" and self.between:
            raise ValueError("only an element lies `between` layers")
        return self


class Technology(Section):
    name: Annotated[str, Field(max_length=255)]
    layers: Annotated[dict[Name, Layer], Field(max_length=64)]
    roles: Roles
    connections: tuple[tuple[Name, Name], ...]
    enclosures: tuple[Enclosure, ...] = ()
    separations: tuple[Pair, ...] = ()
    overhangs: tuple[Pair, ...] = ()
    devices: dict[Name, Device]
    models: str
    driver_ohms: Annotated[float, Field(ge=1e-3, le=1e7)] = 500  # of a gate line's driver; assumed

    @property
    def reach_nm(self) -> int:
        """Return the longest distance over which any rule looks."""
        sizes = [nm for layer in self.layers.values() for nm in (layer.width_nm, layer.space_nm)]
        pairs = [rule.nm for rule in self.separations + self.overhangs]
        return max(sizes + pairs + [rule.nm for rule in self.enclosures])

    def unknown_layer(self, names: list[str]) -> str | None:
        for name in names:
            if name not in self.layers:
                return f"the technology has no layer '{name}': {nearest(name, self.layers)}"
        return None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        used = [*self.roles.model_dump().values()]
        used += [name for pair in self.connections for name in pair]
        used += [name for rule in self.enclosures for name in (rule.inner, *rule.outer)]
        used += [name for rule in self.separations + self.overhangs for name in rule.layers]
        used += [n for d in self.devices.values() for n in (d.marker, *(d.between or ())) if n]
        if problem := self.unknown_layer(used):
            raise ValueError(problem)
        if len({layer.gds for layer in self.layers.values()}) < len(self.layers):
            raise ValueError("two layers have the same `gds` numbers")
        defined = checked(self.models, "models")
        for name in self.devices:
            if name not in defined.models and name not in defined.circuits:
                raise ValueError(f"`models` has no .model or .subckt for the device '{name}'")
        return self
