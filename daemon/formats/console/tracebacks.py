"""One Python traceback, read a line at a time among whatever else its process prints."""

import re

from msgspec import Struct

from rollwatch.processors import lazy
from rollwatch.processors.events import Error, ErrorKind, Reach
from rollwatch.processors.masking import excerpt

_ERROR_CHARS = 300
_SEARCHED_CHARS = 1000

# The first that is found stands: NCCL reports a failed allocation too, and a full /dev/shm reads like a full disk.
_PHRASES: dict[ErrorKind, str] = {
    "cuda_oom": (
        r"(?:CUDA|HIP|NPU|XPU|MPS backend) (?:[Ee]rror: )?out of memory|torch\.(?:cuda\.)?OutOfMemoryError"
        r"|Cuda failure (?:2 )?'out of memory'|CUBLAS_STATUS_ALLOC_FAILED|RESOURCE_EXHAUSTED: Out of memory"
        r"|No available memory for the cache blocks|less than desired GPU memory"
    ),
    "shared_memory": r"/dev/shm|</torch_\d|(?:out of|insufficient|allocate) shared memory",
    "host_oom": (
        r"running low on memory|due to memory pressure|^ray\.exceptions\.OutOfMemoryError|DefaultCPUAllocator"
        r"|Cannot allocate memory|std::bad_alloc|^MemoryError|ArrayMemoryError"
    ),
    "disk_full": (
        r"No space left on device|[Qq]uota exceeded \(os error|Disk quota exceeded|not enough space on the disk"
        r"|OutOfDiskError|PytorchStreamWriter failed writing|inline_container\.cc:\d{1,5}\] \. unexpected pos"
    ),
    "gpu_fault": r"uncorrectable (?:ECC|NVLink)|fallen off the bus|GPU is lost",
    "node_failure": r"NodeDiedError|its node has died",
    "nccl": r"NCCL|DistBackendError|collective operation timeout",
    "lost_worker": (
        r"ActorDiedError|RayActorError|ActorUnavailableError|WorkerCrashedError|EngineDeadError|BrokenProcessPool"
        r"|Connection closed by peer"
    ),
    "interrupt": r"^KeyboardInterrupt",
}
_KINDS = [(lazy.pattern(phrases), kind) for kind, phrases in _PHRASES.items()]

# Linux's numbers, whatever system reads the log.
_SIGNALS: dict[int, tuple[str, str, ErrorKind]] = {
    1: ("SIGHUP", "Hangup", "terminated"),
    2: ("SIGINT", "Interrupt", "interrupt"),
    4: ("SIGILL", "Illegal instruction", "signal"),
    6: ("SIGABRT", "Aborted", "signal"),
    7: ("SIGBUS", "Bus error", "signal"),
    8: ("SIGFPE", "Floating point exception", "signal"),
    9: ("SIGKILL", "Killed", "killed"),
    10: ("SIGUSR1", "User defined signal 1", "terminated"),
    11: ("SIGSEGV", "Segmentation fault", "signal"),
    12: ("SIGUSR2", "User defined signal 2", "terminated"),
    15: ("SIGTERM", "Terminated", "terminated"),
}
_SHELLS_SIGNAL_BASE = 128
_KIND_BY_WORD = {word: kind for name, phrase, kind in _SIGNALS.values() for word in (name, phrase)}
SIGNAL_PHRASES = "|".join(phrase for _, phrase, kind in _SIGNALS.values() if kind != "interrupt")
_SIGNAL = lazy.pattern(
    rf"\b(?:(?P<word>SIG[A-Z\d]{{3,4}}\b|{SIGNAL_PHRASES})|(?:[Ss]ignal:? |status=)(?P<number>\d\d?)\b)"
)


def kind_in(text: str) -> ErrorKind | None:
    return next((kind for phrases, kind in _KINDS if phrases.search(text, 0, _SEARCHED_CHARS)), None)


def signal_in(text: str) -> ErrorKind:
    """The kind of the signal that a text names, where it is known to speak of one."""
    if (found := _SIGNAL.search(text, 0, _SEARCHED_CHARS)) is None:
        return "signal"
    if found["word"]:
        return _KIND_BY_WORD.get(found["word"], "signal")
    return _SIGNALS[number][2] if (number := int(found["number"])) in _SIGNALS else "signal"


def of_exit_code(code: int) -> tuple[ErrorKind, str]:
    """Return an exit code's kind and wording. Python reports a signal as its negative, and a shell adds 128."""
    if known := _SIGNALS.get(-code if code < 0 else code - _SHELLS_SIGNAL_BASE):
        return known[2], f"{known[0]} (exit code {code})"
    return "signal" if code < 0 else "unexplained", f"a process ended with exit code {code}"


