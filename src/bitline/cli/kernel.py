"""`bitline kernel`: run an operator's kernel with a tiling, check it and time it."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from bitline._base.units import show_bytes
from bitline.cli import operators, options, terminal
from bitline.errors import DoesNotFit


def _say(summary: dict[str, Any]) -> None:
    """Print a kernel's checks, its cycles by core, and the result of any tuning."""
    verdicts = ([x["name"], "ok" if x["ok"] else "FAILED", x["detail"]] for x in summary["checks"])
    terminal.table(["check", "result", ""], verdicts, left=3)
    terminal.say()
    cores = ([x["core"], f"{x['cycles']:,}", f"{x['elements']:,}"] for x in summary["cores"])
    terminal.table(["core", "cycles", "elements written"], cores)
    share, bound = summary["bandwidth_share"], summary["bound_cycles"]
    rows = [
        ["kernel", f"from {summary['kernel']}, against golden data from {summary['golden']}"],
        ["cycles", f"{summary['cycles']:,} ({share:.0%} of the bandwidth bound, {bound:,})"],
        ["balance", f"{summary['balance']:.0%} over {len(summary['cores'])} cores"],
    ]
    for scope, used in summary["peak_bytes"].items():
        size = summary["capacity_bytes"][scope]
        rows.append([scope, f"{show_bytes(used)} of {show_bytes(size)} ({used / size:.0%})"])
    rows += [["instructions", f"{summary['instructions']:,}"], ["program", summary["program"]]]
    terminal.say()
    terminal.table(["", ""], rows, left=2)
    if not (tuned := summary.get("tune")):
        return
    if not tuned["tiling_bin"]:
        terminal.say(f"\nNone of {tuned['trials']} other tilings passes either.")
        return
    before = f"takes {tuned['cycles_before']:,} cycles" if tuned["cycles_before"] else "fails"
    terminal.say(f"\nThe given tiling {before}. After {tuned['trials']} trials, the best is:")
    terminal.table(["", ""], operators.tiling_rows(summary["tiling"]), left=2)
    terminal.say(f"\nWrote {tuned['tiling_bin']}")


def command(
    json_file: operators.OperatorFile,
    chip_version: operators.ChipVersion,
    tiling_bin: Annotated[Path, typer.Option(help="The data that `bitline tiling` wrote.")],
    work_dir: operators.WorkDir = operators.WORK_DIR,
    repo_type: operators.Repo = None,
    customize_path: operators.CustomizePath = None,
    repo_path: operators.RepoPath = None,
    tune: Annotated[bool, typer.Option("--tune", help="Search for a faster tiling.")] = False,
    trials: Annotated[int, typer.Option(min=1, help="The most tilings that it tries.")] = 48,
    tolerance: Annotated[
        float | None, typer.Option(min=0, help="The relative error that an element may have.")
    ] = None,
    timeout: Annotated[
        float | None, typer.Option(help="The seconds that a C++ kernel may add no operation for.")
    ] = None,
    settings: options.Overrides = None,
    log_level: operators.LogLevel = operators.Level.info,
    log_file: operators.LogFile = None,
    as_json: options.Json = False,
) -> None:
    from bitline.kernel._tiling import check, data, results
    from bitline.kernel._tiling.tune import tune as search

    inputs = json_file, chip_version, tiling_bin
    with operators.logged(log_level, log_file, *inputs) as log, terminal.progress():
        where = work_dir, repo_type, customize_path, repo_path
        space = operators.workspace(json_file, chip_version, settings, *where)
        implementation = space.implementation(json_file.parent, timeout)
        tiling = space.saved(tiling_bin)
        log.info("running %s on %s", space.op.op_type, space.chip.name)
        start = partial(check.start, space, implementation)
        trial = tuned = None
        try:
            trial = start(tiling)
        except DoesNotFit:
            if not tune:
                raise
        given = data.load(space.op, json_file, space.folder / "data", implementation.reference)
        finish = partial(check.finish, data=given, tolerance=tolerance)
        passed = trial if trial and finish(trial).ok else None
        if tune:
            best, tried = search(
                tiling, passed, implementation.tunable, space.chip.cores, trials, start, finish
            )
            if best:
                operators.keep_input(tiling_bin, space.folder / "tune", log)
            saved = (
                str(results.save(best.tiling, space.op, space.folder / "tune")) if best else None
            )
            tuned = {
                "trials": tried,
                "cycles_before": passed.cycles if passed else None,
                "tiling_bin": saved,
            }
            trial = best or trial
        trial = trial or start(tiling)  # which raises the overflow that tuning did not cure
        program = results.make_folder(space.folder / "kernel") / f"{space.op.op_type}.blp"
        trial.program.save(program)
        summary = {
            "ok": trial.ok,
            "checks": [*map(asdict, trial.checks)],
            **check.figures(space, trial),
            "tiling": trial.tiling.summary(),
            "kernel": implementation.source,
            "golden": given.source,
            "program": str(program),
            **({"tune": tuned} if tuned else {}),
        }
        for failed in (x for x in trial.checks if not x.ok):
            log.error("%s: %s", failed.name, failed.detail)
    if as_json:
        terminal.say_json(summary)
    else:
        _say(summary)
    raise typer.Exit(0 if trial.ok else 1)
