"""Finds out how the training process ends. Neither a Trainer nor a plain loop tells anyone, so we ask the interpreter.

This runs inside the training job, so it uses only the standard library.
"""

import atexit
import dis
import os
import shlex
import signal
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from pathlib import Path
from types import FrameType, TracebackType
from typing import Any, Literal, NoReturn

_MOST_FRAMES = 40
_CALLS_TO_WIND_UP = 100  # a script that logs more after a signal has only been asked to save
_INTERRUPT = "Traceback (most recent call last):\nKeyboardInterrupt"
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)
_TASK_SERVERS = (
    "/multiprocessing/pool.py",
    "/concurrent/futures/process.py",
    "/process_executor.py",
    "/default_worker.py",
)


@dataclass(frozen=True)
class Exit:
    """How a script, a worker process or a notebook's cell ended."""

    outcome: Literal["success", "failure", "by its exit status"]
    traceback: str | None = None  # of the error behind a failure, if we saw it


class ExitHooks:
    """Calls `on_exit` when this process or a notebook's cell ends, and changes nothing about how it ends."""

    def __init__(self, on_exit: Callable[[Exit], None]) -> None:
        self._on_exit = on_exit
        self._script = _main_stack()[-1]  # holding any other frame would keep its tensors alive
        self._noted = Exit("by its exit status")  # what the latest call of `sys.exit` has shown
        self._logging_thread: threading.Thread | None = None
        self._caught: str | None = None  # Ctrl-C, or the death of that thread, with no training since
        self._signalled: Exit | None = None  # a signal that the script's own handler has taken
        self._calls_since_signal = 0
        self._pid: int | None = None
        self._hook_exceptions()
        self._hook_sys_exit()
        self._hook_interrupts()
        atexit.register(self._end_script)
        if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
            shell.events.register("post_run_cell", lambda cell: self._end(getattr(cell, "error_in_exec", None)))

    def note_training(self) -> None:
        """Note that the calling thread and process are training. A forked process inherits the other hooks."""
        self._logging_thread, self._caught = threading.current_thread(), None
        self._calls_since_signal += 1
        if self._logging_thread is threading.main_thread():
            self._hook_handlers()
        if self._pid != os.getpid():
            self._pid = os.getpid()
            if is_a_worker():
                self._hook_worker()

    @property
    def cut_short(self) -> Exit | None:
        """How training ends now, if it has lately been told to. A preempted script may save, and then end as usual."""
        return self._signalled if self._calls_since_signal <= _CALLS_TO_WIND_UP else None

    def _hook_handlers(self) -> None:
        """Wrap the script's signal handlers. It may install them at any time, so this is done at every step."""
        for number in _STOP_SIGNALS:
            handler = signal.getsignal(number)
            is_the_scripts = callable(handler) and handler is not signal.default_int_handler
            if is_the_scripts and getattr(handler, "__module__", None) != __name__:
                signal.signal(number, self._noting(handler))

    def _noting(self, handler: Any) -> Callable[[int, FrameType | None], None]:
        def on_signal(number: int, frame: FrameType | None) -> None:
            self._signalled = Exit("failure", _INTERRUPT if number == signal.SIGINT else None)
            self._calls_since_signal = 0
            handler(number, frame)

        return on_signal

    def _hook_exceptions(self) -> None:
        script_hook, thread_hook = sys.excepthook, threading.excepthook

        def on_script_error(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
            self._end(error)
            script_hook(kind, error, frames)

        def on_thread_error(report: threading.ExceptHookArgs) -> None:
            if report.thread is self._logging_thread and report.exc_value and _is_a_failure(report.exc_value):
                self._caught = _traceback_of(report.exc_value)
            thread_hook(report)

        sys.excepthook, threading.excepthook = on_script_error, on_thread_error

    def _hook_sys_exit(self) -> None:
        """Wrap `sys.exit`, our one look at an error that Hydra or `torch.multiprocessing` catches before calling it."""
        plain_exit = sys.exit

        @wraps(plain_exit)
        def noting_exit(status: str | int | None = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread():
                self._noted = _exit_called_for(sys.exception())
            plain_exit(status)

        sys.exit = noting_exit

    def _hook_interrupts(self) -> None:
        """Note Ctrl-C, which `torch.multiprocessing` and many scripts catch, and then end as if all were well."""

        def on_interrupt(number: int, frame: FrameType | None) -> None:
            self._caught = _INTERRUPT
            signal.default_int_handler(number, frame)

        is_main_thread = threading.current_thread() is threading.main_thread()
        if is_main_thread and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, on_interrupt)

    def _hook_worker(self) -> None:
        """Note how a worker ends. `multiprocessing` catches its exception, and may leave without running `atexit`."""
        from multiprocessing.util import Finalize

        start = next((frame for frame in _main_stack() if frame.f_code.co_name == "_bootstrap"), None)

        def on_finalize() -> None:
            # Some versions of Python call this while the exception unwinds, and others once it has become a status.
            status = start.f_locals.get("exitcode", 1) if start else 1
            self._end(sys.exception() or SystemExit(status))

        Finalize(None, on_finalize, exitpriority=0)

    def _end_script(self) -> None:
        if is_a_worker():
            return
        last_instruction = dis.opname[self._script.f_code.co_code[self._script.f_lasti]]
        if last_instruction.startswith("RETURN_") or self._caught:
            self._end(None)
        elif error := getattr(sys, "last_value", None):  # a later hook has replaced ours
            self._end(error)
        else:
            self._on_exit(self.cut_short or self._noted)

    def _end(self, error: BaseException | None) -> None:
        self._on_exit(self._exit_by(error))

    def _exit_by(self, error: BaseException | None) -> Exit:
        if isinstance(error, SystemExit) and (_is_a_failure(error) or self._noted.outcome == "failure"):
            return Exit("failure", self._noted.traceback)
        if error is not None and _is_a_failure(error):
            return Exit("failure", _traceback_of(error))
        return Exit("failure", self._caught) if self._caught else self.cut_short or Exit("success")


def serves_tasks() -> bool:
    """Whether this is a worker of a pool or of Ray. Those hand an error to their caller, and then exit as usual."""
    return any(frame.f_globals.get("__file__", "").endswith(_TASK_SERVERS) for frame in _main_stack())


def is_a_worker() -> bool:
    """Whether `multiprocessing` started this process."""
    multiprocessing = sys.modules.get("multiprocessing")
    return multiprocessing is not None and multiprocessing.parent_process() is not None


def append_by_exit_status(path: Path, *, if_zero: str, otherwise: str) -> None:
    """Have one of two lines appended to a file, once this process has its exit status.

    Python tells `atexit` nothing of a `SystemExit`, and no Python code runs once the status is known. But the C
    library passes the status to its own exit handlers. So `fputc` sends it to a shell, for which `pclose` then waits.
    """
    import ctypes

    libc = ctypes.CDLL(None)
    libc.popen.restype = ctypes.c_void_p
    on_exit, at_exit = libc.on_exit, libc["__cxa_atexit"]
    zero, other, file = map(shlex.quote, (if_zero, otherwise, str(path)))
    script = f'case $(od -An -tx1) in *00) line={zero};; *) line={other};; esac; printf "%s\\n" "$line" >>{file}'
    if pipe := libc.popen(os.fsencode(script), b"we"):
        at_exit(libc.pclose, ctypes.c_void_p(pipe), None)  # the handlers run in reverse order
        on_exit(libc.fputc, ctypes.c_void_p(pipe))


def _exit_called_for(handled: BaseException | None) -> Exit:
    """Return how a script is ending. One that leaves on Ctrl-C or a signal has not finished, whatever its status."""
    handlers = {getattr(signal.getsignal(number), "__code__", None): number for number in _STOP_SIGNALS}
    if answered := next((handlers[frame.f_code] for frame in _main_stack() if frame.f_code in handlers), None):
        return Exit("failure", _INTERRUPT if answered == signal.SIGINT else None)
    text = None if handled is None else _traceback_of(handled)
    return Exit("failure" if isinstance(handled, KeyboardInterrupt) else "by its exit status", text)


def _is_a_failure(error: BaseException) -> bool:
    return not isinstance(error, SystemExit) or error.code not in (None, 0)


def _traceback_of(error: BaseException) -> str:
    return "".join(traceback.format_exception(error, limit=-_MOST_FRAMES, chain=False))


def _main_stack() -> list[FrameType]:
    """The main thread's frames, innermost first."""
    return [frame for frame, _ in traceback.walk_stack(sys._current_frames()[threading.main_thread().ident or 0])]