def shortened(line: str) -> str:
    """Cut an error's line short. PyTorch follows the two sentences that matter with a paragraph of advice."""
    text = line.strip().rstrip(":").partition(" Including non-PyTorch")[0].partition(". Process ")[0]
    return excerpt(text, _ERROR_CHARS)


_FRAME = lazy.pattern(r' ++File "([^"]{1,500}+)", line ?(\d{0,9})(?:, in (\S++))?')
_CLASS = lazy.pattern(r"(?P<name>[A-Za-z_][\w.<>]{0,200}+)(?:\([\w.]{1,100}+\))?(?P<end>: |:|\s*+$)")
_USUAL_ENDINGS = ("Error", "Exception", "Interrupt", "Exit", "Timeout", "ExceptionGroup")
_CAMEL_CASE = lazy.pattern(r"[A-Z][a-z]++[A-Z]\w")
_ANY_CLASS = lazy.pattern(r"[\w<>]++\.[\w.<>]*\w$|[A-Z][a-z]\w{1,40}+$")
# What these wrap is printed after them.
_WRAPPER = lazy.pattern(
    r"ray\.exceptions\.(?:RayTaskError|\w{1,30}: The actor died because of an error raised)"
    r"|[\w.]{0,60}(?:ProcessRaisedException|ExceptionGroup)\b|[\w.]{1,60}: Caught \w{1,60} in "
)
_GROUP_GUTTER = lazy.pattern(r" *+\|(?: |$)")
_GROUP_END = lazy.pattern(r" *+\+-{20}")
_CHILDS_END = lazy.pattern(r"' (?:died with (?P<signal>.{1,40})|returned non-zero exit status (?P<code>\d{1,10}))\.$")
_BY_A_SIGNAL = lazy.pattern(r"SignalException|(?:by|with) signal\b|died with <Signals\.")
_QUOTES_THE_MODEL = ("ValueError", "KeyError", "SyntaxError", "MemoryError")  # or comes from running what it wrote
_NOT_THE_SCRIPT = lazy.pattern(r"^<(?!frozen runpy)|-packages[/\\]|^/tmp/tmp")  # an import, or code in a sandbox
_LIBRARY = lazy.pattern(r"-packages[/\\]|[/\\][Ll]ib[/\\]|^<|\.pyx$")
_LAUNCHER = lazy.pattern(r"accelerate[/\\]commands[/\\]launch\.py$")
_HEADING = "Traceback (most recent call last):"
_MOST_LINES = 1000
_LINES_KEPT = (8, 30)  # the first, and the last
_LINE_CHARS = 240
_MOST_WRAPPED_CHARS = 1000
_NARROWEST_CONSOLE = 40


