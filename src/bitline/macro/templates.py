"""Filling in the templates of the Verilog and the datasheet."""

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from bitline.macro.library import DATA

_TEMPLATES = Environment(
    loader=FileSystemLoader(DATA / "templates"),
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render(template: str, **values: object) -> str:
    return _TEMPLATES.get_template(f"{template}.j2").render(values)
