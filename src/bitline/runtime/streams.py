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
    """The caller may fill its array again as soon as `submit` returns."""
    return value if isinstance(value, Buffer) else as_array(value, f"the data{name}").copy()


def _inputs(program: LoadedProgram, x: Any) -> dict[str | None, Any]:
    """Of what else a file holds, such as labels, only the names are kept, for a message."""
    if not isinstance(x, Mapping):
        return {None: _snapshot(x, "")}
    used = {"x", *(port.name for port in program._binary.inputs)}
    return {name: _snapshot(x[name], f" for '{name}'") if name in used else None for name in x}


def _targets(program: LoadedProgram, out: object) -> dict[str, Buffer]:
    binary = program._binary
    names = ["logits"] if binary.language else [port.name for port in binary.outputs]
    given = {} if out is None else out if isinstance(out, Mapping) else {names[0]: out}
    for name in given:
        if name not in names:
            raise BitlineError(f"the program has no output '{name}': {nearest(str(name), names)}")
    return {name: _expect(own, Buffer, "Device.allocate") for name, own in given.items()}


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
        """So that no later request takes stale values for those of work that was not done."""
        for own in buffers:
            if isinstance(own, Buffer) and own._driver is self._driver:
                own._is_written = False

    def _enqueue(
        self, work: Callable[[], Result], uses: Iterable[object] = (), fills: Sequence[object] = ()
    ) -> Future[Result]:
        """The future is not the worker's own, so that cancelled work still has its turn."""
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
            for own in *uses, *fills:
                if isinstance(own, Resource):
                    own._hold(self._driver)
                    held.callback(own._let_go)
            self._pending[future] = None
            held.callback(self._pending.pop, future, None)
            self._in_turn(turn)
            let_go = held.pop_all()
        future.add_done_callback(lambda _: let_go.close())
        return future

    def _or_failed(
        self, enqueue: Callable[[], Future[Result]], fills: Sequence[object] = ()
    ) -> Future[Result]:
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
        """Under no lock, and the newest first, since a callback may submit, close or free."""
        for future in reversed(self._pending.copy()):
            future.cancel()

    def submit(self, program: LoadedProgram, x: Any, out: Any = None) -> Future[dict[str, Array]]:
        """The future of `Program.run`'s outputs, for an array, a buffer, or a dict of them.

        `out` is a buffer for the first output, or a dict of buffers by output, to be filled too.
        """
        fills = [*out.values()] if isinstance(out, Mapping) else [out]

        def enqueue() -> Future[dict[str, Array]]:
            targets = _targets(_expect(program, LoadedProgram, "Device.load"), out)
            given = _inputs(program, x)

            def work() -> dict[str, Array]:
                values = {name: _value(own) for name, own in given.items()}
                outputs = program._run(values.get(None, values))
                for name, buffer in targets.items():
                    buffer._write(outputs[name])
                return outputs

            return self._enqueue(work, [program, *given.values()], fills)

        return self._or_failed(enqueue, fills)

    def write(self, buffer: Buffer, values: Any) -> Future[None]:
        """Copy an array of the buffer's shape to the chip."""

        def enqueue() -> Future[None]:
            own, array = _expect(buffer, Buffer, "Device.allocate"), _snapshot(values, "")
            return self._enqueue(lambda: own._write(_value(array)), [array], [own])

        return self._or_failed(enqueue, [buffer])

    def read(self, buffer: Buffer) -> Future[Array]:
        """Copy a buffer from the chip."""
        return self._or_failed(
            lambda: self._enqueue(_expect(buffer, Buffer, "Device.allocate")._read, [buffer])
        )

    def record(self) -> Event:
        """An event that is reached when all work so far has ended, well or badly."""
        event = Event()
        self._in_turn(event._reached.set)
        return event

    def wait(self, event: Event) -> None:
        """Later work on this stream waits for the event. The caller does not."""
        self._in_turn(_expect(event, Event, "Stream.record").wait)


class _Closed(BitlineError):
    """There is no work to fail, so this is raised at once."""
