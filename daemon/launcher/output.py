"""The job's output, on its way to our stdout and to the log. The system's `tee` copies it, without us."""

import os
import select
import termios
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.formats.console.launcher import PREFIX
from rollwatch.daemon.launcher.children import Children, closed
from rollwatch.daemon.processes import file_id
from rollwatch.processors.wording import printable

_STDOUT, _STDERR = 1, 2
_OUTPUT_FLAGS = 1  # in a terminal's attributes
_SLURM_REPORT = b"error: *** "
_TAIL_BYTES = 64 * 2**10


class Output:
    def __init__(self, children: Children, path: Path, descriptor: int) -> None:
        self.path, self._children, self._log = path, children, descriptor
        self._terminal: int | None = None
        self._until_copied: int | None = None
        self._stderr_bytes = 0
        self.last_said = ""
        os.utime(descriptor)
        self.began_at = os.fstat(descriptor).st_mtime

    def open(self) -> int:
        """Return the descriptor for one launch to write to: a terminal if ours is one, so that bars show as usual."""
        reading, writing = os.openpty() if os.isatty(_STDOUT) else os.pipe()
        if os.isatty(_STDOUT):
            attributes = termios.tcgetattr(writing)
            attributes[_OUTPUT_FLAGS] &= ~termios.OPOST  # ours will turn the newlines
            termios.tcsetattr(writing, termios.TCSANOW, attributes)
            self._terminal = os.dup(reading) if self._terminal is None else os.dup2(reading, self._terminal, False)
            self.resize()
        self._until_copied, held_by_tee = os.pipe()
        self._stderr_bytes = os.fstat(_STDERR).st_size
        # With one output that cannot fail, it goes on through a closed terminal and a full disk.
        command = ["tee", "-a", "/dev/fd/3", os.devnull]
        with closed(reading, held_by_tee):
            self._children.start_stranger(command, [reading, _STDOUT, held_by_tee, self._log])
        return writing

    def resize(self) -> None:
        if self._terminal is not None:
            with suppress(termios.error):
                termios.tcsetwinsize(self._terminal, termios.tcgetwinsize(_STDOUT))

    @property
    def is_copied(self) -> bool:
        """Whether every process of the launch has closed its output, and `tee` has ended."""
        while self._until_copied is not None and select.select([self._until_copied], [], [], 0)[0]:
            if not os.read(self._until_copied, _TAIL_BYTES):
                os.close(self._until_copied)
                self._until_copied = None
        return self._until_copied is None

    @property
    def size_bytes(self) -> int:
        return os.fstat(self._log).st_size

    def say(self, text: str) -> None:
        """Print a line of our own."""
        _write(_STDERR, self._line(text))

    def record(self, text: str) -> None:
        """Print a line of our own, and add it to the log."""
        line = self._line(text)
        _write(self._log, line)
        _write(_STDERR, line)

    def copy_schedulers_report(self) -> None:
        """Copy why Slurm has ended the job, which it writes to our output file and not to the command's."""
        ours = Path(f"/proc/self/fd/{_STDERR}")
        if file_id(ours):
            with suppress(OSError), ours.open("rb") as file:
                file.seek(max(self._stderr_bytes, ours.stat().st_size - _TAIL_BYTES))
                for line in (one for one in file.read().splitlines() if _SLURM_REPORT in one):
                    _write(self._log, b"\n%b\n" % line)

    def _line(self, text: str) -> bytes:
        self.last_said = text
        is_amid_a_line = False
        with suppress(OSError):
            is_amid_a_line = os.pread(self._log, 1, max(self.size_bytes - 1, 0)) not in (b"", b"\n")
        return b"\n" * is_amid_a_line + f"{PREFIX.format(pid=os.getpid())}{printable(text)}\n".encode()


def _write(descriptor: int, data: bytes) -> None:
    with suppress(OSError):  # a closed terminal or a full disk must not end us
        os.write(descriptor, data)
