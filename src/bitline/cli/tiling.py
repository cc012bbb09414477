"""`bitline tiling`: run an operator's tiling function, and write its results."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from bitline.cli import operators, options, terminal


def command(
    json_file: operators.OperatorFile,
    chip_version: operators.ChipVersion,
    work_dir: operators.WorkDir = operators.WORK_DIR,
    repo_type: operators.Repo = None,
    customize_path: operators.CustomizePath = None,
    repo_path: operators.RepoPath = None,
    recompile_tiling: Annotated[
        bool, typer.Option("--recompile-tiling", help="Build the sources again.")
    ] = False,
    tiling_json: Annotated[Path | None, typer.Option(help="Values written by hand.")] = None,
    timeout: Annotated[
        float, typer.Option(min=0.1, max=86400, help="Seconds that the tiling function may take.")
    ] = 10,
    settings: options.Overrides = None,
    log_level: operators.LogLevel = operators.Level.info,
    log_file: operators.LogFile = None,
    as_json: options.Json = False,
) -> None:
    from bitline.kernel._tiling import data, results

    with operators.logged(log_level, log_file, json_file, chip_version, tiling_json) as log:
        where = work_dir, repo_type, customize_path, repo_path
        space = operators.workspace(json_file, chip_version, settings, *where)
        space = replace(space, recompile=recompile_tiling, timeout_s=timeout)
        log.info("tiling %s for %s", space.op.op_type, space.chip.name)
        data.generate(space.op, json_file, space.folder / "data")
        tiling = space.by_hand(tiling_json) if tiling_json else space.tiling()
        operators.keep_input(tiling_json, space.folder / "tiling", log)
        path = results.save(tiling, space.op, space.folder / "tiling")
        log.debug("the tiling is %s", tiling.summary())
    if as_json:
        terminal.say_json({"op_type": space.op.op_type, "tiling_bin": str(path)} | tiling.summary())
        return
    terminal.table(["", ""], operators.tiling_rows(tiling.summary()), left=2)
    terminal.say(f"\nWrote {path}")
