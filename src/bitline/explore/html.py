"""Pages from templates. Everything that goes into one is escaped."""

from functools import cache
from typing import Any

import jinja2

from bitline._base.files import PathLike, replacing
from bitline._base.units import show_bytes, show_figure, show_joules, show_time

_PARTS = {
    "matrix": "matrix units",
    "adc": "ADCs",
    "vector": "vector units",
    "links": "links",
    "static": "static power",
}


def part_name(part: str) -> str:
    return _PARTS.get(part, f"{part} memory")


def layer_colour(tag: int) -> str:
    """Steps of the golden angle keep neighbours apart, however many layers there are."""
    return (
        f"hsl({(215 + tag * 137.508) % 360:.0f},{(62, 50, 70)[tag % 3]}%,{(52, 62, 44)[tag % 3]}%)"
    )


@cache
def _templates(package: str) -> jinja2.Environment:
    folders = [jinja2.PackageLoader(name, "data") for name in (package, "bitline.explore")]
    found = jinja2.Environment(
        loader=jinja2.ChoiceLoader(folders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    found.filters |= {
        "figure": show_figure,
        "bytes": show_bytes,
        "time": show_time,
        "energy": show_joules,
        "count": "{:,}".format,
        "percent": "{:.0%}".format,
        "part": part_name,
        "colour": layer_colour,
    }
    return found


def render(package: str, template: str, /, **values: Any) -> str:
    """Fill in a template from a package's `data` folder. It may extend those of this package."""
    return _templates(package).get_template(template).render(values)


def write_page(path: PathLike, page: str) -> None:
    with replacing(path) as file:
        file.write(page.encode("utf-8", "backslashreplace"))
