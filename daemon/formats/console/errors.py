"""Finds the errors in a log: each process's tracebacks, and what launchers and schedulers say of a dead job."""

import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct, field
from msgspec.structs import replace

from rollwatch.daemon.formats.base import Said
from rollwatch.daemon.formats.console.prefixes import Speaker
from rollwatch.daemon.formats.console.tracebacks import (
    SIGNAL_PHRASES,
    Traceback,
    kind_in,
    of_exit_code,
    shortened,
    signal_in,
)
from rollwatch.processors import lazy
from rollwatch.processors.assembly.items import Ended, Item, Reprint
from rollwatch.processors.events import Error, ErrorKind, Reach

# Some lines spell their kind out: the pattern ends in an exit code or in a signal, or the rest of the line says it.
_Kind = ErrorKind | Literal["by_exit_code", "by_signal", "by_words"]

_SLURM = r"(?:(?:slurmstepd[\w.-]*+|srun): )?error: "
_SLURM_JOB = rf"{_SLURM}\*\*\* (?:JOB|STEP) .{{0,200}}?"
_SRUN = r"srun: error: \S++ tasks? [\d,-]++: "
_UNIT = r"\S{1,256}\.service: "
_CODE = r"-?[1-9]\d{0,9}"
_REPORTS: tuple[tuple[str, _Kind, Reach], ...] = (
    (r"torch\.(?:cuda\.)?OutOfMemoryError: |RuntimeError: CUDA (?:error: )?out of memory", "cuda_oom", "unknown"),
    (r"\[E[^\]]{0,200}+\].{0,100}Watchdog caught collective operation timeout", "nccl", "main"),
    # torchrun, DeepSpeed and mpirun
    (r"(?:\[?E\d++ .{0,200}|\S{0,200}:|\[ERROR\] )?failed \(exitcode: -[1-9]\d?", "by_exit_code", "process"),
    (r" ++traceback : Signal \d++ \(SIG[A-Z]++\)", "by_signal", "process"),
    (rf"\[.*\] exits with return code = {_CODE}", "by_exit_code", "process"),
    (r"(?:mpirun|mpiexec|prterun) noticed that process rank .{0,200} exited on signal \d++", "by_signal", "process"),
    # Slurm
    (rf"{_SLURM_JOB}DUE TO TIME LIMIT", "time_limit", "process"),
    (rf"{_SLURM_JOB}DUE TO PREEMPTION", "preempted", "process"),
    (rf"{_SLURM_JOB}DUE TO JOB REQUEUE", "requeued", "process"),
    (rf"{_SLURM_JOB}(?:DUE TO NODE FAILURE|UNCORRECTABLE MEMORY)|{_SLURM}Node failure on ", "node_failure", "process"),
    (rf"{_SLURM_JOB}(?:DUE TO TASK FAILURE| FAILED )", "unexplained", "process"),
    (rf"{_SLURM_JOB} CANCELLED AT ", "interrupt", "process"),
    (rf"{_SLURM}(?:Detected \d++ oom.kill|Exceeded job memory limit)|{_SRUN}Out Of Memory", "host_oom", "process"),
    (rf"{_SRUN}(?:{SIGNAL_PHRASES})", "by_signal", "process"),
    (rf"{_SRUN}Exited with exit code {_CODE}", "by_exit_code", "process"),
    # PBS and LSF
    (r"=>> PBS: job killed: (?:walltime|cput) |TERM_(?:RUN|CPU)LIMIT: ", "time_limit", "process"),
    (r"=>> PBS: job killed: v?mem |TERM_MEMLIMIT: ", "host_oom", "process"),
    (r"TERM_PREEMPT: ", "preempted", "process"),
    (r"TERM_OWNER: ", "interrupt", "process"),
    # systemd
    (rf"{_UNIT}Main process exited, code=(?:killed|dumped), status=\d++(?=/(?!TERM|INT))", "by_signal", "process"),
    (rf"{_UNIT}Main process exited, code=exited, status={_CODE}", "by_exit_code", "process"),
    (rf"{_UNIT}Failed with result 'oom-kill'", "host_oom", "process"),
    (rf"{_UNIT}Service reached runtime time limit", "time_limit", "process"),
    # Ray may start such a worker again.
    (r"\(raylet[^)]{0,100}+\) .{0,200}?[1-9]\d{0,5} Workers .{0,40}due to memory pressure", "host_oom", "caught"),
    # A sandbox's shell prints these too, and a launcher stops its helpers, so they prove nothing by themselves.
    (rf"\S++ line \d++: ++\d++ (?:{SIGNAL_PHRASES})", "by_signal", "unknown"),
    (rf"(?:{SIGNAL_PHRASES})(?= \(core dumped\)|\s*+$)", "by_signal", "unknown"),
    (r".{0,60}?Stopping local process with signal SIGTERM", "terminated", "unknown"),
    (r"Fatal Python error: |terminate called after throwing| ++what\(\): ", "by_words", "unknown"),
)
_ANY_REPORT = lazy.pattern("|".join(f"({pattern})" for pattern, _, _ in _REPORTS))
_RANK = lazy.pattern(r"(?:local_rank: |\[Rank | tasks? |process rank )(\d{1,6})")
_LAST_NUMBER = lazy.pattern(rf"{_CODE}$")
_TAIL_CHARS = 40


