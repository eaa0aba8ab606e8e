"""A build from end to end: plan, convert what changed, list everything, commit."""

import shutil
from collections import Counter
from functools import partial
from pathlib import Path

import msgspec

from rollwatch.daemon.errors import Exit, UserError
from rollwatch.daemon.workers.bundle.convert import convert
from rollwatch.daemon.workers.bundle.folder import BundleFolder, open_folder
from rollwatch.daemon.workers.bundle.leaks import check_links, check_words
from rollwatch.daemon.workers.bundle.ledger import Result
from rollwatch.daemon.workers.bundle.manifest import (
    MANIFEST,
    TOTALS,
    Entry,
    Totals,
    add_up,
    find_unlisted,
    name_clash,
    render_manifest,
    render_totals,
)
from rollwatch.daemon.workers.bundle.plan import Plan, Task, make_plan
from rollwatch.daemon.workers.bundle.pool import run_all
from rollwatch.daemon.workers.bundle.spec import Spec
from rollwatch.daemon.workers.bundle.tokens import Tokenizer

_ASSUMED_COMPRESSION = 4


class Options(msgspec.Struct, frozen=True):
    workers: int
    force: bool = False
    strict: bool = False


class BuildReport(msgspec.Struct, frozen=True):
    totals: Totals
    built: int
    unchanged: int
    removed: int
    withheld_rows: int
    warnings: list[str]


def build(spec: Spec, out: Path, options: Options) -> BuildReport:
    root, out = Path(spec.root).resolve(), out.resolve()
    if not root.is_dir():
        raise UserError(f"the source {root} is not a folder")
    if out.is_relative_to(root) or root.is_relative_to(out):
        raise UserError(f"the bundle {out} and the source {root} overlap; choose an --out outside the source")
    plan = make_plan(spec, root)
    check_links(spec, root, plan.tasks)
    check_words(spec, (task.target for task in plan.tasks))
    with open_folder(out) as folder:
        return _build_into(folder, spec, plan, options)


def _build_into(folder: BundleFolder, spec: Spec, plan: Plan, options: Options) -> BuildReport:
    reused = {} if options.force else _reusable(folder, plan.tasks)
    fresh = _convert_all(folder, [task for task in plan.tasks if task.source.path not in reused], options.workers)
    results = dict(sorted((reused | fresh).items()))
    published = {task.source.path for task in plan.tasks if task.recipe}
    included = sorted((entry for path in published for entry in results[path].entries), key=lambda entry: entry.path)
    built = [entry for path in published & fresh.keys() for entry in fresh[path].entries]
    paths = [MANIFEST, TOTALS, *(entry.path for entry in included)]
    for path, count in Counter(paths).items():
        if count > 1:
            raise name_clash(path)

    withheld_rows = sum(result.withheld_rows for result in results.values())
    warnings = plan.warnings + [warning for result in results.values() for warning in result.warnings]
    if spec.withhold and not withheld_rows:
        warnings.append("[withhold] matches no row; check its `fields` and `sources`")
    if warnings and options.strict:
        raise UserError(
            "\n  ".join(["the bundle was left as it was, because of --strict:", *warnings]), Exit.CHECK_FAILED
        )

    absent = _absent_entries(plan, results)
    check_words(spec, (text for entry in (*included, *absent) for text in (entry.path, entry.note)))
    check_words(spec, (warning for result in results.values() for warning in result.warnings))
    tables = {
        MANIFEST: render_manifest(included, absent),
        TOTALS: render_totals(included, spec.totals),
    }
    staged = built + [
        folder.stage(name, content) for name, content in tables.items() if not folder.holds(name, content)
    ]
    removed, edited = folder.commit(paths, staged, results)
    warnings += [f"{path}: no longer in the bundle, but kept because it was edited" for path in edited]
    strays = [path for path in find_unlisted(folder.path, included) if path not in edited]
    warnings += [f"{path}: among the bundle's files, but neither screened nor listed" for path in strays]
    return BuildReport(add_up(included), len(built), len(included) - len(built), len(removed), withheld_rows, warnings)


def _reusable(folder: BundleFolder, tasks: list[Task]) -> dict[str, Result]:
    return {
        task.source.path: result
        for task in tasks
        if (result := folder.ledger.results.get(task.source.path))
        and result.fingerprint == task.fingerprint()
        and (task.recipe is None or all(folder.is_intact(entry.path) for entry in result.entries))
    }


def _convert_all(folder: BundleFolder, tasks: list[Task], workers: int) -> dict[str, Result]:
    folder.check_writable([MANIFEST, TOTALS, *(task.target for task in tasks if task.recipe)])
    _check_free_space(folder.path, tasks)
    names = {task.recipe.tokenizer for task in tasks if task.recipe and task.recipe.tokenizer}
    work = partial(convert, folder.staging, {name: Tokenizer(name) for name in sorted(names)})
    fingerprints = [task.fingerprint() for task in tasks]  # now that any tokenizer has been downloaded
    results = run_all(work, tasks, [task.source.size_bytes for task in tasks], workers, "Bundling")
    return {
        task.source.path: msgspec.structs.replace(result, fingerprint=fingerprint)
        for task, result, fingerprint in zip(tasks, results, fingerprints, strict=True)
    }


def _check_free_space(out: Path, tasks: list[Task]) -> None:
    """Refuse a build that cannot fit, since a training job may be saving checkpoints to the same disk."""
    needed_bytes = sum(
        task.source.size_bytes // (_ASSUMED_COMPRESSION if task.recipe.compresses else 1)
        for task in tasks
        if task.recipe
    )
    free_bytes = shutil.disk_usage(out).free
    if needed_bytes > free_bytes:
        raise UserError(
            f"the build needs about {needed_bytes // 10**6:,} MB, and {out} has {free_bytes // 10**6:,} MB free; "
            "make room, or change --out"
        )


def _absent_entries(plan: Plan, results: dict[str, Result]) -> list[Entry]:
    entries = []
    for absent, sources in plan.absent:
        found = [results[source.path].entries[0] for source in sources]
        listed = [Entry(absent.label, None, None, None)] if absent.label else found
        entries += [msgspec.structs.replace(entry, rows=absent.rows, note=absent.note) for entry in listed]
    return entries
