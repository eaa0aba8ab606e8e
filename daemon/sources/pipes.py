"""Sources that push their bytes: stdin and the systemd journal."""

import asyncio
import shutil
import time
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress

import aiofiles
import msgspec
from msgspec import Struct, field

from rollwatch.daemon.sources.lines import LineSplitter
from rollwatch.daemon.sources.reading import Reading
from rollwatch.daemon.sources.threads import BlockingPool

STDIN = "-"
JOURNAL_SCHEMES = {"journald": "--unit", "journald-user": "--user-unit"}
_QUIET_SECONDS = 0.5
_RESTART_SECONDS = 5.0


def stream_name(pattern: str) -> str | None:
    """The run's name, if this source is a stream."""
    scheme, colon, unit = pattern.partition(":")
    return (
        "stdin" if pattern == STDIN else unit.removesuffix(".service") if colon and scheme in JOURNAL_SCHEMES else None
    )


class StdinSource:
    """It has no cursor: what was piped to a daemon that died is gone."""

    def __init__(self, pool: BlockingPool) -> None:
        self._pool = pool
        self._splitter = LineSplitter()
        self._data: bytes | None = None

    async def wait(self) -> None:
        async with aiofiles.open(0, "rb", buffering=0, closefd=False, executor=self._pool) as stdin:
            while (data := await stdin.read(2**18)) is None:
                await asyncio.sleep(0.1)  # whoever shares the pipe has made it non-blocking
            self._data = data

    async def read(self, most_bytes: int) -> Reading:
        data, self._data = self._data, None
        if data == b"":
            return Reading(self._splitter.flush(), written_at=time.time(), ended=True)
        return Reading(self._splitter.feed(data), len(data), written_at=time.time()) if data else Reading()

    async def close(self) -> None:
        """Standard input belongs to the process."""


class _Entry(Struct):
    cursor: str = field(name="__CURSOR")
    microseconds: int = field(name="__REALTIME_TIMESTAMP")
    message: str | list[int] | None = field(default=None, name="MESSAGE")  # bytes, where it is not plain text
    line_break: str | None = field(default=None, name="_LINE_BREAK")


class JournalCursor(Struct):
    after: str | None = None
    splitter: LineSplitter = field(default_factory=lambda: LineSplitter(encoding="utf-8"))


class JournalSource:
    def __init__(self, pattern: str, cursor: bytes) -> None:
        scheme, _, unit = pattern.partition(":")
        self._unit_option = f"{JOURNAL_SCHEMES[scheme]}={unit}"
        self._cursor = msgspec.msgpack.decode(cursor, type=JournalCursor) if cursor else JournalCursor()
        self._process: asyncio.subprocess.Process | None = None
        self._entries = LineSplitter(encoding="utf-8")
        self._started_at = 0.0
        self._data = b""
        self._failed = False
        self._decode = msgspec.json.Decoder(_Entry, strict=False).decode

    async def wait(self) -> None:
        if self._failed:
            await asyncio.sleep(_RESTART_SECONDS)
        elif self._process and self._process.stdout:
            self._data = await self._process.stdout.read(2**18)

    async def read(self, most_bytes: int) -> Reading:
        if self._process is None and (fault := await self._why_blind()):
            self._failed = True
            return Reading(error=fault)
        process = self._process or await self._start()
        assert process.stdout
        data, self._data = self._data, b""
        with suppress(TimeoutError):
            patience = _QUIET_SECONDS if time.time() - self._started_at > 3 else 3
            data = data or await asyncio.wait_for(process.stdout.read(most_bytes), patience)
        if not data and process.stdout.at_eof():
            self._process, self._failed = None, True
            return Reading(error=f"journalctl exited with status {await process.wait()}")
        return self._reading(self._entries.feed(data), is_quiet=not data)

    async def close(self) -> None:
        if self._process and self._process.returncode is None:
            self._process.kill()
            await self._process.communicate()

    async def _why_blind(self) -> str | None:
        """Without the right to read it, following the system's journal gives no error, only silence."""
        if shutil.which("journalctl") is None:
            return "journalctl is not installed"
        if not self._unit_option.startswith("--unit"):
            return None
        probe = await asyncio.create_subprocess_exec(
            "journalctl", "--system", "--lines=0", stdin=DEVNULL, stdout=DEVNULL, stderr=PIPE
        )
        _, complaint = await probe.communicate()
        return (
            "the journal is closed to this user; add it to the group systemd-journal"
            if b"insufficient permissions" in complaint
            else None
        )

    async def _start(self) -> asyncio.subprocess.Process:
        after = [f"--after-cursor={self._cursor.after}"] if self._cursor.after else []
        options = ["--follow", "--no-tail", "--all", "--quiet", "--output=json", "--output-fields=MESSAGE,_LINE_BREAK"]
        self._process = await asyncio.create_subprocess_exec(
            "journalctl",
            *options,
            self._unit_option,
            *after,
            stdin=DEVNULL,
            stdout=PIPE,
        )
        self._entries, self._started_at, self._failed = LineSplitter(encoding="utf-8"), time.time(), False
        return self._process

    def _reading(self, entries: bytes, *, is_quiet: bool) -> Reading:
        text, written_at, unreadable = bytearray(), None, 0
        for line in entries.splitlines():
            try:
                entry = self._decode(line)
            except msgspec.DecodeError:
                unreadable += 1
                continue
            text += entry.message.encode() if isinstance(entry.message, str) else bytes(entry.message or ())
            text += b"" if entry.line_break == "line-max" else b"\n"  # journald splits a line at 48 KiB
            self._cursor.after, written_at = entry.cursor, entry.microseconds / 1e6
        # The journal does not say how much is left, so we are behind until it goes quiet or reaches the present.
        behind = not is_quiet and (written_at is None or written_at < self._started_at)
        written_at = time.time() if is_quiet else written_at
        block = self._cursor.splitter.feed(bytes(text))
        return Reading(
            block, len(text), False, int(behind), written_at, msgspec.msgpack.encode(self._cursor), unreadable
        )
