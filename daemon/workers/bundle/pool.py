"""Runs one function over many files in forked processes, with a progress bar in bytes.

Forking lets every process share the tokenizers that the parent loaded once.
"""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, CancelledError, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

from rollwatch.daemon.errors import Exit, UserError

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")
Advance = Callable[[int], None]

_REFRESH_SECONDS = 0.2
_FORK = multiprocessing.get_context("fork")


class _Work(Generic[Item, Outcome]):
    """What the parent and its children share."""

    def __init__(self, function: Callable[[Item, Advance], Outcome], items: Sequence[Item]) -> None:
        self._function = function
        self._items = items
        # One slot for each item, so that there is no lock for a killed process to die holding.
        self.done_bytes = _FORK.RawArray("q", len(items))
        self.is_cancelled = _FORK.RawValue("b", False)

    def run(self, index: int) -> Outcome:
        def advance(count: int) -> None:
            if self.is_cancelled.value:
                raise CancelledError
            self.done_bytes[index] += count

        return self._function(self._items[index], advance)


_inherited: _Work[Any, Any]


def run_all(
    function: Callable[[Item, Advance], Outcome],
    items: Sequence[Item],
    sizes_bytes: Sequence[int],
    workers: int,
    title: str,
) -> list[Outcome]:
    """The outcomes, in the order of the items. The first failure stops the rest."""
    if not items:
        return []
    work = _Work(function, items)
    # Largest first, so that no big file starts when the other processes have nothing left to do.
    order = sorted(range(len(items)), key=sizes_bytes.__getitem__, reverse=True)
    pool = ProcessPoolExecutor(min(workers, len(items)), _FORK, initializer=_start_child, initargs=(work,))
    try:
        futures = {index: pool.submit(_run_in_child, index) for index in order}
        pending = set(futures.values())
        with _progress_bar(title, sum(sizes_bytes)) as show:
            while pending:
                finished, pending = wait(pending, _REFRESH_SECONDS, FIRST_EXCEPTION)
                for future in finished:
                    future.result()
                show(sum(work.done_bytes))
        return [futures[index].result() for index in range(len(items))]
    except BrokenProcessPool as error:
        message = "a worker process was killed, perhaps for lack of memory; try again with fewer --workers"
        raise UserError(message, Exit.COULD_NOT_CHECK) from error
    finally:
        work.is_cancelled.value = True
        pool.shutdown(cancel_futures=True)


def _start_child(work: _Work[Any, Any]) -> None:
    global _inherited
    _inherited = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group; the parent cancels the work.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _run_in_child(index: int) -> Any:
    return _inherited.run(index)


@contextmanager
def _progress_bar(title: str, total_bytes: int) -> Iterator[Advance]:
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    from rich.console import Console
    from rich.progress import DownloadColumn, Progress, TransferSpeedColumn

    columns = (*Progress.get_default_columns(), DownloadColumn(), TransferSpeedColumn())
    with Progress(*columns, console=Console(stderr=True), auto_refresh=False, transient=True) as bar:
        task = bar.add_task(title, total=total_bytes)
        yield lambda done_bytes: bar.update(task, completed=done_bytes, refresh=True)
