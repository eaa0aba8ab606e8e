"""Runs a job's process under the guard, and keeps the end of what it prints."""

import asyncio
import fcntl
import os
import re
import shutil
import sys
from asyncio.subprocess import PIPE
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

MAX_OUTPUT_BYTES = 64 * 2**10  # of each stream
_GUARD = Path(__file__).with_name("guard.py")
_NO_GPU = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "")
_SUBMITTERS = ("sbatch", "srun", "salloc", "qsub", "bsub", "condor_submit")
_SUBMITS = re.compile(rf"\b(?:{'|'.join(_SUBMITTERS)}|submitit|flux +(?:batch|submit))\b".encode())
_SCRIPT_BYTES = 64 * 2**10
_WIND_DOWN_SECONDS = 8.0


class Ending(Struct, frozen=True):
    status: int | None  # None when the deadline passed
    stdout: str
    stderr: str


class Workers:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._lock: int | None = None

    def environment(self, secrets: Collection[str], command: Sequence[str]) -> dict[str, str]:
        """Return a job's environment. One that submits training gets nothing of ours, since schedulers hand it on."""
        own = {name: value for name, value in os.environ.items() if name not in secrets}
        with_gpus = {name: value for name, value in own.items() if value or name not in _NO_GPU}
        if _names_a_submitter(command):
            return with_gpus
        # A system service may have no home, or a read-only one, and the workers' libraries need a cache.
        cache = os.environ.get("CACHE_DIRECTORY") or (None if "HOME" in os.environ else str(self._state_dir / "cache"))
        caches = {"HF_HOME": f"{cache}/huggingface", "XDG_CACHE_HOME": cache} if cache else {}
        may_submit = bool(command) and any(map(shutil.which, _SUBMITTERS))
        return caches | (with_gpus if may_submit else own | _NO_GPU)

    async def wait_for_leftovers(self) -> None:
        """Wait until the jobs of a daemon that was killed have all ended."""
        await self._locked()

    async def run(self, arguments: list[str], env: Mapping[str, str], timeout_seconds: float) -> Ending:
        guarded = [sys.executable, "-I", "-S", str(_GUARD), *arguments]
        process = await asyncio.create_subprocess_exec(
            *guarded,
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            env=env,
            start_new_session=True,
            pass_fds=[await self._locked()],
        )
        assert process.stdin and process.stdout and process.stderr
        stdout, stderr = bytearray(), bytearray()
        ended = asyncio.gather(_keep_end(process.stdout, stdout), _keep_end(process.stderr, stderr), process.wait())
        try:
            in_time, _ = await asyncio.wait([ended], timeout=timeout_seconds)
        finally:
            process.stdin.close()
            await asyncio.wait([ended], timeout=_WIND_DOWN_SECONDS)
        status = process.returncode if in_time else None
        return Ending(status, stdout.decode(errors="replace"), stderr.decode(errors="replace"))

    async def _locked(self) -> int:
        """Take the jobs' lock. Guards inherit it, so it is held for as long as any job runs."""
        if self._lock is None:
            self._lock = os.open(self._state_dir / "jobs.lock", os.O_RDWR | os.O_CREAT, 0o600)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return self._lock
            await asyncio.sleep(0.1)


def _names_a_submitter(command: Sequence[str]) -> bool:
    """Whether the command, or a script that it names, has a scheduler's submit command in it."""
    texts = list(map(os.fsencode, command))
    for word in (word for argument in command for word in argument.split()):
        with suppress(OSError, ValueError):
            path = Path(shutil.which(word) or word)
            if path.is_file() and (path.suffix in (".sh", ".py") or os.access(path, os.X_OK)):
                with path.open("rb") as script:
                    texts.append(script.read(_SCRIPT_BYTES))
    return any(map(_SUBMITS.search, texts))


async def _keep_end(stream: asyncio.StreamReader, kept: bytearray) -> None:
    while data := await stream.read(MAX_OUTPUT_BYTES):
        kept += data
        del kept[:-MAX_OUTPUT_BYTES]
