"""Launches a job, waits for it, and does what its owner has allowed: stop it, or launch it again.

It has one thread, and reads no log. Whatever becomes of it or of its watcher, the job goes on.
"""

import os
import shlex
import signal
from dataclasses import dataclass

from rollwatch.daemon.errors import Exit
from rollwatch.daemon.formats.console.launcher import EXIT, LAUNCH, STOPPING
from rollwatch.daemon.launcher.children import Children, closed
from rollwatch.daemon.launcher.link import WatcherLink
from rollwatch.daemon.launcher.messages import Status
from rollwatch.daemon.launcher.output import Output
from rollwatch.daemon.launcher.retries import Retries
from rollwatch.daemon.processes import Process, ProcessTable, end_processes
from rollwatch.processors.masking import mask
from rollwatch.processors.wording import counted

_START_SECONDS = 10.0  # for which the job waits for its watcher
_KEEP_SECONDS = 5.0  # by then the copy has opened the checkpoint's files, and so outlives their deletion
_LAST_OUTPUT_SECONDS = 1.0  # a process that the job has left behind may hold its output open for ever
_EXIT_SECONDS = 60.0  # for the last threads of a process that has died, which give its GPU memory back
NOT_FOUND, NOT_RUNNABLE = 127, 126  # as a shell has them


@dataclass
class Launcher:
    command: list[str]
    environment: dict[str, str]
    may_stop: bool
    grace_seconds: float
    retries: Retries
    children: Children
    output: Output
    link: WatcherLink
    has_hung: bool = False  # the latest launch; it may answer our SIGTERM with a status of 0

    def run(self) -> int:
        """Return the status to exit with, which is negative for a signal."""
        status = self.link.ask("status", _START_SECONDS)
        if self.link.has_refused:
            return Exit.BAD_INPUT
        self._introduce(status)
        command, launches, deeds = self.command, 0, []
        while self.children.ended_by is None:
            launches += 1
            exit_status, has_stopped = self._launch(launches, command)
            status, has_failed = self._conclude(), bool(exit_status) or self.has_hung
            if has_stopped:
                deeds.append("We stopped the job.")
            elif status and self.retries.left + launches > 1 and has_failed and self.children.ended_by is None:
                if (objection := self.retries.objection(status)) is None:
                    self._end_job()  # workers that are left would hold the GPUs
                    self.retries.use_one(status)
                    command = [*self.command, *self.retries.arguments(status)]
                    continue
                deeds.append(f"We did not launch it again, because {objection}.")
            self._sum_up(status, [f"We relaunched the job {counted(launches - 1, 'time')}."] * (launches > 1) + deeds)
            return Exit.CHECK_FAILED if has_stopped else exit_status
        return -self.children.ended_by

    def _introduce(self, status: Status | None) -> None:
        self.output.say(f"The log is {self.output.path}")
        if status:  # a file may have other readers than the owner
            self.output.say(f"The page is {status.url}{f'#key={status.key}' if os.isatty(2) else ''}")

    def _launch(self, number: int, command: list[str]) -> tuple[int, bool]:
        """Run the command once. Return its status, and whether we have stopped it for good."""
        self.output.record(LAUNCH.format(number=number, command=_shown(command)))
        self.link.ask("read", _START_SECONDS if number > 1 else 1.0)  # later answers are then of this launch
        with closed(descriptor := self.output.open()):
            try:
                job = self.children.start_job(command, self.environment, descriptor)
            except OSError as error:
                self.output.record(f"Cannot run {command[0]}: {error.strerror}.")
                job, exit_status = None, NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE
        has_stopped = job is not None and self._attend(job)
        exit_status = exit_status if job is None else self.children.statuses.pop(job, -signal.SIGKILL)
        self._wait_for_output()
        if self.children.ended_by:
            self.output.copy_schedulers_report()
        self.link.ask("read")  # the last records in its other files came before its end
        self.output.record(EXIT.format(status=exit_status))
        return exit_status, has_stopped

    def _attend(self, job: int) -> bool:
        """Wait until the job has ended. Return whether we have stopped it for good."""
        hung_at, halted_step, self.has_hung = None, None, False
        while job not in self.children.statuses:
            if self.children.turn() == signal.SIGWINCH:
                self.output.resize()
            if (status := self.link.poll()) is None or job in self.children.statuses:
                continue
            if status.action == "stop" and self.may_stop:
                self._conclude(_KEEP_SECONDS)
                return self._stop(job, "going on is waste")
            if status.action != "restart" or status.step != halted_step:
                hung_at, halted_step = None, status.step
            elif hung_at is None:
                hung_at = self.children.clock + status.patience_seconds
            elif self.children.clock > hung_at and self.retries.left and self.children.ended_by is None:
                hung_at = None
                if (status := self._conclude(_KEEP_SECONDS)) and self.retries.objection(status) is None:
                    self.has_hung = self._stop(job, "it hangs")
                    return False
        return False

    def _stop(self, job: int, reason: str) -> bool:
        """Return False if the job has ended by itself in the meantime."""
        if job in self.children.statuses:
            return False
        self.output.record(STOPPING.format(reason=reason))
        self._end_job()
        deadline = self.children.clock + _EXIT_SECONDS
        while job not in self.children.statuses and self.children.clock < deadline:
            self.children.turn()
        return True

    def _end_job(self) -> None:
        def family() -> list[Process]:
            return ProcessTable().descendants(os.getpid(), but=self.children.helpers)

        table = ProcessTable()
        job = table.by_pid.get(self.children.job or 0)
        leaders = table.leaders(job) if job and job.parent == os.getpid() else []
        try:
            if survivors := end_processes(leaders, family, self.grace_seconds):
                self.output.say(f"SIGKILL has not ended {', '.join(str(one.pid) for one in survivors)}.")
        except PermissionError:
            self.output.say("A process of the job is another user's, and we may not end it.")

    def _wait_for_output(self) -> None:
        size_bytes, deadline = -1, 0.0
        for _ in range(100):
            if size_bytes != (size_bytes := self.output.size_bytes):
                deadline = self.children.clock + _LAST_OUTPUT_SECONDS
            if self.output.is_copied or self.children.clock > deadline:
                return
            self.children.turn()

    def _conclude(self, keep_seconds: float = float("inf")) -> Status | None:
        """Return the status once the checkpoint is kept. Someone who has asked for the end does not wait for that."""
        deadline = self.children.clock + keep_seconds
        while (status := self.link.ask("conclude")) and status.is_keeping:
            if self.children.ended_by or self.children.clock > deadline:
                break
        return status

    def _sum_up(self, status: Status | None, deeds: list[str]) -> None:
        self.link.ask("close")
        summary = status.summary if status else ["We have no verdict; `rollwatch report` on the log gives one."]
        lines = [*(line for line in summary if line not in self.output.last_said), *deeds]
        if status and status.checkpoint and not status.is_well:
            kept = "We have kept the last good checkpoint at" if status.is_kept else "The last good checkpoint is"
            lines.append(f"{kept} {status.checkpoint}")
            if self.retries.resume:
                lines.append(f"To resume: {_shown([*self.command, *self.retries.arguments(status)])}")
        for line in *lines, f"The log is {self.output.path}":
            self.output.say(line)


def _shown(command: list[str]) -> str:
    return mask(shlex.join(command))
