"""Sources that push their bytes: stdin and the systemd journal."""

import asyncio
import shutil
import time
from asyncio.subprocess import DEVNULL, PIPE
from contextlib import suppress
from typing import Annotated, Any

import aiofiles
import msgspec
from msgspec import Meta, Struct, field

from rollwatch.daemon.sources.framing import Block, LineSplitter, Reading
from rollwatch.daemon.sources.poller import BlockingPool
from rollwatch.daemon.sources.stream_id import STDIN
from rollwatch.processors.masking import excerpt

JOURNAL_SCHEMES = {"journald": "--unit", "journald-user": "--user-unit"}
_MACHINE_ID = "/etc/machine-id"
_QUIET_SECONDS = 0.5
_RESTART_SECONDS = 5.0
_EXIT_SECONDS = 2.0
_COMPLAINT_BYTES = 4096
_FOLLOW = ("--follow", "--no-tail", "--all", "--quiet", "--output=json", "--output-fields=MESSAGE,_LINE_BREAK")


def stream_name(pattern: str) -> str | None:
    """The run's name, if this source is a stream."""
    scheme, colon, unit = pattern.partition(":")
    return (
        "stdin" if pattern == STDIN else unit.removesuffix(".service") if colon and scheme in JOURNAL_SCHEMES else None
    )


class StdinSource:
    """Reads standard input. It has no cursor: what was piped to a daemon that died is gone."""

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
        """Do nothing, since standard input belongs to the process."""


class _Entry(Struct):
    cursor: Annotated[str, Meta(pattern=r"\A[ -~]{1,1024}\Z")] = field(name="__CURSOR")  # it becomes an argument
    microseconds: Annotated[int, Meta(ge=0, le=2**62)] = field(name="__REALTIME_TIMESTAMP")
    message: str | list[Any] | None = field(default=None, name="MESSAGE")
    line_break: Any = field(default=None, name="_LINE_BREAK")

    def text(self) -> bytes:
        """Return the entry's lines. A field that was given several times is a list of its values."""
        message = self.message
        values = message if isinstance(message, list) and message and not isinstance(message[0], int) else [message]
        ending = b"" if self.line_break == "line-max" else b"\n"  # journald splits a line at 48 KiB
        return b"\n".join(map(_as_bytes, values)) + ending


def _as_bytes(value: object) -> bytes:
    """What is not plain text is a list of its bytes."""
    return value.encode() if isinstance(value, str) else bytes(msgspec.convert(value or [], list[int]))


_decode_entry = msgspec.json.Decoder(_Entry, strict=False).decode


class _Journalctl:
    """A `journalctl` process. Its stderr is read here: on ours it would stop whenever our reader paused."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        assert process.stdout and process.stderr
        self.output = process.stdout
        self.complaints = b""
        self._process = process
        self._listening = asyncio.create_task(self._listen(process.stderr))

    @classmethod
    async def start(cls, *options: str) -> "_Journalctl":
        return cls(
            await asyncio.create_subprocess_exec("journalctl", *options, stdin=DEVNULL, stdout=PIPE, stderr=PIPE)
        )

    async def end(self, patience_seconds: float) -> str:
        """Wait for it to exit, or else kill it, and say how it went."""
        await asyncio.wait([self._listening], timeout=patience_seconds)
        if not self._listening.done():
            with suppress(ProcessLookupError):
                self._process.kill()
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                while await self.output.read(2**18):  # asyncio sees the exit only once the pipes are empty
                    pass
                await self._listening
        self._listening.cancel()
        last_words = excerpt(self.complaints.decode(errors="replace").strip().rpartition("\n")[2], 200)
        return f"journalctl exited with status {self._process.returncode}" + (f": {last_words}" if last_words else "")

    async def _listen(self, stderr: asyncio.StreamReader) -> None:
        while data := await stderr.read(2**16):
            self.complaints = (self.complaints + data)[-_COMPLAINT_BYTES:]
        await self._process.wait()


class JournalCursor(Struct):
    after: str | None = None
    splitter: LineSplitter = field(default_factory=lambda: LineSplitter(encoding="utf-8"))


def _this_machine() -> list[str]:
    """Return a match that leaves out what a host collects from other hosts' journals."""
    with suppress(OSError), open(_MACHINE_ID, encoding="ascii") as file:
        return [f"_MACHINE_ID={one}" for one in file.read().split() if one != "uninitialized"]
    return []


