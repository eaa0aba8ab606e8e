"""The routes by which something withheld could pass the screening of rows: a file's other names, and our own words."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.patterns import covers, expand, find
from rollwatch.daemon.workers.bundle.plan import Recipe, Task
from rollwatch.daemon.workers.bundle.spec import Spec

_Inode = tuple[int, int]


def check_words(spec: Spec, texts: Iterable[str]) -> None:
    """Refuse forbidden text in our own words: the manifest publishes paths and notes, and the ledger warnings."""
    for text in texts:
        for forbidden in spec.redact.forbid:
            if forbidden in text:
                raise UserError(
                    f"the bundle would list {text!r}, which holds the forbidden text {forbidden!r}; "
                    "rename or `exclude` the file, or reword the spec"
                )


def check_links(spec: Spec, root: Path, tasks: list[Task]) -> None:
    """Refuse a symbolic or hard link that would publish more of a file than the file's own name would."""
    by_inode: dict[_Inode, list[Task]] = defaultdict(list)
    for task in tasks:
        by_inode[_inode(task.source.location)].append(task)
    for names in by_inode.values():
        _check_alike(names)

    published = {inode: names for inode, names in by_inode.items() if names[0].recipe}
    links = [task for names in published.values() for task in names if _may_be_a_link(root, task)]
    if not links:
        return
    paths = {task.source.path for names in published.values() for task in names}
    excluded = expand((pattern for rule in spec.files for pattern in rule.exclude), spec.names)
    for link in links:
        target = PurePosixPath(link.source.location.relative_to(root))
        if covers(excluded, target) and str(target) not in paths:
            raise _same_file(link, str(target), "is excluded")
    for file in (file for pattern in excluded for match in find(root, pattern) for file in _files_at(match)):
        path, names = str(file.relative_to(root)), published.get(_inode(file), [])
        # A link such as `latest` is excluded so that its files go out once, under their own names.
        is_spare_name = file.resolve() != file and any(
            task.source.location == root / task.source.path for task in names
        )
        if names and path not in paths and not is_spare_name:
            raise _same_file(names[0], path, "is excluded")


def _check_alike(names: list[Task]) -> None:
    """Refuse names of one file that are screened differently. Files to publish come before absent ones."""
    first, *others = names
    for other in others:
        if first.recipe and not other.recipe:
            raise _same_file(first, other.source.path, "is listed as absent")
        if first.recipe and other.recipe and _screening(first.recipe) != _screening(other.recipe):
            raise _same_file(first, other.source.path, "has another `format`, `drop` or `require_id`")


def _screening(recipe: Recipe) -> object:
    return recipe.format, set(recipe.rule.drop), recipe.rule.require_id


def _may_be_a_link(root: Path, task: Task) -> bool:
    return task.source.location != root / task.source.path or task.source.location.stat().st_nlink > 1


def _files_at(match: Path) -> Iterator[Path]:
    below = (Path(folder, name) for folder, _, names in os.walk(match) for name in names)
    # Unlike pathlib's, this test passes over a file that we may not look at, and so cannot publish either.
    return filter(os.path.isfile, (match, *below))


def _inode(file: Path) -> _Inode:
    status = file.stat()
    return status.st_dev, status.st_ino


def _same_file(task: Task, other: str, fault: str) -> UserError:
    return UserError(
        f"{task.source.path} is, through a link, the same file as {other}, which {fault}; `exclude` it, or copy it"
    )
