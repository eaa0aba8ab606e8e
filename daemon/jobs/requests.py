"""Jobs asked for by hand. A request is a file in the state folder, so that HTTP stays read-only."""

import secrets
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from rollwatch.daemon.atomic import write_atomically


class Request(Struct, frozen=True):
    id: str
    job: str
    run: str | None


def submit(state_dir: Path, job: str, run: str | None) -> Request:
    request = Request(secrets.token_hex(6), job, run)
    path = state_dir / f"request-{time.time_ns()}.json"
    write_atomically(path, msgspec.json.encode(request))
    path.chmod(0o644)  # root may be asking a daemon that runs as someone else
    return request


def pending(state_dir: Path) -> Iterator[tuple[Request, Callable[[], None]]]:
    """Each request, with the call that removes it once its job is safely queued."""
    for path in sorted(state_dir.glob("request-*.json")):
        try:
            yield msgspec.json.decode(path.read_bytes(), type=Request), partial(path.unlink, missing_ok=True)
        except (msgspec.DecodeError, PermissionError):
            path.unlink()
