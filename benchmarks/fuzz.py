"""Fuzzes every parser that we wrote, with made-up inputs that Hypothesis damages and stretches.

    python -m benchmarks.fuzz [--seconds 600] [--seed 1] [--only 'csv*']

A finding is an error, even one that the daemon would contain; CPU time that grows faster than an input in which one
piece is repeated, alike or under ever new names; or a breach of the cap on time or memory. Its input is saved. Exits 1
if there is any.
"""

import argparse
import gc
import multiprocessing
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path
from typing import NamedTuple, NoReturn

from hypothesis import HealthCheck, Phase, find, given, seed, settings
from hypothesis import strategies as st

from benchmarks.fuzz_targets import TARGETS, Target, watch

MOST_SECONDS = 10  # of CPU time, for one input
MOST_MEMORY_BYTES = 2**29  # beyond what the libraries have reserved
GROWN_BYTES = (2**12, 2**14, 2**16, 2**18, 2**20)
MEASURABLE_SECONDS = 0.04
WORST_EXPONENT = 1.6  # time ~ size ** exponent, where 1 is linear and 2 quadratic

_GENERATE_ONLY = settings(
    max_examples=50, database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck)
)
_TOKEN = re.compile(rb"-?\d+(?:\.\d+)?(?:e-?\d+)?|[A-Za-z_]+|[\xc0-\xff][\x80-\xbf]*|.", re.DOTALL)
_AS_LETTERS = bytes.maketrans(b"0123456789", b"abcdefghij")
_ODD_VALUES = [
    *b"nan NaN inf -Infinity 1e999 1e308 -1e308 1e-320 0 -1 0.5 null None true [] {} [[1]] [null] '' \"x\"".split(),
    *(b'"\\ud800"', b'{"a": {}}', b"9" * 19, b"9" * 400, b"9" * 5000, "²".encode(), "٣".encode(), b""),
]
_ODD_TEXTS = [
    *(bytes([one]) for one in b" \t\n\r\0\"'\\()[]{}<>,.:;=|%/-_#*@a1A\xff"),
    *(text.encode() for text in ("Ha", "a ", "a.", "1,", "a=", ": ", "\x1b[", "\ufeff", "\u2028", "İ", "│", "─", "其")),
    b"\xff" * 4,  # as a length, 4 GB
]


