"""Runs the wandb client in a child process, and leaves neither files nor processes behind.

The client cannot be interrupted from within, writes to our standard streams, makes folders wherever it is pointed
and starts wandb-core in a session of its own. A child with a scratch folder contains all four.
"""

import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO

from msgspec import Struct

_FOLDER_VARIABLES = ("WANDB_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "TMPDIR")
_CORE_EXIT_SECONDS = 5  # wandb-core notices within about 2 s that its parent has gone.


class ClientError(Exception):
    """The child failed."""


class ClientProcess(Struct, frozen=True):
    child: "subprocess.Popen[bytes]"
    stdout: IO[bytes]
    stderr_path: Path

    def last_complaint(self) -> str:
        """The last line on stderr. After a traceback, that is the error itself."""
        return self.stderr_path.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2]


@contextmanager
def client_process(module: str, arguments: Sequence[str], scratch_in: Path | None = None) -> Iterator[ClientProcess]:
    """Run `python -m module`. The caller reads stdout to its end; a failure then raises ClientError.

    The child's stdin stays open for as long as this process lives.
    """
    with TemporaryDirectory(prefix="rollwatch-", dir=scratch_in, ignore_cleanup_errors=True) as scratch:
        stderr_path = Path(scratch, "stderr")
        with stderr_path.open("wb") as stderr:
            child = subprocess.Popen(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=stderr,
                env=_environment(scratch),
            )
        assert child.stdout is not None
        process = ClientProcess(child, child.stdout, stderr_path)
        try:
            yield process
            if status := child.wait():
                raise ClientError(f"the wandb client ended with status {status}: {process.last_complaint()}")
        finally:
            child.kill()
            # wandb-core inherited the child's stdout, so the end of that pipe is the end of both.
            with suppress(subprocess.TimeoutExpired):
                child.communicate(timeout=_CORE_EXIT_SECONDS)


def _environment(scratch: str) -> dict[str, str]:
    environment = {**os.environ, **dict.fromkeys(_FOLDER_VARIABLES, scratch), "WANDB_ERROR_REPORTING": "false"}
    # A trainer that starts this check hands down the address of its own wandb-core, which may be gone by now.
    environment.pop("WANDB_SERVICE", None)
    return environment
