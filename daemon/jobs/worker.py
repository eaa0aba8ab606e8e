"""Runs a job's process under the guard, and keeps the end of what it prints."""

import asyncio
import fcntl
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

MAX_OUTPUT_BYTES = 64 * 2**10  # of each stream
_GUARD = Path(__file__).with_name("guard.py")
_NO_GPU = dict.fromkeys(("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "")
_WIND_DOWN_SECONDS = 8.0


class Ending(Struct, frozen=True):
    status: int | None  # None when the deadline passed
    stdout: str
    stderr: str


class Workers:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._lock: int | None = None

    def environment(self, values: Mapping[str, str], secrets: Collection[str]) -> dict[str, str]:
        inherited = {name: value for name, value in os.environ.items() if name not in secrets}
        # A system service may have no home, or a read-only one, and the workers' libraries need a cache.
        cache = os.environ.get("CACHE_DIRECTORY") or (None if "HOME" in os.environ else str(self._state_dir / "cache"))
        caches = {"HF_HOME": f"{cache}/huggingface", "XDG_CACHE_HOME": cache} if cache else {}
        return caches | inherited | _NO_GPU | {f"ROLLWATCH_{name.upper()}": value for name, value in values.items()}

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
        """Guards inherit this lock, so it is free only once the jobs of a daemon that was killed have all ended."""
        if self._lock is None:
            self._lock = os.open(self._state_dir / "jobs.lock", os.O_RDWR | os.O_CREAT, 0o600)
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return self._lock
            await asyncio.sleep(0.1)


async def _keep_end(stream: asyncio.StreamReader, kept: bytearray) -> None:
    while data := await stream.read(MAX_OUTPUT_BYTES):
        kept += data
        del kept[:-MAX_OUTPUT_BYTES]
