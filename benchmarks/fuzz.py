"""Damaged files for each parser, which must be refused or work, under caps on memory and time.

    python benchmarks/fuzz.py [PARSER ...] [--count 10000] [--first 0]

The damage is that of tests/mutants.py. Exits with 1 if any input ends in another way, and prints
its seed: `--first SEED --count 1` tries it alone.
"""

import argparse
import multiprocessing
import resource
import sys
import tempfile
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import bitline

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from mutants import PARSERS

MEMORY_BYTES, LIMIT_S = 4 << 30, 20
WARM_UP_SEEDS = range(-30, 0)  # so that no input is timed with imports or Numba's compiling
Use = Callable[[int], None]


def outcome(use: Use, seed: int) -> str:
    try:
        use(seed)
    except bitline.BitlineError:
        return "refused"
    except Exception as error:  # what this program looks for
        frames = traceback.extract_tb(error.__traceback__)
        last = [frames[-1], *(own for own in frames if "bitline" in own.filename)][-1]
        return f"{error!r:.160} at {Path(last.filename).name}:{last.lineno}"
    return "accepted"


def serve(use: Use, seeds: range, pipe: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_BYTES, MEMORY_BYTES))
    for seed in seeds:
        start = time.perf_counter()
        pipe.send((outcome(use, seed), time.perf_counter() - start))


def outcomes(use: Use, seeds: range) -> Iterator[tuple[int, str, float]]:
    """Each seed, how it ended, and its seconds. A child that dies or hangs has a successor."""
    while seeds:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        child = multiprocessing.get_context("fork").Process(target=serve, args=(use, seeds, theirs))
        child.start()
        theirs.close()
        try:
            while seeds:
                seed, seeds = seeds[0], seeds[1:]
                if not ours.poll(LIMIT_S):
                    yield seed, "hangs", LIMIT_S
                    break
                yield seed, *ours.recv()
        except EOFError:
            child.join()
            yield seed, f"crashes with status {child.exitcode}", 0
        finally:
            child.kill()
            child.join()


def fuzz(name: str, seeds: range) -> int:
    """Prints a line for each fault and one for all. Gives the number of faults."""
    counts, slowest = Counter[str](), (0.0, 0)
    with tempfile.TemporaryDirectory() as folder:
        use = PARSERS[name](Path(folder))
        for seed in WARM_UP_SEEDS:
            outcome(use, seed)
        for seed, ending, seconds in outcomes(use, seeds):
            if ending not in ("refused", "accepted"):
                print(f"{name}, seed {seed}: {ending}", flush=True)
                ending = "faults"
            counts[ending] += 1
            slowest = max(slowest, (seconds, seed))
    figures = ", ".join(f"{counts[key]:,} {key}" for key in ("refused", "accepted", "faults"))
    print(f"{name}: {figures}; the slowest is seed {slowest[1]}, at {slowest[0]:.2f} s", flush=True)
    return counts["faults"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parsers", nargs="*", metavar="PARSER", help=", ".join(PARSERS))
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    arguments = parser.parse_args()
    if unknown := set(arguments.parsers) - set(PARSERS):
        parser.error(f"there is no parser {min(unknown)}")
    warnings.simplefilter("ignore")
    seeds = range(arguments.first, arguments.first + arguments.count)
    faults = sum(fuzz(name, seeds) for name in arguments.parsers or PARSERS)
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
