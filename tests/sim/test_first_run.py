"""Processes share the work of compiling kernels."""

import os
import subprocess
import sys

from bitline.sim import warming
from bitline.sim.values.execute import execute

WORKER = """
from bitline.sim.native import entry

@entry
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_misses.values()))
"""


def test_of_workers_that_start_at_once_only_one_compiles(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "kernels")}
    words = sys.executable, tmp_path / "worker.py"
    workers = [subprocess.Popen(words, env=environment, stdout=subprocess.PIPE) for _ in range(3)]
    answers = sorted(worker.communicate()[0] for worker in workers)
    assert answers == [b"42 0\n", b"42 0\n", b"42 1\n"]


def test_a_helper_compiles_the_very_interpreter_that_a_real_run_takes(programs, cnn):
    warming.interpreter()
    for program in programs.values():
        program.run(cnn[1][:2])
    assert len(execute.signatures) == 1
