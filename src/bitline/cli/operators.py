"""What `tiling` and `kernel` share: their flags, their log, and how a tiling is shown."""

import json
import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from bitline import load_chip
from bitline._base.earlier import keep_earlier
from bitline._base.outputs import OutputIsInput
from bitline.cli import options, terminal
from bitline.errors import BitlineError

if TYPE_CHECKING:
    from bitline.kernel._tiling.workspace import Workspace

WORK_DIR = Path("debug_workspace")


class RepoType(StrEnum):
    customize = "customize"
    ops_adv = "ops_adv"


class Level(StrEnum):
    debug = "debug"
    info = "info"
    warning = "warning"
    error = "error"


OperatorFile = Annotated[Path, typer.Option("--json-file", "-j", help="The operator file.")]
ChipVersion = Annotated[str, typer.Option(help="A preset's name or a TOML file.")]
WorkDir = Annotated[Path, typer.Option("--work-dir", "-w", help="Results go to DIR/OP_TYPE.")]
Repo = Annotated[
    RepoType | None, typer.Option(help="An installed operator, or sources or the built-in library.")
]
CustomizePath = Annotated[Path | None, typer.Option(help="An installed operator's folder.")]
RepoPath = Annotated[Path | None, typer.Option(help="A folder of operators' sources.")]
LogLevel = Annotated[Level, typer.Option(case_sensitive=False, help="The least that is logged.")]
LogFile = Annotated[Path | None, typer.Option(help="Add the log to this file too.")]


def workspace(
    json_file: Path,
    chip: str,
    settings: list[str] | None,
    work_dir: Path,
    repo_type: RepoType | None,
    customize_path: Path | None,
    repo_path: Path | None,
) -> "Workspace":
    """Return the operator's workspace from the flags, and refuse flags that contradict."""
    from bitline.kernel._tiling.operator import read_operator
    from bitline.kernel._tiling.workspace import Workspace

    installed = repo_type == RepoType.customize if repo_type else customize_path is not None
    if installed and (repo_path or not customize_path):
        raise BitlineError("--repo-type customize takes --customize-path, and no --repo-path")
    if customize_path and not installed:
        raise BitlineError("--repo-type ops_adv takes --repo-path, and no --customize-path")
    op = read_operator(json_file)
    target = load_chip(chip, options.overrides(settings))
    return Workspace(op, target, work_dir, customize_path or repo_path, installed)


class _Terminal(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # an error is shown as the command ends
            terminal.complain(record.levelname.lower(), record.getMessage())


class _Line(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return terminal.plain(super().format(record))


@contextmanager
def logged(level: Level, file: Path | None, *inputs: Path | str | None) -> Iterator[logging.Logger]:
    """Give a logger that writes to the terminal and to `file`, and log an error that escapes."""
    log = logging.getLogger("bitline.tiling")
    handlers: list[logging.Handler] = [_Terminal()]
    if file:
        options.check_output(file, *inputs)
        try:
            handlers.append(logging.FileHandler(file, encoding="utf-8"))
            earlier_bytes = file.stat().st_size
        except OSError as error:
            raise BitlineError(f"cannot write {file}: {error.strerror}") from None
        handlers[-1].setFormatter(_Line("%(asctime)s %(levelname)s %(message)s"))
    log.setLevel(level.upper())
    for handler in handlers:
        log.addHandler(handler)
    try:
        with redirect_stdout(sys.stderr):  # what a kernel prints is no part of the results
            yield log
    except BitlineError as error:
        if file and isinstance(error, OutputIsInput):  # so the lines logged by now must go again
            os.truncate(file, earlier_bytes)
        else:
            log.error("%s", error)
        raise
    finally:
        for handler in handlers:
            log.removeHandler(handler)
            handler.close()


def keep_input(path: Path | None, folder: Path, log: logging.Logger) -> None:
    """Copy the results in `folder` before they are replaced, if the input `path` is among them."""
    if path and path.resolve().parent == folder.resolve():
        kept = keep_earlier(folder, filter(Path.is_file, sorted(folder.iterdir())))
        log.info("%s is to be replaced, so a copy of it is in %s", path, kept)


def tiling_rows(summary: dict[str, Any]) -> list[list[str]]:
    values = [*summary["data"].items(), *(pair for pair in summary.items() if pair[0] != "data")]
    return [[name, json.dumps(value)] for name, value in values]
