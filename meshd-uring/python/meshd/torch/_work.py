"""A backend's call in flight, as PyTorch wants to see it."""

from __future__ import annotations

import atexit
import threading
import weakref
from datetime import timedelta
from queue import SimpleQueue
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from meshd import _native
from meshd._errors import Error
from meshd._ranks import InFlight, leave_all
from meshd.torch._tensors import Staging

_NO_TIMEOUT = timedelta(0)
# In seconds, for a thread whose calls have ended.
_LAST_WAIT = 1.0


class Work(dist.Work):
    """One or more calls, with the copies that follow them."""

    def __init__(
        self,
        calls: list[_native.Pending],
        staging: Staging,
        outputs: list[Tensor],
        timeout: float,
        in_flight: InFlight,
        finisher: Finisher | None,
    ) -> None:
        super().__init__()
        self._calls, self._outputs, self._timeout = calls, outputs, timeout
        self._staging: Staging | None = staging
        self._in_flight, self._finisher = in_flight, finisher
        self._lock = threading.Lock()
        self._source = 0
        self._future: Future[Any] | None = None

    def wait(self, timeout: timedelta = _NO_TIMEOUT) -> bool:
        self._finish(timeout.total_seconds() or self._timeout, spins=True)
        return True

    def _finish(self, timeout: float, *, spins: bool) -> list[Tensor]:
        try:
            for call in self._calls:
                self._source, _ = call.wait(timeout, spins)
                self._in_flight.discard(call)
        except Error as error:
            raise dist.DistBackendError(str(error)) from error
        with self._lock:
            if self._staging is not None:
                self._staging.finish()
                self._staging = None
        return self._outputs

    def is_completed(self) -> bool:
        is_done = all(call.is_done() for call in self._calls)
        if is_done:
            self.exception()
        return is_done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if all(call.is_done() for call in self._calls):
                self.wait()
        except dist.DistBackendError as error:
            return error
        return None

    def result(self) -> list[Tensor]:
        return self._finish(self._timeout, spins=True)

    def source_rank(self) -> int:
        return self._source

    def _source_rank(self) -> int:
        return self._source

    def get_future(self) -> Future[Any]:
        if self._future is None:
            # Only an exception that a callback raises reaches PyTorch's C++ as an error.
            start: Future[Any] = Future()
            self._future = start.then(lambda _: self._finish(self._timeout, spins=False))
            if all(call.is_done() for call in self._calls):
                start.set_result(None)
            elif self._finisher is None:
                # Messages end in any order, so each has a thread of its own.
                finisher = Finisher()
                finisher.add(start)
                finisher.stop(wait=False)
            else:
                self._finisher.add(start)
        return self._future


class Finisher:
    """A thread that completes the futures of a group's collectives, which end in their order."""

    def __init__(self) -> None:
        self._queue: SimpleQueue[Future[Any] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def add(self, start: Future[Any]) -> None:
        if threading.current_thread() is self._thread:
            # A future's callback has made this call, and may wait for it, as PowerSGD's does.
            start.set_result(None)
            return
        if self._thread is None:
            self._thread = threading.Thread(target=self._run, name="mesh-futures", daemon=True)
            self._thread.start()
            _finishers.add(self)
        self._queue.put(start)

    def stop(self, *, wait: bool = True) -> None:
        self._queue.put(None)
        if wait and self._thread and self._thread is not threading.current_thread():
            self._thread.join(_LAST_WAIT)

    def _run(self) -> None:
        while (start := self._queue.get()) is not None:
            start.set_result(None)
            # It would keep the call's tensors until the next.
            del start


_finishers: weakref.WeakSet[Finisher] = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread that is inside PyTorch while Python ends would abort the process."""
    leave_all()
    for finisher in list(_finishers):
        finisher.stop()
