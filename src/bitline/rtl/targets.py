"""What `--on` chooses, other than the virtual chip."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from bitline._base.files import replacing
from bitline._base.types import Array
from bitline._program import Program
from bitline.data.samples import Samples, as_output
from bitline.explore.jobs import Job
from bitline.explore.scoring import Scorer
from bitline.rtl.board.session import run_on_board
from bitline.rtl.session import HardwareRun, check_runs_on_hardware, run_on_rtl

_TARGETS = {"rtl": run_on_rtl, "board": run_on_board}


@contextmanager
def _draft_of(waves: Path | None) -> Iterator[Path | None]:
    """Yield a file for Verilator to write, and then put it in the place of `waves`."""
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "waves.vcd")
        try:
            yield draft if waves else None
        finally:  # the waveform of a run that fails is the one that is most wanted
            if waves and draft.exists():
                with replacing(waves) as file, draft.open("rb") as written:
                    shutil.copyfileobj(written, file)


def _run(
    target: str, program: Program, samples: Samples, waves: Path | None, **probes: Any
) -> HardwareRun:
    program._conditions(samples, True, 0, None)  # which warns of made-up ranges
    with _draft_of(waves) as draft:
        return _TARGETS[target](program._chip, samples, draft, **probes)


def outputs_on(
    target: str, program: Program, data: Any, ideal: bool, waves: Path | None, **probes: Any
) -> tuple[dict[str, Array], dict[str, int]]:
    """Return what `Program.run` does, and the cycles that the hardware counted.

    `probes` are the board's `monitor` and `uart`.
    """
    check_runs_on_hardware(program._binary, ideal)
    samples, _ = program._samples(data)
    real, counts = _run(target, program, samples, waves, **probes)
    ports = program._binary.outputs
    return {port.name: as_output(port, real[port.name], samples.form) for port in ports}, counts


def scorer_on(
    target: str, program: Program, virtual: Callable[[], Scorer], ideal: bool, waves: Path | None
) -> tuple[Scorer, dict[str, int]]:
    """Return a scorer like the virtual chip's for the hardware, and the cycles that it counted."""
    check_runs_on_hardware(program._binary, ideal)
    scorer = virtual()
    assert scorer.samples, "a language model is beyond the core"
    real, counts = _run(target, program, scorer.samples, waves)
    done = Job(None, scorer.samples), real
    return replace(scorer, run=lambda chips: (done for _ in chips)), counts
