"""Applies a spec to a source tree: which files are taken, and what is done to each. Opens none of them."""

import hashlib
import re
import stat
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

import msgspec

from rollwatch import __version__
from rollwatch.daemon.errors import UserError
from rollwatch.daemon.workers.bundle.patterns import covers, expand, find
from rollwatch.daemon.workers.bundle.spec import Absent, Decode, FileRule, Format, Redact, Spec, Withhold

_JSON_FORMATS: dict[str, Format] = {".jsonl": "jsonl", ".ndjson": "jsonl", ".json": "json"}
_UNPRINTABLE = re.compile("[\x00-\x1f\ud800-\udfff]")


class Source(msgspec.Struct, frozen=True):
    path: str
    """Relative to the root: the only name that is ever published."""
    location: Path
    size_bytes: int
    stamp: tuple[int, ...]


class Recipe(msgspec.Struct, frozen=True):
    """Every setting that decides the bytes of one output."""

    format: Format
    rule: FileRule
    redact: Redact
    withhold: Withhold | None
    decode: Decode
    tokenizer: str | None

    @property
    def compresses(self) -> bool:
        return self.rule.action != "copy"


class Task(msgspec.Struct, frozen=True):
    source: Source
    recipe: Recipe | None = None
    """None for a file that is listed as absent, and so only hashed."""

    @property
    def target(self) -> str:
        return f"{self.source.path}.gz" if self.recipe and self.recipe.compresses else self.source.path

    def fingerprint(self) -> str:
        """Return what changes when the output might. It is a digest, so that it reveals nothing about the builder."""
        tokenizer = self.recipe and self.recipe.tokenizer
        tokenizer_files = _files_of(tokenizer) if tokenizer else []
        tokenizer_stamps = [_stamp(file) for file in tokenizer_files if file.is_file()]
        facts = (__version__, self.source.stamp, self.recipe, tokenizer_stamps)
        return hashlib.sha256(msgspec.json.encode(facts)).hexdigest()


class Plan(msgspec.Struct, frozen=True):
    tasks: list[Task]
    absent: list[tuple[Absent, list[Source]]]
    warnings: list[str]


def make_plan(spec: Spec, root: Path) -> Plan:
    """Match a spec's rules with the files under `root`, which is a resolved path."""
    tasks: dict[str, Task] = {}
    warnings = []
    for number, rule in enumerate(spec.files, start=1):
        sources = list(_sources(spec, root, rule.include, rule.exclude))
        if not sources:
            warnings.append(f"[[files]] number {number} ({rule.include[0]}) matches nothing")
        for source in sources:
            if source.path in tasks:
                raise UserError(f"{source.path} matches two [[files]] rules; `exclude` it from one of them")
            tasks[source.path] = Task(source, _recipe(spec, rule, source.path))
    if not tasks:
        raise UserError(f"nothing under {root} matches the spec; check the folder and the `include` patterns")

    absent = [(entry, list(_sources(spec, root, entry.include))) for entry in spec.absent]
    for entry, sources in absent:
        if entry.include and not sources:
            warnings.append(f"[[absent]] {entry.include[0]} matches nothing")
        for source in sources:
            if tasks.setdefault(source.path, Task(source)).recipe is not None:
                raise UserError(f"{source.path} is both included and absent; `exclude` it from its [[files]] rule")

    missing = [pattern for pattern in expand(spec.expect, spec.names) if not any(find(root, pattern))]
    warnings += [f"{'/'.join(pattern)}: expected, but not found" for pattern in missing]
    return Plan(list(tasks.values()), absent, warnings)


def _sources(spec: Spec, root: Path, include: Iterable[str], exclude: Iterable[str] = ()) -> Iterator[Source]:
    excluded = expand(exclude, spec.names)
    for match in sorted({match for pattern in expand(include, spec.names) for match in find(root, pattern)}):
        path = PurePosixPath(match.relative_to(root))
        if covers(excluded, path) or match.is_dir():
            continue
        if _UNPRINTABLE.search(str(path)):
            raise UserError(f"{str(path)!a}: the name is not printable UTF-8; rename it")
        if not match.exists():
            raise UserError(f"{path} is a symbolic link to nothing; mend it or `exclude` it")
        location = match.resolve()
        if not location.is_relative_to(root):
            raise UserError(f"{path} leads out of {root} through a symbolic link; copy it in or `exclude` it")
        status = location.stat()
        if not stat.S_ISREG(status.st_mode):
            raise UserError(f"{path} is not a regular file; `exclude` it")
        yield Source(str(path), location, status.st_size, _stamp(location))


def _files_of(tokenizer: str) -> list[Path]:
    """Return those in a tokenizer's folder, or in the hub's cached revision of it, which is the one that is used."""
    if Path(tokenizer).is_dir():
        return sorted(Path(tokenizer).glob("*"))
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):  # loading it will say what is wrong with the name
        if isinstance(cached := try_to_load_from_cache(tokenizer, "tokenizer_config.json"), str):
            return sorted(Path(cached).parent.glob("*"))
    return []


def _stamp(file: Path) -> tuple[int, ...]:
    # The change time catches an edit whose modification time was put back, as by `cp -p`.
    status = file.stat()
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _recipe(spec: Spec, rule: FileRule, path: str) -> Recipe:
    # The patterns are blanked so that widening a rule does not rebuild the files that it already took.
    settings = msgspec.structs.replace(rule, include=(), exclude=())
    tokenizer = _tokenizer(spec, path) if rule.action == "decode" else None
    return Recipe(_format(spec, rule, path), settings, spec.redact, spec.withhold, spec.decode, tokenizer)


def _format(spec: Spec, rule: FileRule, path: str) -> Format:
    suffix = PurePosixPath(path).suffix.lower()
    chosen = rule.format or _JSON_FORMATS.get(suffix)
    if chosen in ("jsonl", "json"):
        return chosen
    if rule.action == "decode" or rule.drop or rule.rewrite or rule.require_id:
        raise UserError(f'{path}: its rule edits rows, which needs JSON; set format = "jsonl" or `exclude` the file')
    opaque: Format = chosen or ("npz" if suffix == ".npz" else "bytes")
    if chosen is None and (spec.withhold or spec.redact.drop):
        raise UserError(
            f"{path} is not JSON, so nothing in it can be withheld or dropped; "
            f'to publish it as it is, give it a rule with format = "{opaque}"'
        )
    return opaque


def _tokenizer(spec: Spec, path: str) -> str:
    for rule in spec.tokenizer:
        if covers(expand(rule.include, spec.names), PurePosixPath(path)):
            return rule.name
    raise UserError(f"{path} is to be decoded, but no [[tokenizer]] covers it; add one or pass --tokenizer")
