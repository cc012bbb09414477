"""What cell files and technology files share: finding them, and reading them strictly."""

import re
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from bitline._base.files import read_toml
from bitline.errors import BitlineError, nearest

FORMAT = 1
MAX_FILE_BYTES = 256 << 20  # of any file in a macro's folder
DATA = Path(__file__).parent / "data"
# One spelling that SPICE, Verilog, LEF and GDS all take as a plain name.
Name = Annotated[str, Field(pattern=r"^[a-z][a-z0-9_]{0,31}$")]
Length = Annotated[int, Field(ge=1, le=100_000)]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


Kind = TypeVar("Kind", bound=Section)


def find(what: str, name: str, folder: Path) -> Path:
    """Return a supplied file by its name, or else a user's file by its path."""
    supplied = {path.stem: path for path in folder.glob("*.toml")}
    if name in supplied:
        return supplied[name]
    if re.search(r"[./\\]", name):
        return Path(name)
    raise BitlineError(f"there is no supplied {what} '{name}': {nearest(name, supplied)}")


def check_format(given: object, path: Path) -> None:
    if isinstance(given, int) and given > FORMAT:
        raise BitlineError(f"{path} has format {given}, from a later Bitline: upgrade to read it")
    if given != FORMAT:
        raise BitlineError(f"{path} must say format = {FORMAT}")


def read(kind: type[Kind], path: Path) -> Kind:
    table = read_toml(path)
    check_format(table.pop("format", None), path)
    try:
        return kind.model_validate(table)
    except ValidationError as error:
        problems = []
        for details in error.errors()[:4]:
            text = details["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if details["type"] == "extra_forbidden":
                text = "unknown key"
            elif details["type"] == "string_pattern_mismatch":
                text = "a name is a small letter, then up to 31 small letters, digits or _"
            problems.append(f"{'.'.join(map(str, details['loc']))}: {text}".removeprefix(": "))
        raise BitlineError(f"{path}: {'; '.join(problems)}") from None
