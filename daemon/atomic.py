"""Replaces a file so that a reader sees the old content or the new, and never a part."""

import os
import shutil
from contextlib import suppress
from pathlib import Path


def write_atomically(path: Path, content: bytes, mode: int | None = None) -> None:
    """Replace a file in one step. Without `mode`, it keeps the one that it has."""
    path = path.resolve()  # a link stays a link
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.{os.getpid()}.tmp")
    try:
        draft.touch(0o666 if mode is None else mode)  # a secret is never open to others, even as a draft
        with draft.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if mode is None:
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
        else:
            draft.chmod(mode)  # whatever the umask
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
