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
class Check:
    name: str
    ok: bool
    detail: str


@dataclass(frozen=True)
class Trial:
    tiling: Tiling
    program: Program
    coverage: Coverage
    checks: list[Check] = field(default_factory=list)

    @property
    def ok(self) -> bool:
        return all(check.ok for check in self.checks)

    @property
    def finishes(self) -> list[int]:
        """When each core is done, from when the inputs are in place. An idle one takes 0."""
        layers = self.program._chip.timing.layers
        start = layers[0].end_cycle if 0 in layers else 0
        tags = range(1, self.tiling.block_dim + 1)
        return [layers[tag].end_cycle - start if tag in layers else 0 for tag in tags]

    @property
    def cycles(self) -> int:
        return max(self.finishes)


def start(
    space: Workspace, own: Implementation, tiling: Tiling, most_operations: int = MAX_OPERATIONS
) -> Trial:
    """With the checks that need no data. Raises DoesNotFit if a scope overflows."""
    launch = replace(tiling.launch(space.op), most_operations=most_operations)
    program, workspace_bytes = assemble(own.kernel, space.chip, launch)
    found = coverage(program._binary)
    checks = [
        Check("coverage", not found.gaps, "; ".join(found.gaps) or "every element is written"),
        Check("overlap", not found.overlaps, "; ".join(found.overlaps) or "each by one core"),
        Check(
            "workspace",
            workspace_bytes <= tiling.workspace,
            f"the kernel takes {workspace_bytes} bytes, and the tiling asks for {tiling.workspace}",
        ),
    ]
    return Trial(tiling, program, found, checks)


def _typical(golden: Array) -> float:
    """Stands in for the size of terms which cancel: the mean, unless a mask's values swell it."""
    sizes = np.abs(golden[np.isfinite(golden) & (golden != 0)].astype(np.float64))
    if (mean := float(sizes.sum()) / golden.size) <= 1:
        return mean
    return min(mean, max(_QUARTILES * float(np.quantile(sizes, 0.25)), 1))


def _compared(name: str, got: Array, golden: Array, tolerance: float | None) -> Check:
    share = _TOLERANCES.get(golden.dtype.name, 0) if tolerance is None else tolerance
    got, wanted = got.ravel(), golden.ravel()
    with np.errstate(all="ignore"):
        wrong = (got != wanted) & ~((got != got) & (wanted != wanted))
        a, b = got[wrong].astype(np.float64), wanted[wrong].astype(np.float64)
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
    return Check(f"output {name}", not wrong.any(), detail)


def finish(trial: Trial, data: Data, tolerance: float | None) -> Trial:
    """With the checks of its values, if it can run at all."""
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
        trial.checks.append(Check("faults", False, str(fault)))
        return trial
    trial.checks.append(Check("faults", True, "no race, and no read of unwritten memory"))
    trial.checks.extend(_compared(n, got[n], x, tolerance) for n, x in data.golden.items())
    return trial


def figures(space: Workspace, trial: Trial) -> dict[str, object]:
    chip, finishes, binary = space.chip, trial.finishes, trial.program._binary
    operands = [x for own in space.op.arguments() for x in specs(own)]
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
