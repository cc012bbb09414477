"""Streams, whose work is done in order, and the events by which one waits for another."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from bitline._base.types import Array
from bitline.data.samples import as_array
from bitline.errors import BitlineError, nearest
from bitline.hardware.isa.bus import Driver
from bitline.runtime.resources import Buffer, LoadedProgram, Resource, on_stream

Result = TypeVar("Result")
Kind = TypeVar("Kind")


class Event:
    """A point in a stream. Get one from `Stream.record`."""

    def __init__(self) -> None:
        self._reached = threading.Event()

    def wait(self, timeout_s: float | None = None) -> bool:
        """Block until all work before it has ended. False if the time runs out first."""
        return self._reached.wait(timeout_s)


def _expect(value: object, kind: type[Kind], source: str) -> Kind:
    if not isinstance(value, kind):
        raise BitlineError(f"expected what {source} gives, not {value!r:.60}")
    return value


def _snapshot(value: Any, name: str) -> Buffer | Array:
    """Copy an array, since the caller may fill it again as soon as `submit` returns."""
    return value if isinstance(value, Buffer) else as_array(value, f"the data{name}").copy()


def _inputs(program: LoadedProgram, x: Any) -> dict[str | None, Any]:
    """Copy a request's inputs.

    Of other entries, such as labels, only the names are kept, for a message.
    """
    if not isinstance(x, Mapping):
        return {None: _snapshot(x, "")}
    used = {"x", "input_features", *(port.name for port in program._binary.inputs)}
    return {name: _snapshot(x[name], f" for '{name}'") if name in used else None for name in x}


def _targets(program: LoadedProgram, out: object) -> dict[str, Buffer]:
    """Check `out`, and return the buffer for each output that it names."""
    binary = program._binary
    names = ["logits"] if binary.language else [port.name for port in binary.outputs]
    given = {} if out is None else out if isinstance(out, Mapping) else {names[0]: out}
    for name in given:
        if name not in names:
            raise BitlineError(f"the program has no output '{name}': {nearest(str(name), names)}")
    return {name: _expect(buffer, Buffer, "Device.allocate") for name, buffer in given.items()}


def _value(given: Buffer | Array) -> Array:
    return given._read() if isinstance(given, Buffer) else given


class Stream:
    """Work that is done in the order in which it came. Get one from `Device.stream`.

    Any thread may use it. Whatever is wrong with a piece of work goes to that one's future.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._worker = ThreadPoolExecutor(1, "bitline-stream")
        self._pending: dict[Future[Any], None] = {}  # all work that has not ended, in order

    def _in_turn(self, work: Callable[[], object]) -> None:
        def on_own_thread() -> None:
            on_stream.stream = id(self)  # this also keeps a stream with work to do alive
            work()

        try:
            self._worker.submit(on_own_thread)
        except RuntimeError:
            raise _Closed("the device is closed") from None

    def _empty(self, buffers: Iterable[object]) -> None:
        """Mark buffers as unwritten, so that no later request takes their stale values."""
        for buffer in buffers:
            if isinstance(buffer, Buffer) and buffer._driver is self._driver:
                buffer._is_written = False

    def _enqueue(
        self, work: Callable[[], Result], uses: Iterable[object] = (), fills: Sequence[object] = ()
    ) -> Future[Result]:
        """Queue work, and hold the resources that it uses and fills until it has ended.

        The future is not the worker's own, so that cancelled work still has its turn.
        """
        future: Future[Result] = Future()

        def turn() -> None:
            if not future.set_running_or_notify_cancel():
                return self._empty(fills)
            try:
                result = work()
            except BaseException as error:
                self._empty(fills)
                future.set_exception(error)
            else:
                future.set_result(result)

        with ExitStack() as held:
            for resource in *uses, *fills:
                if isinstance(resource, Resource):
                    resource._hold(self._driver)
                    held.callback(resource._let_go)
            self._pending[future] = None
            held.callback(self._pending.pop, future, None)
            self._in_turn(turn)
            let_go = held.pop_all()
        future.add_done_callback(lambda _: let_go.close())
        return future

    def _or_failed(
        self, enqueue: Callable[[], Future[Result]], fills: Sequence[object] = ()
    ) -> Future[Result]:
        """Return the future that `enqueue` gives, or a failed one if it refuses its arguments."""
        try:
            return enqueue()
        except _Closed:
            raise
        except BitlineError as error:
            self._in_turn(lambda: self._empty(fills))
            failed: Future[Result] = Future()
            failed.set_exception(error)
            return failed

    def _cancel(self) -> None:
        """Cancel all pending work.

        This holds no lock and takes the newest first, since a callback may submit, close or free.
        """
        for future in reversed(self._pending.copy()):
            future.cancel()

    def submit(self, program: LoadedProgram, x: Any, out: Any = None) -> Future[dict[str, Array]]:
        """Return a future of `Program.run`'s outputs, for an array, a buffer or a dict of them.

        `out` is a buffer for the first output, or a dict of buffers by output, to be filled too.
        """
        fills = [*out.values()] if isinstance(out, Mapping) else [out]

        def enqueue() -> Future[dict[str, Array]]:
            targets = _targets(_expect(program, LoadedProgram, "Device.load"), out)
            given = _inputs(program, x)

            def work() -> dict[str, Array]:
                values = {name: _value(value) for name, value in given.items()}
                outputs = program._run(values.get(None, values))
                for name, buffer in targets.items():
                    buffer._write(outputs[name])
                return outputs

            return self._enqueue(work, [program, *given.values()], fills)

        return self._or_failed(enqueue, fills)

    def write(self, buffer: Buffer, values: Any) -> Future[None]:
        """Copy an array of the buffer's shape to the chip."""

        def enqueue() -> Future[None]:
            target, array = _expect(buffer, Buffer, "Device.allocate"), _snapshot(values, "")
            return self._enqueue(lambda: target._write(_value(array)), [array], [target])

        return self._or_failed(enqueue, [buffer])

    def read(self, buffer: Buffer) -> Future[Array]:
        """Copy a buffer from the chip."""
        return self._or_failed(
            lambda: self._enqueue(_expect(buffer, Buffer, "Device.allocate")._read, [buffer])
        )

    def record(self) -> Event:
        """Return an event that is reached when all work so far has ended, well or badly."""
        event = Event()
        self._in_turn(event._reached.set)
        return event

    def wait(self, event: Event) -> None:
        """Make later work on this stream wait for the event. The caller does not wait."""
        self._in_turn(_expect(event, Event, "Stream.record").wait)


class _Closed(BitlineError):
    """The device is closed. No future can carry this error, so it is raised at once."""
