"""Tracebacks, and the lines with which launchers, shells and schedulers report a dead process."""

import re
import signal

from msgspec import Struct

from rollwatch.daemon.formats.text.prefixes import Speaker
from rollwatch.processors.events import Error, ErrorKind, Reach

_OPENS = re.compile(r"(?:╭─+ |\w+ {8,})?Traceback \(most recent call last\)|Unhandled error \(suppress with 'RAY_")
_FRAME = re.compile(r' +File "([^"]{1,500})", line ?(\d*)(?:, in (\S+))?')
_EXCEPTION = re.compile(
    r"(?:\w+\.)*(?:\w*(?:Error|Exception|Interrupt|Exit|Timeout)|[A-Z][a-z]++[A-Z]\w++(?=:))(?:\([\w.]+\))?(?::|\s*$)"
)
_ANY_CLASS = re.compile(r"(?:(?:\w+\.)+\w+|[A-Z][a-z]\w+)(?:: |:?\s*$)")  # believed only straight after the frames
# The line before a traceback often says who caught it.
_PREAMBLE = re.compile(
    r"(?P<caught>Exception ignored |Exception in thread |Thread \S+:$|Process \S+:$|--- Logging error)"
    r"|(?P<main>Error executing job with overrides)"
)
_SIGNALS = "Segmentation fault|Killed|Aborted|Bus error|Terminated"
_SLURM = r"(?:slurmstepd\S*: )?error: "
_REPORTS: tuple[tuple[str, ErrorKind, Reach], ...] = (
    (r"torch\.(?:cuda\.)?OutOfMemoryError: |RuntimeError: CUDA (?:error: )?out of memory", "cuda_oom", "unknown"),
    (r"\[E[^\]]*\].{0,100}Watchdog caught collective operation timeout", "nccl", "main"),
    (r"(?:\[?E\d+ .{0,200}|\S*:|\[ERROR\] )?failed \(exitcode: -\d+", "signal", "process"),
    (r"\[.{0,2000}\] exits with return code = -\d+", "signal", "process"),
    (r"\[.{0,2000}\] exits with return code = [1-9]|Job 'raysubmit_\w+' failed", "exception", "process"),
    (rf"{_SLURM}\*\*\* (?:JOB|STEP) .*DUE TO (?:TIME LIMIT|NODE FAILURE|PREEMPTION)", "signal", "process"),
    (rf"{_SLURM}Detected \d+ oom.kill", "signal", "process"),
    (rf"{_SLURM}\*\*\* (?:JOB|STEP) .* CANCELLED AT ", "interrupt", "process"),
    (rf"srun: error: \S+ tasks? [\d,-]+: (?:{_SIGNALS}|Out Of Memory)", "signal", "process"),
    (r"srun: error: \S+ tasks? [\d,-]+: Exited with exit code", "exception", "process"),
    (r"\S+\.service: Main process exited, code=(?:killed|dumped), status=\d+/(?!TERM|INT)", "signal", "process"),
    (r"\S+\.service: Main process exited, code=exited, status=[1-9]", "exception", "process"),
    # A sandbox's shell prints these too, so they prove nothing by themselves.
    (rf"(?:\S+: line \d+: +\d+ (?:{_SIGNALS})|(?:{_SIGNALS})(?: \(core dumped\))?\s*$)", "signal", "unknown"),
    (r"Fatal Python error: |terminate called after throwing", "signal", "unknown"),
)
_ANY_REPORT = re.compile("|".join(f"({pattern})" for pattern, _, _ in _REPORTS))
_KINDS: tuple[tuple[re.Pattern[str], ErrorKind], ...] = (
    (re.compile(r"CUDA (?:error: )?out of memory|torch\.(?:cuda\.)?OutOfMemoryError|\(OutOfMemoryError\)"), "cuda_oom"),
    (re.compile(r"NCCL|DistBackendError|collective operation timeout"), "nccl"),
    (re.compile(r"^KeyboardInterrupt|got signal: 2$"), "interrupt"),
    (re.compile(r"SignalException|signal SIG|killed by signal"), "signal"),
)
_RANK = re.compile(r"local_rank: (\d{1,6})|\[Rank (\d{1,6})\]|tasks? (\d{1,6})")
_NOT_THE_SCRIPT = re.compile(r"^<(?!frozen runpy)|-packages[/\\]|^/tmp/tmp")  # an import, or code in a sandbox
_LIBRARY = re.compile(r"-packages[/\\]|[/\\][Ll]ib[/\\]|^<|\.pyx$")
_MOST_LINES = 1000
_MOST_OPEN = 64
_ERROR_CHARS = 300


