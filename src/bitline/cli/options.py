"""Arguments that several commands share, and how their text is read."""

import os
import re
import tomllib
from collections.abc import Sequence
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from bitline._base.files import check_writable
from bitline._base.outputs import check_input, reserve
from bitline._base.types import Shape
from bitline.data.images import Preparation
from bitline.data.loading import opened
from bitline.errors import BitlineError

DATA_HELP = "A .npy or .npz file, an image, a WAV or FLAC file, or a folder of images or of sound."
DATA_OR_TEXT_HELP = f"{DATA_HELP} For a language model, a text file."
_IMAGES, _SOUND = "Images", "Sound"
_RESULTS = (".blp", ".html")  # in a model's folder, these are ours to write again

ProgramFile = Annotated[Path, typer.Argument(metavar="PROGRAM", help="A .blp file.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The file to write.")]
Data = Annotated[Path, typer.Option(help=DATA_OR_TEXT_HELP)]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key of the chip. Repeatable."),
]
Kernels = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE.py", help="Run a file that registers custom operators. Repeatable."),
]
Ideal = Annotated[bool, typer.Option("--ideal", help="Bypass analog noise and converters.")]
Seed = Annotated[int, typer.Option(min=0, help="Picks one manufactured chip, and a random order.")]
Age = Annotated[str | None, typer.Option(help="Time since programming, such as 1d.")]
Celsius = Annotated[float | None, typer.Option(help="The cells' temperature; 25 by default.")]
TrimAge = Annotated[
    str | None, typer.Option(help="The age at which the chip was trimmed; --age by default.")
]
TrimCelsius = Annotated[
    float | None, typer.Option(help="The temperature of the trim; --celsius by default.")
]
Threads = Annotated[int, typer.Option(min=1, help="Threads, each with its own samples.")]
Target = Annotated[
    Literal["virtual", "rtl", "board"],
    typer.Option("--on", help="The virtual chip, its Verilog core, or that core on a board."),
]
Waves = Annotated[
    Path | None, typer.Option(help="With --on rtl or board, a VCD file of the first sample.")
]
Order = Annotated[
    str, typer.Option(help="Which engines run first: producers, consumers or random.")
]
Trials = Annotated[int, typer.Option(min=1, max=10_000, help="Chips, with seeds in turn.")]
Resize = Annotated[
    str | None,
    typer.Option(
        metavar="SIDE|H,W",
        help="Resize the short side, or both sides, before the centre crop.",
        rich_help_panel=_IMAGES,
    ),
]
Mean = Annotated[
    str | None,
    typer.Option(metavar="R,G,B", help="Subtracted from pixels of 0..1.", rich_help_panel=_IMAGES),
]
Std = Annotated[
    str | None,
    typer.Option(
        metavar="R,G,B",
        help="Then divides them. If a mean or std is above 1, pixels are 0..255.",
        rich_help_panel=_IMAGES,
    ),
]
Hop = Annotated[
    int | None,
    typer.Option(
        metavar="SAMPLES",
        help="From one frame to the next. Default: as compiled, or else a whole frame.",
        rich_help_panel=_SOUND,
    ),
]
SampleRate = Annotated[
    int | None,
    typer.Option(
        metavar="HZ",
        help="The rate that the model takes. Default: that of --calib.",
        rich_help_panel=_SOUND,
    ),
]