class Case(NamedTuple):
    head: bytes
    piece: bytes
    tail: bytes
    grows: bool
    serial_at: int = 0
    """Where each further copy of the piece gets a serial, since what is kept for each key grows only with new keys."""

    def at(self, size_bytes: int = 0) -> bytes:
        if not self.serial_at:
            return self.head + self.piece * max(size_bytes // len(self.piece), 1) + self.tail
        before, after = self.piece[: self.serial_at], self.piece[self.serial_at :]
        serials = (b"%06d" % number for number in range(size_bytes // (len(self.piece) + 6)))
        spelling = _AS_LETTERS if before[-1:].isalpha() else None
        copies = b"".join(before + serial.translate(spelling) + after for serial in serials)
        return self.head + self.piece + copies + self.tail


@st.composite
def cases(draw: st.DrawFn, samples: list[list[bytes]]) -> Case:
    # Hypothesis favours small integers, which would leave most of a sample alone.
    random = draw(st.randoms(use_true_random=True))
    tokens = list(random.choice(samples))

    def stretch_of(source: list[bytes], start: int) -> list[bytes]:
        return source[start : start + random.choice((1, 2, 3, 60, *random.sample(range(4, 30), 3)))]

    for edit in draw(st.lists(st.sampled_from(("value", "value", "insert", "splice", "delete", "noise")), max_size=5)):
        at, other = random.randrange(len(tokens)), random.choice(samples)
        match edit:
            case "value":
                numbers = [place for place, token in enumerate(tokens) if token[-1:].isdigit()]
                tokens[random.choice(numbers or [at])] = random.choice(_ODD_VALUES)
            case "insert":
                tokens.insert(at, random.choice(_ODD_TEXTS))
            case "splice":
                tokens[at:at] = stretch_of(other, random.randrange(len(other)))
            case "delete":
                tokens[at : at + len(stretch_of(tokens, at))] = [b""]
            case "noise":
                tokens[at] = draw(st.binary(max_size=8) | st.text(max_size=8).map(str.encode))
    at = random.randrange(len(tokens))
    repeated = random.choice(([], stretch_of(tokens, at), stretch_of(tokens, at)))
    piece, tail = b"".join(repeated) or random.choice(_ODD_TEXTS), b"".join(tokens[at + len(repeated) :])
    # A pattern backtracks most where its match fails at the very end.
    ending = random.choice((tail, tail, tail, b"!\n", b"!\n" + tail.partition(b"\n")[2]))
    word_ends = [word.end() for word in re.finditer(rb"[A-Za-z0-9]+", piece)]
    serial_at = random.choice(random.choice(([0], word_ends or [0])))
    return Case(b"".join(tokens[:at]), piece, ending, grows=random.random() < 0.1, serial_at=serial_at)


class OutOfTime(BaseException):
    """No `except Exception` of a parser can swallow it."""


class Fuzzer:
    def __init__(self, name: str, target: Target, folder: Path) -> None:
        self.findings: set[str] = set()
        self.inputs = self.grown = 0
        self._name, self._target, self._folder = name, target, folder

    def run(self, seconds: float, first_seed: int) -> None:
        self._target.read(self._target.wrap(self._target.samples[0]))  # imports are no part of its time
        deadline = time.process_time() + seconds

        @_GENERATE_ONLY
        @given(cases([_TOKEN.findall(sample) for sample in self._target.samples]))
        def batch(case: Case) -> None:
            if time.process_time() < deadline:
                self.attempt(case)

        for number in count():
            seed(f"{first_seed} {number}")(batch)()
            if time.process_time() >= deadline:
                return

    def attempt(self, case: Case) -> None:
        self.inputs += 1
        self.grown += case.grows
        repeating = f"{'numbering' if case.serial_at else 'repeating'} {case.piece[:60]!r} after {case.head[-60:]!r}"
        try:
            self._seconds_for(case.at())
            if case.grows and is_superlinear(lambda size_bytes: self._seconds_for(case.at(size_bytes))):
                self._report(f"super-linear time, {repeating}")
        except OutOfTime:
            self._report(f"over {MOST_SECONDS} s, {repeating}")
        except Exception as error:
            ours = [one for one in traceback.extract_tb(error.__traceback__) if "site-packages" not in one.filename]
            place = f"{'/'.join(Path(ours[-1].filename).parts[-2:])}:{ours[-1].lineno}"
            self._report(f"{type(error).__name__} at {place}", f": {str(error)[:120]!a}")

    def _seconds_for(self, content: bytes) -> float:
        data = self._target.wrap(content)
        latest_input(self._folder, self._name).write_bytes(data)
        # A handler cannot interrupt every C function, so a signal that has none ends us a little later.
        signal.setitimer(signal.ITIMER_VIRTUAL, 2 * MOST_SECONDS)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)
        gc.disable()
        started = time.thread_time()
        try:
            self._target.read(data)
            return time.thread_time() - started
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            gc.enable()

    def _report(self, finding: str, detail: str = "") -> None:
        if finding not in self.findings:
            self.findings.add(finding)
            saved = latest_input(self._folder, self._name).replace(self._folder / f"{self._name}-{len(self.findings)}")
            print(f"{self._name}: {finding}{detail} ({saved})", flush=True)


def is_superlinear(seconds_at: Callable[[int], float]) -> bool:
    """It must show at three sizes in a row, since a parser may change its method, or reach a limit, at one."""
    size = next((size for size in GROWN_BYTES if seconds_at(size) >= MEASURABLE_SECONDS), None)
    if size is None:
        return False

    def outgrows(smaller: int, tries: int) -> bool:
        before, after = (min(seconds_at(one) for _ in range(tries)) for one in (smaller, 2 * smaller))
        return after > before * 2**WORST_EXPONENT

    return outgrows(size // 2, tries=1) and outgrows(size // 2, tries=3) and outgrows(size, tries=2)


def latest_input(folder: Path, name: str) -> Path:
    return folder / f"{name}-latest"


def _limit(kind: int, most: int) -> None:
    resource.setrlimit(kind, (most, resource.getrlimit(kind)[1]))


def _run_out_of_time(*_: object) -> NoReturn:
    raise OutOfTime


def _fuzz_under_caps(name: str, target: Target, folder: Path, seconds: float, first_seed: int) -> NoReturn:
    reserved_bytes = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    _limit(resource.RLIMIT_DATA, reserved_bytes + MOST_MEMORY_BYTES)
    _limit(resource.RLIMIT_CORE, 0)
    signal.signal(signal.SIGPROF, _run_out_of_time)
    fuzzer = Fuzzer(name, target, folder)
    fuzzer.run(seconds, first_seed)
    latest_input(folder, name).unlink(missing_ok=True)
    print(f"{name}: {fuzzer.inputs} inputs, {fuzzer.grown} of them grown, {len(fuzzer.findings)} findings", flush=True)
    sys.exit(bool(fuzzer.findings))


def is_clean(name: str, target: Target, folder: Path, seconds: float, first_seed: int) -> bool:
    """Each target has a process of its own, so that one which dies is only a finding."""
    arguments = name, target, folder, seconds, first_seed
    process = multiprocessing.get_context("fork").Process(target=_fuzz_under_caps, args=arguments)
    process.start()
    process.join()
    if process.exitcode and process.exitcode < 0:
        print(f"{name}: died of {signal.Signals(-process.exitcode).name} ({latest_input(folder, name)})", flush=True)
    return process.exitcode == 0


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="of CPU time for each target (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=1, help="the same seed gives the same inputs, in the same order")
    parser.add_argument("--only", default="*", metavar="GLOB", help=f"of {', '.join(TARGETS)}")
    args = parser.parse_args()
    if not (names := [name for name in TARGETS if fnmatchcase(name, args.only)]):
        parser.error(f"no target matches {args.only}")
    folder = Path(tempfile.mkdtemp(prefix="rollwatch-fuzz-"))
    # What is slow only the first time is done here, and not again in each process.
    watch(b"")
    find(st.text(), bool, settings=_GENERATE_ONLY)
    gc.freeze()
    failed = [name for name in names if not is_clean(name, TARGETS[name], folder, args.seconds, args.seed)]
    if not failed:
        folder.rmdir()
    print(f"{len(names) - len(failed)} of {len(names)} targets have no finding")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
