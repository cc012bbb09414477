"""The arguments of a launch, and the program that they name."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from bitline._base.files import read_text
from bitline._program import Program, load
from bitline.errors import BitlineError
from bitline.hardware.isa.assemble import assemble
from bitline.hardware.isa.container import pack
from bitline.studio.programs import ASSEMBLY_SUFFIXES, base_of_code, named_base, read_base

MAX_SOURCE_BYTES = 1 << 30


def _as_typed(value: Any) -> Any:
    """Let numbers and lists of them stand for the text that a flag takes."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value) if type(value) in (int, float) else value


_Flag = Annotated[str | None, BeforeValidator(_as_typed)]


class Launch(BaseModel):
    """These are named like the flags of `bitline debug`. Editors add others, which are ignored."""

    program: Path
    input: Path
    base: Path | None = None
    sample: Annotated[int, Field(ge=0)] = 0
    ideal: bool = False
    seed: Annotated[int, Field(ge=0)] = 0
    age: _Flag = None
    order: str = "producers"
    resize: _Flag = None
    mean: _Flag = None
    std: _Flag = None
    script: Path | None = None
    cwd: Path = Path()
    stop_on_entry: Annotated[bool, Field(alias="stopOnEntry")] = False
    no_debug: Annotated[bool, Field(alias="noDebug")] = False

    def path(self, given: Path) -> Path:
        return (self.cwd / given).absolute()

    @property
    def is_assembly(self) -> bool:
        return self.program.suffix.lower() in ASSEMBLY_SUFFIXES


def read_launch(arguments: object) -> Launch:
    try:
        return Launch.model_validate(arguments)
    except ValidationError as error:
        first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))
    if first["type"] == "missing":
        raise BitlineError(f'the launch configuration lacks "{name}"')
    raise BitlineError(f'in the launch configuration, "{name}": {first["msg"]}')


def program_of(launch: Launch) -> Program:
    """Load a .blp file, or assemble code as `bitline asm` does."""
    path = launch.path(launch.program)
    if not launch.is_assembly:
        return load(path)
    text = read_text(path, MAX_SOURCE_BYTES)
    try:
        if not (code := assemble(text)).queues:
            raise BitlineError("it holds no code")
        base = read_base(launch.path(launch.base)) if launch.base else named_base(path, text)
        if (base := base or base_of_code(path, code)) is None:
            raise BitlineError('no program beside it has such code: name one as "base"')
        return Program(pack(replace(base.binary, code=code, flow=()), base.debug.blobs))
    except BitlineError as error:
        raise BitlineError(f"{path}: {error}") from None
