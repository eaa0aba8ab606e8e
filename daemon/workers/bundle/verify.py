"""Checks a bundle against its manifest. Needs no spec, source or ledger, and writes nothing."""

from functools import partial
from pathlib import Path

import msgspec

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.folder import JOURNAL
from rollwatch.daemon.workers.bundle.manifest import (
    MANIFEST,
    TOTALS,
    Entry,
    ManifestError,
    Totals,
    find_unlisted,
    hash_file,
    read_included,
)
from rollwatch.daemon.workers.bundle.pool import Advance, run_all


class Verification(msgspec.Struct, frozen=True):
    totals: Totals
    problems: list[str]


def verify(bundle: Path, workers: int) -> Verification:
    bundle = bundle.resolve()
    if not any((bundle / name).exists() for name in (MANIFEST, TOTALS, JOURNAL)):
        raise UserError(f"{bundle} has no {MANIFEST}; give --out the folder of a bundle")
    try:
        included, totals = read_included(bundle)
    except ManifestError as error:
        totals, problems = Totals(0, 0, 0, 0), [str(error)]
    else:
        sizes = [entry.size_bytes or 0 for entry in included]
        faults = run_all(partial(_fault, bundle), included, sizes, workers, "Verifying")
        problems = [f"{entry.path}: {fault}" for entry, fault in zip(included, faults, strict=True) if fault]
        problems += [f"{path}: not in the manifest" for path in find_unlisted(bundle, included)]
    if problems and (bundle / JOURNAL).exists():
        problems.append("a build was stopped while it put files in place; build again to finish it")
    return Verification(totals, problems)


def _fault(bundle: Path, entry: Entry, advance: Advance) -> str | None:
    file = bundle / entry.path
    try:
        if not file.is_file():
            return "missing"
        if not file.resolve().is_relative_to(bundle):
            return "leads out of the bundle through a symbolic link"
        if (size_bytes := file.stat().st_size) != entry.size_bytes:
            return f"{size_bytes} bytes, but the manifest says {entry.size_bytes}"
        return None if hash_file(file, advance) == entry.sha256 else "its SHA-256 differs from the manifest's"
    except OSError as error:
        return f"cannot be read ({error.strerror})"
