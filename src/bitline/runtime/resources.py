"""What a device hands out: ranges of `global` memory, buffers and loaded programs."""

import threading
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from bitline._base.types import Array, Shape
from bitline._base.units import show_bytes, show_shortage
from bitline.data.samples import as_array, as_output, as_samples
from bitline.errors import BitlineError, DoesNotFit
from bitline.hardware.isa import bus
from bitline.runtime.link import ProgramLink
from bitline.runtime.session import run_singly

_ALIGNMENT_BYTES = 64
on_stream = threading.local()  # has `stream` in a stream's own thread


class Pool:
    """A first-fit allocator of `global` memory. Its owner holds a lock around each call."""

    def __init__(self, size_bytes: int) -> None:
        self._size_bytes = size_bytes
        self._taken: dict[int, int] = {}  # the end of each range, by its start

    @property
    def free_bytes(self) -> int:
        return self._size_bytes - sum(stop - start for start, stop in self._taken.items())

    def take(self, size_bytes: int, what: str) -> int:
        """Allocate a range and return its start. `what` names it in the error if none is free."""
        free_from = largest = 0
        for start, stop in [*sorted(self._taken.items()), (self._size_bytes, 0)]:
            if start - free_from >= max(size_bytes, 1):
                self._taken[free_from] = free_from + max(size_bytes, 1)
                return free_from
            largest, free_from = max(largest, start - free_from), stop + -stop % _ALIGNMENT_BYTES
        needed, free = show_shortage(size_bytes, largest)
        raise DoesNotFit(
            f"{what} needs {needed} of global memory, and the largest free range "
            f"has {free} of {show_bytes(self._size_bytes)} (memory.global.size)"
        )

    def give_back(self, start: int) -> None:
        del self._taken[start]


class Resource:
    """Something of a device's, which is released only once the work that uses it is done."""

    def __init__(self, driver: bus.Driver, release: Callable[[], None]) -> None:
        self._driver, self._on_release = driver, release
        self._idle = threading.Condition()
        self._users = 0
        self._is_released = False

    def _hold(self, driver: bus.Driver) -> None:
        with self._idle:
            if self._is_released or driver is not self._driver:
                why = "was given back" if self._is_released else "belongs to another device"
                raise BitlineError(f"{self!r} {why}")
            self._users += 1

    def _let_go(self, _: object = None) -> None:
        with self._idle:
            self._users -= 1
            self._idle.notify_all()

    def _release(self) -> None:
        with self._idle:
            if self._is_released:
                return
            if self._users and hasattr(on_stream, "stream"):
                raise BitlineError(f"{self!r} is in use, and a stream's callback cannot wait")
            self._is_released = True
            self._idle.wait_for(lambda: not self._users)
        self._on_release()


class Buffer(Resource):
    """An array in the chip's `global` memory. Get one from `Device.allocate`."""

    def __init__(
        self, driver: bus.Driver, release: Callable[[], None], start: int, shape: Shape, dtype: Any
    ) -> None:
        super().__init__(driver, release)
        self.shape, self.dtype = shape, np.dtype(dtype)
        self._address = bus.address_of("global", 0, start)
        self._is_written = False

    def __repr__(self) -> str:
        return f"<buffer {self.dtype}{list(self.shape)}>"

    def free(self) -> None:
        """Give it back to the pool, once the work that was submitted with it is done."""
        self._release()

    def _write(self, values: Array) -> None:
        if values.shape != self.shape:
            raise BitlineError(f"{self!r} cannot take an array of shape {list(values.shape)}")
        with np.errstate(all="ignore"):
            cast = values.astype(self.dtype, copy=False)
        if self.dtype.kind != "f" and (cast != values).any():
            raise BitlineError(f"{self!r} cannot hold {values[cast != values].flat[0]}")
        self._driver.write(self._address, cast.tobytes())
        self._is_written = True

    def _read(self) -> Array:
        if not self._is_written:
            raise BitlineError(f"{self!r} is empty: nothing wrote it, or what was to do so failed")
        data = self._driver.read(self._address, prod(self.shape) * self.dtype.itemsize)
        return np.frombuffer(data, self.dtype).reshape(self.shape).copy()


class LoadedProgram(Resource):
    """A program whose weights are on the chip. Get one from `Device.load`."""

    def __init__(
        self, driver: bus.Driver, release: Callable[[], None], link: ProgramLink, name: str
    ) -> None:
        super().__init__(driver, release)
        self._link, self._name, self._binary = link, name, link.chip.program.binary
        self._busy = threading.Lock()  # its cores serve one request at a time
        self._frames = 0  # of a program with state, by which each gets its own read noise

    def __repr__(self) -> str:
        return f"<loaded {self._name}>"

    def unload(self) -> None:
        """Free its cores and its memory, once the requests that were submitted to it are done."""
        self._release()

    def reset(self) -> None:
        """Put its state back to the first value. Wait for its requests before calling this."""
        self._hold(self._driver)
        try:
            with self._busy:
                self._link.reset(self._driver)
        finally:
            self._let_go()

    def _run(self, x: Any) -> dict[str, Array]:
        if self._binary.language:
            from bitline.runtime.generation.scores import fitting_texts, scores_singly

            texts = fitting_texts(
                self._binary, x if isinstance(x, Mapping) else as_array(x, "the tokens")
            )
            with self._busy:
                return {"logits": scores_singly(self._link, self._driver, texts)}
        samples = as_samples(self._binary.inputs, x)
        with self._busy:
            first = self._frames
            self._frames += samples.count if self._binary.is_stream else 0
            real = run_singly(self._link, self._driver, samples, first)
        return {p.name: as_output(p, real[p.name], samples.form) for p in self._binary.outputs}
