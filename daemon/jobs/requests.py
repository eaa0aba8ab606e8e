"""Jobs asked for by hand. A request is a file in the state folder, so that HTTP stays read-only."""

import secrets
import time
from collections.abc import Iterator
from pathlib import Path

import msgspec
from msgspec import Struct

from rollwatch.daemon.atomic import write_atomically


class Request(Struct, frozen=True):
    id: str
    job: str
    run: str | None


def submit(state_dir: Path, job: str, run: str | None) -> tuple[Request, Path]:
    """The file stays until the daemon has answered."""
    request = Request(secrets.token_hex(6), job, run)
    path = state_dir / f"request-{time.time_ns()}.json"
    write_atomically(path, msgspec.json.encode(request), 0o644)  # root may be asking a daemon that runs as someone else
    return request, path


def pending(state_dir: Path) -> Iterator[tuple[Request, Path]]:
    for path in sorted(state_dir.glob("request-*.json")):
        try:
            yield msgspec.json.decode(path.read_bytes(), type=Request), path
        except (msgspec.DecodeError, PermissionError):
            path.unlink()


def answer(path: Path, refusal: str | None) -> None:
    if refusal:
        path.with_suffix(".refused").write_text(refusal, encoding="utf-8")
    path.unlink(missing_ok=True)


def take_refusal(path: Path) -> str | None:
    if not (note := path.with_suffix(".refused")).exists():
        return None
    refusal = note.read_text(encoding="utf-8")
    note.unlink()
    return refusal
