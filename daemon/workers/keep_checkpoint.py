"""Copies a checkpoint before its trainer deletes it. It is a script with no imports of ours, so that it starts at once.

Every file is opened before any is copied, since an open file outlives its deletion. The trainer's files are only read.
"""

import os
import resource
import shutil
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

MARK = ".rollwatch-kept"  # so that the copy is not taken for a run


def keep(checkpoint: Path, out: Path) -> Path:
    kept, partial = out / checkpoint.name, out / f".{checkpoint.name}.partial"
    if checkpoint.resolve() in (kept.resolve(), out.resolve(), *out.resolve().parents):
        raise OSError(f"{out} is the checkpoint's own folder; choose another `out`")
    with ExitStack() as stack:
        paths = _files_of(checkpoint)
        files = {path.relative_to(checkpoint): stack.enter_context(path.open("rb")) for path in paths}
        if not files or _files_of(checkpoint) != paths:
            raise OSError(f"{checkpoint} is gone, or is being changed")
        shutil.rmtree(partial, ignore_errors=True)
        stack.callback(shutil.rmtree, partial, ignore_errors=True)
        for name, file in files.items():
            (partial / name).parent.mkdir(parents=True, exist_ok=True)
            with (partial / name).open("wb") as copy:
                shutil.copyfileobj(file, copy, 8 * 2**20)
                copy.flush()
                os.fsync(copy.fileno())
        (out / MARK).touch()
        return partial.rename(_unused(kept))


def _files_of(checkpoint: Path) -> list[Path]:
    return sorted(path for path in checkpoint.rglob("*") if path.is_file())


def _unused(path: Path) -> Path:
    """What was kept from an earlier attempt, at the same step, stays."""
    number = 1
    while (candidate := path if number == 1 else path.with_name(f"{path.name}.{number}")).exists():
        number += 1
    return candidate


if __name__ == "__main__":
    with suppress(ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    try:
        print(f"kept {keep(Path(sys.argv[1]), Path(sys.argv[2]).absolute())}")
    except OSError as error:
        sys.exit(f"not kept: {error}")
