"""Threads for calls that may never return, such as a read on a dead NFS mount."""

import queue
import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Any, ParamSpec, TypeVar

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")

_EAGER_THREADS = 4
_IDLE_SECONDS = 30.0


class BlockingPool(Executor):
    """Unlike the standard pool, this one grows when its threads are stuck, and does not hold up the process's exit."""

    def __init__(self) -> None:
        self._calls: queue.SimpleQueue[tuple[Future[Any], Callable[[], Any]]] = queue.SimpleQueue()
        self._lock = threading.Lock()
        self._threads = self._unfinished = self._finished = self._finished_before = 0

    def submit(
        self, call: Callable[Arguments, Result], /, *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Future[Result]:
        future: Future[Result] = Future()
        self._calls.put((future, partial(call, *args, **kwargs)))
        with self._lock:
            self._unfinished += 1
            if self._threads < min(self._unfinished, _EAGER_THREADS):
                self._add_thread()
        return future

    def relieve(self) -> None:
        """Call this now and then. If calls are waiting and none has finished since, every thread is stuck."""
        with self._lock:
            if self._finished == self._finished_before:
                for _ in range(self._unfinished - self._threads):
                    self._add_thread()
            self._finished_before = self._finished

    def _add_thread(self) -> None:
        self._threads += 1
        threading.Thread(target=self._work, name="reader", daemon=True).start()

    def _work(self) -> None:
        while True:
            try:
                future, call = self._calls.get(timeout=_IDLE_SECONDS)
            except queue.Empty:
                with self._lock:
                    if self._threads > self._unfinished:
                        self._threads -= 1
                        return
                continue
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(call())
                except Exception as error:
                    future.set_exception(error)
            del future, call
            with self._lock:
                self._unfinished -= 1
                self._finished += 1