def _assignment(flag: str, text: str, form: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals or not name.strip():
        raise BitlineError(f"{flag} takes {form}, not '{text}'")
    return name.strip(), value.strip()


def _toml_value(text: str) -> Any:
    """Read a value as in a chip file, except that text needs no quotes and a pair no brackets."""
    if re.fullmatch(r"[0-9]+ *[,x] *[0-9]+", text):
        text = f"[{text.replace('x', ',')}]"
    try:
        return tomllib.loads(f"value = {text.lower() if text in ('True', 'False') else text}")[
            "value"
        ]
    except (ValueError, RecursionError):
        return text


def overrides(settings: Sequence[str] | None) -> dict[str, Any]:
    pairs = (_assignment("--set", text, "KEY=VALUE") for text in settings or ())
    return {key: _toml_value(value) for key, value in pairs}


def _items(text: str) -> list[str]:
    """Split a list such as 1,3,224 or 3x3, with or without brackets."""
    return re.split(r"\s*[,x]\s*|\s+", text.strip("()[] ,"))


def _lengths(flag: str, text: str) -> Shape:
    if not all(re.fullmatch("[0-9]{1,9}", n) and int(n) for n in _items(text)):
        raise BitlineError(f"{flag} takes positive whole numbers with commas between, not '{text}'")
    return tuple(map(int, _items(text)))


def shapes(settings: Sequence[str] | None) -> dict[str, Shape]:
    pairs = (_assignment("--shape", text, "NAME=1,3,224,224") for text in settings or ())
    return {name: _lengths("--shape", value) for name, value in pairs}


def cores(text: str | None) -> list[int] | None:
    if text is not None and not re.fullmatch(r"[0-9]{1,9}(,[0-9]{1,9}){3}", ",".join(_items(text))):
        raise BitlineError(f"--cores takes X0,Y0,X1,Y1, a rectangle's corners, not '{text}'")
    return None if text is None else list(map(int, _items(text)))


def ages(settings: Sequence[str] | None) -> list[str | None]:
    """Return the ages of all --age flags, or [None] if there is none.

    In 1,5d the comma may be a decimal one, so each age of a list needs its unit, unless it is 0.
    """
    all_ages: list[str | None] = []
    for text in settings or ():
        parts = [part.strip() for part in text.split(",")]
        if len(parts) > 1 and any(part[-1:].isdigit() and part.strip("0") for part in parts):
            raise BitlineError(
                f"--age '{text}': give each age its unit, as in 1h,1d, or write 1.5d"
            )
        all_ages += parts
    return all_ages or [None]


def _reals(flag: str, text: str | None) -> tuple[float, ...]:
    try:
        numbers = _items(text) if text else []
        values = tuple(float(Fraction(n) if "/" in n else n) for n in numbers)
    except (ValueError, ArithmeticError):
        raise BitlineError(f"{flag} takes numbers with commas between, not '{text}'") from None
    if not all(abs(value) < 1e30 and (flag != "--std" or value > 0) for value in values):
        raise BitlineError(f"{flag} cannot be '{text}'")
    return values


def data(
    path: Path | None,
    resize: str | None,
    mean: str | None,
    std: str | None,
    hop: int | None = None,
    defers: bool = False,
) -> Any:
    """Open a data file or folder, with the flags that say how to prepare its images or sound."""
    sides = _lengths("--resize", resize) if resize else ()
    if len(sides) > 2:
        raise BitlineError(
            f"--resize takes the short side, or a height and a width, not '{resize}'"
        )
    return opened(
        path, Preparation(sides, _reals("--mean", mean), _reals("--std", std)), hop, defers
    )


def register_kernels(files: Sequence[Path] | None) -> None:
    for path in files or ():
        from bitline.kernel._tiling.workspace import run_python

        run_python(path)


def _check_model(model: str) -> None:
    """Refuse an output that is one of a model's files. Most are read by other libraries."""
    from bitline.compiler.frontend.files import model_files
    from bitline.compiler.llm import is_language_model

    check_input(model)
    path = Path(model)
    if is_language_model(model) and os.path.isfile(path):
        path = path.parent
    if os.path.isdir(path):
        files = [file for file in model_files(path) if file.suffix.lower() not in _RESULTS]
    else:
        try:
            files = model_files(path)
        except BitlineError:  # which the model's reader will report, in better words
            return
    for file in files:
        check_input(file)


def check_output(output: Path, *inputs: Path | str | None, model: str | None = None) -> None:
    """Refuse an output that cannot be written, or that is an input, before any long work.

    Call this before reading anything: files that the inputs refer to are checked as they are read.
    """
    if os.path.isdir(output):
        raise BitlineError(f"cannot write {output}: it is a folder")
    if not os.path.isdir(output.parent):
        raise BitlineError(f"cannot write {output}: there is no folder {output.parent}")
    check_writable(output)
    reserve(output)
    for path in filter(None, inputs):
        check_input(path)
    if model and os.path.isfile(output):
        _check_model(model)


def check_outputs(outputs: Sequence[Path | None], *inputs: Path | str | None) -> None:
    """Check several outputs as `check_output` does, and refuse one file for two of them."""
    given = [path for path in outputs if path]
    if len(set(map(os.path.realpath, given))) < len(given):
        raise BitlineError(f"{given[-1]} is named for two outputs: give each its own file")
    for path in given:
        check_output(path, *inputs)


def check_target(target: str, waves: Path | None, **only_virtual: object) -> None:
    """Refuse the options that `--on` would ignore. Those of `only_virtual` are true if given."""
    if waves and target == "virtual":
        raise BitlineError("--waves shows the signals of hardware, so it needs --on rtl or board")
    if target != "virtual" and (given := [name for name, x in only_virtual.items() if x]):
        flag = given[0].replace("_", "-")
        raise BitlineError(f"--{flag} is for the virtual chip, and not for --on {target}")
