"""The launcher's processes and signals. A signal reaches the job once, whether it was sent to us or to our group."""

import ctypes
import os
import resource
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import NoReturn

from rollwatch.daemon.processes import Process

ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM}
PASSED_ON = {
    *ENDING_SIGNALS,
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGURG, signal.SIGWINCH),
}
_IGNORED_BY_PYTHON = signal.SIGPIPE, signal.SIGXFSZ
_TURN_SECONDS = 0.1
_LONGEST_TURN_SECONDS = 1.0
_BROADCAST_SECONDS = 0.1  # Slurm and systemd signal a job's processes one by one
_PR_SET_CHILD_SUBREAPER = 36


class Children:
    """Starts and reaps the launcher's children. It blocks the signals, and takes them one at a time in `turn`."""

    def __init__(self) -> None:
        self.clock = 0.0  # it stands still while we are suspended, as the job then is too
        self.ended_by: int | None = None  # a signal with which someone has asked for the end
        self.statuses: dict[int, int] = {}  # of those that we await; negative for a signal
        self.job: int | None = None
        self.helpers: set[int] = set()
        self._awaited: set[int] = set()
        self._ignored = {number for number in PASSED_ON if signal.getsignal(number) == signal.SIG_IGN}  # as by nohup
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self._mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*PASSED_ON, signal.SIGCHLD})
        self._witness, self._witness_pipe = self._start_witness()

    def start_job(self, command: list[str], environment: Mapping[str, str], output: int) -> int:
        """Start it with our stdin, our process group, and the signals as they were before we touched them."""
        _adopt_orphans(True)  # so that a stop finds the workers of a launcher that has died
        actions = [(os.POSIX_SPAWN_DUP2, output, 1), (os.POSIX_SPAWN_DUP2, output, 2)]
        self.job = os.posix_spawnp(
            command[0], command, environment, file_actions=actions, setsigmask=self._mask, setsigdef=_IGNORED_BY_PYTHON
        )
        self._awaited.add(self.job)
        return self.job

    def start_helper(self, command: list[str], streams: Sequence[int], *, in_our_group: bool = False) -> int:
        """Start one of our own, which the job's signals do not end. It gets these as descriptors 0, 1, 2 and so on."""
        actions = [(os.POSIX_SPAWN_DUP2, stream, number) for number, stream in enumerate(streams)]
        blocked = {*PASSED_ON, signal.SIGPIPE}
        pid = os.posix_spawnp(
            command[0], command, os.environ, file_actions=actions, setsigmask=blocked, setsid=not in_our_group
        )
        self._awaited.add(pid)
        self.helpers.add(pid)
        return pid

    def start_stranger(self, command: list[str], streams: Sequence[int]) -> None:
        """Start a helper that is no descendant of ours, so that it lives on when someone kills all of those."""
        _adopt_orphans(False)
        if (go_between := os.fork()) == 0:
            try:
                self.start_helper(command, streams)
                os._exit(0)
            finally:
                os._exit(1)
        if os.waitpid(go_between, 0)[1]:
            raise OSError(f"cannot run {command[0]}")

    def turn(self) -> int | None:
        """Wait a moment, for a signal or for a child to end. Return the signal."""
        began = time.monotonic()
        caught = signal.sigtimedwait({*PASSED_ON, signal.SIGCHLD}, _TURN_SECONDS)
        self.clock += min(time.monotonic() - began, _LONGEST_TURN_SECONDS)
        if number := (caught.si_signo if caught and caught.si_signo in PASSED_ON else None):
            self._pass_on(number)
        with suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                self.helpers.discard(ended[0])
                if ended[0] in self._awaited:
                    self._awaited.remove(ended[0])
                    self.statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
        return number

    def _pass_on(self, number: int) -> None:
        if number in ENDING_SIGNALS - self._ignored:
            self.ended_by = number
        time.sleep(_BROADCAST_SECONDS)
        witness = Process.of(self._witness)
        if was_broadcast := witness is not None and witness.has_pending(number):
            os.close(self._witness_pipe)
            self._witness, self._witness_pipe = self._start_witness()
        if self.job in self._awaited and self.job and not (was_broadcast and os.getpgid(self.job) == os.getpgrp()):
            with suppress(PermissionError):
                os.kill(self.job, number)

    def _start_witness(self) -> tuple[int, int]:
        """Start an idle process that collects our group's signals, since a signal does not say whom else it went to."""
        reading, writing = os.pipe()
        with closed(reading), open(os.devnull, "wb") as nothing:  # noqa: PTH123
            return self.start_helper(["cat"], [reading, nothing.fileno(), nothing.fileno()], in_our_group=True), writing


@contextmanager
def closed(*descriptors: int) -> Iterator[None]:
    try:
        yield
    finally:
        for descriptor in descriptors:
            os.close(descriptor)


def die_of(number: int) -> NoReturn:
    """End as the job did, since a shell or a scheduler tells a signal from an exit status."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # our core would replace the job's
    with suppress(OSError, ValueError):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    os.kill(os.getpid(), number)
    os._exit(128 + number)  # the first process of a container is deaf to its own signals


def _adopt_orphans(is_wanted: bool) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, int(is_wanted), 0, 0, 0)