def death_in(line: str, speakers_rank: int | None) -> Error | None:
    if (report := _ANY_REPORT.match(line)) is None:
        return None
    _, kind, reach = _REPORTS[(report.lastindex or 1) - 1]
    # Only the matched part is quoted where a shell or a launcher goes on to print the whole command.
    text, tail = line, report[0][-_TAIL_CHARS:]
    if kind == "by_exit_code":
        kind, text = of_exit_code(int(_LAST_NUMBER.findall(tail)[0]))
    elif kind == "by_signal":
        kind, text = signal_in(tail), report[0]
    elif kind == "by_words":
        kind = kind_in(line) or "signal"
    named = _RANK.search(line)
    return Error(kind, reach, shortened(text), int(named[1]) if named else speakers_rank)


REPRINTED_LINES = 10

_SAYS = lazy.pattern(
    r"""(?:\s*+(?:[A-Z]{3,7}\s)?cli\.py:\d++\ |\ )?(?:--\ )?  # its logger's prefix, where there is no terminal
    (?: (?P<job>Job\ '[^']{1,200}+'\ (?P<fate>failed|succeeded|was\ stopped|submitted\ successfully))\s*+$
      | Status\ message:\ (?P<status>.{1,1000}) )""",
    re.VERBOSE,
)
_EXIT_CODE = lazy.pattern(r"failed with exit code (-?\d{1,10})")


class RayJob(Struct):
    has_failed: bool = False
    lines_to_come: int = 0  # of the reprint, at most: other formats take some of them

    def read(self, line: str) -> Sequence[Item]:
        if (says := _SAYS.match(line)) is None:
            return self._count_line() if self.lines_to_come else ()
        had_failed, self.has_failed = self.has_failed, says["fate"] == "failed"
        match says["fate"]:
            case "failed":
                return [Error("unexplained", "main", shortened(says["job"]))]
            case "was stopped":
                return [Error("interrupt", "process", shortened(says["job"]))]
            case "succeeded":
                return [Ended("after_training", is_certain=True)]
            case "submitted successfully":
                return [Reprint(0)]
        return self._give_status(says["status"]) if had_failed else ()

    def _give_status(self, status: str) -> list[Item]:
        message, reprints, _ = status.partition(", last available logs")
        code = _EXIT_CODE.search(message)
        kind, text = of_exit_code(int(code[1])) if code else (kind_in(message) or "unexplained", shortened(message))
        self.lines_to_come = REPRINTED_LINES if reprints else 0
        return [Error(kind, "process", text), Reprint(self.lines_to_come)]

    def _count_line(self) -> list[Item]:
        self.lines_to_come -= 1
        return [] if self.lines_to_come else [Reprint(0)]


_HEADING = lazy.pattern(
    r"(?P<group> *+(?:[+|] )?Exception Group )?(?: *+\| |╭─++ |\w++ {8,}+|(?P<engine>\w++ hit an exception: ))?"
    r"Traceback \(most recent call las"
    r"|Unhandled error \(suppress with 'RAY_"
)
# PowerShell names the program in front of a line of stderr.
_PROGRAM = lazy.pattern(r"[^ ]{0,200}?(?:\.exe|python[\d.]{0,5}|py|uv|accelerate|torchrun) : ")
# The line before a traceback often says who caught it.
_PREAMBLE = lazy.pattern(
    r"(?P<caught>Exception ignored |--- Logging error)"
    r"|(?P<thread>Exception in thread |(?:Thread|Process) \S+:$|future: <Task finished)"
    r"|(?P<main>Error executing job with overrides)"
    r"|(?P<chain>During handling of the above exception|The above exception was the direct cause)"
)
_ENGINE = lazy.pattern(r"Engine|Worker_[TPDE]P|VllmWorker")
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
            self.open[_who(speaker)].in_engine |= bool(heading["engine"] or _ENGINE.search(speaker.worker or ""))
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
