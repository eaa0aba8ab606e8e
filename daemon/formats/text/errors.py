"""Finds the errors in a log: each process's tracebacks, and what launchers and schedulers say of a dead job."""

import re

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.text.deaths import death_in
from rollwatch.daemon.formats.text.prefixes import Speaker
from rollwatch.daemon.formats.text.ray_job import RayJob
from rollwatch.daemon.formats.text.tracebacks import Traceback
from rollwatch.processors.events import Error, Reach

_HEADING = re.compile(
    r"(?P<group> *+(?:[+|] )?Exception Group )?(?: *+\| |╭─++ |\w++ {8,}+)?Traceback \(most recent call las"
    r"|Unhandled error \(suppress with 'RAY_"
)
# PowerShell names the program in front of a line of stderr.
_PROGRAM = re.compile(r"[^ ]{0,200}?(?:\.exe|python[\d.]{0,5}|py|uv|accelerate|torchrun) : ")
# The line before a traceback often says who caught it.
_PREAMBLE = re.compile(
    r"(?P<caught>Exception ignored |--- Logging error)"
    r"|(?P<thread>Exception in thread |(?:Thread|Process) \S+:$|future: <Task finished)"
    r"|(?P<main>Error executing job with overrides)"
    r"|(?P<chain>During handling of the above exception|The above exception was the direct cause)"
)
_MOST_OPEN = 64


class Errors(Struct):
    open: dict[str, Traceback] = {}  # by speaker, since ranks print theirs all at once
    preamble: Reach | None = None
    last_reach: Reach | None = None
    ray_job: RayJob = field(default_factory=RayJob)

    def read(self, line: str, speaker: Speaker) -> Said:
        if " : " in line and (program := _PROGRAM.match(line)):
            line = line[program.end() :]
        error = self._error_in(line, speaker)
        return [*self.ray_job.read(line), *([error] if error else [])] or None

    def _error_in(self, line: str, speaker: Speaker) -> Error | None:
        preamble = self.preamble
        self.preamble = preamble if preamble == "main" else None  # Hydra's is followed by other ranks' output
        if heading := _HEADING.match(line):
            self.preamble = None
            self._begin(speaker, preamble, is_group=bool(heading["group"]))
        elif self.open and (error := self._continue(line, speaker)):
            return error
        elif said := _PREAMBLE.match(line):
            self.preamble = self._reach_after(said.lastgroup)
        else:
            return death_in(line, speaker.rank)
        return None

    def _begin(self, speaker: Speaker, preamble: Reach | None, *, is_group: bool) -> None:
        outer = self.open.get(_who(speaker))
        if outer is not None and (outer.is_unwrapping or outer.is_group):
            outer.frames, outer.is_group = 0, outer.is_group or is_group
            return
        if len(self.open) == _MOST_OPEN:
            self.open.clear()
        self.open[_who(speaker)] = Traceback(preamble or ("caught" if speaker.worker else "unknown"), is_group)

    def _continue(self, line: str, speaker: Speaker) -> Error | None:
        if (traceback := self.open.get(who := _who(speaker))) is None:
            return None
        error = traceback.read(line, in_worker=speaker.worker is not None)
        if traceback.is_over:
            del self.open[who]
        if error is None:
            return None
        self.last_reach = error.reach
        return replace(error, rank=speaker.rank)

    def _reach_after(self, preamble: str | None) -> Reach | None:
        match preamble:
            case "caught" | "thread" | "main":
                return preamble
            case _:  # whoever caught the first error of a chain has caught the rest
                return self.last_reach if self.last_reach in ("caught", "thread") else None


def _who(speaker: Speaker) -> str:
    return f"{speaker.rank} {speaker.worker}"
