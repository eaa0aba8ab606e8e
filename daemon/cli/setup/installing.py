"""Writes a plan's files, and loses none that is in the way."""

import grp
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from rollwatch.daemon.atomic import write_atomically
from rollwatch.daemon.cli.setup.plan import File
from rollwatch.daemon.errors import UserError


def install(wanted: Iterable[File], *, force: bool) -> Iterator[str]:
    """Write the files, and yield what became of each. If one is in the way, none is written."""
    try:
        present = {file: file.path.read_bytes() if file.path.exists() else None for file in wanted}
        differing = [file for file, content in present.items() if content not in (None, file.text.encode())]
        if differing and not force:
            names = " and ".join(str(file.path) for file in differing)
            raise UserError(f"this would overwrite {names}; add --force to replace it and keep a copy")
        for file, content in present.items():
            if content == file.text.encode():
                yield f"unchanged {file.path}"
                continue
            note = f" (the old one is {_keep_copy(file.path).name})" if file in differing else ""
            _write(file)
            yield f"wrote {file.path}{note}"
    except OSError as error:
        remedy = "use sudo, --user or --dir" if isinstance(error, PermissionError) else "choose a folder with --dir"
        raise UserError(f"cannot install {error.filename or 'the files'}: {error.strerror}; {remedy}") from None


def _keep_copy(path: Path) -> Path:
    number = 1
    while (copy := path.with_name(f"{path.name}.~{number}~")).exists():
        number += 1
    shutil.copy2(path, copy)
    return copy


def _write(file: File) -> None:
    # Services run as other users, whatever the umask of the one who installs.
    umask = os.umask(0o022)
    try:
        write_atomically(file.path, file.text.encode(), 0o600 if file.secret_of else None)
    finally:
        os.umask(umask)
    if file.secret_of:
        with suppress(KeyError, PermissionError):  # no such group, or not ours to give: it stays the owner's alone
            os.chown(file.path, -1, grp.getgrnam(file.secret_of).gr_gid)
            file.path.chmod(0o640)
