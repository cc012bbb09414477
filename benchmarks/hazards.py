"""Random networks that hold Log, Div, Sqrt, Exp, Pow and Concats of unlike ranges.

    python benchmarks/hazards.py [--count 500] [--first 0] [--chip npu-edge npu-micro]

Each is compiled with default flags, and run on its calibration data, on silence and on constants.
Exits with 1 if a program is not finite where ONNX Runtime is, or is beyond the default --max-error.
"""

import argparse
import sys
import warnings
from pathlib import Path

import numpy as np

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from hazard_networks import check_hazard_network


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--count", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--chip", nargs="+", default=["npu-edge", "npu-micro"])
    options, failures = parser.parse_args(), 0
    warnings.simplefilter("ignore")
    for chip in options.chip:
        errors, use_host = [], 0
        for seed in range(options.first, options.first + options.count):
            try:
                program, error = check_hazard_network(seed, chip)
            except AssertionError as failure:
                print(f"{chip}, seed {seed}: {failure}", flush=True)
                failures += 1
            else:
                errors.append(error)
                use_host += bool(program.profile().host_ops)
        print(
            f"{chip}: {len(errors)} of {options.count} pass, and {use_host} use the host. The "
            f"median error is {np.median(errors):.3f}, and the largest {max(errors):.3f}",
            flush=True,
        )
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
