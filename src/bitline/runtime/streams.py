"""Streams, whose work is done in order, and the events by which one waits for another."""

import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any, TypeVar

from bitline._types import Array
from bitline.errors import BitlineError, nearest
from bitline.hardware.isa.bus import Driver
from bitline.runtime.resources import Buffer, LoadedProgram, Resource, on_stream
from bitline.runtime.samples import as_array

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


def _snapshot(value: Any, name: object) -> Buffer | Array:
    """The caller may fill its array again as soon as `submit` returns."""
    return value if isinstance(value, Buffer) else as_array(value, f"the data{name}").copy()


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

    def _enqueue(self, work: Callable[[], Result], uses: Iterable[Resource] = ()) -> Future[Result]:
        def on_own_thread() -> Result:
            on_stream.stream = id(self)  # this also keeps a stream with work to do alive
            return work()

        with ExitStack() as held:
            for resource in uses:
                resource._hold(self._driver)
                held.callback(resource._let_go)
            try:
                future = self._worker.submit(on_own_thread)
            except RuntimeError:
                raise _Closed("the device is closed") from None
            let_go = held.pop_all()
        future.add_done_callback(lambda _: let_go.close())
        return future

    def submit(self, program: LoadedProgram, x: Any, out: Any = None) -> Future[dict[str, Array]]:
        """The future of `Program.run`'s outputs, for an array, a buffer, or a dict of them.

        `out` is a buffer for the first output, or a dict of buffers by output, to be filled too.
        """

        def enqueue() -> Future[dict[str, Array]]:
            targets = _targets(_expect(program, LoadedProgram, "Device.load"), out)
            named = x if isinstance(x, Mapping) else {None: x}
            given = {k: _snapshot(v, f" for '{k}'" * (k is not None)) for k, v in named.items()}

            def work() -> dict[str, Array]:
                try:
                    values = {name: _value(own) for name, own in given.items()}
                finally:  # so that no later request takes stale values for this one's
                    for buffer in targets.values():
                        buffer._is_written = False
                outputs = program._run(values.get(None, values))
                for name, buffer in targets.items():
                    buffer._write(outputs[name])
                return outputs

            buffers = (own for own in given.values() if isinstance(own, Buffer))
            return self._enqueue(work, [program, *buffers, *targets.values()])

        return _or_failed(enqueue)

    def write(self, buffer: Buffer, values: Any) -> Future[None]:
        """Copy an array of the buffer's shape to the chip."""

        def enqueue() -> Future[None]:
            own, array = _expect(buffer, Buffer, "Device.allocate"), _snapshot(values, "")

            def work() -> None:
                own._is_written = False
                own._write(_value(array))

            return self._enqueue(work, [own, *[array] * isinstance(array, Buffer)])  # type: ignore[list-item]

        return _or_failed(enqueue)

    def read(self, buffer: Buffer) -> Future[Array]:
        """Copy a buffer from the chip."""
        return _or_failed(
            lambda: self._enqueue(_expect(buffer, Buffer, "Device.allocate")._read, [buffer])
        )

    def record(self) -> Event:
        """An event that is reached when all work so far has ended, well or badly."""
        event = Event()
        self._enqueue(lambda: None).add_done_callback(lambda _: event._reached.set())
        return event

    def wait(self, event: Event) -> None:
        """Later work on this stream waits for the event. The caller does not."""
        self._enqueue(_expect(event, Event, "Stream.record").wait)


class _Closed(BitlineError):
    """There is no work to fail, so this is raised at once."""


def _or_failed(enqueue: Callable[[], Future[Result]]) -> Future[Result]:
    try:
        return enqueue()
    except _Closed:
        raise
    except BitlineError as error:
        failed: Future[Result] = Future()
        failed.set_exception(error)
        return failed