class JournalSource:
    def __init__(self, pattern: str, cursor: bytes) -> None:
        scheme, _, unit = pattern.partition(":")
        self._unit_option = f"{JOURNAL_SCHEMES[scheme]}={unit}"
        self._cursor = msgspec.msgpack.decode(cursor, type=JournalCursor) if cursor else JournalCursor()
        self._journalctl: _Journalctl | None = None
        self._entries = LineSplitter(encoding="utf-8")
        self._started_at = 0.0
        self._data = b""

    async def wait(self) -> None:
        if self._journalctl is None:
            await asyncio.sleep(_RESTART_SECONDS)
        elif not self._data:
            self._data = await self._journalctl.output.read(2**18)

    async def read(self, most_bytes: int) -> Reading:
        try:
            if self._journalctl is None and (fault := await self._why_blind()):
                return Reading(error=fault)
            journalctl = self._journalctl or await self._start()
        except OSError as error:
            return Reading(error=f"cannot run journalctl: {error.strerror}")
        data, self._data = self._data, b""
        with suppress(TimeoutError):
            patience = _QUIET_SECONDS if time.time() - self._started_at > 3 else 3
            data = data or await asyncio.wait_for(journalctl.output.read(most_bytes), patience)
        if not data and journalctl.output.at_eof():
            ending, self._journalctl = await journalctl.end(_EXIT_SECONDS), None
            return Reading(error=ending)
        return self._reading(self._entries.feed(data), is_quiet=not data)

    async def close(self) -> None:
        if self._journalctl:
            await self._journalctl.end(0)

    async def _why_blind(self) -> str | None:
        """Say why the journal cannot be read. Without the right to, following it gives no error, only silence."""
        if shutil.which("journalctl") is None:
            return "journalctl is not installed"
        if not self._unit_option.startswith("--unit"):
            return None
        probe = await _Journalctl.start("--system", "--lines=0")
        await probe.end(_RESTART_SECONDS)
        return (
            "the journal is closed to this user; add it to the group systemd-journal"
            if b"insufficient permissions" in probe.complaints
            else None
        )

    async def _start(self) -> _Journalctl:
        # Without --merge, --follow keeps to this boot, and what was written between our cursor and a reboot is lost.
        after = ["--merge", f"--after-cursor={self._cursor.after}", *_this_machine()] if self._cursor.after else []
        self._journalctl = await _Journalctl.start(*_FOLLOW, self._unit_option, *after)
        self._entries, self._started_at = LineSplitter(encoding="utf-8"), time.time()
        return self._journalctl

    def _reading(self, entries: Block, *, is_quiet: bool) -> Reading:
        assert isinstance(entries, bytes)  # its splitter has a codec from the start
        text, written_at, unreadable = bytearray(), None, 0
        for line in filter(None, entries.splitlines()):
            try:
                entry = _decode_entry(line.decode(errors="replace"))
                self._cursor.after, written_at = entry.cursor, min(entry.microseconds / 1e6, time.time())
                text += entry.text()
            except (msgspec.DecodeError, ValueError, RecursionError):
                unreadable += 1
        # The journal does not say how much is left, so we are behind until it goes quiet or reaches the present.
        behind = not is_quiet and (written_at is None or written_at < self._started_at)
        written_at = time.time() if is_quiet else written_at
        block = self._cursor.splitter.feed(bytes(text))
        cursor = msgspec.msgpack.encode(JournalCursor(self._cursor.after, self._cursor.splitter.masked()))
        return Reading(block, len(text), False, int(behind), written_at, cursor, unreadable)
