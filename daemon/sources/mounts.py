"""Tells a local disk from a file system that other hosts may write to."""

from contextlib import suppress
from pathlib import Path

MOUNTS = Path("/proc/self/mounts")
_NETWORK_FILE_SYSTEMS = (
    "nfs",
    "nfs4",
    "lustre",
    "gpfs",
    "beegfs",
    "ceph",
    "cifs",
    "smb3",
    "wekafs",
    "panfs",
    "afs",
    "fuse",
)


def is_on_a_network(path: Path, mounts: Path = MOUNTS) -> bool:
    with suppress(OSError):
        rows = (line.replace("\\040", "\0").split() for line in mounts.read_text(errors="replace").splitlines())
        kinds = {Path(row[1].replace("\0", " ")): row[2] for row in rows}
        kind = next((kinds[folder] for folder in (path.resolve(), *path.resolve().parents) if folder in kinds), "")
        return kind.partition(".")[0] in _NETWORK_FILE_SYSTEMS
    return False
