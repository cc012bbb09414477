"""Latency on pimsim-64 as pimsim-nn times it, beside Bitline's own timing and PIMCOMP's best.

    python benchmarks/pimsim.py CHIPTEST CONFIG [--resnet18 FILE] [--model MODEL ...]

CHIPTEST is pimsim-nn's program, and CONFIG its latency_config.json. Without a model this takes
ResNet-18. Timing does not depend on the weights or the data, so there is no calibration. Exits
with 1 if a target is missed.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

EXAMPLE = Path(__file__).resolve().parents[1] / "examples" / "resnet18.py"
PIMCOMP_MS, TARGET_MS = 50.1, 25.0  # for ResNet-18; docs/pimsim.md gives the conditions
TOLERANCE = 0.1
CORES = 64


def run(*command: object) -> str:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{result.stderr}")
    return result.stdout


def bitline(*arguments: object) -> str:
    return run(sys.executable, "-m", "bitline", *arguments)


def judge_ms(chip_test: Path, config: Path, exported: Path, limit_ms: float) -> float:
    """pimsim-nn gives a latency even for a run that never ends, so each core must have finished."""
    settings = json.loads(config.read_text())
    settings["sim_config"] |= {"sim_mode": 1, "sim_time": limit_ms}
    network = settings["chip_config"]["network_config"]
    network["net_config_file_path"] = str(config.resolve().parent / network["net_config_file_path"])
    own = exported.with_name("config.json")
    own.write_text(json.dumps(settings))
    text = run(chip_test.resolve(), exported, own)
    finished = set(re.findall(r"core: (\d+) finish", text))
    if len(finished) < CORES:
        sys.exit(f"only {len(finished)} of {CORES} cores finished in {limit_ms:.3g} ms")
    return float(re.findall(r"latency: +(\S+) ms", text)[0])


def latencies_ms(model: Path, chip_test: Path, config: Path, folder: Path) -> tuple[float, float]:
    """By pimsim-nn, and by Bitline."""
    program, exported = folder / "program.blp", folder / "program.json.gz"
    bitline("compile", model, "--chip", "pimsim-64", "-o", program)
    own_ms = json.loads(bitline("profile", program, "--json"))["latency_us"] / 1000
    bitline("export", program, "--to", "pimsim", "-o", exported)
    return judge_ms(chip_test, config, exported, 1.5 * own_ms), own_ms


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("chip_test", type=Path)
    parser.add_argument("config", type=Path)
    parser.add_argument("--resnet18", type=Path, help="its ONNX file, if that is at hand")
    parser.add_argument("--model", type=Path, nargs="+", default=[], help="other models")
    arguments = parser.parse_args()
    missed = False
    with tempfile.TemporaryDirectory() as name:
        folder, resnet18 = Path(name), arguments.resnet18
        if not resnet18 and not arguments.model:
            resnet18 = folder / "resnet18.onnx"
            run(sys.executable, EXAMPLE, "-o", resnet18)
        print(f"{'model':32}{'pimsim-nn ms':>14}{'Bitline ms':>12}{'apart':>8}{'PIMCOMP ms':>12}")
        for model in filter(None, [resnet18, *arguments.model]):
            judged, own = latencies_ms(model, arguments.chip_test, arguments.config, folder)
            apart, peer = own / judged - 1, PIMCOMP_MS if model is resnet18 else ""
            bad = abs(apart) > TOLERANCE or (model is resnet18 and judged > TARGET_MS)
            label = "ResNet-18" if model is resnet18 else model.stem
            print(
                f"{label:32}{judged:14.3f}{own:12.3f}{apart:+8.1%}{peer:>12}{'  MISSED' * bad}",
                flush=True,
            )
            missed |= bad
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
