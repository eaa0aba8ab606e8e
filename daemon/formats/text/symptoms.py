"""What the words of an error say about its cause."""

import re

from rollwatch.processors.events import ErrorKind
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
_KINDS = [(re.compile(phrases), kind) for kind, phrases in _PHRASES.items()]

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
_SIGNAL = re.compile(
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
    """Python reports a signal as its negative, and a shell adds 128 to it."""
    if known := _SIGNALS.get(-code if code < 0 else code - _SHELLS_SIGNAL_BASE):
        return known[2], f"{known[0]} (exit code {code})"
    return "signal" if code < 0 else "unexplained", f"a process ended with exit code {code}"


def shortened(line: str) -> str:
    """PyTorch follows the two sentences that matter with a paragraph of advice."""
    text = line.strip().rstrip(":").partition(" Including non-PyTorch")[0].partition(". Process ")[0]
    return excerpt(text, _ERROR_CHARS)
