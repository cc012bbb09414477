"""Driving the macro's Verilog in Icarus: writing images, and applying vectors."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from bitline._base.types import Array
from bitline.hardware.chip.schema import Matrix
from bitline.hardware.isa.binary import unpack_image
from bitline.macro import tools
from bitline.macro.design import Macro
from bitline.macro.folder import VERILOG
from bitline.macro.templates import render
from bitline.macro.verilog import widths

_WRITE, _SET, _COMPUTE = range(3)  # the bench's commands


@dataclass(frozen=True)
class BenchJob:
    """A job sends vectors through the `count` weights from `first` on, of one image."""

    image: bytes
    first: int
    count: int
    signed: bool
    adc_steps: Array  # of those weights' slices, on an analog array
    codes: Array  # [vectors, rows]


@dataclass(frozen=True)
class BenchResult:
    """This is what the Verilog gave for one job."""

    sums: Array  # [vectors, weights]
    unknown: Array  # likewise, true where any bit is x or z
    cycles: Array
    cycles_to_write: Array  # of each row, unless the image was there already


def _bits(values: Array, bits: int) -> Array:
    return np.asarray((values.astype(np.int64)[..., None] >> np.arange(bits)) & 1, np.uint8)


def _hex(bits: Array) -> list[str]:
    """Return each row of bits, which has its lowest first, as one hexadecimal number."""
    packed = np.packbits(bits.reshape(len(bits), -1), axis=1, bitorder="little")
    return [f"{int.from_bytes(row.tobytes(), 'little'):x}" for row in packed]


def row_words(matrix: Matrix, levels: Array) -> list[str]:
    """Return `write_data` in hexadecimal for each row of cells."""
    return _hex(_bits(levels, matrix.cell_bits))


def input_words(matrix: Matrix, codes: Array) -> list[str]:
    """Return `x` in hexadecimal for each vector."""
    bits = _bits(codes, widths(matrix).input)
    return _hex(bits.swapaxes(1, 2) if not matrix.is_analog else bits)


def steps_word(steps: Array) -> str:
    """Return `adc_steps` in hexadecimal, which is 0 if there are none."""
    return _hex(_bits(np.r_[steps, 0][None], 32))[0]


def _commands(matrix: Matrix, job: BenchJob, writes: bool) -> list[str]:
    rows = row_words(matrix, unpack_image(matrix, job.image)) if writes else []
    lines = [f"{_WRITE} {n:x} {row}" for n, row in enumerate(rows)]
    steps = steps_word(np.r_[np.zeros(job.first * matrix.slices), job.adc_steps])
    lines.append(f"{_SET} {job.signed:d} {job.first:x} {job.count:x} {steps}")
    return lines + [f"{_COMPUTE} {x}" for x in input_words(matrix, job.codes)]


def _done(
    matrix: Matrix, job: BenchJob, written: list[list[str]], read: list[list[str]]
) -> BenchResult:
    digits = widths(matrix).sum // 4
    text = np.frombuffer("".join(y for _, y in read).encode(), np.uint8).reshape(
        len(read), -1, digits
    )
    text = text[:, ::-1][:, job.first : job.first + job.count]
    unknown = np.isin(text, list(b"xXzZ"))
    known = bytes.fromhex(np.where(unknown, ord("0"), text).astype(np.uint8).tobytes().decode())
    sums = np.frombuffer(known, f">i{digits // 2}").reshape(len(read), -1).astype(np.int64)
    cycles = (np.array([int(line[0]) for line in lines], int) for lines in (read, written))
    return BenchResult(sums, np.asarray(unknown.any(axis=2)), *cycles)


def simulate(source: str, bench: str, commands: str = "") -> list[list[str]]:
    """Run a bench in Icarus, and return the words of each line that it writes to results.txt."""
    with TemporaryDirectory() as name:
        folder = Path(name)
        for file, text in {VERILOG: source, "bench.v": bench, "commands.txt": commands}.items():
            (folder / file).write_text(text, "utf-8")
        tools.run(
            folder, "iverilog", "-g2012", "-s", "bench", "-o", "bench.vvp", VERILOG, "bench.v"
        )
        printed = tools.run(folder, "vvp", "-n", "bench.vvp")
        if not (folder / "results.txt").exists():
            raise tools.failure("vvp", printed)
        return [line.split() for line in (folder / "results.txt").read_text("utf-8").splitlines()]


def _in_turn(macro: Macro, source: str, jobs: Sequence[BenchJob]) -> list[BenchResult]:
    """Run jobs in one simulation, and write an image only where it differs from the last."""
    matrix = macro.matrix
    writes = [n == 0 or job.image != jobs[n - 1].image for n, job in enumerate(jobs)]
    commands = [
        line for job, is_new in zip(jobs, writes) for line in _commands(matrix, job, is_new)
    ]
    longest = max(
        int(matrix.cost.pass_cycles(matrix.weights_per_row)),
        int(matrix.cost.rewrite_cycles(rows=1)),
    )
    patience = 2 * longest + 8  # cycles that the bench waits for `ready`, with room to spare
    bench = render("bench.v", name=macro.name, m=matrix, widths=widths(matrix), patience=patience)
    lines = simulate(source, bench, "\n".join(commands) + "\n")
    done = []
    if len(lines) != len(commands) - len(jobs):
        raise tools.ToolFailed(f"{VERILOG} ended the simulation after {len(lines):,} commands")
    start = 0
    for job, is_new in zip(jobs, writes):
        middle = start + matrix.rows if is_new else start
        done.append(
            _done(matrix, job, lines[start:middle], lines[middle : middle + len(job.codes)])
        )
        start = middle + len(job.codes)
    return done


def run_jobs(macro: Macro, source: str, jobs: Sequence[BenchJob]) -> list[BenchResult]:
    """Return each job's results. Jobs with one image run together, so that it is written once."""
    order = sorted(range(len(jobs)), key=lambda n: jobs[n].image)
    done = dict(zip(order, _in_turn(macro, source, [jobs[n] for n in order])))
    return [done[n] for n in range(len(jobs))]
