"""A sweep's table and page, which are written so that no earlier ones are lost."""

from collections.abc import Container, Mapping
from dataclasses import dataclass
from pathlib import Path

from bitline._base.csv import csv_rows
from bitline._base.earlier import keep_earlier
from bitline.errors import BitlineError
from bitline.explore.html import write_page
from bitline.sweep.limits import breach_text, within
from bitline.sweep.page import sweep_page
from bitline.sweep.ranking import OF_LANGUAGE_MODELS, measured, pareto_front
from bitline.sweep.results import DETAIL, OK, PointResult
from bitline.sweep.study import Study, value_text

_ALWAYS = "latency_us", "energy_uj", "top1", "top1_std", "area_mm2"
_REST = "throughput_per_s", "cycles", "cores_used", "arrays_used", "host_ops", "host_macs"
_ENERGY_RANGE = "energy_low_uj", "energy_high_uj"


@dataclass(frozen=True)
class Outputs:
    table: Path
    page: Path

    @property
    def paths(self) -> tuple[Path, Path]:
        return self.table, self.page


def complete_outputs(folder: Path) -> Outputs:
    return Outputs(folder / "results.csv", folder / "results.html")


def partial_outputs(folder: Path) -> Outputs:
    return Outputs(folder / "results.partial.csv", folder / "results.partial.html")


def write_table(path: Path, study: Study, results: Mapping[int, PointResult]) -> None:
    """Write a row for each point that has a result, in the order of the grid or the search."""
    present = {key for result in results.values() for key in result.figures}
    metrics = measured(results.values())
    scores = [f"{metric}{ending}" for metric in metrics for ending in ("", "_std")]
    scores += [f"{metric}_{end}" for metric in metrics for end in ("low", "high")]
    names = [*_ALWAYS, *(key for key in scores if key in present and key not in _ALWAYS), *_REST]
    names += [*_ENERGY_RANGE, *(key for key in OF_LANGUAGE_MODELS if key in present)]
    names += sorted(key for key in present if key.startswith(DETAIL))
    verdicts = ["within_limits", "pareto"] if study.limits else ["pareto"]
    allowed = within(study.limits, results)
    members: dict[str, Container[int]] = {"within_limits": allowed, "pareto": pareto_front(allowed)}
    with csv_rows(path) as write:
        write([*study.grid, "status", *names, *verdicts, "reason"])
        for number, result in sorted(results.items()):
            values = [
                value if type(value) in (int, float) else value_text(value)
                for value in study.points[number].values.values()
            ]
            figures = (result.figures.get(name, "") for name in names)
            marks = (
                value_text(number in members[name]) if result.status == OK else ""
                for name in verdicts
            )
            reason = result.reason or breach_text(study.limits, result)
            write([*values, result.status, *figures, *marks, " ".join(reason.split())])


def write_outputs(outputs: Outputs, study: Study, results: Mapping[int, PointResult]) -> None:
    write_table(outputs.table, study, results)
    write_page(outputs.page, sweep_page(study, results))


def replace_outputs(folder: Path, study: Study, results: Mapping[int, PointResult]) -> Path | None:
    """Put a finished sweep's table and page in place of those that its folder holds.

    Those may be from another version of Bitline, or hold a user's notes, and so cannot be made
    again. If they differ from the new ones they are copied to a folder, which is returned.
    """
    drafts = partial_outputs(folder)
    complete = complete_outputs(folder)
    kept = None
    write_outputs(drafts, study, results)
    pairs = list(zip(drafts.paths, complete.paths))
    try:
        if any(path.is_file() and path.read_bytes() != draft.read_bytes() for draft, path in pairs):
            kept = keep_earlier(folder, filter(Path.is_file, complete.paths))
        for draft, path in pairs:
            draft.replace(path)
    except OSError as error:
        raise BitlineError(f"cannot replace the results in {folder}: {error.strerror}") from None
    return kept