class Traceback(Struct):
    reach: Reach
    is_group: bool = False
    is_unwrapping: bool = False  # it has shown a wrapper, and the error itself is still to come
    is_over: bool = False
    frames: int = 0
    lines_read: int = 0
    kept: list[str] = []
    where: str | None = None
    in_own_code: bool = False
    in_launcher: bool = False
    in_engine: bool = False
    on_windows: bool = False
    follows_frames: bool = False
    wrapped: str = ""  # the start of a line that PowerShell has broken

    def read(self, line: str, *, in_worker: bool) -> Error | None:
        self.lines_read += 1
        self.is_over = self.lines_read > _MOST_LINES or (self.is_group and bool(_GROUP_END.match(line)))
        if self.is_group and (gutter := _GROUP_GUTTER.match(line)):
            line = line[gutter.end() :]
        if self.wrapped:
            line = self._unwrapped(line, in_worker=in_worker)
        follows_frames, is_indented = self.follows_frames, line.startswith(" ")
        self.follows_frames = self.frames > 0 and is_indented
        if is_indented:
            self._read_frame_or_source(line, in_worker=in_worker)
        elif (named := _CLASS.match(line)) and _is_an_exception(named, follows_frames=follows_frames):
            return self._conclude(line, named["name"], in_worker=in_worker)
        return None

    def _unwrapped(self, line: str, *, in_worker: bool) -> str:
        start, self.wrapped, named = self.wrapped, "", _CLASS.match(line)
        ends_the_frames = start.startswith(" ") and named is not None and named["name"].endswith(_USUAL_ENDINGS)
        if not (line.startswith(" ") or ends_the_frames):
            return start + line
        self._keep(start)
        if frame := _FRAME.match(start):  # a SyntaxError's, which names no function
            self._add_frame(frame[1], frame[2], "<module>", in_worker=in_worker)
        return line

    def _read_frame_or_source(self, line: str, *, in_worker: bool) -> None:
        frame = _FRAME.match(line)
        is_broken_frame = line.startswith("  File ") and not (frame and frame[3])
        if len(line) < _MOST_WRAPPED_CHARS and (is_broken_frame or self._is_broken_at_a_space(line)):
            self.wrapped = excerpt(line, _MOST_WRAPPED_CHARS)
        elif not line.lstrip().startswith("+"):  # PowerShell's account of the command, or a group's rule
            self._keep(line)
        if frame and not self.wrapped:
            self._add_frame(frame[1], frame[2], frame[3], in_worker=in_worker)

    def _add_frame(self, path: str, line_number: str, function: str, *, in_worker: bool) -> None:
        """Keep the deepest frame of the user's own code, or failing that the deepest of all."""
        if not self.frames and self.reach != "main":
            if function in ("<module>", "_run_module_as_main") and not _NOT_THE_SCRIPT.search(path):
                self.reach = "unknown" if in_worker else "main"
            elif function in ("_bootstrap_inner", "_bootstrap"):
                self.reach = "thread"
        self.frames, self.follows_frames = self.frames + 1, True
        self.in_launcher, self.on_windows = bool(_LAUNCHER.search(path)), self.on_windows or "\\" in path
        own_code = not _LIBRARY.search(path) and function != "<module>"
        if own_code or not self.in_own_code:
            name = "/".join(re.split(r"[/\\]", path)[-2 if path.endswith("__init__.py") else -1 :])
            self.where, self.in_own_code = f"{name}:{line_number}", own_code

    def _conclude(self, line: str, name: str, *, in_worker: bool) -> Error:
        kind: ErrorKind = "unexplained"
        reach, where, text = self.reach, self.where, line
        self.is_unwrapping = bool(_WRAPPER.match(line))
        if self.is_unwrapping:
            if name.startswith("ray.") and reach != "main":  # Ray's driver raises a worker's error again
                reach = self.reach = "unknown" if in_worker else "main"
        elif name.endswith("ChildFailedError"):
            reach, where = "process", None
        elif name.endswith("CalledProcessError") and self.in_launcher:
            (kind, text), reach, where = _end_of_child(line), "process", None
        elif name.endswith("JobException") and "JobState.COMPLETED" in line:  # AReaL's launcher, however it went
            kind, reach, where = "terminated", "unknown", None
        else:
            text = _without_command(line, name)
            kind = self._kind_of(text, name)
            if name in ("ImportError", "ModuleNotFoundError") and reach == "main":
                reach = "unknown"  # scripts print these for optional packages, and go on
        kept = [_HEADING, *self.kept, excerpt(line, _LINE_CHARS)]
        if self._is_broken_at_a_space(line):
            self.wrapped = excerpt(line, _MOST_WRAPPED_CHARS)
        else:
            self._keep(line)
            self.is_over |= not (self.is_unwrapping or self.is_group)
        return Error(kind, reach, shortened(text), None, where, "\n".join(kept))

    def _kind_of(self, line: str, name: str) -> ErrorKind:
        plain: ErrorKind = "engine" if self.in_engine else "exception"
        if self.reach != "main" and name in _QUOTES_THE_MODEL:
            return plain
        return kind_in(line) or (signal_in(line) if _BY_A_SIGNAL.search(line) else plain)

    def _is_broken_at_a_space(self, line: str) -> bool:
        return self.on_windows and _NARROWEST_CONSOLE <= len(line) < _MOST_WRAPPED_CHARS and line.endswith(" ")

    def _keep(self, line: str) -> None:
        first, last = _LINES_KEPT
        self.kept.append(excerpt(line, _LINE_CHARS))
        if len(self.kept) > first + last:
            self.kept[first : first + 2] = ["  …"]


def _is_an_exception(named: re.Match[str], *, follows_frames: bool) -> bool:
    """Whether a name is an exception's. Straight after the frames any will do, and elsewhere it must look like one."""
    name, end = named["name"], named["end"]
    if name.endswith(_USUAL_ENDINGS) or (end.startswith(":") and _CAMEL_CASE.match(name.rpartition(".")[2])):
        return True
    return follows_frames and bool(_ANY_CLASS.match(name)) and (end != ":" or named.end() == named.endpos)


def _end_of_child(line: str) -> tuple[ErrorKind, str]:
    """Return how a launched command ended. accelerate says so only after quoting the whole command."""
    if (end := _CHILDS_END.search(line.rstrip()[-100:])) is None:
        return "unexplained", "the launched command failed"
    if end["code"]:
        return of_exit_code(int(end["code"]))
    return signal_in(end["signal"]), f"the launched command died with {end['signal']}"


def _without_command(line: str, name: str) -> str:
    """Cut a long command out of its error, since it would crowd out how it ended."""
    if not name.endswith("CalledProcessError") or len(line) <= _LINE_CHARS:
        return line
    return excerpt(line, _LINE_CHARS - 80) + line[line.rfind("' ") :]
