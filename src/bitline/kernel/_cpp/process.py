"""One run of a compiled kernel: serving its calls, and naming a crash or a hang."""

import os
import selectors
import socket
import subprocess
import sys
import time
from array import array
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from bitline.errors import BitlineError
from bitline.kernel._cpp.calls import Calls
from bitline.kernel._tiling import processes

_MAX_PRINTED_BYTES = 4 << 20
_MAX_CALL_BYTES = 1 << 20
_READ_BYTES = 1 << 16
_GRACE_S = 60  # after which a kernel that nobody has stopped ends itself


class _Failure(Exception):
    """The kernel's process went wrong, in a way that no call is to blame for."""


class _Run:
    """This holds what a running kernel has sent and printed."""

    def __init__(self, calls: Calls, channel: socket.socket, output: int) -> None:
        self.printed = bytearray()
        self._calls = calls
        self._channel = channel
        self._output = output
        self._partial_call = b""

    def read_output(self) -> bool:
        """Take in all that is printed by now, and tell whether more may come."""
        with suppress(BlockingIOError):
            while len(self.printed) <= _MAX_PRINTED_BYTES:
                if not (chunk := os.read(self._output, _READ_BYTES)):
                    return False
                self.printed += chunk
        return True

    def _read_calls(self) -> bool:
        """Make the calls that have arrived, and tell whether more may come."""
        try:
            chunk = self._channel.recv(_READ_BYTES)
        except ConnectionError:
            return False
        *lines, self._partial_call = (self._partial_call + chunk).split(b"\n")
        if len(self._partial_call) > _MAX_CALL_BYTES:
            raise _Failure(f"sent a call of more than {_MAX_CALL_BYTES:,} bytes")
        for line in lines:
            if (answer := self._calls.make(line)) is not None:
                with suppress(OSError):  # It has died or is stuck, which the next round finds.
                    self._channel.sendall(array("q", [len(answer)]).tobytes() + answer)
        return bool(chunk)

    def serve(self, operations: Callable[[], int], timeout_s: float) -> None:
        """Serve the kernel until it returns or closes the channel.

        A large kernel may take long, so the time limit starts again with each operation. Those
        have a limit of their own.
        """
        counted, deadline = operations(), time.monotonic() + timeout_s
        with selectors.DefaultSelector() as selector:
            selector.register(self._channel, selectors.EVENT_READ)
            selector.register(self._output, selectors.EVENT_READ)
            while not self._calls.has_returned:
                ready = {key.fd for key, _ in selector.select(deadline - time.monotonic())}
                if self._channel.fileno() in ready and not self._read_calls():
                    return
                if self._output in ready and not self.read_output():
                    selector.unregister(self._output)
                if len(self.printed) > _MAX_PRINTED_BYTES:
                    raise _Failure(f"printed over {_MAX_PRINTED_BYTES >> 20} MiB, and was stopped")
                if operations() != counted:
                    counted, deadline = operations(), time.monotonic() + timeout_s
                elif time.monotonic() > deadline and not self._calls.has_returned:
                    raise _Failure(f"hangs: it added no operation for {timeout_s:g} s")


def _ending(process: "subprocess.Popen[bytes]", timeout_s: float) -> str:
    """Say how a kernel ended that did not return."""
    try:
        status = process.wait(timeout_s)
    except subprocess.TimeoutExpired:
        return "closed its channel to the builder"
    if status < 0:
        return processes.crash(-status)
    return f"ended its process with exit status {status} instead of returning"


def run(program: Path, calls: Calls, operations: Callable[[], int], timeout_s: float) -> None:
    """Run a compiled kernel for one core. What it prints goes to standard error, or into the error.

    `operations` gives the count of those that the builder has recorded.
    """
    channel, far_end = socket.socketpair()
    with channel:
        channel.settimeout(timeout_s)
        with far_end:
            command = program, str(far_end.fileno()), str(int(timeout_s) + _GRACE_S)
            process = processes.start("the kernel", command, subprocess.PIPE, [far_end.fileno()])
        assert process.stdout is not None
        os.set_blocking(process.stdout.fileno(), False)
        running = _Run(calls, channel, process.stdout.fileno())
        failure = None
        try:
            running.serve(operations, timeout_s)
            if not calls.has_returned:
                raise _Failure(_ending(process, timeout_s))
            with suppress(subprocess.TimeoutExpired):
                process.wait(timeout_s)  # Its streams are flushed as it ends.
        except _Failure as problem:
            failure = BitlineError(f"the kernel {problem}, {calls.progress}")
        except BitlineError as error:
            failure = error
        finally:
            processes.stop(process)
            running.read_output()
            process.stdout.close()
    if failure:
        raise type(failure)(f"{failure}{processes.last_words(bytes(running.printed))}")
    sys.stderr.write(running.printed.decode(errors="replace"))
