"""Full disks, read-only folders, broken installs and Ctrl-C."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from bitline import BitlineError
from bitline._base.extras import extra


def python(*words, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([sys.executable, *words], text=True, check=False, **options)


@pytest.fixture
def full_disk(unavailable):
    if not os.path.exists("/dev/full"):
        unavailable("needs /dev/full")
    with open("/dev/full", "w") as file:
        yield file


@pytest.mark.parametrize("line", ["--version", "--help", "chips --schema", "new --help"])
def test_a_full_disk_under_standard_output_is_named(full_disk, line):
    done = python("-m", "bitline", *line.split(), stdout=full_disk)
    assert done.stderr == "error: cannot write to standard output: No space left on device\n"
    assert done.returncode == 2


def test_the_status_holds_when_no_message_can_be_written(full_disk):
    assert python("-m", "bitline", "--version", stdout=full_disk, stderr=full_disk).returncode == 2


def test_a_reader_that_has_gone_ends_the_command_quietly():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe:
        done = python("-m", "bitline", "--version", stdout=pipe)
    assert (done.returncode, done.stderr) == (141, "")


KERNELS = """
from bitline.sim.native import entry, subroutine

@entry
def double(x):
    return 2 * x

@subroutine
def nothing(x):
    return

print(double(21))
"""


@pytest.mark.parametrize("is_private", [True, False])
def test_kernels_run_where_the_install_and_the_home_are_read_only(tmp_path, is_private):
    # Permissions do not hold for root, but nobody can make a folder where a file is.
    (tmp_path / "__pycache__").touch()
    (tmp_path / "kernels.py").write_text(KERNELS)
    cache = tmp_path / f"bitline-kernels-{os.geteuid()}"
    if not is_private:
        cache.mkdir()
        cache.chmod(0o777)
    closed = dict.fromkeys(["HOME", "XDG_CACHE_HOME"], os.devnull)
    environment = os.environ | closed | {"NUMBA_CACHE_DIR": "", "TMPDIR": str(tmp_path)}
    done = python(tmp_path / "kernels.py", env=environment)
    assert done.stdout == "42\n", done.stderr
    assert any(cache.rglob("*.nbc")) == is_private


INTERRUPTS = """
import signal
import bitline
from bitline.sim.decode.order import by_priority, priorities

chip = bitline.load("npu-edge.blp")._chip
priority = priorities(chip.program, chip.events, 2000, "producers", 0)
by_priority(chip.events, 2000, priority)
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(20):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        while True:
            by_priority(chip.events, 2000, priority)
    except KeyboardInterrupt:
        pass
"""


def test_ctrl_c_in_the_event_loop_does_not_crash(bitline):
    done = python("-c", INTERRUPTS)
    assert done.returncode == 0, done.stderr


def test_ctrl_c_that_a_library_wraps_is_no_error(bitline, monkeypatch):
    def interrupted(_):
        raise ImportError("initialization failed") from KeyboardInterrupt()

    monkeypatch.setattr("bitline.load", interrupted, raising=False)
    assert bitline("profile npu-edge.blp", status=130).err == ""


def test_an_extra_that_is_installed_and_broken_is_not_said_to_be_missing(tmp_path, monkeypatch):
    Path(tmp_path, "broken_extra.py").write_text("from os import absent")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(BitlineError, match=r"is installed, but cannot be imported: .*absent"):
        extra("broken_extra", "llm")
