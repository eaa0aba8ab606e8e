"""The launcher's hold on its watcher. It never waits long for one, and replaces one that has died or hangs."""

import json
import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from rollwatch.daemon.errors import Exit
from rollwatch.daemon.launcher.children import Children, closed
from rollwatch.daemon.launcher.messages import Question, Status, WatchPlan

_PATIENCE_SECONDS = 30.0
_POLL_SECONDS = 0.25
_MOST_WATCHERS = 5
_WATCHER = [sys.executable, "-P", "-m", "rollwatch.daemon.launcher.watcher"]


class _Lines:
    """The whole lines that have come down a pipe."""

    def __init__(self, descriptor: int) -> None:
        os.set_blocking(descriptor, False)
        self._file, self._unfinished = open(descriptor, "rb", buffering=0), b""  # noqa: SIM115

    def take(self) -> list[bytes]:
        *lines, self._unfinished = (self._unfinished + (self._file.readall() or b"")).split(b"\n")
        return lines


class WatcherLink:
    def __init__(self, children: Children, plan: WatchPlan, say: Callable[[str], None]) -> None:
        self.has_refused = False  # the watcher cannot work with the options or the config
        self._children, self._plan, self._say = children, plan, say
        self._started = 0
        self._pid: int | None = None
        self._start()

    def poll(self) -> Status | None:
        """Return the latest status, if one has just come. Call this at every turn."""
        status = self._hear()
        if not self._open_questions and self._children.clock - self._asked_at >= _POLL_SECONDS:
            self._send("status")
        return status

    def ask(self, question: Question, seconds: float = _PATIENCE_SECONDS) -> Status | None:
        """Return the answer, or None if there is none in time or a signal says to end."""
        deadline, asked, ended_by = self._children.clock + seconds, None, self._children.ended_by
        while self._pid is not None and self._children.clock < deadline and self._children.ended_by == ended_by:
            if asked != self._pid:
                asked = self._pid
                self._send(question)
            self._children.turn()
            if (status := self._hear()) is not None:
                return status
        return None

    def close(self) -> None:
        """End the watcher, by closing its stdin."""
        if self._pid is not None:
            os.close(self._questions)
            deadline = self._children.clock + 3
            while self._pid not in self._children.statuses and self._children.clock < deadline:
                self._children.turn()
            self._kill()

    def _start(self) -> None:
        (its_input, self._questions), (answers, its_output), (news, its_errors) = os.pipe(), os.pipe(), os.pipe()
        self._answers, self._news = _Lines(answers), _Lines(news)
        self._open_questions, self._asked_at, self._started = 0, self._children.clock, self._started + 1
        with closed(its_input, its_output, its_errors):
            self._pid = self._children.start_helper(_WATCHER, [its_input, its_output, its_errors])
        self._write(json.dumps(msgspec.to_builtins(replace(self._plan, others=sorted(self._children.helpers)))))

    def _send(self, question: Question) -> None:
        if self._pid is not None:
            self._asked_at = self._asked_at if self._open_questions else self._children.clock
            self._open_questions += 1
            self._write(question)

    def _write(self, line: str) -> None:
        with suppress(OSError):  # we shall see that it has died
            os.write(self._questions, f"{line}\n".encode())

    def _hear(self) -> Status | None:
        """Pass on what the watcher has to tell the owner, and return its answer to the latest question."""
        if self._pid is None:
            return None
        answers = self._answers.take()
        for line in self._news.take():
            self._say(line.decode(errors="replace"))
        if answers:
            self._open_questions, self._asked_at = self._open_questions - len(answers), self._children.clock
            return None if self._open_questions else msgspec.convert(json.loads(answers[-1]), Status)
        if self._pid in self._children.statuses:
            self._replace("has died")
        elif self._open_questions and self._children.clock - self._asked_at > 2 * _PATIENCE_SECONDS:
            self._replace("hangs")
        return None

    def _replace(self, fate: str) -> None:
        self.has_refused = self._children.statuses.get(self._pid or 0) == Exit.BAD_INPUT
        self._kill()
        os.close(self._questions)
        if self.has_refused and self._children.job is None:
            return
        goes_on = self._started < _MOST_WATCHERS
        self._say(f"Our watcher {fate}. " + ("Starting another." if goes_on else "The job goes on unwatched."))
        if goes_on:
            self._start()

    def _kill(self) -> None:
        if self._pid is not None and self._pid not in self._children.statuses:
            os.kill(self._pid, signal.SIGKILL)
        self._pid = None
