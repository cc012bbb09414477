"""Running a kernel with a tiling. Every verdict and figure comes from the binary."""

from dataclasses import dataclass, field, replace

import numpy as np

from bitline._base.types import Array
from bitline._program import Program
from bitline.data.samples import Samples
from bitline.errors import Fault
from bitline.hardware.isa.validate import peak_bytes
from bitline.kernel._build.coverage import Coverage, coverage
from bitline.kernel._build.program import assemble, check_operands, specs
from bitline.kernel._build.trace import MAX_OPERATIONS
from bitline.kernel._tiling.data import Data
from bitline.kernel._tiling.results import Tiling
from bitline.kernel._tiling.workspace import Implementation, Workspace

_TOLERANCES = {"float16": 4e-3, "float32": 1e-4}
_QUARTILES = 4  # so many times the lower quartile of sizes is above the mean of ordinary data


@dataclass(frozen=True)
class KernelCheck:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Trial:
    """A trial is a kernel that was built with one tiling, and the checks made of it so far."""

    tiling: Tiling
    program: Program
    coverage: Coverage
    checks: list[KernelCheck] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    @property
    def finishes(self) -> list[int]:
        """Return each core's cycles, counted from when the inputs are in place. Idle is 0."""
        layers = self.program._chip.timing.layers
        start = layers[0].end_cycle if 0 in layers else 0
        tags = range(1, self.tiling.block_dim + 1)
        return [layers[tag].end_cycle - start if tag in layers else 0 for tag in tags]

    @property
    def cycles(self) -> int:
        return max(self.finishes)


def start(
    space: Workspace,
    implementation: Implementation,
    tiling: Tiling,
    most_operations: int = MAX_OPERATIONS,
) -> Trial:
    """Build a kernel, and make the checks that need no data. An overflow raises DoesNotFit."""
    launch = replace(tiling.launch(space.op), most_operations=most_operations)
    program, workspace_bytes = assemble(implementation.kernel, space.chip, launch)
    covered = coverage(program._binary)
    checks = [
        KernelCheck(
            "coverage", not covered.gaps, "; ".join(covered.gaps) or "every element is written"
        ),
        KernelCheck(
            "overlap", not covered.overlaps, "; ".join(covered.overlaps) or "each by one core"
        ),
        KernelCheck(
            "workspace",
            workspace_bytes <= tiling.workspace,
            f"the kernel takes {workspace_bytes} bytes, and the tiling asks for {tiling.workspace}",
        ),
    ]
    return Trial(tiling, program, covered, checks)


def _typical(golden: Array) -> float:
    """Return a typical magnitude of the golden values, for the absolute part of a tolerance.

    It stands in for the size of terms that cancel. It is the mean, unless a mask's values swell
    that.
    """
    sizes = np.abs(golden[np.isfinite(golden) & (golden != 0)].astype(np.float64))
    if (mean := float(sizes.sum()) / golden.size) <= 1:
        return mean
    return min(mean, max(_QUARTILES * float(np.quantile(sizes, 0.25)), 1))


def _compared(name: str, got: Array, golden: Array, tolerance: float | None) -> KernelCheck:
    """Compare an output with its golden data, within a relative tolerance. NaN equals NaN."""
    share = _TOLERANCES.get(golden.dtype.name, 0) if tolerance is None else tolerance
    got = got.ravel()
    wanted = golden.ravel()
    with np.errstate(all="ignore"):
        wrong = (got != wanted) & ~((got != got) & (wanted != wanted))
        a = got[wrong].astype(np.float64)
        b = wanted[wrong].astype(np.float64)
        apart = np.abs(a - b)
        if share and wrong.any():
            typical = _typical(wanted)
            step = (
                float(np.finfo(wanted.dtype).smallest_subnormal) if wanted.dtype.kind == "f" else 0
            )
            wrong[wrong] = ~(np.isfinite(b) & (apart <= share * (np.abs(b) + typical) + step))
    detail = f"the largest difference is {apart.max(initial=0):.3g}"
    if wrong.any():
        first = int(wrong.argmax())
        at = [*map(int, np.unravel_index(first, golden.shape))]
        detail = (
            f"{wrong.sum()} of {wrong.size} elements differ from the golden data; "
            f"the first, at {at}, is {got[first]} and should be {wanted[first]}"
        )
    return KernelCheck(f"output {name}", not wrong.any(), detail)


def finish(trial: Trial, data: Data, tolerance: float | None) -> Trial:
    """Run a trial on the data and add the checks of its values, if it can run at all."""
    if trial.coverage.gaps or trial.coverage.overlaps:
        return trial
    # Unlike Program.run, this lets infinities through, as a mask has them.
    values = {
        name: (x.astype(np.float32) if x.dtype.kind == "f" else x)[None]
        for name, x in data.inputs.items()
    }
    try:
        got = trial.program._run(Samples(values, 1, "single"), None, 1)
    except Fault as fault:
        trial.checks.append(KernelCheck("faults", False, str(fault)))
        return trial
    trial.checks.append(KernelCheck("faults", True, "no race, and no read of unwritten memory"))
    trial.checks.extend(_compared(n, got[n], x, tolerance) for n, x in data.golden.items())
    return trial


def figures(space: Workspace, trial: Trial) -> dict[str, object]:
    """Return a trial's cycles, balance and memory, by the keys of `bitline kernel --json`."""
    chip, finishes, binary = space.chip, trial.finishes, trial.program._binary
    operands = [x for arguments in space.op.arguments() for x in specs(arguments)]
    memory = chip.memory["shared" if chip.memory.global_.read_only else "global"]
    bound = int(memory.cost.bursts(check_operands(operands)))
    peaks = peak_bytes(binary)
    return {
        "cycles": trial.cycles,
        "latency_us": chip.cost.microseconds(trial.cycles),
        "bound_cycles": bound,
        "bandwidth_share": bound / max(trial.cycles, 1),
        "cycles_with_host": trial.program._chip.timing.cycles,
        "instructions": binary.code.stored_instructions,
        "peak_bytes": peaks,
        "capacity_bytes": {scope: chip.memory[scope].size for scope in peaks},
        "cores_used": binary.code.cores_used,
        "balance": sum(finishes) / max(trial.cycles * len(finishes), 1),
        "cores": [
            {"core": core, "cycles": cycles, "elements": trial.coverage.elements[core]}
            for core, cycles in enumerate(finishes)
        ],
    }
