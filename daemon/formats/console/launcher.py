"""The lines that `rollwatch exec` adds to a job's log, so that any reader of it knows each launch and how it ended."""

from msgspec import Struct

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.console.tracebacks import of_exit_code
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Ended, Started
from rollwatch.processors.events import EndOfInput, Error, StopRequested

PREFIX = "rollwatch({pid}): "
LAUNCH = "Launch {number}: {command}"
STOPPING = "Stopping the job, because {reason}."
EXIT = "The job has ended with status {status}."

_LINE = lazy.pattern(
    r"(?P<prefix>rollwatch\(\d{1,8}\): )"
    r"(?:(?P<launch>Launch \d)|(?P<stopping>Stopping the job)|The job has ended with status (?P<status>-?\d{1,3}))?"
)


class LauncherLines(Struct):
    prefix: str | None = None  # of the launch that is under way. A model cannot guess the pid in it.

    def has_written(self, line: str) -> bool:
        return self.prefix is not None and line.startswith(self.prefix)

    def read(self, line: str, speaker: Speaker) -> Said:
        if (found := _LINE.match(line)) is None:
            return None
        if found["launch"]:
            self.prefix = found["prefix"]
            return [Started()]
        if not self.has_written(line):
            return ()
        if found["stopping"]:
            return [StopRequested(0.0, "exec", is_certain=True)]
        if found["status"] is None:
            return ()
        if status := int(found["status"]):
            kind, text = of_exit_code(status)
            return [Error(kind, "process", text), EndOfInput()]
        return [Ended("exited_well")]
