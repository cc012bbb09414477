"""Pages from templates. Everything that goes into one is escaped."""

from functools import cache
from typing import Any

import jinja2

from bitline._base.files import PathLike, replacing
from bitline._base.units import show_bytes, show_figure, show_joules, show_time

_GOLDEN_ANGLE = 137.508  # in degrees
_PARTS = {
    "matrix": "matrix units",
    "drivers": "DACs and drivers",
    "adc": "ADCs",
    "vector": "vector units",
    "links": "links",
    "static": "static power",
}


def part_name(part: str) -> str:
    return _PARTS.get(part, f"{part} memory")


def layer_colour(tag: int) -> str:
    """Return a CSS colour. Steps of the golden angle keep neighbouring layers' hues apart."""
    hue = (215 + tag * _GOLDEN_ANGLE) % 360  # the first layer is blue
    saturation, lightness = ((62, 52), (50, 62), (70, 44))[tag % 3]  # chosen by eye
    return f"hsl({hue:.0f},{saturation}%,{lightness}%)"


@cache
def _templates(package: str) -> jinja2.Environment:
    folders = [jinja2.PackageLoader(name, "data") for name in (package, "bitline.explore")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {
        "figure": show_figure,
        "bytes": show_bytes,
        "time": show_time,
        "energy": show_joules,
        "count": "{:,}".format,
        "percent": "{:.0%}".format,
        "part": part_name,
        "colour": layer_colour,
    }
    return environment


def render(package: str, template: str, /, **values: Any) -> str:
    """Fill in a template from a package's `data` folder. It may extend those of this package."""
    return _templates(package).get_template(template).render(values)


def write_page(path: PathLike, page: str) -> None:
    with replacing(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))