class _Traceback(Struct):
    reach: Reach
    frames: int = 0
    lines: int = 0
    where: str | None = None
    in_own_code: bool = False
    follows_frames: bool = False


class Errors(Struct):
    open: dict[str, _Traceback] = {}  # by speaker, since ranks print theirs all at once
    preamble: Reach | None = None

    def read(self, line: str, speaker: Speaker) -> list[Error] | None:
        return [error] if (error := self._error_in(line, speaker)) else None

    def _error_in(self, line: str, speaker: Speaker) -> Error | None:
        preamble = self.preamble
        self.preamble = preamble if preamble == "main" else None  # Hydra's is followed by other ranks' output
        if _OPENS.match(line):
            self.preamble = None
            if len(self.open) == _MOST_OPEN:
                self.open.clear()
            self.open[_who(speaker)] = _Traceback(preamble or ("caught" if speaker.worker else "unknown"))
        elif self.open and _who(speaker) in self.open and (error := self._continue(line, speaker)):
            return error
        elif said := _PREAMBLE.match(line):
            self.preamble = "caught" if said["caught"] else "main"
        elif report := _ANY_REPORT.match(line):
            _, kind, reach = _REPORTS[(report.lastindex or 1) - 1]
            named = _RANK.search(line)
            rank = int(named[named.lastindex or 0]) if named else speaker.rank
            return Error(kind, reach, _signal_named(report[0]) or _shortened(line), rank)
        return None

    def _continue(self, line: str, speaker: Speaker) -> Error | None:
        who = _who(speaker)
        traceback = self.open[who]
        traceback.lines += 1
        follows_frames, traceback.follows_frames = traceback.follows_frames, traceback.frames > 0 and line[:1] == " "
        if frame := _FRAME.match(line):
            path, line_number, function = frame.groups()
            # PowerShell wraps a long frame line, which then has no function.
            at_top = function in ("<module>", "_run_module_as_main", None) and not _NOT_THE_SCRIPT.search(path)
            if at_top and not traceback.frames and traceback.reach != "main":
                traceback.reach = "unknown" if speaker.worker else "main"
            _add_frame(traceback, path, line_number, function)
        elif _EXCEPTION.match(line) or (follows_frames and _ANY_CLASS.match(line)):
            kind: ErrorKind = next((known for pattern, known in _KINDS if pattern.search(line)), "exception")
            if "ChildFailedError" in line:
                traceback.reach, traceback.where = "process", None
            elif line.startswith(("ImportError", "ModuleNotFoundError")) and traceback.reach == "main":
                traceback.reach = "unknown"  # scripts print these for optional packages, and go on
            # Ray's driver re-raises a worker's error, and the worker's own traceback follows with no heading.
            if not line.startswith("ray.exceptions.RayTaskError"):
                del self.open[who]
            elif traceback.reach != "main":
                traceback.reach = "unknown" if speaker.worker else "main"
            return Error(kind, traceback.reach, _shortened(line), speaker.rank, traceback.where)
        elif traceback.lines > _MOST_LINES:
            del self.open[who]
        return None


def _who(speaker: Speaker) -> str:
    return f"{speaker.rank} {speaker.worker}"


def _add_frame(traceback: _Traceback, path: str, line_number: str, function: str | None) -> None:
    """Keep the deepest frame of the user's own code, or failing that the deepest of all."""
    traceback.frames, traceback.follows_frames = traceback.frames + 1, True
    own_code = not _LIBRARY.search(path) and function != "<module>"
    if own_code or not traceback.in_own_code:
        name = "/".join(re.split(r"[/\\]", path)[-2 if path.endswith("__init__.py") else -1 :])
        traceback.where, traceback.in_own_code = f"{name}:{line_number}" if line_number else name, own_code


def _signal_named(report: str) -> str | None:
    """Only the signal: a shell goes on to print the whole command, secrets and all."""
    if code := re.search(r"(?:exitcode:|return code =) -(\d{1,2})", report):
        name = next((known.name for known in signal.Signals if known == int(code[1])), "a signal")
        return f"{name} (exit code -{code[1]})"
    if "] exits with return code" in report:
        return "a process exited with an error"
    shell = re.fullmatch(rf"\S+: line \d+: +\d+ ({_SIGNALS})", report)
    return shell[1] if shell else None


def _shortened(line: str) -> str:
    """PyTorch follows the two sentences that matter with a paragraph of advice."""
    text = line.strip().rstrip(":").partition(" Including non-PyTorch")[0].partition(". Process ")[0]
    return text if len(text) <= _ERROR_CHARS else text[: _ERROR_CHARS - 1] + "…"
